"""Loads a pretrained model, as the class that it was saved as, and finds its parts."""

import copy
import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
import xxhash
from accelerate import init_empty_weights
from transformers.utils.hub import cached_file, extract_commit_hash

from sft_core.config.training import Attention
from sft_core.data.hashing import key_of
from sft_core.errors import SftError, TransientError, first_line
from sft_core.store import remote
from sft_core.store.failures import is_hub_outage
from sft_core.train.model.local_copy import LocalCopy
from sft_core.train.model.overrides import overridden

T = TypeVar("T")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class PretrainedModel:
    """A model's name, and how to load it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    attention: Attention = "auto"
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    as_causal_lm: bool = False
    """Use `AutoModelForCausalLM`, which may leave out a tower."""
    local_copy: LocalCopy | None = None
    """Where its files are, if the name is nothing that transformers can load."""

    @property
    def path(self) -> str:
        return str(self.local_copy.path) if self.local_copy else os.path.expanduser(self.name)

    @cached_property
    def config(self) -> Any:
        options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        config = self._fetch(lambda: transformers.AutoConfig.from_pretrained(self.path, **options))
        return overridden(config, self.config_overrides) if self.config_overrides else config

    @property
    def quantization(self) -> str | None:
        """The method by which the stored weights are quantized."""
        settings = getattr(self.config, "quantization_config", None)
        return settings.get("quant_method", "bitsandbytes") if settings else None

    def commit(self) -> str | None:
        """The commit that the revision names now. A folder has none."""
        return None if os.path.isdir(self.path) else extract_commit_hash(self.find_file("config.json"), None)

    def at(self, commit: str | None) -> "PretrainedModel":
        return dataclasses.replace(self, revision=commit) if commit else self

    def fingerprint(self) -> str | None:
        """A hash of a folder's weights. On the Hub, a commit stands for them."""
        if not os.path.isdir(self.path):
            return None
        digests = []
        for path in sorted(path for pattern in _WEIGHT_FILES for path in Path(self.path).glob(pattern)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
        return key_of(digests)

    def load(self, dtype: torch.dtype, **options: Any) -> Any:
        """The model with its weights, of which none may be missing."""
        options |= self._options(dtype) | {"revision": self.revision, "output_loading_info": True}
        options["adapter_kwargs"] = {"revision": self.revision}  # Or transformers 5.17 looks for an adapter on main.
        if self.config_overrides:
            options["config"] = copy.deepcopy(self.config)
        model, found = self._fetch(lambda: self._auto_class.from_pretrained(self.path, **options))
        if missing := sorted(found["missing_keys"]):
            unused = sorted(found["unexpected_keys"])
            instead = f" Its files have {_some(unused)}, which the model has no place for." if unused else ""
            raise SftError(
                f'The model "{self.name}" has no weights for {_some(missing)}, so they would be random.{instead} '
                f"Name a checkpoint that was saved as {type(model).__name__}, with the config that belongs to it."
            )
        if self.local_copy:  # An adapter records this as its base.
            model.name_or_path = self.name
        for layer in model.modules():
            # On such a CPU, bitsandbytes would repack its weights at the first validation, for a kernel that has no
            # backward pass. The layers before it would then get wrong gradients.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        return model

    def load_unquantized(self, dtype: torch.dtype) -> Any:
        model = self.load(dtype)
        return model.dequantize(dtype) if self.quantization else model

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model with no memory behind its parameters."""
        config = copy.deepcopy(self.config)
        with init_empty_weights(include_buffers=False):
            model = self._fetch(lambda: self._auto_class.from_config(config, **self._options(dtype)))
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


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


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


def text_blocks(model: Any) -> list[torch.nn.Module]:
    """The blocks that text passes through."""
    return blocks(text_modules(model)[0])
