"""Frame stages, which decide on records by their keys, and the tasks that they are made of.

The records lie in parts, each a run of partitions. A stage works on every part by itself. To compare records, it
shuffles their keys into hash buckets, decides in each bucket, and sends the decisions back to the parts. A function
that it passes runs in a worker, so it must not refer to the `Records` or the `Build`.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.data.rows import Int64
from sft_core.data.words import Words
from sft_core.stages.base import Stage
from sft_core.store.cache import WordsEntry, read_entry, read_table
from sft_core.store.manifest import CheckCounts
from sft_core.store.storage import Store
from sft_core.store.tables import Map, Output, Route, Scratch, Stored, Table, by_hash, by_id

T = TypeVar("T")
BUCKET_ROWS = 500_000
_MOST_BUCKETS = 1024
"""The driver holds a place for each pair of a part and a bucket. Past this, buckets grow instead."""
_DECIDED = ("pin", "val", "copies")
_REJECTED = {"id": pl.Int64, "line": pl.Int64, "reason": pl.String, "detail": pl.String}


class CachedWords(NamedTuple):
    """Where a partition's words are."""

    key: str
    first_id: int
    end_id: int


@dataclass(frozen=True)
class Part:
    """The records of some consecutive partitions. Its methods read them, and are for use in a task."""

    scratch: Scratch
    first_id: int
    end_id: int
    cached_words: list[CachedWords]
    record_keys: Stored
    row_keys: Stored
    image_keys: Stored
    kept: Counter[int]
    """How many records of each source."""
    rows_out: int
    """How many rows those give, with their copies."""
    decided: tuple[Stored, Stored] | None = None
    """A bitmap of the records that are kept, and their columns that stages change."""
    losses: tuple[Stored, ...] = ()

    def records(self) -> pl.DataFrame:
        """Those that no stage has rejected so far, in input order, with these columns:

        id                    its place among all records that were read
        source                the index of its source
        line                  its line, which `Build.origins` joins to its file
        content_hash_hi, _lo  the hash of its content
        group, prompt_hash    the hashes of its group, and of its user turns
        messages_hash         the hash of its messages
        prefix_hashes         those of the shorter chats that open it
        rows, tokens          its size, with both sides of a pair, of which `trained` tokens are trained
        pin                   the `Pin` that it came with, and after the split the one that holds
        val                   whether it is on the validation side
        copies                how often it is written
        """
        records = self.scratch.get(self.record_keys)
        if self.decided is None:
            return records
        is_kept, decided = map(self.scratch.get, self.decided)
        return records.filter(is_kept.to_series()).with_columns(decided)

    def rows(self) -> pl.DataFrame:
        """For each row, kept or not: the `id` of its record, its `targets`, its `question` and `answer`, and sizes."""
        return self.scratch.get(self.row_keys)

    def images(self) -> pl.DataFrame:
        """For each image of a row, the `id` of its record and half the hash of the `image`."""
        return self.scratch.get(self.image_keys)

    def rejected(self) -> pl.DataFrame:
        """The `id`, `line`, `reason` and `detail` of the records that frame stages have rejected."""
        return self.scratch.read([pl.DataFrame(schema=_REJECTED), *self.losses])

    def words(self, ids: pl.Series) -> Iterator[Words]:
        """The words of those of these records that lie in this part, a batch at a time and in order."""
        store, wanted = Store(self.scratch.out), ids.sort().to_numpy()
        for key, first_id, end_id in self.cached_words:
            own = wanted[slice(*np.searchsorted(wanted, [first_id, end_id]))]
            for blob in read_entry(store, key, WordsEntry).batches if len(own) else ():
                words = Words.from_table(read_table(store, blob), first_id)
                if (chosen := own.take(np.searchsorted(own, words.ids), mode="clip") == words.ids).any():
                    yield words.of_records(chosen)


