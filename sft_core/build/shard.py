"""Plans the shards of a version, and writes them from the cache."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from sft_core import progress
from sft_core.build.cache import Blob, read_note, read_tokens
from sft_core.hashing import checksum, key_of
from sft_core.rows import Int32
from sft_core.store import remote
from sft_core.store.manifest import Shard
from sft_core.store.shards import block_tokens, serialize
from sft_core.store.storage import Store

SHARD_TOKENS = 16 << 20
ROW = np.dtype([("group", "<u8"), ("line", "<i8"), ("start", "<u4"), ("length", "<i4")])


class Slice(NamedTuple):
    """Some rows of one cached blob."""

    blob: Blob
    file: str
    rows: NDArray[Any]


@dataclass(frozen=True)
class ShardJob:
    out: str
    key: str
    """Names the rows, whichever release of pyarrow writes them."""
    split: str
    source: str
    max_length: int
    slices: list[Slice]


class Written(BaseModel):
    shard: Shard
    fingerprint: str
    seconds: float = 0.0


def plan_shards(out: str, split: str, source: str, max_length: int, slices: Sequence[Slice]) -> Iterator[ShardJob]:
    """Shards prefer to end where a file does, so that adding a file leaves the shards of most others as they are."""
    target = max(SHARD_TOKENS, block_tokens(max_length))
    first, tokens, keys = 0, 0, set()
    for index, piece in enumerate(slices, 1):
        tokens += int(piece.rows["length"].sum())
        if index == len(slices) or tokens >= (target if slices[index].file == piece.file else target // 4):
            rows = [(part.blob.checksum, part.file, checksum(part.rows.tobytes())) for part in slices[first:index]]
            key = key_of(split, source, max_length, rows)
            while key in keys:  # The same rows again, for a weight above 1.
                key = key_of(key)
            keys.add(key)
            yield ShardJob(out, key, split, source, max_length, list(slices[first:index]))
            first, tokens = index, 0


def write_shard(job: ShardJob) -> Written:
    """Write a shard, unless it is there and as it was written."""
    store, note, started = Store(job.out), f"cache/{job.key}.shard", time.perf_counter()
    written = read_note(store, note, Written)
    if written is None or _fingerprint(store, written.shard) != written.fingerprint:
        index = np.concatenate([piece.rows for piece in job.slices])
        runs = (run for piece in job.slices for run in _runs(store, piece))
        origins = pa.array(f"{piece.file}:{line}" for piece in job.slices for line in piece.rows["line"].tolist())
        shard, data = serialize(
            runs,
            index["length"],
            origins,
            index["group"],
            key=job.key,
            split=job.split,
            source=job.source,
            max_length=job.max_length,
        )
        store.write(shard.path, data)
        written = Written(shard=shard, fingerprint=_fingerprint(store, shard))
        store.write(note, written.model_dump_json().encode())
    progress.report(progress.Event("shard", 1))
    return written.model_copy(update={"seconds": time.perf_counter() - started})


def _runs(store: Store, piece: Slice) -> Iterator[Int32]:
    """The tokens of rows that lie side by side. Nearly all rows are kept, so these are few and long."""
    tokens, starts = read_tokens(store, piece.blob), piece.rows["start"].astype(np.int64)
    ends = starts + piece.rows["length"]
    breaks = np.flatnonzero(starts[1:] != ends[:-1])
    for start, end in zip(starts[np.r_[0, breaks + 1]], ends[np.r_[breaks, -1]], strict=True):
        yield tokens[start:end]


def _fingerprint(store: Store, shard: Shard) -> str:
    try:
        return remote.fingerprint(store.url(shard.path))
    except FileNotFoundError:
        return ""
