"""The leaks stage: validation scores nothing that training has.

Twins lie on one side. They have the same user turns, whatever their case and spacing, or are a chat and its
continuation, or a parallel document and its reverse, or have an image in common, or are near-duplicates. Other chats
may still begin alike. An answer that is trained after the same history is context in validation, and a record with no
other goes to training.

This comes before any removal, and only ever moves records into training. So appending cannot move a training row into
validation.

The driver holds the keys of the validation records, and each part is searched for them.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.data.records import Pin
from sft_core.data.targets import NO_ANSWER
from sft_core.stages.frames import Build, FrameStage, Part, Records, among, reject
from sft_core.stages.similar.twins import NO_CANDIDATES, Twins, find_candidates

_KEYS = ("id", "source", "val", "pin", "group", "content_hash_lo", "prompt_hash", "messages_hash", "prefix_hashes")
_IS_PINNED = pl.col("pin") == Pin.VAL.value


@dataclass(frozen=True)
class Leaks(FrameStage):
    name = "leaks"
    expected_reasons = ("matches_validation", "duplicate")

    near_dedup: float | None

    @property
    def needs_words(self) -> bool:
        return self.near_dedup is not None

    def run(self, records: Records, build: Build) -> Records:
        val, rows, images = map(pl.concat, zip(*records.map(_validation_of), strict=True))
        build.counts |= {"moved_to_training": 0, "shared_answers": 0}
        if not len(val):
            return records
        near, near_in_training = NO_CANDIDATES, records.scatter(NO_CANDIDATES)
        if self.near_dedup:
            near, near_in_training = find_candidates(records, self.near_dedup)
        targets = _Targets(rows)
        shared = (*map(records.broadcast, (val, targets.all.to_frame(), images, near)), near_in_training)

        leaking, trained = map(pl.concat, zip(*records.map(self._leaks_into, *shared), strict=True))
        moved = val["id"].clear()
        if records.count() > len(val):
            moved = _to_training(val, leaking, trained, targets, _TwinFinder(images, near, self.near_dedup))
        trained = pl.concat([trained, targets.of(moved)])

        matches = records.scatter(val.select("id").clear())
        if val.select(_IS_PINNED.any()).item():
            matches = records.table(partial(self._matches_of_pinned, moved), *shared)
            found = records.map(partial(_without_matches, moved), matches, shared[1])
            trained = pl.concat([own for own, _ in found])
            _warn_of_shared_ids(sum((counts for _, counts in found), Counter()), build)
        trained = trained.unique()
        trained = trained.filter(trained.is_in(targets.of(val.filter(~among("id", moved))["id"]).implode()))
        build.trained_targets = trained.to_numpy()
        build.counts |= {"moved_to_training": len(moved), "shared_answers": len(trained)}

        spent = val.filter(_IS_PINNED, ~among("id", targets.with_more_than(trained))).select("id")
        if not (len(moved) or matches.rows or len(spent)):
            return records
        return records.update(_decided, records.scatter(moved.to_frame()), matches, records.scatter(spent))

    def _leaks_into(
        self, part: Part, val: pl.DataFrame, targets: pl.DataFrame, images: pl.DataFrame, *near: pl.DataFrame
    ) -> tuple[pl.Series, pl.Series]:
        """The ids of the validation records with a twin in the part's training side, and their targets that it has."""
        training = part.records().select(_KEYS).filter(~pl.col("val"))
        twins = _TwinFinder(pl.concat([images, part.images()]), pl.concat(near), self.near_dedup)
        return twins(val.filter(~_IS_PINNED), training).unique(), _trained_by(part, training["id"], targets)

    def _matches_of_pinned(
        self,
        moved: pl.Series,
        part: Part,
        val: pl.DataFrame,
        _: pl.DataFrame,
        images: pl.DataFrame,
        *near: pl.DataFrame,
    ) -> pl.DataFrame:
        """The records that give way to one that is pinned to val, and whether each shares only its group."""
        pinned, others = val.filter(_IS_PINNED), part.records().select(_KEYS).filter(~_IS_PINNED)
        twins = _TwinFinder(pl.concat([images, part.images()]), pl.concat(near), self.near_dedup)
        has_twin, has_group = among("id", twins(others, pinned)), among("group", pinned["group"])
        is_trained = ~pl.col("val") | among("id", moved)
        found = others.filter(has_group | among("content_hash_lo", pinned["content_hash_lo"]) | (has_twin & is_trained))
        return found.select("id", "source", by_group_alone=has_group & ~has_twin)


