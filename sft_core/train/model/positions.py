"""How many positions a model has, and where its RoPE depends on the length of a microbatch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sft_core.data.rows import Int32
from sft_core.errors import SftError


def max_positions(config: Any) -> int | None:
    """The longest row that the config provides for. Recurrent models, and those with ALiBi, state none."""
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None)
    if not stated:
        return None
    limits = [stated]
    for rope in _ropes(text):
        if rope.get("rope_type") in ("linear", "dynamic", "yarn"):  # These leave the stated number as it was trained.
            limits.append(int(rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1)))
    return int(max(limits))


def check_positions(name: str, config: Any, longest_row: int) -> None:
    limit = max_positions(config)
    if limit and limit < longest_row:
        scaling = f"{{rope_parameters: {{rope_type: yarn, factor: {-(-longest_row // limit)}.0}}}}"
        extend = (
            f", or extend the model with config_overrides: {scaling}" if any(_ropes(config.get_text_config())) else ""
        )
        raise SftError(
            f"{name} takes {limit:,} tokens, and a row has {longest_row:,}. "
            f"Run `sft prepare` again with max_length: {limit} (--max-length){extend}."
        )


def length_class(config: Any, lengths: Int32) -> NDArray[Any]:
    """Rows of one class get the same frequencies. LongRoPE and dynamic scaling choose by a microbatch's longest row."""
    text, classes = config.get_text_config(), np.zeros_like(lengths)
    for rope in _ropes(text):
        if rope.get("rope_type") == "longrope":
            classes = np.maximum(classes, lengths > rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            classes = np.maximum(classes, lengths * (lengths > text.max_position_embeddings))
    return classes


def forget_earlier_passes(model: torch.nn.Module) -> None:
    """Dynamic scaling would keep the frequencies of the longest row that it has ever seen."""

    def forget(rotary: torch.nn.Module, _: object) -> None:
        vars(rotary).update({name: 0 for name in vars(rotary) if name.endswith("max_seq_len_cached")})

    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(forget)


def _ropes(text_config: Any) -> Iterator[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    yield from [inner for inner in parameters.values() if isinstance(inner, dict)] or [parameters]
