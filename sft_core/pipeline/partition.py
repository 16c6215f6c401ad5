"""Runs the record stages over partitions, fused so that no batch is stored between them, and caches the rows."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128

from sft_core.data.ledger import Ledger, Loss
from sft_core.data.records import Record
from sft_core.data.schema import FRAME_KEYS, LOSSES, frame_keys
from sft_core.data.words import Words
from sft_core.pipeline.image_cache import SourceWriter, write_stamps
from sft_core.stages.base import KeepWords, RecordStage, RestartPartitionError
from sft_core.stages.images import Images
from sft_core.stages.ingest.files.inputs import Piece
from sft_core.stages.ingest.files.spool import dumps
from sft_core.store.cache import Blob, BlobWriter, CacheEntry, WordsEntry, entry_path, write_json
from sft_core.store.manifest import TimedStage
from sft_core.store.storage import Store

KeepBatch = Callable[[list[Record]], None]


@dataclass(frozen=True)
class Partition:
    key: str | None
    """Of its rows. In a workload, None means that they are cached."""
    words_key: str | None
    """Of its words. None if no stage needs them or, in a workload, if they are cached."""
    piece: Piece
    stages: list[RecordStage]

    @property
    def cache_keys(self) -> list[str]:
        return [key for key in (self.key, self.words_key) if key]


@dataclass(frozen=True)
class Workload:
    """The partitions of one task."""

    out: str
    partitions: list[Partition]

    @property
    def size(self) -> int:
        return sum(partition.piece.size for partition in self.partitions)

    @property
    def work(self) -> int:
        """In bytes of plain text."""
        return sum(partition.piece.size * partition.piece.cost for partition in self.partitions)


class PartitionRun:
    """The record stages over one piece of a file. Iterating gives tables of rows, and may stop at any one."""

    def __init__(
        self,
        stages: Sequence[RecordStage],
        piece: Piece,
        keep_words: KeepBatch | None = None,
        keep_losses: Callable[[list[Loss]], None] | None = None,
        keep_images: KeepBatch | None = None,
    ) -> None:
        """With `keep_losses`, they are handed over after each batch, and are not in the ledger."""
        self._steps: list[_Step] = []
        self._batches: Iterable[Any] = [piece]
        for stage in stages:
            if not isinstance(stage, KeepWords):
                self._batches = step = _Step(stage.for_file(piece.file.url, piece.file.access), self._batches)
                self._steps.append(step)
                if keep_losses and len(self._steps) == 1:
                    self._batches = self._handing_over(step, keep_losses)
                if keep_images and isinstance(stage, Images) and stage.processor:
                    self._batches = _passing_by(self._batches, keep_images)
            elif keep_words:
                self._batches = _passing_by(self._batches, keep_words)

    def __iter__(self) -> Iterator[pa.Table]:
        return iter(self._batches)

    def _handing_over(self, batches: Iterable[Any], keep: Callable[[list[Loss]], None]) -> Iterator[Any]:
        for batch in batches:
            yield batch  # All stages are done with it by the time that they ask for the next.
            keep(self.take_losses())

    def take_losses(self) -> list[Loss]:
        losses = []
        for step in self._steps:
            step.rejected += sum(loss.whole for loss in step.ledger.losses)
            losses += step.ledger.losses
            step.ledger.losses.clear()
        return losses

    @property
    def records_read(self) -> int:
        return self._steps[0].ledger.read

    def ledger(self) -> Ledger:
        """So far, of all stages."""
        total = Ledger()
        for step in self._steps:
            total.add(step.ledger)
        return total

    def stage_table(self) -> list[TimedStage]:
        table = []
        rows_in, earlier_seconds = self.records_read, 0.0
        for step in self._steps:
            seconds = step.seconds - earlier_seconds
            table.append(
                TimedStage(name=step.name, rows_in=rows_in, rows_out=step.rows, rejected=step.rejected, seconds=seconds)
            )
            rows_in, earlier_seconds = step.rows, step.seconds
        return table


class _Step:
    """A stage's batches, counted and timed. The time includes that of the stages before it."""

    def __init__(self, stage: RecordStage, batches: Iterable[Any]) -> None:
        self.name, self.ledger = stage.name, Ledger()
        self.rows, self.rejected, self.seconds = 0, 0, 0.0
        self._batches = stage.run(batches, self.ledger)

    def __iter__(self) -> "_Step":
        return self

    def __next__(self) -> Any:
        started = time.perf_counter()
        try:
            batch = next(self._batches)
        finally:
            self.seconds += time.perf_counter() - started
        self.rows += len(batch)
        return batch


