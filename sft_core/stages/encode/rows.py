"""Rows as the encoder works on them: one array of the marked tokens that `data.marked` explains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sft_core.data.examples import Examples, Ragged
from sft_core.data.images import NO_IMAGES, ImageValues
from sft_core.data.marked import TOKENS, expand
from sft_core.data.rows import Float32, Int32, Int64, offsets_of


@dataclass(frozen=True, slots=True)
class Rows:
    tokens: Int32
    offsets: Int64
    """[rows + 1], from 0."""
    seams: Int32
    """[rows]: trained tokens that begin before their answer does."""
    weights: Float32 | None = None
    """[tokens]: that of each one's message. None if all are 1."""
    images: list[ImageValues] | None = None
    """[rows]. None if none has any."""

    @classmethod
    def of(cls, tokens: Int32, lengths: ArrayLike) -> "Rows":
        offsets = offsets_of(lengths)
        return cls(tokens, offsets, np.zeros(len(offsets) - 1, np.int32))

    @classmethod
    def concat(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        empty, weights = np.zeros(0, np.int32), None
        if any(part.weights is not None for part in parts):
            weights = np.concatenate(
                [np.ones(len(p.tokens), np.float32) if p.weights is None else p.weights for p in parts]
            )
        images = None
        if any(part.images for part in parts):
            images = [own for part in parts for own in part.images or [NO_IMAGES] * len(part)]
        return cls(
            np.concatenate([empty, *(part.tokens for part in parts)]),
            offsets_of(np.concatenate([empty, *(part.lengths for part in parts)])),
            np.concatenate([empty, *(part.seams for part in parts)]),
            weights,
            images,
        )

    def __len__(self) -> int:
        return len(self.seams)

    def __getitem__(self, row: int) -> Int32:
        return self.tokens[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> Int32:
        return np.diff(self.offsets).astype(np.int32)

    def examples(self) -> Examples:
        examples = expand({TOKENS: Ragged(self.tokens, self.offsets)})
        return examples.with_images(self.images) if self.images else examples

    def slice(self, first: int, last: int) -> "Rows":
        offsets = self.offsets[first : last + 1]
        start, end = offsets[0], offsets[-1]
        weights = None if self.weights is None else self.weights[start:end]
        images = self.images and self.images[first:last]
        return Rows(self.tokens[start:end], offsets - start, self.seams[first:last], weights, images)

    def splice(self, changes: Mapping[tuple[int, int], "Rows"]) -> "Rows":
        """Replace ranges of rows, given as (first, last) in rising order. An empty range inserts."""
        parts, done = [], 0
        for (first, last), rows in changes.items():
            parts += [self.slice(done, first), rows]
            done = last
        return Rows.concat([*parts, self.slice(done, len(self))])
