"""Loads a pretrained model, as the class that it was saved as, and finds its parts."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
import transformers
from accelerate import init_empty_weights
from transformers.utils.hub import cached_file

from sft_core.config.training import Attention, Precision
from sft_core.errors import SftError, TransientError, first_line
from sft_core.store import remote
from sft_core.store.failures import is_hub_outage

T = TypeVar("T")


@dataclass(frozen=True)
class PretrainedModel:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    attention: Attention = "auto"
    as_causal_lm: bool = False
    """Use `AutoModelForCausalLM`, which may leave out a tower."""

    @property
    def path(self) -> str:
        return os.path.expanduser(self.name)

    @cached_property
    def config(self) -> Any:
        options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        return self._fetch(lambda: transformers.AutoConfig.from_pretrained(self.path, **options))

    @property
    def quantization(self) -> str | None:
        """The method by which the stored weights are quantized."""
        settings = getattr(self.config, "quantization_config", None)
        return settings.get("quant_method", "bitsandbytes") if settings else None

    def load(self, dtype: torch.dtype, **options: Any) -> Any:
        options |= self._options(dtype) | {"revision": self.revision}
        options["adapter_kwargs"] = {"revision": self.revision}  # Or transformers 5.17 looks for an adapter on main.
        return self._fetch(lambda: self._auto_class.from_pretrained(self.path, **options))

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model with no memory behind its parameters."""
        with init_empty_weights(include_buffers=False):
            model = self._fetch(
                lambda: self._auto_class.from_config(copy.deepcopy(self.config), **self._options(dtype))
            )
        model.tie_weights()
        return model

    def find_file(self, name: str) -> str | None:
        options: dict[str, Any] = {"revision": self.revision, "_raise_exceptions_for_missing_entries": False}
        return self._fetch(lambda: cached_file(self.path, name, **options))

    @property
    def _auto_class(self) -> Any:
        has_tower = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if has_tower and not self.as_causal_lm:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def _options(self, dtype: torch.dtype) -> dict[str, Any]:
        attention = None if self.attention == "auto" else self.attention
        return {"dtype": dtype, "trust_remote_code": self.trust_remote_code, "attn_implementation": attention}

    def _fetch(self, action: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return action()
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # transformers, its client and safetensors raise a dozen kinds.
                raise self._explain(error) from error

        return remote.retrying(attempt)

    def _explain(self, error: Exception) -> SftError:
        problem = f'Cannot load the model "{self.name}": {first_line(error)}.'
        if is_hub_outage(error):
            return TransientError(f"{problem} Check the network and HF_ENDPOINT, then run this again.")
        if "trust_remote_code" in str(error) and not self.trust_remote_code:
            return SftError(f'The model "{self.name}" has code of its own. If you trust it, set trust_remote_code.')
        if self.attention != "auto" and "attention" in str(error).lower():
            return SftError(f"{problem} Choose another --attention.")
        return SftError(
            f"{problem} Give the name of a causal language model on the Hugging Face Hub (set HF_TOKEN if it is "
            "gated), or a folder that holds one."
        )


def uses_bf16(precision: Precision, device: torch.device) -> bool:
    if precision == "auto":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "bf16"


def text_modules(model: Any) -> list[torch.nn.Module]:
    """What text passes through: all but the towers for images and sound."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]


def blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The repeated layers, such as a decoder's."""
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks(child)]
