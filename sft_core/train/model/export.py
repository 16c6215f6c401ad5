"""Saves a tuned model as its base's folder with new weights.

It has the base's files, tensor names, types and config, but for what training changed. An adapter is merged, since
alone it can carry neither stop tokens nor a resized vocabulary.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file

from sft_core.config.training import Sharding
from sft_core.errors import SftError, first_line
from sft_core.store.manifest import ProcessorInfo
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks, full_tensor
from sft_core.train.model.base_files import copy_base_files, editing
from sft_core.train.model.build import TrainableModel, make_trainable
from sft_core.train.model.load import PretrainedModel, blocks
from sft_core.train.model.parallel import replace_tensor
from sft_core.train.model.saved_config import add_stops, update_config
from sft_core.train.model.saved_tokenizer import update_processor, update_tokenizer
from sft_core.train.model.spec import ModelSpec
from sft_core.train.model.stored_weights import StoredWeights, Tensors
from sft_core.train.out_folder import INDEX, ModelWriter

_READ_BY_LOADERS = re.compile(r".*\.(json|jinja|py|model.*|tiktoken|safetensors)|(merges|vocab)\.txt")


@dataclass(frozen=True)
class Export:
    """Writes a model into an empty local folder, or through it to a run's `out`.

    Call `write_base_files`, then `write_tokenizer` and `write_processor` if there is a dataset, and last
    `write_weights`. A run takes all others before its first step, so that they cannot fail after its last.
    """

    trainable: TrainableModel
    base: PretrainedModel
    spec: ModelSpec
    folder: Path

    def write_base_files(self) -> None:
        """All of the base but its weights, with the config that the model has now."""
        copy_base_files(self.base, self.folder)
        update_config(self.folder, self.base, self.trainable.model)
        self._stored  # noqa: B018  Once they are mapped, the files stay readable even if they are removed.

    def write_tokenizer(self, tokenizer: Any, stop_ids: list[int]) -> None:
        """A dataset's tokenizer and template, and the tokens that end its answers."""
        try:
            update_tokenizer(self.folder, tokenizer)
        except (ValueError, TypeError) as error:
            raise SftError(f"{self.base.name} could not be saved: {first_line(error)}. Fix its config files.") from None
        add_stops(self.folder, self.trainable.model, [*stop_ids, tokenizer.eos_token_id])

    def write_processor(self, processor: ProcessorInfo | None) -> None:
        """That of a dataset with images."""
        if processor:
            update_processor(self.folder, processor)

    def write_weights(self, out: Store | None = None, ranks: Ranks | None = None, sharding: Sharding = "none") -> None:
        """With an `out`, all files go there. All ranks call this, and the model is empty afterwards."""
        is_first = ranks is None or ranks.is_first
        trainable = self.trainable
        if trainable.adapter:
            trained = {name: full_tensor(parameter).cpu() for name, parameter in trainable.trained().items()}
            if is_first:
                adapter = self.folder / "adapter"
                trainable.adapter.save_pretrained(str(adapter), state_dict=trained, save_embedding_layers=False)
                (adapter / "README.md").unlink(missing_ok=True)
                _add_whole_modules(adapter, list(trainable.projectors), trained)
        if not is_first:
            for modules in _groups(trainable) if sharding == "fsdp" else []:
                _gather(modules)
                _empty(modules)
            return
        if trainable.adapter and (self.spec.load_in_4bit or self.base.quantization):
            trainable = self._without_quantization(trained)
        writer = ModelWriter(out or Store(self.folder))
        self._write_files(self._tensors(trainable, to_disk=sharding == "fsdp"), writer)
        if out:
            for name in self._files():
                if _READ_BY_LOADERS.fullmatch(name) or out.read_if_present(name) is None:
                    writer.add(name, self.folder / name)
        writer.commit()

    def needed_files(self) -> list[str]:
        """Those so far that `out` must take. Any other, such as a licence, gives way to a file that is there."""
        return list(filter(_READ_BY_LOADERS.fullmatch, self._files()))

    def _files(self) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    @cached_property
    def _stored(self) -> StoredWeights:
        return StoredWeights(self.base)

    def _without_quantization(self, trained: Tensors) -> TrainableModel:
        """The adapter is merged into the stored weights, in main memory. In 4 bits most of it would be rounded away."""
        whole = make_trainable(self.base.load_unquantized(self._stored.dtype), self.base, self.spec)
        for name, parameter in whole.trained().items():
            parameter.data.copy_(trained[name])
        return whole

    def _tensors(self, trainable: TrainableModel, to_disk: bool) -> Iterator[Tensors]:
        """All that is to be saved, a block at a time. With `to_disk`, none takes memory while it waits for its file."""
        rows = self.base.config.get_text_config().vocab_size
        yield {
            name: _grown(name, tensor, rows, self.spec.vocab_size) for name, tensor in self._stored.unloaded().items()
        }
        for modules in _groups(trainable):
            tensors = self._stored.in_stored_form(*_take(trainable, modules))
            yield _mapped_from_disk(tensors) if to_disk else tensors

    def _write_files(self, parts: Iterator[Tensors], writer: ModelWriter) -> None:
        """Each tensor goes into the file that has it in the base, and each file is written once it has them all."""
        waiting: Tensors = {}
        index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}

        def write(file: str, names: list[str]) -> None:
            tensors = {name: waiting.pop(name) for name in names if name in waiting}
            index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
            index["weight_map"] |= dict.fromkeys(tensors, file)
            with tempfile.TemporaryDirectory() as scratch:
                save_file(tensors, Path(scratch, file), metadata={"format": "pt"})
                writer.add(file, Path(scratch, file))

        unwritten = dict(self._stored.files)
        last, _ = unwritten.popitem()
        for tensors in parts:
            waiting |= tensors
            for file in [file for file, names in unwritten.items() if waiting.keys() >= set(names)]:
                write(file, unwritten.pop(file))
        for file, names in unwritten.items():  # These wait in vain for the scales of a quantized base.
            write(file, names)
        write(last, list(waiting))
        if self._stored.has_index:
            (self.folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _add_whole_modules(adapter: Path, names: list[str], trained: Tensors) -> None:
    """As peft saves its `modules_to_save`. In training it would keep a second copy of each, under other names."""
    prefixes = tuple(f"base_model.model.{name}." for name in names)
    if whole := {name: tensor.contiguous() for name, tensor in trained.items() if name.startswith(prefixes)}:
        weights = adapter / "adapter_model.safetensors"
        save_file(
            {name: tensor.clone() for name, tensor in load_file(weights).items()} | whole,
            weights,
            metadata={"format": "pt"},
        )
        with editing(adapter / "adapter_config.json") as config:
            config["modules_to_save"] = names


def _groups(trainable: TrainableModel) -> list[list[torch.nn.Module]]:
    """The modules outside all blocks, and then those of each block."""
    inside = [list(block.modules()) for block in blocks(trainable.model)]
    known = {module for modules in inside for module in modules}
    return [[module for module in trainable.model.modules() if module not in known], *inside]


def _take(trainable: TrainableModel, modules: list[torch.nn.Module]) -> tuple[Tensors, dict[str, torch.dtype]]:
    """These modules' weights with their adapters merged, and the types that they had. The modules are left empty."""
    own = set(modules)
    owners = {key: owner for key, owner in trainable.owners.items() if owner in own}

    def weights() -> Tensors:
        return {key: getattr(owner, key.rpartition(".")[2]).detach() for key, owner in owners.items()}

    gathered = _gather(modules)
    dtypes = {key: tensor.dtype for key, tensor in weights().items()}
    adapted = [module for module in modules if isinstance(module, BaseTunerLayer)]
    for parameter in gathered:  # In bf16, merging would round twice.
        parameter.data = parameter.data.cpu().float() if adapted else parameter.data.cpu()
    for module in adapted:
        module.merge()
    merged = {key: tensor.cpu() for key, tensor in weights().items()}
    _empty(modules)
    return merged, dtypes


def _gather(modules: list[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """Puts whole tensors in the place of these modules' parameters, which may be sharded. All ranks call this."""
    gathered: dict[torch.Tensor, torch.nn.Parameter] = {}
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in gathered:
                gathered[parameter] = torch.nn.Parameter(full_tensor(parameter), requires_grad=False)
            replace_tensor(module, name, gathered[parameter])
    return list(gathered.values())


def _empty(modules: list[torch.nn.Module]) -> None:
    for module in modules:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.new_empty(0)


def _grown(name: str, tensor: torch.Tensor, rows: int, size: int | None) -> torch.Tensor:
    """A copy, since files may share memory between tensors. A draft head's own embeddings grow with the model's."""
    if size and size > rows and tensor.ndim == 2 and len(tensor) == rows and re.search("embed|head", name):
        return torch.cat([tensor, tensor.mean(0).expand(size - rows, -1)])
    return tensor.clone(memory_format=torch.contiguous_format)


def _mapped_from_disk(tensors: Tensors) -> Tensors:
    """The file has no name any more, and its space is freed with the last of these."""
    with tempfile.TemporaryDirectory() as scratch:
        save_file(tensors, Path(scratch, "waiting"))
        return load_file(Path(scratch, "waiting"))
