"""The near-dedup stage: removes each record that is nearly the same as an earlier one that is kept."""

from dataclasses import dataclass

import polars as pl

from sft_core.stages.frames import Build, FrameStage, origins, reject_each
from sft_core.stages.similar.comparison import compare
from sft_core.stages.similar.index import NearDuplicates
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

    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        if self.near_dedup is None:
            return records
        matches = NearDuplicates.of(records, build, self.near_dedup).matches(records["id"])
        matches = matches.with_columns(origin=origins(records, matches["id"]), kept=origins(records, matches["twin"]))
        build.counts["near_duplicates"] = _largest_groups(matches, build)
        details = [
            f"nearly the same as {kept}, with a similarity of {n:.2f}."
            for kept, n in matches["kept", "similarity"].rows()
        ]
        return reject_each(records, matches["id"], "near_duplicate", pl.Series(details, dtype=pl.String))


def _largest_groups(matches: pl.DataFrame, build: Build) -> list[SimilarPair]:
    """Each with its least similar member, which is the one to judge the threshold by."""
    groups = matches.with_columns(size=pl.len().over("twin")).sort(
        "size", "similarity", "id", descending=[True, False, False]
    )
    shown = groups.unique("twin", keep="first", maintain_order=True).head(_GROUPS_SHOWN).to_dicts()
    texts = iter(build.contents.texts([group[column] for group in shown for column in ("twin", "id")]))
    return [
        SimilarPair(
            records=group["size"],
            score=round(group["similarity"], 3),
            sides=compare((group["kept"], next(texts)), (group["origin"], next(texts))),
        )
        for group in shown
    ]
