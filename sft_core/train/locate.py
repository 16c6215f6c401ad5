"""Makes whatever a user names as a model into one that transformers can load.

A name on the Hub or a folder is that already. A model on S3 is downloaded. An adapter or a checkpoint is merged into
its base, and so becomes the model that its run would have saved.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
import torch

from sft_core import progress
from sft_core.data.hashing import checksum, key_of
from sft_core.errors import SftError, TransientError, first_line
from sft_core.store import remote
from sft_core.store.current import read_current
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store
from sft_core.train import merge
from sft_core.train.checkpoint.formats import StoredCheckpoint, find_in, find_latest, folder_of
from sft_core.train.checkpoint.state import CHECKPOINT_FILE, Checkpoint
from sft_core.train.model.base_files import TEMPLATES
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.local_copy import LocalCopy
from sft_core.train.model.vocabulary import compare_tokens
from sft_core.train.out_folder import CHECKPOINT_FOLDER, checkpoint_steps
from sft_core.train.record import RECORD, REFERENCE_SCORES, TRAINED_ROWS

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_PART_OF_A_RUN = re.compile(rf"/(adapter/|{CHECKPOINT_FOLDER})$")
_OTHER_FORMATS = (".gguf", ".onnx", ".h5", ".msgpack", ".pt", ".pth")
_MOST_BASES = 20


def locate_model(named: PretrainedModel, manifest: Manifest, tokenizer: Any) -> PretrainedModel:
    """The dataset's tokens complete a checkpoint of an earlier format."""
    return _Locator(manifest, tokenizer).locate(named)


@dataclasses.dataclass
class _Locator:
    manifest: Manifest
    tokenizer: Any
    bases_followed: int = 0

    def locate(self, named: PretrainedModel) -> PretrainedModel:
        if problem := _why_no_model(named):
            raise SftError(f'Cannot load the model "{named.name}": {problem}.')
        if "://" not in named.name and not os.path.isdir(named.path):  # On the Hub.
            return self._from_adapter(named, named, None) if named.find_file(_ADAPTER_CONFIG) else named
        folder = Store(named.name)
        names = folder.names()
        if CHECKPOINT_FILE in names:
            return self._from_checkpoint(named, folder)
        if _ADAPTER_CONFIG in names:
            return self._from_adapter(named, _on_disk(named, folder), _run_of(folder))
        if "config.json" not in names:
            raise SftError(f'Cannot load the model "{named.name}": there is none in that folder. {_remedy(folder)}.')
        return _on_disk(named, folder)

    def _from_checkpoint(self, named: PretrainedModel, folder: Store) -> PretrainedModel:
        found = find_in(folder)
        settings = found.settings
        base = self._base_of(named, settings.model, found.commit or settings.revision, settings.config_overrides)
        checkpoint = self._read(found, base)
        fingerprint = _checked_fingerprint(named, base, checkpoint.base.fingerprint)
        records = {RECORD: orjson.dumps({"dataset_version": found.version})} | _records_of(_run_of(folder))
        write = functools.partial(merge.write_checkpoint, folder, checkpoint, base, settings.seed)
        return _merged(named, base, write, records, checkpoint.model_dump_json(), fingerprint)

    def _from_adapter(self, named: PretrainedModel, adapter: PretrainedModel, run: Store | None) -> PretrainedModel:
        records = _records_of(run) if run else {}
        files = [path for name in _ADAPTER_FILES if (path := adapter.find_file(name))]
        try:
            config = orjson.loads(Path(files[0]).read_bytes())
            name, revision = os.fspath(config["base_model_name_or_path"]), config.get("revision")
            overrides = orjson.loads(records[RECORD])["settings"].get("config_overrides") if RECORD in records else None
        except (ValueError, KeyError, TypeError) as error:
            raise SftError(
                f"Cannot tell the base of the adapter {named.name}: {first_line(error)}. "
                f"Name it as base_model_name_or_path in its {_ADAPTER_CONFIG}."
            ) from None
        base = self._base_of(named, name, revision, overrides or {})
        fingerprint = _checked_fingerprint(named, base, self._first_fingerprint(run, base) if run else None)
        write = functools.partial(merge.write_adapter, named.name, Path(files[0]).parent, base)
        return _merged(named, base, write, records, [*map(remote.fingerprint, files)], fingerprint)

    def _read(self, found: StoredCheckpoint, base: PretrainedModel) -> Checkpoint:
        return found.read(compare_tokens(base, base.skeleton(torch.float32), self.manifest, self.tokenizer))

    def _first_fingerprint(self, run: Store, base: PretrainedModel) -> str | None:
        """The base's when the run began, if a checkpoint still tells, and the adapter has not been given another."""
        with contextlib.suppress(SftError):  # An adapter needs no checkpoint, and so no whole one.
            if (found := find_latest(run)) and found.settings.model == base.name:
                return self._read(found, base).base.fingerprint
        return None

    def _base_of(self, named: PretrainedModel, name: str, revision: str | None, overrides: Any) -> PretrainedModel:
        """Only the user's own word lets a base's code run, and not that of a stored file."""
        self.bases_followed += 1
        if self.bases_followed > _MOST_BASES:
            raise SftError(f"{named.name} is among its own bases. Name the model that it was tuned from.")
        with _as_base_of(named):
            base = self.locate(PretrainedModel(name, revision, named.trust_remote_code, config_overrides=overrides))
            base.config  # noqa: B018  A base that is missing fails here, and not later, under its own name alone.
            return base.at(base.commit())


