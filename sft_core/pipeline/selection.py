"""Runs the frame stages: which records are kept, on which side, and how often."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import polars as pl

from sft_core.data.rows import offsets_of
from sft_core.errors import SftError
from sft_core.pipeline.contents import CachedContents
from sft_core.pipeline.encoded import EncodedPartition
from sft_core.pipeline.executor import Executor
from sft_core.pipeline.plan import IO_THREADS, Plan
from sft_core.stages.frames import Build, CachedWords, FrameStage, Origins, Part, Records, sizes_of
from sft_core.store.cache import key_of_file, read_images, read_table, remove_keys
from sft_core.store.manifest import TimedStage
from sft_core.store.storage import Store
from sft_core.store.tables import Scratch, map_inline

T = TypeVar("T")
DRIVER_RECORDS = 200_000
"""Up to so many, the driver holds the keys and works on them itself, which is quicker than storing any table."""
DRIVER_TOKEN_BYTES = 256 << 20
"""A further limit where words are compared, since the tables then hold those of all records that are alike."""
PART_RECORDS = 100_000
_PART_BYTES = 16 << 20
"""Of tokens. With long records, this keeps the work on their words spread over the workers."""
_REMOVALS_PER_TASK = 64
_OF_RECORDS = ("content_hash_hi", "content_hash_lo", "group", "prompt_hash", "messages_hash", "prefix_hashes", "pin")
_ONLY_OF_RECORDS = [name for name in _OF_RECORDS if name != "group"]


@dataclass(frozen=True)
class Selection:
    by_part: list[list[EncodedPartition]]
    records: Records
    stages: list[TimedStage]
    build: Build

    @property
    def partitions(self) -> list[EncodedPartition]:
        return [partition for own in self.by_part for partition in own]

    def map_parts(self, function: Callable[[Part, list[EncodedPartition]], T]) -> list[T]:
        """Return the function's result for each part and its partitions."""
        tasks = zip(self.records.parts, self.by_part, strict=True)
        return self.records.map_light(lambda task: function(*task), tasks)


@contextlib.contextmanager
def scratch_for(plan: Plan, partitions: list[EncodedPartition], executor: Executor) -> Iterator[Scratch]:
    """Give the frame stages a place for their tables. What a killed build leaves there, `sft gc` removes."""
    store = plan.setup.store
    has_words = any(stage.needs_words for stage in plan.setup.frame_stages)
    has_many_words = has_words and sum(map(_token_bytes, partitions)) > DRIVER_TOKEN_BYTES
    if sum(partition.size for partition in partitions) <= DRIVER_RECORDS and not has_many_words:
        yield Scratch(store.root, None)
        return
    key = uuid.uuid4().hex
    try:
        yield Scratch(store.root, key)
    except BaseException:
        remove_keys(store, {key})  # In the driver, since the workers may be what failed.
        raise
    with contextlib.suppress(SftError):
        names = [name for name in store.list("cache") if key_of_file(name) == key]
        batches = [names[first : first + _REMOVALS_PER_TASK] for first in range(0, len(names), _REMOVALS_PER_TASK)]
        executor.map(store.remove, batches)


def read_keys(plan: Plan, partitions: list[EncodedPartition], scratch: Scratch, executor: Executor) -> Selection:
    """Start with every record that gave a row, once, on the training side."""
    setup, by_part = plan.setup, list(_in_parts(partitions))
    map_light = executor.map if scratch.key else map_inline
    map_heavy = map_light if plan.is_small else executor.map
    parts, seams = zip(*map_light(partial(_read_part, scratch), by_part), strict=True)
    firsts = [partition for partition in partitions if partition.lines_before == 0]
    build = Build(
        CachedContents(setup.store.root, f"tokenizers/{setup.tokenizer.key}/tokenizer.json", partitions, map_heavy),
        Origins(np.array([first.records_before for first in firsts]), [first.file for first in firsts]),
        [source.name for source in setup.sources],
        counts={"seams": sum(seams)},
    )
    return Selection(by_part, Records(list(parts), scratch, map_light, map_heavy), _stages(partitions), build)


def run_frame_stage(stage: FrameStage, before: Selection) -> Selection:
    started = time.perf_counter()
    build = replace(before.build, warnings=list(before.build.warnings))  # A stage that is retried warns once.
    records = stage.run(before.records, build)
    counts = TimedStage(
        name=stage.name,
        rows_in=before.stages[-1].rows_out,
        rows_out=sum(part.rows_out for part in records.parts),
        rejected=before.records.count() - records.count(),
        seconds=time.perf_counter() - started,
    )
    return Selection(before.by_part, records, [*before.stages, counts], build)


