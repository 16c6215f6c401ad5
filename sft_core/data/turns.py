"""Finds the trained turns of rows from their loss mask."""

from typing import NamedTuple

import numpy as np

from sft_core.data.examples import Examples
from sft_core.data.rows import Int64, offsets_of


class Turns(NamedTuple):
    """Each is a run of targets. All are [turns], in the order of the targets."""

    row: Int64
    start: Int64
    """In its row. Plain text starts at 1, and so has no prompt."""
    length: Int64

    @classmethod
    def of(cls, rows: Examples) -> "Turns":
        starts, ends = np.flatnonzero(np.diff(rows.is_target, prepend=False, append=False)).reshape(-1, 2).T
        offsets = offsets_of(rows.lengths)
        row = np.searchsorted(offsets, starts, "right") - 1
        return cls(row, starts - offsets[row], ends - starts)

    @property
    def first_targets(self) -> Int64:
        return offsets_of(self.length)[:-1]

    @property
    def has_prompt(self) -> np.typing.NDArray[np.bool_]:
        return self.start > 1
