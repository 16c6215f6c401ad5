"""Writes the plain model that an adapter or a checkpoint stands for. It is merged in main memory."""

import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from sft_core.errors import SftError, first_line
from sft_core.store.storage import Store
from sft_core.train.checkpoint.resuming import restore_weights
from sft_core.train.checkpoint.state import Checkpoint
from sft_core.train.model.build import TrainableModel, make_trainable
from sft_core.train.model.export import Export
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.spec import ModelSpec
from sft_core.train.model.stored_weights import StoredWeights
from sft_core.train.rounding import round_for_saving

_WHOLE_EMBEDDINGS = re.compile(r"\.(embed_tokens|wte|lm_head)\.(base_layer\.|token_adapter\.base_layer\.)?weight$")


def write_checkpoint(stored: Store, checkpoint: Checkpoint, base: PretrainedModel, seed: int, folder: Path) -> None:
    spec = checkpoint.model.model_copy(update={"load_in_4bit": False})
    base = dataclasses.replace(base, as_causal_lm=spec.as_causal_lm)
    trainable = _trainable(_load(base), base, spec, seed)
    restore_weights(stored, checkpoint, trainable.trained())
    _export(dataclasses.replace(trainable, adapter=None), base, spec, folder)


def write_adapter(name: str, adapter: Path, base: PretrainedModel, folder: Path) -> None:
    """Any that peft can merge, from any tool."""
    model = _load(base).requires_grad_(False)
    try:
        config, weights = peft.PeftConfig.from_pretrained(str(adapter)), peft.load_peft_weights(str(adapter), "cpu")
        rows = _rows_needed(config, weights)
        spec = ModelSpec(vocab_size=rows if rows > len(model.get_input_embeddings().weight) else None)
        with warnings.catch_warnings(action="ignore"):  # Of a base that has moved, and of tied weights.
            adapted = peft.get_peft_model(_trainable(model, base, spec, seed=0).model, config)
            loaded = adapted.load_adapter(str(adapter), "default", torch_device="cpu")
            if unmatched := [*loaded.missing_keys, *loaded.unexpected_keys]:
                raise ValueError(f"{len(unmatched):,} tensors do not match, such as {unmatched[0]}")
            _merge_in_fp32(adapted)
            merged = adapted.merge_and_unload().requires_grad_(False)
    except MemoryError:
        raise
    except Exception as error:  # peft and safetensors raise a dozen kinds.
        raise SftError(
            f"Cannot merge the adapter {name} into {base.name}: {first_line(error)}. "
            "Check base_model_name_or_path in its adapter_config.json, or name a merged model."
        ) from None
    _export(make_trainable(merged, base, ModelSpec()), base, spec, folder)


def _merge_in_fp32(adapted: torch.nn.Module) -> None:
    """A layer at a time. peft would round each sum to the nearest value, which loses much of a small adapter."""
    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer):
            stored = {weight: weight.dtype for weight in layer.get_base_layer().parameters()}
            for weight in stored:
                weight.data = weight.data.float()
            layer.merge()
            for weight, dtype in stored.items():
                weight.data = round_for_saving(weight.data, dtype)


def _rows_needed(config: Any, weights: dict[str, torch.Tensor]) -> int:
    """An adapter for added tokens has rows of the embeddings that its base lacks, or all of them."""
    trained = getattr(config, "trainable_token_indices", None) or []
    ids = [number for numbers in trained.values() for number in numbers] if isinstance(trained, dict) else trained
    sizes = [len(tensor) for name, tensor in weights.items() if _WHOLE_EMBEDDINGS.search(name)]
    return max([max(ids, default=0) + 1, *sizes])


def _load(base: PretrainedModel) -> Any:
    return base.load_unquantized(StoredWeights(base).dtype)


def _trainable(model: Any, base: PretrainedModel, spec: ModelSpec, seed: int) -> TrainableModel:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)  # New embeddings start at random.
        return make_trainable(model, base, spec)


def _export(trainable: TrainableModel, base: PretrainedModel, spec: ModelSpec, folder: Path) -> None:
    export = Export(trainable, base, spec, folder)
    export.write_base_files()
    export.write_weights()