def keys_by_partition(part: Part, partitions: list[EncodedPartition]) -> Iterator[pl.DataFrame]:
    """`Part.rows`, cut by partition."""
    rows, first = part.rows(), 0
    for partition in partitions:
        count = sum(batch.rows for batch in partition.entry.batches)
        yield rows.slice(first, count)
        first += count


def _in_parts(partitions: list[EncodedPartition]) -> Iterator[list[EncodedPartition]]:
    own, records, size = list[EncodedPartition](), 0, 0
    for partition in partitions:
        own.append(partition)
        records += partition.size
        size += _token_bytes(partition)
        if records >= PART_RECORDS or size >= _PART_BYTES:
            yield own
            own, records, size = [], 0, 0
    if own:
        yield own


def _token_bytes(partition: EncodedPartition) -> int:
    return sum(batch.tokens.unpacked_size for batch in partition.entry.batches)


def _read_part(scratch: Scratch, partitions: list[EncodedPartition]) -> tuple[Part, int]:
    """The part, and the number of seams in its rows."""
    store = Store(scratch.out)
    with ThreadPoolExecutor(IO_THREADS) as threads:
        keys = list(threads.map(lambda partition: pl.DataFrame(read_table(store, partition.entry.keys)), partitions))
        images = pl.concat(threads.map(partial(_images, store), partitions, keys))
    records, rows = _records_and_rows(partitions, keys)
    words = [
        CachedWords(p.words_key, p.records_before, p.records_before + p.entry.ledger.read)
        for p in partitions
        if p.words_key
    ]
    ids = partitions[0].records_before, partitions[-1].records_before + partitions[-1].entry.ledger.read
    record_keys, row_keys, image_keys = scratch.put([records, rows, images])
    return Part(scratch, *ids, words, record_keys, row_keys, image_keys, **sizes_of(records)), int(rows["seams"].sum())


def _records_and_rows(
    partitions: list[EncodedPartition], of_each: list[pl.DataFrame]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """All partitions in one go, since there may be thousands of small ones."""
    keys = pl.concat(of_each)
    places = pl.DataFrame(
        [(p.records_before, p.lines_before, p.source) for p in partitions],
        {"id": pl.Int64, "line": pl.Int64, "source": pl.UInt32},
        orient="row",
    )
    owner = np.repeat(np.arange(len(partitions), dtype=np.uint32), list(map(len, of_each)))  # [rows]
    ids = places["id"].to_numpy()[owner] + keys["number"].to_numpy()  # [rows]
    first_row = np.flatnonzero(np.diff(ids, prepend=-1))  # [records]
    edges = np.append(first_row, len(keys))  # [records + 1]
    firsts, places = keys if len(first_row) == len(keys) else keys[first_row], places[owner[first_row]]
    records = firsts.select(_OF_RECORDS).with_columns(
        id=pl.Series(ids[first_row]),
        line=firsts["line"] + places["line"],
        source=places["source"],
        rows=pl.Series(np.diff(edges), dtype=pl.UInt32),
        tokens=pl.Series(np.diff(offsets_of((keys["length"] + keys["rejected_length"]).to_numpy())[edges])),
        trained=pl.Series(
            np.diff(offsets_of((keys["trained"] + keys["rejected_trained"]).to_numpy())[edges]), dtype=pl.UInt32
        ),
        val=False,
        copies=pl.lit(1, pl.UInt32),
    )
    return records.rechunk(), keys.drop("number", *_ONLY_OF_RECORDS).with_columns(id=pl.Series(ids)).rechunk()


def _images(store: Store, partition: EncodedPartition, keys: pl.DataFrame) -> pl.DataFrame:
    if not (images := read_images(store, partition.entry)):
        return pl.DataFrame(schema={"id": pl.Int64, "image": pl.UInt64})
    numbers = np.repeat(keys["number"].to_numpy().astype(np.int64), np.diff(images.offsets))
    return pl.DataFrame({"id": numbers + partition.records_before, "image": images.values[:, 0]})


def _stages(partitions: list[EncodedPartition]) -> list[TimedStage]:
    """The record stages, summed over the partitions, with the time that this build spent in them."""
    totals = [TimedStage(name=stage.name) for stage in partitions[0].entry.stages]
    for partition in partitions:
        for total, stage in zip(totals, partition.entry.stages, strict=True):
            total.rows_in += stage.rows_in
            total.rows_out += stage.rows_out
            total.rejected += stage.rejected
            if partition.is_fresh:
                total.seconds += stage.seconds
    return totals
