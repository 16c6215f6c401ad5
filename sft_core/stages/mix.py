"""The mix stage: takes as much of each source's training records as its share of the budget asks for.

A source's records stand in the order of their hashes, over and over, and it gets the start of that line. So a bigger
budget holds all that a smaller one does. This comes last, when no other stage can take a record away.

No task sorts a whole source. A histogram over the hashes shows the bin in which the line ends, and only that is sorted.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.config.recipe import MixBy
from sft_core.data.hashing import keyed_hash
from sft_core.errors import SftError
from sft_core.stages.frames import Build, FrameStage, Records, among, reject
from sft_core.store.manifest import MixCounts

Sizes = NDArray[np.float64]
"""[sources]"""
_MOST_REPEATS = 1000
_TOLERANCE = 0.01
_BIN_BITS = 10


@dataclass(frozen=True)
class Mix(FrameStage):
    name = "mix"
    expected_reasons = ("sampled_out",)

    share: list[float | None]
    tokens: int | None
    mix_by: MixBy
    seed: int

    def run(self, records: Records, build: Build) -> Records:
        if self.tokens is None and not any(self.share):
            return records
        histogram = self._histogram(records)
        sizes = self._sizes(histogram, "amount")
        targets = self._targets(sizes, build.source_names)
        rounds, rests = np.divmod(np.round(targets).astype(np.int64), np.maximum(1, sizes.astype(np.int64)))
        last_bins = np.zeros(len(sizes), np.int64)
        for (source,), own in histogram.sort("bin").group_by("source"):
            fits = own["amount"].cum_sum() <= int(rests[source])
            last_bins[source] = own["bin"][int(fits.sum())]
            rests[source] -= int(own["amount"].filter(fits).sum())

        def in_last_bin(own: pl.DataFrame) -> pl.DataFrame:
            return own.filter(own["bin"].to_numpy() == last_bins[own["source"].to_numpy()])

        last = records.collect(lambda part: in_last_bin(self._amounts(part.records()))).sort("hash", "id")
        middles = last.select((pl.col("amount").cum_sum() - pl.col("amount") / 2).over("source")).to_series().to_numpy()
        taken = last.filter(middles <= rests[last["source"].to_numpy()])  # A record is taken if half of it fits.

        def with_copies(own: pl.DataFrame, taken: pl.DataFrame) -> pl.DataFrame:
            line = self._amounts(own).with_columns(is_taken=among("id", taken["id"]))
            source, copies = line["source"].to_numpy(), own["copies"].to_numpy().copy()
            gets_one_more = (line["bin"].to_numpy() < last_bins[source]) | line["is_taken"].to_numpy()
            copies[line["place"].to_numpy()] *= (rounds[source] + gets_one_more).astype(copies.dtype)
            detail = pl.lit("left out of the mix, by its `tokens` or shares.")
            return reject(own.with_columns(copies=copies), pl.col("copies") == 0, "sampled_out", detail)

        mixed = records.update(with_copies, records.scatter(taken.select("id")))
        self._report(targets, self._sizes(self._histogram(mixed), "amount"), self._sizes(histogram, "once"), build)
        return mixed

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

    def _amounts(self, records: pl.DataFrame) -> pl.DataFrame:
        """The `amount` that each training record adds, with its copies and `once`, and its `hash` and `bin`."""
        size = pl.col("tokens" if self.mix_by == "tokens" else "trained").cast(pl.Int64)
        hashes = keyed_hash(records["content_hash_hi"].to_numpy(), "mix", self.seed)
        amounts = records.with_row_index("place").select(
            "place",
            "id",
            "source",
            amount=size * pl.col("copies") * ~pl.col("val"),
            once=size,
            hash=pl.Series(hashes),
            bin=pl.Series((hashes >> np.uint64(64 - _BIN_BITS)).astype(np.int64)),
        )
        return amounts.filter(pl.col("amount") > 0)

    def _histogram(self, records: Records) -> pl.DataFrame:
        def summed(amounts: pl.DataFrame) -> pl.DataFrame:
            return amounts.group_by("source", "bin").agg(pl.col("amount", "once").sum())

        return summed(records.collect(lambda part: summed(self._amounts(part.records()))))

    def _sizes(self, histogram: pl.DataFrame, column: str) -> Sizes:
        return np.bincount(histogram["source"], histogram[column], len(self.share)).astype(np.float64)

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
