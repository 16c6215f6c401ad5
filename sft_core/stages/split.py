"""The split stage: decides each record's side, from its pin or else from hashes alone.

Sides are settled before any record is removed, so the order of the inputs cannot change them. A group is validation
if every source that has it ranks it among its `max_val` lowest candidates, and it is not too large. New records can
only push a group out of such a rank, or past that size, so appending never moves a training row into validation.
"""

from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.config.recipe import Side, validation_cap
from sft_core.data.hashing import uniform
from sft_core.data.records import Pin
from sft_core.stages.frames import Build, FrameStage, Part, Records, among, reject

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

    def run(self, records: Records, build: Build) -> Records:
        pin = self._final_pin(records.collect(lambda part: part.records().select("source", "pin").unique()))
        buckets = records.buckets_for(records.count() * self.val_fraction)
        candidates = records.shuffle(partial(self._candidates, pin), on="group", buckets=buckets)
        last_draws = {}
        if cap := validation_cap(self.val_fraction, self.max_val):
            lowest = _lowest_draws(cap, candidates.collect(lambda own: _lowest_draws(cap, _by_source(own))))
            last_draws = dict(lowest.group_by("source").agg(pl.col("draw").max()).rows())
        drawn = candidates.decide(partial(_drawn, last_draws))
        if large := sum(records.map(lambda _, own: len(own.filter("is_first", "is_large")), drawn)):
            build.warnings.append(
                f"{large:,} group(s) of over {LARGEST_GROUP} records were drawn for validation, and train instead. "
                "To validate on such records, map a finer group, or pin them with split: val."
            )
        build.after_split = records.update(partial(_with_sides, pin), drawn)
        return build.after_split

    def _final_pin(self, pins: pl.DataFrame) -> pl.Expr:
        """A source's `split` comes first. What records say of themselves counts where some say train.

        `pins` has each `pin` that occurs in each `source`.
        """
        says_train, with_train = _PIN == Pin.TRAIN, pins.filter(_PIN == Pin.TRAIN)["source"]
        has_own_validation = pl.lit(len(pins.filter(_PIN == Pin.VAL, self._of_sources(None))) > 0)
        is_held_back = (_PIN > Pin.TRAIN) & among("source", with_train)
        return (
            pl.when(self._of_sources("val"))
            .then(Pin.VAL.value)
            .when(self._of_sources("train"))
            .then(pl.when(is_held_back).then(Pin.TEST.value).otherwise(Pin.TRAIN.value))
            .when(pl.lit(len(with_train) > 0) & (~says_train | has_own_validation))
            .then(_PIN)
            .otherwise(Pin.NONE.value)
            .cast(pl.UInt8)
        )

    def _of_sources(self, side: Side | None) -> pl.Expr:
        return pl.col("source").is_in([source for source, pin in enumerate(self.split) if pin == side])

    def _candidates(self, pin: pl.Expr, part: Part) -> pl.DataFrame:
        """The groups of each source whose draw is low enough. The `id` of any record leads back to the part."""
        records = part.records().select("id", "source", "group", "pin").with_columns(pin=pin).filter(_PIN < Pin.VAL)
        return (
            records.with_columns(draw=pl.Series(uniform(records["group"].to_numpy(), "split", self.seed)))
            .filter(pl.col("draw") < self.val_fraction)
            .group_by("source", "group")
            .agg(pl.col("id", "draw").first(), is_free=(_PIN == Pin.NONE).all(), size=pl.len().cast(pl.Int64))
        )


def _by_source(candidates: pl.DataFrame) -> pl.DataFrame:
    """Each group of each source once."""
    return candidates.unique(["source", "group"]).select("source", "draw")


def _lowest_draws(cap: int, draws: pl.DataFrame) -> pl.DataFrame:
    return draws.filter(pl.col("draw").rank("ordinal").over("source") <= cap)


def _drawn(last_draws: dict[int, float], candidates: pl.DataFrame) -> pl.DataFrame:
    """The candidates that every source votes for. `last_draws` has the highest draw within the cap of each source."""
    last = pl.col("source").replace_strict(last_draws, default=1.0, return_dtype=pl.Float64) if last_draws else 1.0
    voted = candidates.with_columns(vote=(pl.col("draw") <= last) & pl.col("is_free"))
    return voted.filter(pl.col("vote").all().over("group")).select(
        "id",
        "group",
        is_first=pl.col("group").is_first_distinct(),
        is_large=pl.col("size").sum().over("group") > LARGEST_GROUP,
    )


def _with_sides(pin: pl.Expr, records: pl.DataFrame, drawn: pl.DataFrame) -> pl.DataFrame:
    is_drawn = among("group", drawn.filter(~pl.col("is_large"))["group"])
    records = records.with_columns(pin=pin).with_columns(val=(_PIN == Pin.VAL) | is_drawn)
    detail = pl.lit("its split is not train, as that of other records is. To train all, set ignore: [split].")
    return reject(records, _PIN == Pin.TEST, "held_out", detail)
