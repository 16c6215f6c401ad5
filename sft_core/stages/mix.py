"""The mix stage: takes as much of each source's training records as its share of the budget asks for.

A source's records stand in the order of their hashes, over and over, and it gets the start of that line. So a bigger
budget holds all that a smaller one does. This comes last, when no other stage can take a record away.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.config.recipe import MixBy
from sft_core.data.hashing import keyed_hash
from sft_core.errors import SftError
from sft_core.stages.frames import Build, FrameStage, reject
from sft_core.store.manifest import MixCounts

Sizes = NDArray[np.float64]
"""[sources]"""
_MOST_REPEATS = 1000
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Mix(FrameStage):
    name = "mix"
    expected_reasons = ("sampled_out",)

    share: list[float | None]
    tokens: int | None
    mix_by: MixBy
    seed: int

    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        if self.tokens is None and not any(self.share):
            return records
        sizes, amounts = self._sizes(records), self._amounts(records)
        targets = self._targets(sizes, build.source_names)
        copies, source_of = records["copies"].to_numpy().copy(), records["source"].to_numpy()
        for source, target in enumerate(targets):
            own = np.flatnonzero((source_of == source) & (amounts > 0))
            own = own[
                np.argsort(keyed_hash(records["content_hash_hi"].to_numpy()[own], "mix", self.seed), kind="stable")
            ]
            rounds, rest = divmod(round(target), max(1, int(sizes[source])))
            middles = np.cumsum(amounts[own]) - amounts[own] / 2  # A record is taken if half of it fits.
            copies[own] *= (rounds + (middles <= rest)).astype(copies.dtype)
        mixed = records.with_columns(copies=copies)
        self._report(targets, self._sizes(mixed), self._sizes(records.with_columns(copies=1)), build)
        return reject(
            mixed, pl.col("copies") == 0, "sampled_out", pl.lit("left out of the mix, by its `tokens` or shares.")
        )

    def _report(self, targets: Sizes, taken: Sizes, once: Sizes, build: Build) -> None:
        for source in np.flatnonzero(once).tolist():
            asked, actual = targets[source] / targets.sum(), taken[source] / max(1, taken.sum())
            repeats = taken[source] / once[source]
            mix = MixCounts(asked=round(asked, 4), actual=round(actual, 4), repeats=round(repeats, 3))
            build.source_counts.setdefault(source, {})["mix"] = mix
            if abs(taken[source] - targets[source]) > _TOLERANCE * targets.sum():
                build.warnings.append(
                    f"{build.source_names[source]}: it gives {taken[source]:,.0f} {self.mix_by}, where the mix asks "
                    f"for {targets[source]:,.0f}. Records are taken whole, so raise tokens, or give it smaller records."
                )

    def _amounts(self, records: pl.DataFrame) -> NDArray[np.int64]:
        """What each record adds to the training set."""
        size = pl.col("tokens" if self.mix_by == "tokens" else "trained")
        return records.select(size * pl.col("copies") * ~pl.col("val")).to_series().to_numpy()

    def _sizes(self, records: pl.DataFrame) -> Sizes:
        return np.bincount(records["source"].to_numpy(), self._amounts(records), len(self.share)).astype(np.float64)

    def _targets(self, sizes: Sizes, names: list[str]) -> Sizes:
        """How much is asked of each."""
        if not sizes.any() and not any(self.share):
            return sizes
        shares = np.array([share or 0.0 for share in self.share])
        for source in np.flatnonzero((shares > 0) & (sizes == 0)):
            raise SftError(
                f"{names[source]} has a share, and no training record to fill it. Are all filtered, or duplicates?"
            )
        others = np.where(shares > 0, 0, sizes)
        if others.any():
            shares += others / others.sum() * (1 - shares.sum())
        elif shares.sum() < 1 - 2 * _TOLERANCE:
            raise SftError("The sources without a share have no training record to fill the rest. Check their filters.")
        shares /= shares.sum()
        most = (sizes[shares > 0] / shares[shares > 0]).min()
        if self.tokens and self.tokens > _MOST_REPEATS * most:
            raise SftError(f"tokens would repeat a source over {_MOST_REPEATS:,} times. {most:,.0f} would repeat none.")
        return np.asarray(shares * (self.tokens or most))
