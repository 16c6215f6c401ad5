"""The order of an epoch: a pure function of the blocks, the key and the global batch G, never of ranks or workers.

1. Blocks are ordered by a keyed hash, with each source's spread evenly, and their items laid end to end.
2. That sequence is cut into gcd(G, 8) equal lanes. What is left over, fewer than G items, is a last, smaller step.
3. Each lane is shuffled inside windows of about 32 blocks.
4. A step takes G / lanes items from each lane. A rank takes a contiguous slice, so it reads only its lanes' blocks.

An item is a row, a packed sequence or a record. Nothing here is as large as the dataset: a window is made when needed.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from sft_core.data.hashing import permutation, uniform
from sft_core.data.rows import Int64, offsets_of

LANES = 8
WINDOW_BLOCKS = 32
RUN_STEPS = 64
"""Bucketing sorts the rows of this many steps together."""

Lengths = Callable[[Int64], Int64]
"""From [n, 2] items to their [n] lengths."""


class Shuffled:
    """A training epoch. Items are (block, index in the block) pairs."""

    def __init__(
        self, counts: Int64, sources: Sequence[str], batch: int, key: object, bucket_by: Lengths | None = None
    ) -> None:
        self._counts, self._key, self._bucket_by = counts, key, bucket_by
        self._blocks = _spread(sources, key)  # [blocks]
        self._starts = offsets_of(counts[self._blocks])  # [blocks + 1]
        self._lanes = math.gcd(batch, LANES)
        self._share = batch // self._lanes
        self._batch, total = batch, int(self._starts[-1])
        self.steps, self._full_steps = -(-total // batch), total // batch
        self._left_over = self._full_steps * batch, total
        windows = max(1, min(self._full_steps, round(len(counts) / self._lanes / WINDOW_BLOCKS)))
        self._window_steps = [number * self._full_steps // windows for number in range(windows + 1)]
        self._window = lru_cache(2 * self._lanes)(self._shuffle_window)
        self._run = lru_cache(1)(self._join_lanes)
        self._stretches = lru_cache(1)(self._list_stretches)

    def items(self, step: int, first: int, last: int) -> Int64:
        """Places `first` to `last` of a step's global batch, as [n, 2]. In the last, smaller step n may be 0."""
        if step == self._full_steps:
            items = self._between(*self._left_over)
            return items[_even_share(len(items), self._batch, first, last)]
        window = bisect_right(self._window_steps, step) - 1
        offset = step - self._window_steps[window]
        lanes = self._lanes_of(first, last)
        skipped = lanes[0] * self._share
        return self._run(lanes, window, offset // RUN_STEPS)[offset % RUN_STEPS, first - skipped : last - skipped]

    def upcoming(self, step: int, first: int, last: int) -> list[tuple[int, int]]:
        """The stretches that hold this step and, from halfway through its window, the next. For `blocks_of`."""
        if step == self._full_steps:
            return [self._left_over]
        window = bisect_right(self._window_steps, step) - 1
        late = 2 * step >= sum(self._window_steps[window : window + 2]) and window + 2 < len(self._window_steps)
        return self._stretches(range(window, window + 1 + late), self._lanes_of(first, last))

    def blocks_of(self, stretch: tuple[int, int]) -> list[int]:
        return list(self._blocks[slice(*self._places(*stretch))].tolist())

    def _lanes_of(self, first: int, last: int) -> range:
        return range(first // self._share, (last - 1) // self._share + 1)

    def _list_stretches(self, windows: range, lanes: range) -> list[tuple[int, int]]:
        return [self._stretch(lane, window) for window in windows for lane in lanes]

    def _stretch(self, lane: int, window: int) -> tuple[int, int]:
        before, steps = lane * self._full_steps, self._window_steps
        return (before + steps[window]) * self._share, (before + steps[window + 1]) * self._share

    def _places(self, start: int, end: int) -> tuple[int, int]:
        return int(np.searchsorted(self._starts, start, "right")) - 1, int(np.searchsorted(self._starts, end, "left"))

    def _shuffle_window(self, lane: int, window: int) -> Int64:
        """[steps, share, 2]"""
        items = self._between(*self._stretch(lane, window))
        return items[permutation(len(items), self._key, "window", lane, window)].reshape(-1, self._share, 2)

    def _between(self, start: int, end: int) -> Int64:
        """[end - start, 2]"""
        first, last = self._places(start, end)
        blocks = self._blocks[first:last]
        # Blocks are shuffled inside too, or a small dataset would end every epoch on the same rows.
        inside = [permutation(int(self._counts[block]), self._key, "block", block) for block in blocks.tolist()]
        items = np.column_stack([np.repeat(blocks, self._counts[blocks]), np.concatenate(inside)])
        return items[start - self._starts[first] : end - self._starts[first]]

    def _join_lanes(self, lanes: range, window: int, run: int) -> Int64:
        """[steps, lanes * share, 2]"""
        return np.concatenate([self._lane_run(lane, window, run) for lane in lanes], axis=1)

    def _lane_run(self, lane: int, window: int, run: int) -> Int64:
        """[steps, share, 2]. All lanes get one order of buckets, so that no rank waits for another's long batch."""
        steps = self._window(lane, window)[run * RUN_STEPS : (run + 1) * RUN_STEPS]
        if self._bucket_by is None:
            return steps
        items = steps.reshape(-1, 2)
        batches = items[np.argsort(self._bucket_by(items), kind="stable")].reshape(-1, self._share, 2)
        return batches[permutation(len(batches), self._key, "run", window, run)]


class Sequential:
    """A validation pass: every item once, in stored order. The last step is shared out evenly."""

    def __init__(self, counts: Int64, batch: int) -> None:
        self._starts, self._batch = offsets_of(counts), batch
        self.steps = -(-int(self._starts[-1]) // batch)

    def items(self, step: int, first: int, last: int) -> Int64:
        size = min(self._batch, int(self._starts[-1]) - step * self._batch)
        places = step * self._batch + _even_share(size, self._batch, first, last)
        blocks = np.searchsorted(self._starts, places, "right") - 1
        return np.column_stack([blocks, places - self._starts[blocks]])

    def upcoming(self, step: int, first: int, last: int) -> list[tuple[int, int]]:
        block = int(np.searchsorted(self._starts, step * self._batch, "right")) - 1
        return [(block, min(block + 2, len(self._starts) - 1))]

    def blocks_of(self, stretch: tuple[int, int]) -> list[int]:
        return list(range(*stretch))


def _even_share(size: int, batch: int, first: int, last: int) -> Int64:
    """Which of a step's `size` items fall to places `first` to `last` of the global batch. Place 0 always gets one."""
    return np.arange(-(-first * size // batch), -(-last * size // batch))


def _spread(sources: Sequence[str], key: object) -> Int64:
    """Give the n blocks of a source one random place in each nth of the epoch."""
    names, places = np.array(sources), np.zeros(len(sources))
    for name in set(sources):
        own = np.flatnonzero(names == name)
        places[own] = (permutation(len(own), key, "source", name) + uniform(own, key, "jitter")) / len(own)
    return np.argsort(places, kind="stable")
