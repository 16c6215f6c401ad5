"""`trained_rows.parquet`: the rows that a model was trained on, so that no evaluation scores it on them.

It lies beside the model, since the dataset may be split again, moved or collected. A row is known by the hash of its
tokens, and by that of its group in its source, which outlasts a change of the template, the length or the answer.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from sft_core.errors import SftError
from sft_core.store.checked_parquet import parse_table, serialize_table
from sft_core.store.manifest import Manifest, read_manifest
from sft_core.store.row_hashes import NONE, Hashes, hash_groups, read_hashes
from sft_core.store.shards import read_column
from sft_core.store.storage import Store
from sft_core.train.model.load import PretrainedModel
from sft_core.train.record import RECORD, TRAINED_ROWS

_FORMAT = 1
Warn = Callable[[str], None]


def write_trained_rows(out: Store, dataset: Store, manifest: Manifest, base: PretrainedModel, warn: Warn) -> None:
    """The version's training rows, and those that the base has had."""
    if present := out.read_if_present(TRAINED_ROWS):
        _parse(present, out.url(TRAINED_ROWS), "Use a new --out, or move that away.")
    hashes = np.union1d(_of_version(dataset, manifest), read_trained_rows(base, dataset, warn))
    out.write(TRAINED_ROWS, serialize_table(pa.table({"hash": hashes}), _FORMAT))


def read_trained_rows(model: PretrainedModel, dataset: Store, warn: Warn) -> Hashes:
    """Empty for a model that we did not tune. `dataset` is where else to look for the version that it was tuned on."""
    if path := model.find_file(TRAINED_ROWS):
        remedy = "Copy it again, or remove it to score on rows that may have been trained."
        return _parse(Path(path).read_bytes(), f"{model.name}/{TRAINED_ROWS}", remedy)
    if not (origin := _origin(model)):
        return NONE
    version, url = origin
    for place in (dataset.root, url or dataset.root):
        with contextlib.suppress(SftError):
            return _of_version(Store(place), read_manifest(Store(place), version))
    warn(
        f"Warning: {model.name} has no {TRAINED_ROWS}, and version {version}, which it was tuned on, is gone. "
        "So rows that it was trained on cannot be left out of its scores."
    )
    return NONE


def _origin(model: PretrainedModel) -> tuple[str, str | None] | None:
    """The version and the dataset in a model's record, which is all that earlier releases stored."""
    with contextlib.suppress(ValueError, KeyError, TypeError):  # Another tool's file may have that name.
        if path := model.find_file(RECORD):
            record = orjson.loads(Path(path).read_bytes())
            return record["dataset_version"], record.get("dataset")
    return None


def _of_version(dataset: Store, manifest: Manifest) -> Hashes:
    found = [NONE]
    for shard in (shard for shard in manifest.shards if shard.split == "train"):
        groups = hash_groups(shard.source, read_column(dataset, shard, "group"))
        found.append(np.union1d(read_hashes(dataset, shard), groups))
    return np.unique(np.concatenate(found))


def _parse(data: bytes, url: str, remedy: str) -> Hashes:
    table = parse_table(pa.BufferReader(data), url, _FORMAT, remedy, ["hash"])
    return np.asarray(table["hash"], np.uint64)