@contextlib.contextmanager
def _as_base_of(named: PretrainedModel) -> Iterator[None]:
    try:
        yield
    except SftError as error:
        if str(error).startswith("Cannot load"):
            raise type(error)(f"{named.name} needs its base, as it was named in training. {error}") from None
        raise


def _why_no_model(named: PretrainedModel) -> str | None:
    """For names that can be neither a folder nor one on the Hub."""
    if named.name.startswith(("http://", "https://")):
        return "it is an address. A server goes in --endpoint of `sft eval`, and a model on the Hub is OWNER/NAME"
    if named.name.endswith(".gguf") and not os.path.isdir(named.path):
        return "GGUF is not read. Name the folder that it was made from, or serve it and give `sft eval` the --endpoint"
    if os.path.isfile(named.path):
        return "it is a file. Name the model's folder"
    if named.path.startswith((".", "/")) and not os.path.isdir(named.path):
        return f"there is no folder {os.path.abspath(named.path)}. Check the path"
    return None


def _remedy(folder: Store) -> str:
    """For a folder that holds no model."""
    if current := read_current(folder):
        return f"It has a deployment's models, of which the current one is {current.model}. Name that"
    if steps := checkpoint_steps(folder):
        return f"Finish its run, or name its checkpoint {folder_of(folder, steps[-1]).root}"
    return "Name a folder that has config.json, adapter_config.json or checkpoint.json"


def _checked_fingerprint(named: PretrainedModel, base: PretrainedModel, expected: str | None) -> str | None:
    fingerprint = base.fingerprint()
    if expected not in (None, fingerprint):
        raise SftError(f"The weights in {base.name} are not those that {named.name} began with. Restore them.")
    return fingerprint


def _run_of(part: Store) -> Store:
    """The `out` that an adapter or a checkpoint lies in. If it was moved, that is its own folder."""
    found = _PART_OF_A_RUN.search(f"{part.root}/")
    return Store(part.root[: found.start()]) if found else part


def _records_of(run: Store) -> dict[str, bytes]:
    """What a run says of its data."""
    return {name: data for name in (RECORD, TRAINED_ROWS, REFERENCE_SCORES) if (data := run.read_if_present(name))}


def _merged(
    named: PretrainedModel, base: PretrainedModel, write: Callable[[Path], None], records: dict[str, bytes], *key: Any
) -> PretrainedModel:
    def fill(folder: Path) -> None:
        progress.report(progress.Event("model", message=f"Merging {named.name} into {base.name}."))
        write(folder)
        for name, data in records.items():
            (folder / name).write_bytes(data)

    if TRAINED_ROWS not in records and RECORD not in records:  # Another tool's adapter may be for a model of ours.
        records = {name: Path(path).read_bytes() for name in (RECORD, TRAINED_ROWS) if (path := base.find_file(name))}
    of_base = base.name, base.revision, base.config.to_json_string()
    copy = LocalCopy(key_of(version("sft-core"), of_base, [*map(checksum, records.values())], key), fill)
    return dataclasses.replace(named, revision=None, local_copy=copy)


def _on_disk(named: PretrainedModel, folder: Store) -> PretrainedModel:
    if remote.is_local(folder.root):
        return named
    files = _model_files(folder)

    def download(copy: Path) -> None:
        progress.report(progress.Event("model", message=f"Downloading {named.name}."))
        for name in files:
            (copy / name).parent.mkdir(exist_ok=True)
            folder.download(name, copy / name)
        if _model_files(folder) != files:
            raise TransientError(f"{named.name} changed while it was being downloaded. Run this again.")

    return dataclasses.replace(named, revision=None, local_copy=LocalCopy(key_of(folder.root, files), download))


def _model_files(folder: Store) -> dict[str, str]:
    """Each with its fingerprint. A run's checkpoints and adapter are no part of its model."""
    names = [*folder.names(), *folder.names(TEMPLATES)]
    skipped = (*_OTHER_FORMATS, ".bin") if any(name.endswith(".safetensors") for name in names) else _OTHER_FORMATS
    return {name: remote.fingerprint(folder.url(name)) for name in names if not name.endswith(skipped)}
