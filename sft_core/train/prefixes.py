"""Shared prefixes: the rows of a microbatch as a trie, in which each token that they have in common is computed once.

Sorted by their tokens, rows are the trie's paths from left to right. Each has its first tokens in common with the row
before it, and adds a branch. Laid end to end, the branches are the trie depth first:

    rows       a b c d    a b e    x y
    laid out   a b c d        e    x y
    positions  0 1 2 3        2    0 1

A branch attends to its own whole row, wherever those tokens lie, so it gets what it would have got alone.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sft_core.data.examples import Examples
from sft_core.data.images import POSITION
from sft_core.data.packing import pack
from sft_core.data.rows import Int32, Int64, offsets_of

_LEAST_SHARED = 8
"""A shorter prefix, such as the header of a chat's first turn, saves too little."""
_LEAST_PART = 1 / 16
"""Examples are kept in one pass for a prefix that is at least this part of them."""
_KEYS = 1 / 12
"""About the part of a token's activations that its keys and values are. Each row has a copy of those."""


class Trie(NamedTuple):
    order: Int64
    """[rows], as they are laid out."""
    shared: Int64
    """[rows], in that order: the tokens that each has in common with the one before. It adds at least one."""

    @classmethod
    def of(cls, rows: Examples) -> "Trie":
        tokens = _tokens(rows)
        order = sorted(range(len(rows)), key=lambda row: tokens[row].tobytes())
        shared = [0, *(_common(tokens[before], tokens[row]) for before, row in pairwise(order))]
        return cls(np.array(order), np.array(shared)) if any(shared) else cls.apart(len(rows))

    @classmethod
    def apart(cls, rows: int) -> "Trie":
        """Rows that share nothing."""
        return cls(np.arange(rows), np.zeros(rows, np.int64))

    def places(self, lengths: Int32) -> Int64:
        """Where each token is laid out. The rows of these lengths, and the result, are in the trie's order."""
        offsets, branches = offsets_of(lengths), offsets_of(lengths - self.shared)
        places = np.arange(offsets[-1]) + np.repeat(branches[1:] - offsets[1:], lengths)
        for row in np.flatnonzero(self.shared):
            start, before, count = offsets[row], offsets[row - 1], self.shared[row]
            places[start : start + count] = places[before : before + count]
        return places


def group(examples: Examples, tokens: int, tree_tokens: int) -> list[list[int]]:
    """The examples of each microbatch. It has `tokens` at most, or `tree_tokens` if it is all one tree."""
    trie, sizes = Trie.of(examples), _sizes(examples)
    sizes_in_order = sizes[trie.order]
    savings = np.where(trie.shared >= _LEAST_PART * sizes_in_order, trie.shared * (1 - _KEYS), 0)
    trees: list[tuple[list[int], int]] = []
    for root, end in pairwise([*np.flatnonzero(savings == 0), len(examples)]):
        for first, last in pairwise(root + _cuts(sizes_in_order[root:end], savings[root:end], tree_tokens)):
            size = sizes_in_order[first:last].sum() - savings[first + 1 : last].sum()
            trees.append((trie.order[first:last].tolist(), int(size)))
    trees.sort()
    microbatches = pack(np.array([size for _, size in trees], np.int32), tokens)
    return [[example for tree in together for example in trees[tree][0]] for together in microbatches]


def _tokens(rows: Examples) -> list[NDArray[np.integer]]:
    """Any two images have the same ids. So an image's first is replaced by its hash, where rows with two then part."""
    ids, offsets = rows.columns["input_ids"]
    images, of_rows = rows.images
    if len(images):
        ids = ids.astype(np.int64)
        ids[np.repeat(offsets[:-1], np.diff(of_rows)) + images[:, POSITION].astype(np.int64)] = images[:, 0].astype(
            np.int64
        )
    return np.split(ids, offsets[1:-1])


def _common(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    most = min(len(first), len(second) - 1)
    differs = np.flatnonzero(first[:most] != second[:most])
    count = int(differs[0]) if len(differs) else most
    return count if count >= _LEAST_SHARED else 0


def _sizes(examples: Examples) -> Int64:
    """The tokens that each example takes in a microbatch of its own."""
    if not examples.are_pairs:
        return examples.lengths.astype(np.int64)
    rejected = examples.rejected.with_images(examples.images_of_each())
    shared = np.array(list(map(_common, _tokens(examples), _tokens(rejected))))
    return np.asarray(np.ceil(examples.lengths + rejected.lengths - shared * (1 - _KEYS)), np.int64)


def _cuts(sizes: Int64, savings: NDArray[np.float64], tokens: int) -> Int64:
    """The bounds of the parts of a tree, such that each fits and the fewest tokens are computed again."""
    added = np.concatenate([[0], np.cumsum(sizes - savings)])
    if added[-1] <= tokens:
        return np.array([0, len(sizes)])
    least, starts = np.zeros(len(sizes) + 1), [0]  # For each number of rows: their cost, and their last part's start.
    for end in range(1, len(sizes) + 1):
        parts = added[end] - added[:end] + savings[:end]
        costs = least[:end] + parts
        costs[:-1][parts[:-1] > tokens] = np.inf  # A row alone may be larger.
        starts.append(int(costs.argmin()))
        least[end] = costs.min()
    bounds = [len(sizes)]
    while bounds[-1]:
        bounds.append(starts[bounds[-1]])
    return np.array(bounds[::-1])
