"""A model's scores of rows, as plain Parquet beside the dataset. docs/format.md has the columns.

A score is known by the hash of its row, in the folder of its model's fingerprint. It is filed under the block that has
the row, so that a reader of one block needs only that block's files. A file never changes, and its name holds its
checksum, so any number of runs may add files at once.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sft_core import progress
from sft_core.data.examples import Per, Ragged
from sft_core.data.hashing import KEY_PATTERN, checksum
from sft_core.data.rows import Int32, Int64, offsets_of
from sft_core.data.schema import from_arrow, to_arrow
from sft_core.errors import DamagedError, SftError, TransientError
from sft_core.store import remote
from sft_core.store.checked_parquet import parse_table, serialize_table
from sft_core.store.manifest import Block
from sft_core.store.row_hashes import Hashes
from sft_core.store.storage import Store

FOLDER = "scores"
_NAME = re.compile(rf"{FOLDER}/({KEY_PATTERN})/([0-9a-f]{{16}})-top(\d+)-([0-9a-f]{{16}})\.parquet")
_FORMAT = 1
_REMEDY = "Run this again, and their rows are scored anew."
_LOWEST = float(np.finfo(np.float16).min)


class Top(NamedTuple):
    """The k likeliest tokens in the place of each target, from the likeliest down."""

    ids: Int32
    """[targets, k]"""
    log_probs: NDArray[np.floating]
    """[targets, k + 1]. The last is that of all other tokens together."""

    def narrowed(self, k: int) -> "Top":
        rest = np.logaddexp.reduce(self.log_probs[:, k:].astype(np.float32), axis=1)
        return Top(self.ids[:, :k], np.column_stack([self.log_probs[:, :k], rest]))


def score_table(hashes: Hashes, tokens: Int64, losses: NDArray[np.float64], top: Top | None = None) -> pa.Table:
    """`tokens` counts each row's targets, and its loss is their mean."""
    columns = {"hash": hashes, "tokens": tokens.astype(np.int32), "loss": losses}
    if top:
        log_probs = np.maximum(top.log_probs, _LOWEST).astype(np.float16)
        lists = {"top_ids": top.ids, "top_log_probs": log_probs[:, :-1], "rest_log_prob": log_probs[:, -1]}
        columns |= {name: to_arrow(Ragged(values, offsets_of(tokens)), Per.TARGET) for name, values in lists.items()}
    return pa.table(columns)


def top_of(table: pa.Table) -> Top:
    ids, log_probs, rest = (from_arrow(table[name]).values for name in ("top_ids", "top_log_probs", "rest_log_prob"))
    return Top(ids, np.column_stack([log_probs, rest]))


def log_probs_of(table: pa.Table) -> NDArray[np.float64]:
    """[rows]: the sum over each one's targets."""
    return np.asarray(-table["loss"].to_numpy() * table["tokens"].to_numpy())


def serialize(table: pa.Table) -> bytes:
    return serialize_table(table, _FORMAT)


def parse(file: object, url: str, remedy: str, columns: list[str] | None = None) -> pa.Table:
    return parse_table(file, url, _FORMAT, remedy, columns)


class ScoreFile(NamedTuple):
    store: Store
    name: str
    size: int
    model: str
    block: str
    """The checksum of the block."""
    top_k: int
    checksum: str

    @classmethod
    def all_in(cls, store: Store, model: str = "") -> Iterator["ScoreFile"]:
        for name, entry in sorted(store.list(f"{FOLDER}/{model}".rstrip("/")).items()):
            if match := _NAME.fullmatch(name):
                yield cls(store, name, entry.size, match[1], match[2], int(match[3]), match[4])

    @property
    def url(self) -> str:
        return self.store.url(self.name)

    def is_whole(self) -> bool:
        return checksum(self.store.read_if_present(self.name) or b"") == self.checksum

    def read(self, top_k: int) -> pa.Table:
        """With only so many of the likeliest tokens."""
        data = self.store.read_if_present(self.name) or b""
        if checksum(data) != self.checksum:
            raise DamagedError(f"The scores in {self.url} are missing or damaged. {_REMEDY}")
        columns = None if top_k else ["hash", "tokens", "loss"]
        table = parse(pa.BufferReader(data), self.url, _REMEDY, columns)
        if top_k in (0, self.top_k):
            return table
        hashes, tokens, losses = (table[name].to_numpy() for name in ("hash", "tokens", "loss"))
        return score_table(hashes, tokens, losses, top_of(table).narrowed(top_k))

    def hashes(self) -> Hashes:
        """This fetches no other column. A damaged file has none."""
        try:
            file = remote.RangeFile(self.url, self.size)
            return np.asarray(parse(file, self.url, _REMEDY, ["hash"])["hash"])
        except DamagedError:
            return np.zeros(0, np.uint64)


class ScoreStore:
    """One model's scores that have at least `top_k` tokens a target. New ones go to the first store that takes them."""

    def __init__(self, stores: Sequence[Store], model: str, top_k: int) -> None:
        self._writable, self.model, self.top_k = list(stores), model, top_k
        self._files: dict[str, list[ScoreFile]] = defaultdict(list)
        for file in (file for store in stores for file in ScoreFile.all_in(store, model) if file.top_k >= top_k):
            self._files[file.block].append(file)

    def files(self, block: Block | None = None) -> list[ScoreFile]:
        """Those of one block, or of all. Where two have a row, the first counts."""
        found = self._files[block.checksum] if block else [file for files in self._files.values() for file in files]
        return sorted(found, key=lambda file: (file.top_k, file.name))

    def read(self, block: Block, hashes: Hashes) -> tuple[NDArray[np.bool_], pa.Table]:
        """Which of these rows of a block have scores, and those scores in the same order."""
        tables = [file.read(self.top_k) for file in self.files(block)]
        table = pa.concat_tables(tables) if tables else self._empty()
        places = pc.index_in(hashes, table["hash"].combine_chunks())
        return places.is_valid().to_numpy(zero_copy_only=False), table.take(places.drop_null())

    def add(self, block: Block, table: pa.Table) -> ScoreFile:
        data = serialize(table)
        name = f"{FOLDER}/{self.model}/{block.checksum}-top{self.top_k}-{checksum(data)}.parquet"
        file = ScoreFile(
            self._write(name, data), name, len(data), self.model, block.checksum, self.top_k, checksum(data)
        )
        self._files[block.checksum].append(file)
        return file

    def discard(self, file: ScoreFile) -> None:
        """For a damaged one. It stays in a store that is read-only, but is not used."""
        progress.report(progress.Event("score", message=f"{file.url} is damaged, so its rows are scored again."))
        self._files[file.block].remove(file)
        with contextlib.suppress(SftError):
            file.store.remove([file.name])

    def _write(self, name: str, data: bytes) -> Store:
        while True:
            store, *others = self._writable
            try:
                store.write(name, data)
                return store
            except SftError as error:
                if isinstance(error, TransientError) or not others:
                    raise
            self._writable = others
            message = f"{store.root} cannot be written, so the scores go to {others[0].url(FOLDER)}."
            progress.report(progress.Event("score", message=message))

    def _empty(self) -> pa.Table:
        top = Top(np.zeros((0, self.top_k), np.int32), np.zeros((0, self.top_k + 1))) if self.top_k else None
        return score_table(np.zeros(0, np.uint64), np.zeros(0, np.int64), np.zeros(0), top)
