"""The data check that compares records: one prompt with several short answers, of which all but one may be wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from sft_core.data.ledger import FLAGS_SHOWN
from sft_core.stages.base import FILTERED
from sft_core.stages.frames import Build, FrameStage, origins, reject_each
from sft_core.store.manifest import CheckCounts, Example

CONFLICT = "conflict"


@dataclass(frozen=True)
class Conflicts(FrameStage):
    name = "conflicts"
    expected_reasons = (FILTERED,)

    reject_on: Sequence[str]

    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        asked = build.short_answers.filter(pl.col("question").is_duplicated()).join(records["id", "source"], on="id")
        first, is_first = pl.col("id").min(), pl.col("answer") == pl.col("answer").get(pl.col("id").arg_min())
        another = pl.when(is_first).then(pl.col("id").filter(~is_first).min()).otherwise(first)
        found = asked.with_columns(other=another.over("question")).drop_nulls("other").unique("id").sort("id")
        found = found.with_columns(
            origin=origins(records, found["id"]),
            excerpt="its prompt has another answer at " + origins(records, found["other"]) + ".",
        )
        for (source,), own in found.group_by("source"):
            examples = [Example(**row) for row in own.head(FLAGS_SHOWN).select("origin", "excerpt").to_dicts()]
            build.checks[source] = {CONFLICT: CheckCounts(records=len(own), examples=examples)}
        if CONFLICT not in self.reject_on:
            return records
        return reject_each(records, found["id"], FILTERED, f"{CONFLICT}: " + found["excerpt"])