def encode_partitions(workload: Workload) -> None:
    store = Store(workload.out)
    for partition in workload.partitions:
        try:
            _encode(partition, store, [])
        except RestartPartitionError as warning:
            _encode(partition, store, [str(warning)])


def hash_of_output(stages: list[RecordStage], pieces: list[Piece]) -> str:
    """Of all that these stages give and note."""
    state = xxh3_128()
    for piece in pieces:
        run = PartitionRun(stages, piece)
        for batch in run:
            state.update(dumps(batch))
        state.update(dumps(run.ledger()))
    return state.hexdigest()


def _passing_by(batches: Iterable[list[Record]], keep: KeepBatch) -> Iterator[list[Record]]:
    for records in batches:
        keep(records)
        yield records


class _WordWriter:
    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key, self._writer = store, key, BlobWriter(store, key)
        self._batches: list[Blob] = []

    def add(self, records: list[Record]) -> None:
        if records:
            self._batches.append(self._writer.add_table(Words.of(records).to_table(), shrinks=False))

    def finish(self, ledger: Ledger) -> None:
        entry = WordsEntry(batches=self._batches, image_stamps=write_stamps(self._writer, ledger))
        self._writer.flush()
        write_json(self._store, entry_path(self._key), entry)


def _encode(partition: Partition, store: Store, warnings: list[str]) -> None:
    words = _WordWriter(store, partition.words_key) if partition.words_key else None
    keep_words = words.add if words else None
    if partition.key:
        run = _write_rows(partition, keep_words, store, partition.key, warnings)
    else:
        deque(run := PartitionRun(up_to_words(partition.stages), partition.piece, keep_words, lambda _: None), maxlen=0)
        partition.piece.file.check_unchanged()
    if words:
        words.finish(run.ledger())


def up_to_words(stages: list[RecordStage]) -> list[RecordStage]:
    return stages[: stages.index(KeepWords()) + 1]


def _write_rows(
    partition: Partition, keep_words: KeepBatch | None, store: Store, key: str, warnings: list[str]
) -> PartitionRun:
    writer, batches, keys, losses = BlobWriter(store, key), [], [FRAME_KEYS.empty_table()], []

    def keep_losses(found: list[Loss]) -> None:
        if found:
            columns = dict(zip(Loss._fields, zip(*found, strict=True), strict=True))
            losses.append(writer.add_table(pa.table(columns, schema=LOSSES)))

    images = SourceWriter(store, key)
    run = PartitionRun(partition.stages, partition.piece, keep_words, keep_losses, images.add)
    for table in run:
        if len(table):
            batches.append(writer.add_batch(table))
            keys.append(frame_keys(table))
    keep_losses(run.take_losses())
    partition.piece.file.check_unchanged()
    ledger = run.ledger()
    entry = CacheEntry(
        ledger=replace(ledger, warnings=warnings + ledger.warnings, image_stamps={}),
        batches=batches,
        keys=writer.add_table(pa.concat_tables(keys).combine_chunks()),
        losses=losses,
        stages=run.stage_table(),
        image_stamps=write_stamps(writer, ledger),
        image_sources=images.finish(writer),
    )
    writer.flush()
    write_json(store, entry_path(key), entry)
    return run
