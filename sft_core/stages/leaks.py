"""The leaks stage: validation scores nothing that training has.

Twins lie on one side. They have the same user turns, whatever their case and spacing, or are a chat and its
continuation, or a parallel document and its reverse, or have an image in common, or are near-duplicates. Other chats
may still begin alike. An answer that is trained after the same history is context in validation, and a record with no
other goes to training.

This comes before any removal, and only ever moves records into training. So appending cannot move a training row into
validation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.data.records import Pin
from sft_core.data.targets import NO_ANSWER
from sft_core.stages.frames import Build, FrameStage, reject
from sft_core.stages.similar.index import NearDuplicates

_KEYS = ("id", "source", "val", "pin", "group", "content_hash_lo", "prompt_hash", "messages_hash", "prefix_hashes")
_IS_PINNED = pl.col("pin") == Pin.VAL.value
_FindTwins = Callable[[pl.DataFrame, pl.DataFrame], pl.Series]


@dataclass(frozen=True)
class Leaks(FrameStage):
    name = "leaks"
    expected_reasons = ("matches_validation", "duplicate")

    near_dedup: float | None

    @property
    def needs_words(self) -> bool:
        return self.near_dedup is not None

    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        near = NearDuplicates.of(records, build, self.near_dedup) if self.near_dedup else None
        twins = partial(_twins, near=near, images=build.images)
        targets = _Targets(build.rows, records.filter("val")["id"])
        moved = _to_training(records.select(_KEYS), targets, twins)
        build.counts["moved_to_training"] = len(moved)
        records = records.with_columns(val=pl.col("val") & ~_among("id", moved))
        matches = _matches_of_pinned(records.select(_KEYS), twins, build)
        trained = targets.of(records.filter(~pl.col("val") & ~_among("id", matches))["id"])
        trained = trained.filter(trained.is_in(targets.of(records.filter("val")["id"]).implode()))
        build.trained_targets, build.counts["shared_answers"] = trained.to_numpy(), len(trained)
        if not records.select(_IS_PINNED.any()).item():
            return records
        detail = pl.lit("a record that is pinned to val has the same prompt, document or group.")
        records = reject(records, _among("id", matches), "matches_validation", detail)
        is_spent = _IS_PINNED & ~_among("id", targets.with_more_than(trained))
        return reject(records, is_spent, "duplicate", pl.lit("training has each of its answers, after the same text."))


class _Targets:
    """Those that any record on the validation side has."""

    def __init__(self, rows: pl.DataFrame, val: pl.Series) -> None:
        own = rows.filter(_among("id", val))
        self._last = own.select("id", target=pl.col("targets").list.last())
        wanted = own.select(target=pl.col("targets").explode()).filter(pl.col("target") != NO_ANSWER)["target"]
        self._holders = rows.lazy().explode("targets").filter(_among("targets", wanted)).collect(engine="streaming")

    def of(self, ids: pl.Series) -> pl.Series:
        return self._holders.filter(_among("id", ids))["targets"].unique()

    def with_more_than(self, trained: pl.Series) -> pl.Series:
        """The ids of the validation records that have something left to score."""
        return self._last.filter(~_among("target", trained))["id"]


def _to_training(records: pl.DataFrame, targets: _Targets, twins: _FindTwins) -> pl.Series:
    """The ids of the candidates that leak. Each takes its group along, which may make more of them leak."""
    candidates, added = records.filter(pl.col("val") & ~_IS_PINNED), records.filter(~pl.col("val"))
    before, trained = candidates["id"], pl.Series(dtype=pl.UInt64)
    while len(candidates) and len(added):
        trained = pl.concat([trained, targets.of(added["id"])])
        leaks = _among("id", twins(candidates, added)) | ~_among("id", targets.with_more_than(trained))
        moves = _among("group", candidates.filter(leaks)["group"])
        added, candidates = candidates.filter(moves), candidates.filter(~moves)
    return before.filter(~before.is_in(candidates["id"].implode()))


def _matches_of_pinned(records: pl.DataFrame, twins: _FindTwins, build: Build) -> pl.Series:
    """The ids of the records that give way to one that is pinned to val."""
    pinned, others = records.filter(_IS_PINNED), records.filter(~_IS_PINNED)
    if not len(pinned):
        return pinned["id"]
    has_twin, has_group = _among("id", twins(others, pinned)), _among("group", pinned["group"])
    _warn_of_shared_ids(others.filter(has_group & ~has_twin), build)
    return others.filter(
        has_group | _among("content_hash_lo", pinned["content_hash_lo"]) | (has_twin & ~pl.col("val"))
    )["id"]


def _twins(records: pl.DataFrame, others: pl.DataFrame, near: NearDuplicates | None, images: pl.DataFrame) -> pl.Series:
    """The ids of the records that have a twin among the others."""
    # Only the smaller side is held as a set.
    relevant = others.filter(_is_twin_of(records)) if len(others) > len(records) else others
    exact = records.filter(_is_twin_of(relevant))["id"]
    if len(images):
        theirs = images.filter(_among("id", others["id"]))["image"]
        exact = pl.concat([exact, images.filter(_among("image", theirs), _among("id", records["id"]))["id"]])
    return pl.concat([exact, near.matches(records["id"], others["id"])["id"]]) if near else exact


def _is_twin_of(others: pl.DataFrame) -> pl.Expr:
    continues = pl.col("prefix_hashes").list.eval(pl.element().is_in(others["messages_hash"].implode())).list.any()
    return (
        _among("prompt_hash", others["prompt_hash"])
        | _among("messages_hash", others["prefix_hashes"].explode().drop_nulls())
        | continues
    )


def _among(column: str, values: pl.Series) -> pl.Expr:
    return pl.col(column).is_in(values.implode())


def _warn_of_shared_ids(dropped: pl.DataFrame, build: Build) -> None:
    for source, count in dropped["source"].value_counts().sort("source").rows():
        build.warnings.append(
            f"{build.source_names[source]}: {count:,} record(s) were dropped that share only their group with a source "
            "pinned to val. If the two number their ids apart, map no group on the pinned one."
        )
