"""Marked tokens: `input_ids` and `labels` in one array, as the id where a token is trained and `~id` where it is not.

They take half the room. The encoder works on them, the two caches store them, and the hashes of rows are made of their
bytes, which therefore can never change. Everything else sees `Examples`.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from sft_core.data.examples import Examples, Ragged
from sft_core.data.rows import IGNORED, Int32

TOKENS = "tokens"
"""The name of their column."""


def compact(examples: Examples) -> dict[str, Ragged]:
    """The columns to store: the marked tokens, and then the optional ones by name."""
    ids, offsets = examples.columns["input_ids"]
    tokens = examples["labels"] >> 31
    tokens ^= ids
    return {TOKENS: Ragged(tokens, offsets), **dict(sorted(examples.optional.items()))}


def expand(stored: Mapping[str, Ragged]) -> Examples:
    """The inverse of `compact`."""
    tokens, offsets = stored[TOKENS]
    labels = tokens >> 31  # All ones where untrained. Masking takes less than half the time of `np.where`.
    ids = tokens ^ labels
    labels &= tokens ^ IGNORED
    labels ^= tokens
    columns = {"input_ids": Ragged(ids, offsets), "labels": Ragged(labels, offsets), **stored}
    del columns[TOKENS]
    return Examples(columns)


def mark(ids: Int32, trained: NDArray[np.bool_]) -> Int32:
    return ids ^ (trained.view(np.int8) - np.int8(1))


def ids_of(tokens: Int32) -> Int32:
    return tokens ^ (tokens >> 31)
