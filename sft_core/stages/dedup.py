"""The dedup stage: of records with equal content, the first wins.

It follows the weights, so that a record which is sampled out displaces no other.
"""

from dataclasses import dataclass

import polars as pl

from sft_core.stages.frames import Build, FrameStage, origins, reject_each


@dataclass(frozen=True)
class Dedup(FrameStage):
    name = "dedup"
    expected_reasons = ("duplicate",)

    dedup: bool

    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        if not self.dedup:
            return records
        # Grouping all records would take far more memory.
        keys = records.select("id", "content_hash_hi", "content_hash_lo").filter(
            pl.col("content_hash_lo").is_duplicated()
        )
        keys = keys.with_columns(winner=pl.col("id").min().over("content_hash_hi", "content_hash_lo")).filter(
            pl.col("winner") != pl.col("id")
        )
        return reject_each(records, keys["id"], "duplicate", "the same as " + origins(records, keys["winner"]) + ".")