def _validation_of(part: Part) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """The keys of its validation records, of their rows, and of their images."""
    val = part.records().filter("val").select(_KEYS)
    is_own = among("id", val["id"])
    return val, part.rows().select("id", "targets").filter(is_own), part.images().filter(is_own)


def _trained_by(part: Part, ids: pl.Series, targets: pl.DataFrame) -> pl.Series:
    """Those of the targets that these records have."""
    own = part.rows().select("id", "targets").explode("targets")
    return own.filter(among("targets", targets["targets"])).filter(among("id", ids))["targets"].unique()


def _without_matches(
    moved: pl.Series, part: Part, matches: pl.DataFrame, targets: pl.DataFrame
) -> tuple[pl.Series, Counter[int]]:
    """The targets that the part still trains, and how many records of each source give way for their group alone."""
    training = part.records().filter(~pl.col("val") | among("id", moved), ~among("id", matches["id"]))
    return _trained_by(part, training["id"], targets), Counter(matches.filter("by_group_alone")["source"])


def _decided(records: pl.DataFrame, moved: pl.DataFrame, matches: pl.DataFrame, spent: pl.DataFrame) -> pl.DataFrame:
    records = records.with_columns(val=pl.col("val") & ~among("id", moved["id"]))
    detail = pl.lit("a record that is pinned to val has the same prompt, image, document or group.")
    records = reject(records, among("id", matches["id"]), "matches_validation", detail)
    detail = pl.lit("training has each of its answers, after the same text.")
    return reject(records, among("id", spent["id"]), "duplicate", detail)


class _Targets:
    """Those of the records on the validation side."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self._last = rows.select("id", target=pl.col("targets").list.last())
        self._holders = rows.explode("targets").filter(pl.col("targets") != NO_ANSWER)
        self.all = self._holders["targets"].unique()

    def of(self, ids: pl.Series) -> pl.Series:
        return self._holders.filter(among("id", ids))["targets"].unique()

    def with_more_than(self, trained: pl.Series) -> pl.Series:
        """The ids of the validation records that have something left to score."""
        return self._last.filter(~among("target", trained))["id"]


class _TwinFinder:
    """Finds twins of every kind, among the records whose images and near candidates it is given."""

    def __init__(self, images: pl.DataFrame, near: pl.DataFrame, threshold: float | None) -> None:
        self._images, self._near = images, Twins(near, threshold) if threshold and len(near) else None

    def __call__(self, records: pl.DataFrame, others: pl.DataFrame) -> pl.Series:
        """The ids of the records that have a twin among the others."""
        # Only the smaller side is held as a set.
        relevant = others.filter(_is_twin_of(records)) if len(others) > len(records) else others
        found = [records.filter(_is_twin_of(relevant))["id"]]
        if len(self._images):
            theirs = self._images.filter(among("id", others["id"]))["image"]
            found.append(self._images.filter(among("image", theirs), among("id", records["id"]))["id"])
        if self._near:
            found.append(self._near.matches(records["id"], others["id"]))
        return pl.concat(found)


def _to_training(
    val: pl.DataFrame, with_twin: pl.Series, trained: pl.Series, targets: _Targets, twins: _TwinFinder
) -> pl.Series:
    """The ids of the unpinned records that leak. Each takes its group along, which may make more of them leak.

    `with_twin` and `trained` are what the training side has at the start.
    """
    before = candidates = val.filter(~_IS_PINNED)
    while True:
        leaks = among("id", with_twin) | ~among("id", targets.with_more_than(trained))
        moves = among("group", candidates.filter(leaks)["group"])
        added, candidates = candidates.filter(moves), candidates.filter(~moves)
        if not (len(candidates) and len(added)):
            return before.filter(~among("id", candidates["id"]))["id"]
        with_twin, trained = twins(candidates, added), pl.concat([trained, targets.of(added["id"])])


def _is_twin_of(others: pl.DataFrame) -> pl.Expr:
    continues = pl.col("prefix_hashes").list.eval(pl.element().is_in(others["messages_hash"].implode())).list.any()
    return (
        among("prompt_hash", others["prompt_hash"])
        | among("messages_hash", others["prefix_hashes"].explode().drop_nulls())
        | continues
    )


def _warn_of_shared_ids(dropped: Counter[int], build: Build) -> None:
    for source, count in sorted(dropped.items()):
        build.warnings.append(
            f"{build.source_names[source]}: {count:,} record(s) were dropped that share only their group with a source "
            "pinned to val. If the two number their ids apart, map no group on the pinned one."
        )