@dataclass(frozen=True)
class Records:
    """All records of a build, as the driver holds them.

    A function gets a `Part`, and then that part's slot of each table that is passed with it. One that reads words is
    `heavy`, and so runs in the workers even where the keys are few enough for the driver.
    """

    parts: list[Part]
    scratch: Scratch
    map_light: Map
    map_heavy: Map

    def count(self, source: int | None = None) -> int:
        """How many are kept so far, of one source or of all."""
        return sum(part.kept.total() if source is None else part.kept[source] for part in self.parts)

    def map(self, function: Callable[..., T], *tables: Table, heavy: bool = False) -> list[T]:
        """Return the function's result for each part. It should be small."""
        tasks = [(part, [table.slots[slot] for table in tables]) for slot, part in enumerate(self.parts)]
        return (self.map_heavy if heavy else self.map_light)(partial(_on_part, function), tasks)

    def collect(self, function: Callable[..., pl.DataFrame], *tables: Table, heavy: bool = False) -> pl.DataFrame:
        """Join the small frames that the function gives, in the driver."""
        return pl.concat(self.map(function, *tables, heavy=heavy), rechunk=True)

    def table(self, function: Callable[..., pl.DataFrame], *tables: Table, heavy: bool = False) -> Table:
        """Store the frames that the function gives, as a table by part. They have an `id`."""
        outputs = self.map(partial(_stored, self.scratch, self.to_parts, function), *tables, heavy=heavy)
        return Table.of(outputs, len(self.parts))

    def buckets_for(self, rows: float) -> int:
        """How many buckets suit a shuffle of about so many rows."""
        return math.ceil(rows / BUCKET_ROWS) if self.scratch.key else 1

    def shuffle(
        self, function: Callable[..., pl.DataFrame], *tables: Table, on: str, buckets: int, heavy: bool = False
    ) -> "Buckets":
        """Store the frames that the function gives, so that rows with an equal value of `on` lie in one bucket."""
        count = max(1, min(buckets, _MOST_BUCKETS))
        outputs = self.map(partial(_stored, self.scratch, by_hash(on, count), function), *tables, heavy=heavy)
        return Buckets(self, Table.of(outputs, count))

    def scatter(self, frame: pl.DataFrame) -> Table:
        """Make a table by part of a frame in the driver, by its `id`."""
        return Table.of([self.scratch.cut(frame, self.to_parts)], len(self.parts))

    def broadcast(self, frame: pl.DataFrame) -> Table:
        """Make a table that gives the whole frame to every part."""
        return Table([self.scratch.put([frame])] * len(self.parts), len(frame))

    def update(self, function: Callable[..., pl.DataFrame], *tables: Table) -> "Records":
        """Apply decisions. The function gets `Part.records()` in place of the part, and returns the same records in
        the same order, with other values of `pin`, `val` or `copies`, or with some marked by `reject`."""
        changes = self.map(partial(_changes, function), *tables)
        return replace(self, parts=[replace(part, **own) for part, own in zip(self.parts, changes, strict=True)])

    @property
    def to_parts(self) -> Route:
        return by_id(np.array([part.first_id for part in self.parts]))


