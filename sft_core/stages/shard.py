"""The last step of a dataset: plans the shards of a version, and writes them from the cache."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sft_core import progress
from sft_core.data.hashing import key_of
from sft_core.data.images import NO_IMAGES, ImageValues
from sft_core.data.rows import Int32
from sft_core.data.schema import examples_of, with_examples, with_optional_columns, with_origin
from sft_core.data.targets import with_context
from sft_core.store import remote
from sft_core.store.cache import CachedBatch, read_batch, read_json, write_json
from sft_core.store.manifest import Shard, SplitCounts
from sft_core.store.row_hashes import hash_rows, write_hashes
from sft_core.store.shards import ShardNote, block_tokens, serialize
from sft_core.store.storage import Store

SHARD_TOKENS = 16 << 20
_FEW_RUNS = 32


class Slice(NamedTuple):
    """The chosen rows of one cached batch."""

    batch: CachedBatch
    file: str
    lines_before: int
    bitmap: bytes
    """A bit for each row of the batch, set if it is chosen."""
    lengths: Int32
    """Of both sides, for pairs."""
    counts: SplitCounts
    longest_row: int
    has_weights: bool
    key: tuple[str, ...]
    """Names their content."""
    context: Int32 | None
    """[rows]: how many of its first trained tokens each has as context instead. None if no row has any."""
    images: ImageValues = NO_IMAGES
    """Those of the rows, end to end. For a shard, they say where each is stored."""


@dataclass(frozen=True)
class ShardJob:
    out: str
    key: str
    """Names the rows, whichever release of pyarrow writes them."""
    split: str
    source: str
    max_length: int
    slices: list[Slice]
    optional_columns: Sequence[str]
    """Those of the whole version, so that all its shards have the same."""
    rebuild: bool = False


class Written(NamedTuple):
    shard: Shard
    seconds: float


def plan_shards(
    out: str, split: str, source: str, max_length: int, slices: Sequence[Slice], optional_columns: Sequence[str]
) -> Iterator[ShardJob]:
    """Shards prefer to end where a file does, so that adding a file leaves the shards of most others as they are."""
    target = max(SHARD_TOKENS, block_tokens(max_length))
    first, tokens, keys = 0, 0, set()
    for index, piece in enumerate(slices, 1):
        tokens += piece.counts.tokens
        if index == len(slices) or tokens >= (target if slices[index].file == piece.file else target // 4):
            key = key_of(split, source, max_length, [part.key for part in slices[first:index]], *optional_columns)
            while key in keys:  # The same rows again, for a weight above 1.
                key = key_of(key)
            keys.add(key)
            yield ShardJob(out, key, split, source, max_length, list(slices[first:index]), optional_columns)
            first, tokens = index, 0


def write_shard(job: ShardJob) -> Written:
    """Write a shard, unless it is there and as it was written."""
    store, path, started = Store(job.out), f"cache/{job.key}.shard", time.perf_counter()
    note = None if job.rebuild else read_json(store, path, ShardNote)
    if note is None or not remote.has_fingerprint(store.url(note.shard.path), note.fingerprint):
        hashes = []

        def tables() -> Iterator[pa.Table]:
            for table in (
                table for piece in job.slices for table in _with_stored_images(read_slice(store, piece), piece.images)
            ):
                hashes.append(hash_rows(examples_of(table)))
                yield with_optional_columns(table, job.optional_columns)

        lengths = np.concatenate([piece.lengths for piece in job.slices])
        shard, data = serialize(
            tables(), lengths, key=job.key, split=job.split, source=job.source, max_length=job.max_length
        )
        store.write(shard.path, data)
        write_hashes(store, shard, np.concatenate(hashes))
        note = ShardNote(shard=shard, fingerprint=remote.fingerprint(store.url(shard.path)))
        write_json(store, path, note)
    progress.report(progress.Event("shard", 1))
    return Written(note.shard, time.perf_counter() - started)


def read_slice(store: Store, piece: Slice) -> Iterator[pa.Table]:
    """Its rows, with their origins. Nearly all rows are kept, and a few long runs of them need no copy."""
    rows = np.flatnonzero(np.unpackbits(np.frombuffer(piece.bitmap, np.uint8))).astype(np.int32)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    is_sparse = len(runs) > _FEW_RUNS or len(rows) < piece.batch.rows / 2  # A view would keep all in memory.
    if is_sparse or piece.context is not None:
        table = with_origin(read_batch(store, piece.batch, rows), piece.file, piece.lines_before)
        yield table if piece.context is None else with_examples(table, with_context(examples_of(table), piece.context))
    else:
        table = with_origin(read_batch(store, piece.batch), piece.file, piece.lines_before)
        yield from (table.slice(int(run[0]), len(run)) for run in runs)


def _with_stored_images(tables: Iterator[pa.Table], images: ImageValues) -> Iterator[pa.Table]:
    for table in tables:
        if len(images):
            examples = examples_of(table)
            own, images = np.split(images, [len(examples.images.values)])
            table = with_examples(table, examples.with_columns(images=own))
        yield table
