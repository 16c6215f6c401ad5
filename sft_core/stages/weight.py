"""The weight stage: samples or repeats the training records of each source, by the hash of their content."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from sft_core.data.hashing import uniform
from sft_core.stages.frames import Build, FrameStage, Records, reject


@dataclass(frozen=True)
class Weight(FrameStage):
    name = "weight"
    expected_reasons = ("sampled_out",)

    weight: list[float]
    seed: int

    def run(self, records: Records, build: Build) -> Records:
        return records if set(self.weight) == {1} else records.update(self._with_copies)

    def _with_copies(self, records: pl.DataFrame) -> pl.DataFrame:
        of_source = np.array(self.weight)[records["source"].to_numpy()]
        whole, fraction = np.divmod(np.where(records["val"].to_numpy(), 1.0, of_source), 1)
        gets_one_more = uniform(records["content_hash_hi"].to_numpy(), "weight", self.seed) < fraction
        records = records.with_columns(copies=pl.Series(whole + gets_one_more).cast(pl.UInt32))
        return reject(records, pl.col("copies") == 0, "sampled_out", pl.lit("left out by the source's weight."))
