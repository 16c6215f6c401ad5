"""The ledger of a build: workers write the lines of each part, and the driver joins them and keeps only a tally."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import polars as pl

from sft_core.pipeline.encoded import EncodedPartition
from sft_core.pipeline.selection import Selection
from sft_core.stages.frames import Part
from sft_core.store import remote
from sft_core.store.cache import read_table
from sft_core.store.ledgers import problem_of
from sft_core.store.manifest import File
from sft_core.store.outputs import describe_file
from sft_core.store.storage import Store
from sft_core.store.tables import Stored

EXAMPLES = 2
_BATCH_LINES = 50_000


class LossKind(NamedTuple):
    source: int
    file: str
    reason: str
    whole: bool


@dataclass
class Tally:
    counts: Counter[LossKind] = field(default_factory=Counter)
    """In the order in which they first occur."""
    examples: dict[LossKind, dict[str, str]] = field(default_factory=dict)
    """The first few details of each kind, with their origins."""
    shares: dict[LossKind, float] = field(default_factory=dict)
    """How many records each kind amounts to. A record that lost half of its answers is half a one."""

    def __len__(self) -> int:
        return self.counts.total()

    def add(self, kind: LossKind, count: int, share: float, examples: Iterable[tuple[str, str]]) -> None:
        """Count later losses of one kind. An example is a detail and its origin."""
        self.counts[kind] += count
        self.shares[kind] = self.shares.get(kind, 0.0) + share
        own = self.examples.setdefault(kind, {})
        for detail, origin in examples:
            if len(own) < EXAMPLES:
                own.setdefault(detail, origin)

    def where(self, holds: Callable[[LossKind], bool]) -> "Tally":
        counts = Counter({kind: count for kind, count in self.counts.items() if holds(kind)})
        return Tally(counts, self.examples, self.shares)

    @property
    def records_lost(self) -> float:
        return round(sum(self.shares[kind] for kind in self.counts), 6)

    def by_reason(self) -> Counter[str]:
        reasons: Counter[str] = Counter()
        for kind, count in self.counts.items():
            reasons[kind.reason] += count
        return reasons

    def examples_of(self, reason: str) -> list[tuple[str, str]]:
        """Details with their origins."""
        found: dict[str, str] = {}
        for kind in self.counts:
            for detail, origin in self.examples[kind].items() if kind.reason == reason else ():
                found.setdefault(detail, origin)
        return list(found.items())[:EXAMPLES]


def write_ledger(selection: Selection, path: Path) -> Tally:
    """Write every loss in input order. What was dropped from a record that was rejected later is left out."""
    tally = Tally()
    with path.open("wb") as file:

        def write(lines: bytes) -> None:
            remote.attempt(str(path), lambda *_: file.write(lines))

        for own, batches in selection.map_parts(_lines_of_part):
            for kind, count in own.counts.items():
                tally.add(kind, count, own.shares[kind], own.examples[kind].items())
            for batch in batches:
                write(selection.records.scratch.get(batch).item())
    return tally


def store_ledger(store: Store, path: Path) -> File:
    file = describe_file("", path)
    file.path = f"rejects/{file.sha256[:32]}.jsonl"
    if problem_of(store, file):
        store.upload(file.path, path)
    return file


def _lines_of_part(part: Part, partitions: list[EncodedPartition]) -> tuple[Tally, list[Stored]]:
    """Its tally, and its lines of JSON in batches."""
    tally, batches = Tally(), list[Stored]()
    if not part.losses and not any(partition.entry.losses for partition in partitions):
        return tally, batches
    is_kept = pl.col("id").is_in(part.records()["id"].implode())
    for losses in _in_batches(_in_order(part, partitions)):
        losses = losses if losses["whole"].all() else losses.filter(pl.col("whole") | is_kept)
        losses = losses.with_columns(origin=pl.format("{}:{}", "file", "line"))
        lines = losses.select("origin", "reason", "detail").write_ndjson().encode()
        batches += part.scratch.put([pl.DataFrame({"lines": [lines]})])
        for key, own in losses.group_by(LossKind._fields, maintain_order=True):
            examples = own.unique("detail", keep="first", maintain_order=True)["detail", "origin"].head(EXAMPLES)
            tally.add(LossKind(*key), len(own), float(own["share"].sum()), examples.rows())
    return tally, batches


def _in_batches(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    waiting = list[pl.DataFrame]()
    for frame in frames:
        waiting.append(frame)
        if sum(map(len, waiting)) >= _BATCH_LINES:
            yield pl.concat(waiting)
            waiting = []
    if waiting:
        yield pl.concat(waiting)


def _in_order(part: Part, partitions: list[EncodedPartition]) -> Iterator[pl.DataFrame]:
    """The losses of the record stages, which are cached, merged with those of the frame stages."""
    store, later = Store(part.scratch.out), part.rejected().sort("id").with_columns(whole=True, share=1.0)
    for partition in partitions:
        place = {"source": pl.lit(partition.source, pl.UInt32), "file": pl.lit(partition.file)}
        for blob in partition.entry.losses:
            losses = pl.DataFrame(read_table(store, blob)).with_columns(
                id=pl.col("number").cast(pl.Int64) + partition.records_before,
                line=pl.col("line") + partition.lines_before,
            )
            due = later["id"].search_sorted(int(losses["id"].to_numpy().max()), "right")
            yield pl.concat([losses[later.columns], later[:due]]).sort("id", maintain_order=True).with_columns(**place)
            later = later[due:]
        if due := later["id"].search_sorted(partition.records_before + partition.entry.ledger.read, "left"):
            yield later[:due].with_columns(**place)
            later = later[due:]
