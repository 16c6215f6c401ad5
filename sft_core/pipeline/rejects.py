"""Writes the ledger of a build, a batch at a time, and keeps only a tally of it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import polars as pl

from sft_core.pipeline.selection import Selection
from sft_core.store import remote
from sft_core.store.cache import read_table
from sft_core.store.ledgers import problem_of
from sft_core.store.manifest import File
from sft_core.store.outputs import describe_file
from sft_core.store.storage import Store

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


def write_ledger(store: Store, selection: Selection, path: Path) -> Tally:
    """Every loss in input order. Parts of a record that was rejected later are left out."""
    tally, is_kept = Tally(), pl.col("id").is_in(selection.records["id"].implode())

    def write(losses: pl.DataFrame) -> None:
        losses = losses if losses["whole"].all() else losses.filter(pl.col("whole") | is_kept)
        losses = losses.with_columns(origin=pl.format("{}:{}", "file", "line"))
        lines = losses.select("origin", "reason", "detail").write_ndjson().encode()
        remote.attempt(str(path), lambda *_: file.write(lines))
        for key, own in losses.group_by(LossKind._fields, maintain_order=True):
            kind = LossKind(*key)
            tally.counts[kind] += len(own)
            tally.shares[kind] = tally.shares.get(kind, 0.0) + float(own["share"].sum())
            examples = tally.examples.setdefault(kind, {})
            for detail, origin in own.unique("detail", keep="first", maintain_order=True)["detail", "origin"][
                :EXAMPLES
            ].rows():
                if len(examples) < EXAMPLES:
                    examples.setdefault(detail, origin)

    with path.open("wb") as file:
        for losses in _in_order(store, selection):
            for batch in losses.iter_slices(_BATCH_LINES):
                write(batch)
    return tally


def store_ledger(store: Store, path: Path) -> File:
    file = describe_file("", path)
    file.path = f"rejects/{file.sha256[:32]}.jsonl"
    if problem_of(store, file):
        store.upload(file.path, path)
    return file


def _in_order(store: Store, selection: Selection) -> Iterator[pl.DataFrame]:
    later = selection.losses.sort("id", maintain_order=True)
    for partition in selection.partitions:
        for blob in partition.entry.losses:
            losses = pl.DataFrame(read_table(store, blob)).select(
                id=pl.col("number").cast(pl.Int64) + partition.records_before,
                source=pl.lit(partition.source, pl.UInt32),
                file=pl.lit(partition.file),
                line=pl.col("line") + partition.lines_before,
                reason="reason",
                detail="detail",
                whole="whole",
                share="share",
            )
            due = later["id"].search_sorted(int(losses["id"].to_numpy().max()), "right")
            yield pl.concat([losses, later[:due]]).sort("id", maintain_order=True)
            later = later[due:]
    yield later
