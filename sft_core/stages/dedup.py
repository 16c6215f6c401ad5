"""The dedup stage: of records with equal content, the first wins.

It follows the weights, so that a record which is sampled out displaces no other.
"""

from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.stages.frames import Build, FrameStage, Origins, Records, reject_each

_CONTENT = ("content_hash_hi", "content_hash_lo")


@dataclass(frozen=True)
class Dedup(FrameStage):
    name = "dedup"
    expected_reasons = ("duplicate",)

    dedup: bool

    def run(self, records: Records, build: Build) -> Records:
        if not self.dedup:
            return records
        buckets, columns = records.buckets_for(records.count()), ("id", "line", *_CONTENT)
        keys = records.shuffle(lambda part: part.records().select(columns), on="content_hash_lo", buckets=buckets)
        duplicates = keys.decide(_duplicates)
        return records.update(partial(_rejected, build.origins), duplicates) if duplicates.rows else records


def _duplicates(keys: pl.DataFrame) -> pl.DataFrame:
    keys = keys.filter(pl.col("content_hash_lo").is_duplicated())  # Grouping all would take far more memory.
    found = keys.select(
        "id", winner=pl.col("id").first().over(_CONTENT), winner_line=pl.col("line").first().over(_CONTENT)
    )
    return found.filter(pl.col("winner") != pl.col("id"))


def _rejected(origins: Origins, records: pl.DataFrame, duplicates: pl.DataFrame) -> pl.DataFrame:
    details = "the same as " + origins(duplicates["winner"], duplicates["winner_line"]) + "."
    return reject_each(records, duplicates["id"], "duplicate", details)
