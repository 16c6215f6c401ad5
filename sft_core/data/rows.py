"""Rows of any length as one flat array and its offsets."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sft_core.data.images import HASH, as_keys

IGNORED = -100
"""The label of a token that is not trained."""
Int32 = NDArray[np.int32]
Int64 = NDArray[np.int64]
Float32 = NDArray[np.float32]
Number = TypeVar("Number", bound=np.generic)
Row = dict[str, NDArray[Any]]
"""The columns of one example."""


def as_lists(row: Row) -> dict[str, Any]:
    """For JSON. An image is given by its hash."""
    return {name: (as_keys(values[:, HASH]) if name == "images" else values.tolist()) for name, values in row.items()}


def offsets_of(lengths: ArrayLike) -> Int64:
    """[n] lengths to [n + 1] offsets."""
    sizes = np.asarray(lengths)
    offsets = np.empty(len(sizes) + 1, np.int64)
    offsets[0], offsets[1:] = 0, sizes  # A sum that widens its input as it goes is four times slower.
    return offsets.cumsum(out=offsets)


def gather(values: NDArray[Number], starts: Int64, lengths: Int64) -> NDArray[Number]:
    """The ranges `values[start : start + length]`, end to end."""
    offsets = offsets_of(lengths)
    return np.asarray(values.take(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]), axis=0))
