"""Examples: the rows of a dataset as named columns, with no Python object for a token.

A column is declared once, in `COLUMNS`. The cache, the shards, the row hashes and the loader then carry it in any
dataset that has it. What fills it calls `Examples.with_columns`.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sft_core.data.images import NO_IMAGES, ImageValues
from sft_core.data.rows import IGNORED, Int32, Int64, Row, gather, offsets_of
from sft_core.errors import SftError

Kind = Literal["sft", "pairs", "labelled"]
"""What an example is: an answer to learn, a chosen and a rejected answer, or an answer that is good or bad."""


class Per(enum.Enum):
    """What a column has one value for. A value is a number, or a vector of the same size throughout a dataset."""

    TOKEN = enum.auto()
    TARGET = enum.auto()
    """A trained token, other than a row's first, which nothing predicts."""
    EXAMPLE = enum.auto()
    REJECTED_TOKEN = enum.auto()
    """A token of a pair's rejected side. Tokens and targets are those of its chosen side."""
    IMAGE = enum.auto()
    """The sides of a pair have the same images, at the same positions."""


class Column(NamedTuple):
    """The declaration of a column."""

    per: Per
    dtype: type[np.generic]
    padding: float = 0
    """What a padded batch holds where the column has no value."""
    default: float | None = None
    """For a column of numbers: the value in rows that lack it. With None, all rows of a dataset have it or none do."""


REFERENCE, TEACHER_IDS, TEACHER_LOG_PROBS = "reference_log_probs", "teacher_top_ids", "teacher_top_log_probs"
COLUMNS = {
    "input_ids": Column(Per.TOKEN, np.int32),
    "labels": Column(Per.TOKEN, np.int32, padding=IGNORED),
    "loss_weights": Column(Per.TOKEN, np.float32, default=1),  # Also where a token is not trained.
    "rejected_input_ids": Column(Per.REJECTED_TOKEN, np.int32),
    "rejected_labels": Column(Per.REJECTED_TOKEN, np.int32, padding=IGNORED),
    "desirable": Column(Per.EXAMPLE, np.bool_),
    "images": Column(Per.IMAGE, np.uint64, default=0),  # `data.images` has what its numbers mean.
    # No shard has these. The trainer's loader adds them from a model's scores.
    REFERENCE: Column(Per.EXAMPLE, np.float64),  # Of the example's row, and of its rejected or mismatched one.
    TEACHER_IDS: Column(Per.TARGET, np.int32),
    TEACHER_LOG_PROBS: Column(Per.TARGET, np.float16),
}
REQUIRED = ("input_ids", "labels")
"""Every dataset has these. A label is its token's id, or IGNORED."""


class Ragged(NamedTuple):
    """A column's values for some examples, end to end."""

    values: NDArray[Any]
    """[values], or [values, k]."""
    offsets: Int64
    """[examples + 1], from 0."""

    def take(self, rows: ArrayLike) -> "Ragged":
        places = np.asarray(rows, np.int64)
        sizes = np.diff(self.offsets)[places]
        return Ragged(gather(self.values, self.offsets[places], sizes), offsets_of(sizes))


@dataclass(frozen=True, slots=True)
class Examples:
    """Some rows of a dataset. Each column has offsets of its own."""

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

    @property
    def trained_tokens(self) -> Int32:
        """[examples]"""
        labels, offsets = self.columns["labels"]
        return np.add.reduceat(labels != IGNORED, offsets[:-1], dtype=np.int32)

    @property
    def optional(self) -> dict[str, Ragged]:
        """The columns that not every dataset has."""
        return {name: column for name, column in self.columns.items() if name not in REQUIRED}

    @property
    def is_target(self) -> NDArray[np.bool_]:
        """[tokens]"""
        labels, offsets = self.columns["labels"]
        is_target: NDArray[np.bool_] = labels != IGNORED
        is_target[offsets[:-1]] = False
        return is_target

    @property
    def are_pairs(self) -> bool:
        return "rejected_input_ids" in self.columns

    @property
    def rejected(self) -> "Examples":
        """The rejected sides of pairs, as plain examples."""
        return Examples({name: self.columns[f"rejected_{name}"] for name in REQUIRED})

    def with_rejected(self, rejected: "Examples") -> "Examples":
        """Pairs, of which these examples are the chosen sides."""
        return Examples({**self.columns, **{f"rejected_{name}": rejected.columns[name] for name in REQUIRED}})

    @property
    def images(self) -> Ragged:
        """Those of each example, also where the dataset has none."""
        return self.columns.get("images") or Ragged(NO_IMAGES, np.zeros(len(self) + 1, np.int64))

    def with_images(self, of_each: Sequence[ImageValues]) -> "Examples":
        images = Ragged(np.concatenate([NO_IMAGES, *of_each]), offsets_of(list(map(len, of_each))))
        return Examples({**self.columns, "images": images})

    def images_of_each(self) -> list[ImageValues]:
        return np.split(self.images.values, self.images.offsets[1:])[:-1]

    def offsets(self, per: Per) -> Int64:
        """The offsets of a column that has a value for each token, target, example or image."""
        if per is Per.IMAGE:
            return self.images.offsets
        if per is Per.REJECTED_TOKEN:
            return self.rejected.offsets(Per.TOKEN)
        by_token = self.columns["input_ids"].offsets
        if per is Per.TARGET:
            return offsets_of(self.is_target)[by_token]
        return by_token if per is Per.TOKEN else np.arange(len(by_token))

    def take(self, rows: ArrayLike) -> "Examples":
        return Examples({name: column.take(rows) for name, column in self.columns.items()})

    def row(self, index: int) -> Row:
        row = {}
        for name, (values, offsets) in self.columns.items():
            is_single = COLUMNS[name].per is Per.EXAMPLE
            row[name] = values[index] if is_single else values[offsets[index] : offsets[index + 1]]
        return row

    def with_columns(self, **columns: ArrayLike) -> "Examples":
        """Add declared columns, each given as the values of all examples end to end."""
        added = {}
        for name, given in columns.items():
            column = COLUMNS[name]
            values, offsets = np.ascontiguousarray(given, column.dtype), self.offsets(column.per)
            if len(values) != offsets[-1]:
                raise ValueError(f"{name} has {len(values)} values for {offsets[-1]} {column.per.name.lower()}s")
            added[name] = Ragged(values, offsets)
        return Examples({**self.columns, **added})

    def with_defaults(self, names: Iterable[str]) -> "Examples":
        """Add those of these columns that the examples lack."""
        filled = {}
        for name in sorted(set(names) - self.columns.keys()):
            column = COLUMNS[name]
            if column.default is None:
                raise SftError(f'Only some rows have "{name}". Give it to all, or build them as two datasets.')
            filled[name] = NO_IMAGES if name == "images" else np.full(self.offsets(column.per)[-1], column.default)
        return self.with_columns(**filled)

    def untrained(self, where: NDArray[np.bool_]) -> "Examples":
        """Take these tokens out of the loss. Those that were targets lose their values in the columns by target."""
        labels, offsets = self.columns["labels"]
        masked = Examples({**self.columns, "labels": Ragged(np.where(where, IGNORED, labels), offsets)})
        by_target = [name for name in self.columns if COLUMNS[name].per is Per.TARGET]
        if "loss_weights" in self.columns:
            masked = masked.with_columns(loss_weights=np.where(where, 1, self["loss_weights"]))
        return masked.with_columns(**{name: self[name][~where[self.is_target]] for name in by_target})
