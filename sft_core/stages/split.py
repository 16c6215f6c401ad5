"""The split stage: decides each record's side, from its pin or else from hashes alone.

Sides are settled before any record is removed, so the order of the inputs cannot change them. A group is validation
if every source that has it ranks it among its `max_val` lowest candidates, and it is not too large. New records can
only push a group out of such a rank, or past that size, so appending never moves a training row into validation.
"""

from dataclasses import dataclass

import polars as pl

from sft_core.config.recipe import Side, validation_cap
from sft_core.data.hashing import uniform
from sft_core.data.records import Pin
from sft_core.stages.frames import Build, FrameStage, reject

LARGEST_GROUP = 100
"""In records. A larger one would outweigh all others in validation, and take much from training."""
_PIN = pl.col("pin")


@dataclass(frozen=True)
class Split(FrameStage):
    name = "split"
    expected_reasons = ("held_out",)

    split: list[Side | None]
    val_fraction: float
    max_val: int | None
    seed: int

    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        records = records.with_columns(pin=self._final_pin().cast(pl.UInt8))
        drawn = pl.col("group").is_in(self._validation_groups(records.filter(_PIN < Pin.VAL), build).implode())
        records = records.with_columns(val=(_PIN == Pin.VAL) | drawn)
        if not (records["pin"] == Pin.TEST).any():
            return records
        detail = pl.lit("its split is not train, as that of other records is. To train all, set ignore: [split].")
        return reject(records, _PIN == Pin.TEST, "held_out", detail)

    def _final_pin(self) -> pl.Expr:
        """A source's `split` comes first. What records say of themselves counts where some say train."""
        says_train, is_free = _PIN == Pin.TRAIN, self._of_sources(None)
        has_own_validation = ((_PIN == Pin.VAL) & is_free).any()
        is_held_back = (_PIN > Pin.TRAIN) & says_train.any().over("source")
        return (
            pl.when(self._of_sources("val"))
            .then(Pin.VAL.value)
            .when(self._of_sources("train"))
            .then(pl.when(is_held_back).then(Pin.TEST.value).otherwise(Pin.TRAIN.value))
            .when(says_train.any() & (~says_train | has_own_validation))
            .then(_PIN)
            .otherwise(Pin.NONE.value)
        )

    def _of_sources(self, side: Side | None) -> pl.Expr:
        return pl.col("source").is_in([source for source, pin in enumerate(self.split) if pin == side])

    def _validation_groups(self, records: pl.DataFrame, build: Build) -> pl.Series:
        draws = pl.Series(uniform(records["group"].to_numpy(), "split", self.seed))
        candidates = (
            records.select("source", "group", "pin", draw=draws)
            .filter(pl.col("draw") < self.val_fraction)
            .group_by("source", "group")
            .agg(pl.col("draw").first(), is_free=(_PIN == Pin.NONE).all(), size=pl.len())
        )
        cap = validation_cap(self.val_fraction, self.max_val) or len(records)
        is_within_cap = pl.col("draw").rank("min").over("source") <= cap
        votes = candidates.select("group", "size", vote=is_within_cap & pl.col("is_free"))
        groups = votes.group_by("group").agg(pl.col("vote").all(), pl.col("size").sum()).filter("vote")
        if large := (groups["size"] > LARGEST_GROUP).sum():
            build.warnings.append(
                f"{large:,} group(s) of over {LARGEST_GROUP} records were drawn for validation, and train instead. "
                "To validate on such records, map a finer group, or pin them with split: val."
            )
        return groups.filter(pl.col("size") <= LARGEST_GROUP)["group"]