@dataclass(frozen=True)
class Buckets:
    """A shuffled table. A function gets the frame of one bucket, whose rows are in the order of the parts."""

    records: Records
    table: Table

    def collect(self, function: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.DataFrame:
        """Join the small frames that the function gives, in the driver."""
        return pl.concat(self.records.map_light(partial(_on_bucket, self.records.scratch, function), self.table.slots))

    def decide(self, function: Callable[[pl.DataFrame], pl.DataFrame], heavy: bool = False) -> Table:
        """Send each row that the function gives to the part that has its `id`. They arrive in no order."""
        records = self.records
        task = partial(_on_bucket, records.scratch, partial(_stored, records.scratch, records.to_parts, function))
        outputs = (records.map_heavy if heavy else records.map_light)(task, self.table.slots)
        return Table.of(outputs, len(records.parts))


def _on_part(function: Callable[..., T], task: tuple[Part, list[list[Stored]]]) -> T:
    part, slots = task
    return function(part, *map(part.scratch.read, slots))


def _on_bucket(scratch: Scratch, function: Callable[[pl.DataFrame], T], slot: Sequence[Stored]) -> T:
    return function(scratch.read(slot))


def _stored(scratch: Scratch, route: Route, function: Callable[..., pl.DataFrame], *arguments: object) -> Output:
    return scratch.cut(function(*arguments), route)


def _changes(function: Callable[..., pl.DataFrame], part: Part, *frames: pl.DataFrame) -> dict[str, Any]:
    """The fields of the part that a stage's decisions change."""
    records, losses = function(part.records(), *frames), []
    flags = part.scratch.get(part.decided[0]).to_series().to_numpy().copy() if part.decided else np.ones(len(records))
    is_kept = flags.astype(bool)
    if "reason" in records.columns and not (stays := records["reason"].is_null()).all():
        is_kept[np.flatnonzero(is_kept)] = stays.to_numpy()
        records, losses = records.filter(stays), [records.filter(~stays).select(*_REJECTED)]
    bitmap, decided, *stored = part.scratch.put([pl.DataFrame({"kept": is_kept}), records.select(_DECIDED), *losses])
    return {"decided": (bitmap, decided), "losses": (*part.losses, *stored), **sizes_of(records)}


def sizes_of(records: pl.DataFrame) -> dict[str, Any]:
    """The `kept` and `rows_out` of a part with these records."""
    rows = records.select((pl.col("rows").cast(pl.Int64) * pl.col("copies")).sum()).item()
    return {"kept": Counter(dict(records["source"].value_counts().rows())), "rows_out": rows}


class Contents(Protocol):
    """The cached rows of a build. The work on them is done in workers."""

    def texts(self, ids: list[int]) -> list[str]:
        """To show. Each is a record's longest row."""

    def with_rows(self, ids_hashes: list[int]) -> list[tuple[int, int]]:
        """Each record that has a row whose tokens have one of these hashes, with that hash."""


@dataclass(frozen=True)
class Origins:
    """Names the file and line of records. It can go to a task."""

    first_ids: Int64
    files: list[str]

    def __call__(self, ids: pl.Series, lines: pl.Series) -> pl.Series:
        files = pl.Series(self.files).gather(np.searchsorted(self.first_ids, ids.to_numpy(), "right") - 1)
        return files + ":" + lines.cast(pl.String)


@dataclass
class Build:
    """What frame stages have of a build besides its records, and what they tell its summary."""

    contents: Contents
    origins: Origins
    source_names: list[str]
    trained_targets: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Those that validation rows have as context only."""
    warnings: list[str] = field(default_factory=list)
    counts: dict[str, Any] = field(default_factory=dict)
    """Fields of `Counts`."""
    source_counts: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Fields of `SourceCounts`, by the index of the source."""
    checks: dict[int, dict[str, CheckCounts]] = field(default_factory=dict)
    """What the data checks that compare records found, by the index of the source."""
    after_split: Records | None = None
    """The records before any was removed for its content, from which boilerplate is learned."""


class FrameStage(Stage):
    """Decides on records by their keys. A field that a source can set has a list, with an item a source."""

    @property
    def needs_words(self) -> bool:
        """Whether it will read `Part.words`."""
        return False

    @abstractmethod
    def run(self, records: Records, build: Build) -> Records:
        """Return the records as they are, or the result of their `update`. It must not depend on the parts."""


def reject(records: pl.DataFrame, where: pl.Expr, reason: str, detail: pl.Expr) -> pl.DataFrame:
    """How a frame stage rejects records. Where it calls this twice, a record keeps its first reason."""
    if "reason" not in records.columns:
        records = records.with_columns(reason=pl.lit(None, pl.String), detail=pl.lit(None, pl.String))
    return records.with_columns(
        reason=pl.col("reason").fill_null(pl.when(where).then(pl.lit(reason))),
        detail=pl.col("detail").fill_null(pl.when(where).then(detail)),
    )


def reject_each(records: pl.DataFrame, ids: pl.Series, reason: str, details: pl.Series) -> pl.DataFrame:
    detail = pl.col("id").replace_strict(ids, details, default=None, return_dtype=pl.String)
    return reject(records, detail.is_not_null(), reason, detail) if len(ids) else records


def among(column: str, values: pl.Series) -> pl.Expr:
    return pl.col(column).is_in(values.implode())
