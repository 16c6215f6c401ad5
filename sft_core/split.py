"""The split stage: decides each record's side and how often it appears, from hashes alone.

Sides are settled before duplicates go, so the order of the inputs cannot change them. A group is validation if
every source that has it ranks it among its `max_val` lowest candidates. New records can only push a group out of
such a rank, so appending never moves a training row into validation.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.hashing import uniform
from sft_core.recipe import Recipe, Source

DUPLICATE, LEAK, SAMPLED_OUT = "duplicate", "matches_validation", "sampled_out"
CHOSEN_LOSSES = (DUPLICATE, LEAK, SAMPLED_OUT)
"""Reasons that show no fault in the input, and so do not count towards max_reject_fraction."""


def assign(records: pl.DataFrame, sources: Sequence[Source], recipe: Recipe) -> pl.DataFrame:
    """From `source` (an index), `high` and `low` (the content's hash) and `group`, in input order, to:

    val      whether the record is on the validation side
    copies   how often it is written; 0 if it is lost
    reason   why it is lost, or null
    twin     for a duplicate, the index of the record that won
    """
    source = records["source"].to_numpy()
    pinned_val, pinned_train = (np.array([s.split == side for s in sources])[source] for side in ("val", "train"))
    groups = records["group"]
    leaks = np.zeros(len(records), bool)
    if pinned_val.any():
        held = records.filter(pinned_val)
        # With a named group column, equal content can have different groups.
        matches = groups.is_in(held["group"].implode()) | records["low"].is_in(held["low"].implode())
        leaks = matches.to_numpy() & ~pinned_val
    chosen = _validation_groups(records.filter(~pinned_val), pinned_train[~pinned_val], recipe)
    val = pinned_val | (groups.is_in(chosen.implode()).to_numpy() & ~leaks)
    weight = np.where(val, 1.0, np.array([s.weight for s in sources])[source])
    copies = (weight // 1 + (uniform(records["high"].to_numpy(), "weight", recipe.seed) < weight % 1)).astype(np.uint32)

    # Of equal records, the first that is trained on wins. Without dedup it still displaces those in validation, which
    # only a named group column can put on the other side.
    index = np.arange(len(records), dtype=np.uint32)
    present = ~leaks & (copies > 0)
    rank = np.where(present, index + (val.astype(np.uint64) << 32), 1 << 33)
    best = records.select("high", "low", rank=pl.Series(rank)).select(pl.col("rank").min().over("high", "low"))
    winner = best.to_series().to_numpy().astype(np.uint32)
    twin = np.where(present & (recipe.dedup | (val & ~val[winner])), winner, index)
    lost = pl.when(pl.Series(leaks)).then(pl.lit(LEAK)).when(pl.Series(twin != index)).then(pl.lit(DUPLICATE))
    reason = lost.when(pl.col("copies") == 0).then(pl.lit(SAMPLED_OUT)).cast(pl.Enum(CHOSEN_LOSSES))
    fates = pl.DataFrame({"val": val, "copies": copies, "twin": twin}).with_columns(reason=reason)
    return fates.with_columns(copies=pl.when(pl.col("reason").is_null()).then("copies").otherwise(0))


def _validation_groups(records: pl.DataFrame, pinned_train: NDArray[np.bool_], recipe: Recipe) -> pl.Series:
    draws = uniform(records["group"].to_numpy(), "split", recipe.seed)
    candidates = (
        records.select("source", "group", draw=pl.Series(draws), barred=pl.Series(pinned_train))
        .filter(draws < recipe.val_fraction)
        .unique(["source", "group"])
    )
    within_cap = pl.col("draw").rank("min").over("source") <= (recipe.max_val or len(records))
    votes = candidates.select("group", vote=within_cap & ~pl.col("barred"))
    return votes.group_by("group").agg(pl.col("vote").all()).filter("vote")["group"]
