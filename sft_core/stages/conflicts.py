"""The data check that compares records: one prompt with several short answers, of which all but one may be wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.data.ledger import FLAGS_SHOWN
from sft_core.stages.base import FILTERED
from sft_core.stages.frames import Build, FrameStage, Origins, Part, Records, reject_each
from sft_core.store.manifest import CheckCounts, Example

CONFLICT = "conflict"


@dataclass(frozen=True)
class Conflicts(FrameStage):
    name = "conflicts"
    expected_reasons = (FILTERED,)

    reject_on: Sequence[str]

    def run(self, records: Records, build: Build) -> Records:
        asked = records.shuffle(_short_answers, on="question", buckets=records.buckets_for(records.count()))
        found = asked.decide(_conflicts)
        if not found.rows:
            return records
        for (source,), own in records.collect(_first_of_each_source, found).group_by("source"):
            shown = own.head(FLAGS_SHOWN)
            texts = zip(build.origins(shown["id"], shown["line"]), _excerpts(build.origins, shown), strict=True)
            examples = [Example(origin=origin, excerpt=excerpt) for origin, excerpt in texts]
            build.checks[source] = {CONFLICT: CheckCounts(records=int(own["counted"].sum()), examples=examples)}
        return records.update(partial(_rejected, build.origins), found) if CONFLICT in self.reject_on else records


def _short_answers(part: Part) -> pl.DataFrame:
    rows = part.rows().select("id", "question", "answer").with_row_index("row").filter(pl.col("question") != 0)
    return rows.join(part.records()["id", "source", "line"], on="id", maintain_order="left")


def _conflicts(asked: pl.DataFrame) -> pl.DataFrame:
    """The rows whose question has another answer, each with the first record that gives one."""
    is_first = pl.col("answer") == pl.col("answer").first()

    def of_other(name: str) -> pl.Expr:
        column = pl.col(name)
        return pl.when(is_first).then(column.filter(~is_first).first()).otherwise(column.first()).over("question")

    asked = asked.filter(pl.col("question").is_duplicated())
    found = asked.select("id", "row", "source", "line", other=of_other("id"), other_line=of_other("line"))
    return found.drop_nulls("other")


def _by_record(found: pl.DataFrame) -> pl.DataFrame:
    return found.sort("row").unique("id", keep="first", maintain_order=True)


def _first_of_each_source(_: Part, found: pl.DataFrame) -> pl.DataFrame:
    """The first of these has `counted` all records of its source in the part."""
    place = pl.int_range(pl.len()).over("source")
    return _by_record(found).with_columns(counted=pl.len().over("source") * (place == 0)).filter(place < FLAGS_SHOWN)


def _excerpts(origins: Origins, found: pl.DataFrame) -> pl.Series:
    return "its prompt has another answer at " + origins(found["other"], found["other_line"]) + "."


def _rejected(origins: Origins, records: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    found = _by_record(found)
    return reject_each(records, found["id"], FILTERED, f"{CONFLICT}: " + _excerpts(origins, found))
