"""Rows as the encoder works on them: one array of the marked tokens that `data.marked` explains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sft_core.data.examples import Examples, Ragged
from sft_core.data.marked import TOKENS, expand
from sft_core.data.rows import Int32, Int64, offsets_of


@dataclass(frozen=True, slots=True)
class Rows:
    tokens: Int32
    offsets: Int64
    """[rows + 1], from 0."""
    seams: Int32
    """[rows]: trained tokens that begin before their answer does."""

    @classmethod
    def of(cls, tokens: Int32, lengths: ArrayLike) -> "Rows":
        offsets = offsets_of(lengths)
        return cls(tokens, offsets, np.zeros(len(offsets) - 1, np.int32))

    @classmethod
    def concat(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        empty = np.zeros(0, np.int32)
        return cls(
            np.concatenate([empty, *(part.tokens for part in parts)]),
            offsets_of(np.concatenate([empty, *(part.lengths for part in parts)])),
            np.concatenate([empty, *(part.seams for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.seams)

    def __getitem__(self, row: int) -> Int32:
        return self.tokens[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> Int32:
        return np.diff(self.offsets).astype(np.int32)

    def examples(self) -> Examples:
        return expand({TOKENS: Ragged(self.tokens, self.offsets)})

    def slice(self, first: int, last: int) -> "Rows":
        offsets = self.offsets[first : last + 1]
        return Rows(self.tokens[offsets[0] : offsets[-1]], offsets - offsets[0], self.seams[first:last])

    def splice(self, changes: Mapping[tuple[int, int], "Rows"]) -> "Rows":
        """Replace ranges of rows, given as (first, last) in rising order. An empty range inserts."""
        parts, done = [], 0
        for (first, last), rows in changes.items():
            parts += [self.slice(done, first), rows]
            done = last
        return Rows.concat([*parts, self.slice(done, len(self))])
