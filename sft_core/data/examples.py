"""Examples: the rows of a dataset as named columns, with no Python object for a token."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sft_core.data.rows import IGNORED, Int32, Int64, gather, offsets_of


class Per(enum.Enum):
    """What a column has one value for."""

    TOKEN = enum.auto()
    TARGET = enum.auto()
    """A trained token, other than a row's first, which nothing predicts."""
    EXAMPLE = enum.auto()


class Column(NamedTuple):
    per: Per
    dtype: type[np.generic]
    padding: float = 0


COLUMNS = {
    "input_ids": Column(Per.TOKEN, np.int32),
    "labels": Column(Per.TOKEN, np.int32, padding=IGNORED),
}


class Ragged(NamedTuple):
    """A column's values for some examples, end to end."""

    values: NDArray[Any]
    offsets: Int64
    """[examples + 1], from 0."""


@dataclass(frozen=True)
class Examples:
    columns: Mapping[str, Ragged]

    def __len__(self) -> int:
        return len(self.columns["input_ids"].offsets) - 1

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name].values

    @classmethod
    def of(cls, lengths: ArrayLike, **by_token: NDArray[Any]) -> "Examples":
        offsets = offsets_of(lengths)
        return cls({name: Ragged(values, offsets) for name, values in by_token.items()})

    @property
    def lengths(self) -> Int32:
        return np.diff(self.columns["input_ids"].offsets).astype(np.int32)

    def take(self, rows: ArrayLike) -> "Examples":
        places, taken = np.asarray(rows, np.int64), {}
        for name, (values, offsets) in self.columns.items():
            sizes = np.diff(offsets)[places]
            taken[name] = Ragged(gather(values, offsets[places], sizes), offsets_of(sizes))
        return Examples(taken)
