"""Reads a checkpoint of any format as one of today's."""

import contextlib
import functools
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from sft_core.config.training import Training
from sft_core.errors import SftError, check_format, first_line
from sft_core.store.sealed import unseal
from sft_core.store.storage import Store
from sft_core.train.checkpoint import tensor_files
from sft_core.train.checkpoint.state import CHECKPOINT_FILE, CHECKPOINT_FORMAT, Checkpoint, as_tensor, random_key
from sft_core.train.model.spec import ModelSpec
from sft_core.train.model.vocabulary import Vocabulary
from sft_core.train.out_folder import checkpoint_folder, checkpoint_steps

Tensors = dict[str, torch.Tensor]


class StoredTensors(NamedTuple):
    like: Tensors
    """Each has the shape and the type of the stored one."""
    fill: Callable[[Tensors], None]
    """Reads into tensors of those names, however they are sharded. All ranks call it."""


@dataclass(frozen=True)
class StoredCheckpoint:
    """A stored checkpoint. Earlier formats did not say what was done to the model, which the dataset must tell."""

    folder: Store
    _values: dict[str, Any]

    @property
    def settings(self) -> Training:
        with reporting_damage(self.folder):
            return Training(**self._values["settings"])

    @property
    def commit(self) -> str | None:
        """That of the base model, when the run began."""
        commit: str | None = self._values.get("base", {}).get("commit")
        return commit

    @property
    def version(self) -> str:
        """Of the dataset."""
        return str(self._values["loader"]["version"])

    def commit_of(self, settings: Training) -> str | None:
        """The run's commit, if these settings name the same model."""
        stored = self._values.get("settings", {})
        is_same_model = (stored.get("model"), stored.get("revision")) == (settings.model, settings.revision)
        return self.commit if is_same_model else None

    def read(self, vocabulary: Vocabulary) -> Checkpoint:
        values = self._values
        with reporting_damage(self.folder):
            if values["format"] < 3:
                metrics = [line | {"step": int(line["step"])} for line in values["metrics"]]
                values = values | {"model": _model_before_format_3(values, vocabulary), "metrics": metrics}
            return Checkpoint.model_validate(values)


def folder_of(out: Store, step: int) -> Store:
    return Store(out.url(checkpoint_folder(step)))


def find_latest(out: Store) -> StoredCheckpoint | None:
    steps = checkpoint_steps(out)
    return find_in(folder_of(out, steps[-1])) if steps else None


def find_in(folder: Store) -> StoredCheckpoint:
    with reporting_damage(folder):
        data = folder.read(CHECKPOINT_FILE)
        values = unseal(data, required=False)
        check_format(values.get("format"), CHECKPOINT_FORMAT, folder.url(CHECKPOINT_FILE))
        if "version" not in values.get("loader", ()):
            raise ValueError("it names no version of a dataset")
        return StoredCheckpoint(folder, values if values["format"] == 1 else unseal(data))


def open_tensors(folder: Store, checkpoint: Checkpoint) -> StoredTensors:
    if checkpoint.format == 1:
        stored = _tensors_of_format_1(folder)
        return StoredTensors(stored, functools.partial(_copy, stored))
    like = {name: tensor.on_meta() for name, tensor in checkpoint.tensors.items()}
    return StoredTensors(like, functools.partial(tensor_files.load, folder, checkpoint.tensors))


@contextlib.contextmanager
def reporting_damage(folder: Store) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise SftError(
            f"The checkpoint {folder.root} is damaged: {first_line(error)}. Remove it to resume from the one before."
        ) from None


def _model_before_format_3(values: dict[str, Any], vocabulary: Vocabulary) -> ModelSpec:
    """Those runs had weights in fp32, and grew the embeddings for any token of the tokenizer."""
    size = vocabulary.size if vocabulary.size > vocabulary.embedding_rows else None
    spec = ModelSpec.of(Training(**values["settings"]), vocabulary.special_ids, size)
    spec = spec.model_copy(update={"tied_as_in_config": True})
    if not values.get("began_in_format_1", True):
        return spec
    lora = spec.lora and spec.lora.model_copy(update={"targets": "all-linear", "token_ids": vocabulary.template_ids})
    return spec.model_copy(update={"lora": lora, "as_causal_lm": True})


def _tensors_of_format_1(folder: Store) -> Tensors:
    """One `torch.save` file, under today's names. It is a zip file, whose checksums torch does not check."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "state.pt")
        folder.download("state.pt", path)
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("it has a wrong checksum")
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # Both raise a dozen kinds, by where the damage is.
            raise ValueError(f"state.pt: {first_line(error)}") from None
    tensors = {f"model/{name}": value for name, value in state["model"].items()}
    numbered = sorted(state["model"], key=lambda name: state["model"][name].ndim <= 1)  # Those that decay came first.
    for number, values in state["optimizer"]["state"].items():
        tensors |= {f"{kind}/{numbered[number]}": value for kind, value in values.items()}
    for index, values in enumerate(state["random"]):
        tensors[random_key(index, len(state["random"]))] = as_tensor(values)
    return tensors


def _copy(stored: Tensors, tensors: Tensors) -> None:
    for name, target in tensors.items():
        if isinstance(target, DTensor):
            target.copy_(distribute_tensor(stored[name], target.device_mesh, target.placements, src_data_rank=None))
        else:
            target.copy_(stored[name])
