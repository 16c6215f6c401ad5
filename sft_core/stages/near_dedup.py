"""The near-dedup stage: removes each record that is nearly the same as an earlier one that is kept."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.stages.frames import Build, FrameStage, Origins, Records, reject_each
from sft_core.stages.similar.comparison import compare
from sft_core.stages.similar.index import find_copies
from sft_core.store.manifest import SimilarPair

_GROUPS_SHOWN = 8


@dataclass(frozen=True)
class NearDedup(FrameStage):
    name = "near_dedup"
    expected_reasons = ("near_duplicate",)

    near_dedup: float | None

    @property
    def needs_words(self) -> bool:
        return self.near_dedup is not None

    def run(self, records: Records, build: Build) -> Records:
        if self.near_dedup is None:
            return records
        matches = find_copies(records, build.after_split or records, self.near_dedup)
        largest = _largest_groups(records.collect(lambda _, own: _largest_groups(own), matches))
        build.counts["near_duplicates"] = _examples(largest, build)
        return records.update(partial(_rejected, build.origins), matches) if matches.rows else records


def _rejected(origins: Origins, records: pl.DataFrame, matches: pl.DataFrame) -> pl.DataFrame:
    details = [
        f"nearly the same as {kept}, with a similarity of {similarity:.2f}."
        for kept, similarity in zip(origins(matches["twin"], matches["twin_line"]), matches["similarity"], strict=True)
    ]
    return reject_each(records, matches["id"], "near_duplicate", pl.Series(details, dtype=pl.String))


def _largest_groups(matches: pl.DataFrame) -> pl.DataFrame:
    """Each as its least similar member, which is the one to judge the threshold by."""
    groups = matches.sort("size", "similarity", "id", descending=[True, False, False])
    return groups.unique("twin", keep="first", maintain_order=True).head(_GROUPS_SHOWN)


def _examples(groups: pl.DataFrame, build: Build) -> list[SimilarPair]:
    origin, kept = build.origins(groups["id"], groups["line"]), build.origins(groups["twin"], groups["twin_line"])
    shown = groups.with_columns(origin=origin, kept=kept).to_dicts()
    texts = iter(build.contents.texts([group[column] for group in shown for column in ("twin", "id")]))
    return [
        SimilarPair(
            records=group["size"],
            score=round(group["similarity"], 3),
            sides=compare((group["kept"], next(texts)), (group["origin"], next(texts))),
        )
        for group in shown
    ]
