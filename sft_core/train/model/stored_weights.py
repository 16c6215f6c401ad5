"""A base model's weights as its files have them, and the way back to that form from a loaded model's.

Loading changes them: transformers renames tensors, fuses experts, casts types, and skips what its class has no place
for, such as a head for multi-token prediction. Servers and converters expect the published form.
"""

import json
import re
from collections import Counter
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from sft_core.errors import SftError, first_line
from sft_core.train.model.load import PretrainedModel
from sft_core.train.out_folder import INDEX, WEIGHTS
from sft_core.train.rounding import round_for_saving

Tensors = dict[str, torch.Tensor]
_ENTRY_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which transformers looks for them."""


class StoredWeights:
    """The files are mapped into memory, and a tensor is read only when it is used.

    A tensor has a *name* in the files, and a *key* in the loaded model.
    """

    def __init__(self, base: PretrainedModel) -> None:
        try:
            paths, self.has_index = _weight_files(base)
            contents = [load_file(path) if path.suffix == ".safetensors" else load_state_dict(path) for path in paths]
        except (SafetensorError, UnpicklingError, RuntimeError, OSError, ValueError, KeyError) as error:
            raise SftError(
                f'Cannot read the weights of "{base.name}": {first_line(error)}. Fetch them again.'
            ) from None
        self.files = dict(zip(_safetensors_names(paths, self.has_index), map(list, contents), strict=True))
        """The names in each file, which is called as it would be in safetensors."""
        self.tensors: Tensors = {name: tensor for content in contents for name, tensor in content.items()}
        self._skeleton = base.skeleton(torch.float32)
        self._is_quantized = bool(base.quantization)
        self._keys: dict[str, str] = {}
        """By name. Where loading splits a tensor, the key of its first part."""
        self._converted: set[str] = set()
        """The names of those that loading fuses, splits or transposes."""
        self._trace_loading()

    @property
    def dtype(self) -> torch.dtype:
        """That of most tensors that are not quantized."""
        floats = Counter(self.tensors[name].dtype for name in self._keys if self.tensors[name].is_floating_point())
        return floats.most_common(1)[0][0]

    def head(self) -> torch.Tensor | None:
        """The output embeddings, if they are stored as they are loaded."""
        keys = self._tied_keys()[self._skeleton.get_output_embeddings().weight]
        found = [name for key in keys for name, own in self._keys.items() if own == key and name not in self._converted]
        return self.tensors[found[-1]] if found and self.tensors[found[-1]].is_floating_point() else None

    def unloaded(self) -> Tensors:
        """Those that the model has no place for. In a quantized one they are only the scales of the others."""
        return {name: tensor for name, tensor in self.tensors.items() if not (name in self._keys or self._is_quantized)}

    def in_stored_form(self, weights: Tensors, loaded_as: dict[str, torch.dtype]) -> Tensors:
        """A model's tensors, with the names, shapes and types of the files. `loaded_as` has the types, by key."""
        weights, loaded_as, stored = dict(weights), dict(loaded_as), set(self._keys.values())
        for first, *others in self._tied_keys().values():  # The files may have a tied tensor under any of its keys.
            if first in weights and (missing := stored.intersection(others) - weights.keys()):
                weights |= {key: weights[first].clone() for key in missing}
                loaded_as |= dict.fromkeys(missing, loaded_as[first])
                if first not in stored:
                    del weights[first]
        names = {key: name for name, key in self._keys.items() if name not in self._converted}
        tensors = {names[key]: tensor for key, tensor in weights.items() if key in names}
        tensors |= revert_weight_conversion(self._skeleton, {key: weights[key] for key in weights if key not in names})
        for name, tensor in tensors.items():
            original = self.tensors.get(name)
            if original is not None and original.is_floating_point():
                tensors[name] = _as_precise_as(
                    original, tensor, loaded_as.get(self._keys.get(name, name), tensor.dtype)
                )
            elif tensor.is_floating_point():
                tensors[name] = round_for_saving(tensor, self.dtype)
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def _trace_loading(self) -> None:
        """Takes each name where `from_pretrained` takes it, and leaves the skeleton with the conversions that apply."""
        model = self._skeleton
        state, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        for name in self.tensors:
            key, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if key not in state and name in state:
                key, converter = name, None
            if key in state:
                self._keys[name] = key
                if converter:
                    self._converted.add(name)
        model._weight_conversions = [transform for transform in transforms if transform.was_used()]

    def _tied_keys(self) -> dict[torch.Tensor, list[str]]:
        keys: dict[torch.Tensor, list[str]] = {}
        for key, parameter in self._skeleton.named_parameters(remove_duplicate=False):
            keys.setdefault(parameter, []).append(key)
        return keys


def _as_precise_as(original: torch.Tensor, tensor: torch.Tensor, loaded_as: torch.dtype) -> torch.Tensor:
    """Gives back what loading rounded off, so that only training makes a tensor differ from the original."""
    if loaded_as not in (original.dtype, torch.float32) and tensor.shape[1:] == original.shape[1:]:
        rounded_off = (original.float() - original.to(loaded_as).float()).nan_to_num(0)
        tensor = tensor.to(torch.float32, copy=True)
        tensor[tuple(map(slice, original.shape))] += rounded_off  # Embeddings may have grown.
    return round_for_saving(tensor, original.dtype)


def _weight_files(base: PretrainedModel) -> tuple[list[Path], bool]:
    """Those that transformers loads, and whether an index lists them."""
    named = getattr(base.config, "transformers_weights", None)
    entry = next(filter(None, map(base.find_file, [named] if named else _ENTRY_FILES)), None)
    if entry and not entry.endswith(".index.json"):
        return [Path(entry)], False
    names = sorted(set(json.loads(Path(entry).read_bytes())["weight_map"].values())) if entry else [WEIGHTS]
    paths = {name: base.find_file(name) for name in names}
    if missing := [name for name, path in paths.items() if not path]:
        raise SftError(f'The model "{base.name}" has no {missing[0]}. Name a folder that holds all its weights.')
    return [Path(str(path)) for path in paths.values()], True


def _safetensors_names(paths: list[Path], has_index: bool) -> list[str]:
    names = [path.name for path in paths]
    if not has_index:
        return [WEIGHTS]
    if len(set(names)) == len(names) and all(re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names):
        return names
    return [f"model-{number:05d}-of-{len(names):05d}.safetensors" for number in range(1, len(names) + 1)]
