"""Finds the rows that were edited between two versions: one that went and one that came, which share a side."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from sft_core.data.examples import REQUIRED, Examples
from sft_core.data.rows import Int64, offsets_of
from sft_core.store.manifest import Shard
from sft_core.store.row_hashes import Hashes, hash_rows
from sft_core.store.rows import read_row
from sft_core.store.shards import read_examples, read_footer
from sft_core.store.storage import Store

Aspect = Literal["weight", "label", "rejected answer", "chosen answer", "preference", "image"]
"""What an edit changes. The preference is which of the same two answers is the chosen one."""
_EXAMPLES, _THREADS = 3, 4
_NO_LABEL = 2


class Edit(BaseModel):
    origin: str
    """In the new version."""
    old: Any = Field(default=None, exclude=True)
    new: Any = Field(default=None, exclude=True)
    """With `old`, the row."""


class Edits(BaseModel):
    rows: int
    examples: list[Edit]


class Changed(NamedTuple):
    """The rows that only one version has."""

    shards: list[Shard]
    is_changed: list[NDArray[np.bool_]]
    """[rows], for each shard."""


class _Keys(NamedTuple):
    """[changed rows], each."""

    shard: Hashes
    row: Hashes
    """With `shard`, its place."""
    tokens: Hashes
    """The hash of its ids, its mask and its images."""
    weighted: Hashes
    """The hash of those and its weights."""
    rejected: Hashes
    """As `tokens`, of its rejected side. 0 with none."""
    label: Hashes
    text: Hashes
    """For a row with images: the hash of its ids and its mask without them. Else 0."""


def find_edits(store: Store, removed: Changed, added: Changed) -> dict[Aspect, Edits]:
    """It reads the blocks that hold these rows. A row that changed in two ways counts under both."""
    old, new = _keys(store, removed), _keys(store, added)

    def example(before: int, after: int) -> Edit:
        old_row = read_row(store, removed.shards[old.shard[before]], int(old.row[before]))
        new_row = read_row(store, added.shards[new.shard[after]], int(new.row[after]))
        return Edit(origin=new_row.origin, old=old_row.tokens, new=new_row.tokens)

    found = {}
    for aspect, before, after in _edits(old, new):
        if len(after):
            first = np.argsort(after)[:_EXAMPLES]
            found[aspect] = Edits(rows=len(after), examples=list(map(example, before[first], after[first])))
    return found


def _edits(old: _Keys, new: _Keys) -> Iterator[tuple[Aspect, Int64, Int64]]:
    """Each with the numbers of its rows before and after. The closest likeness is tried first."""
    is_free = np.ones(len(old.row), bool), np.ones(len(new.row), bool)

    def match(before: Hashes, after: Hashes) -> tuple[Int64, Int64]:
        """The rows with equal keys, among those that have no match yet. A key of 0 matches nothing."""
        left, right = np.flatnonzero(is_free[0] & (before != 0)), np.flatnonzero(is_free[1] & (after != 0))
        _, in_left, in_right = np.intersect1d(_distinct(before[left]), _distinct(after[right]), return_indices=True)
        is_free[0][left[in_left]] = is_free[1][right[in_right]] = False
        return left[in_left], right[in_right]

    old_sides = _in_order(old.tokens, old.rejected)
    same_sides = match(old_sides, _in_order(new.tokens, new.rejected))
    yield "preference", *match(old_sides, _in_order(new.rejected, new.tokens))
    before, after = np.hstack([same_sides, match(old.tokens, new.tokens)])
    aspects: dict[Aspect, NDArray[np.bool_]] = {
        "weight": old.weighted[before] != new.weighted[after],
        "label": _differ(old.label[before], new.label[after], absent=_NO_LABEL),
        "rejected answer": _differ(old.rejected[before], new.rejected[after], absent=0),
    }
    yield from ((aspect, before[differs], after[differs]) for aspect, differs in aspects.items())
    yield "chosen answer", *match(old.rejected, new.rejected)
    yield "image", *match(old.text, new.text)


def _in_order(first: Hashes, second: Hashes) -> Hashes:
    """One key for two hashes, which changes if they trade places."""
    return first + np.uint64(3) * second


def _distinct(keys: Hashes) -> Hashes:
    """So that the nth copy of a row matches the other version's nth."""
    return keys + occurrences(keys).astype(np.uint64)


def _differ(old: Hashes, new: Hashes, absent: int) -> NDArray[np.bool_]:
    """What only one version has is a change of the dataset's kind, and no edit."""
    return np.asarray((old != new) & (old != absent) & (new != absent))


def occurrences(values: Hashes) -> Int64:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def _keys(store: Store, changed: Changed) -> _Keys:
    def of_shard(number: int) -> list[Hashes]:
        shard, found = changed.shards[number], []
        footer = read_footer(store, shard)
        for index, (start, end) in enumerate(pairwise(offsets_of([block.rows for block in shard.blocks]))):
            if len(rows := np.flatnonzero(changed.is_changed[number][start:end])):
                places = np.array([np.full(len(rows), number), start + rows], np.uint64)
                found.append(np.vstack([places, _hashes(read_examples(store, shard, footer, index).take(rows))]))
        return found

    numbers = [number for number, is_changed in enumerate(changed.is_changed) if is_changed.any()]
    with ThreadPoolExecutor(_THREADS) as threads:
        return _Keys(*np.hstack([block for found in threads.map(of_shard, numbers) for block in found]))


def _hashes(examples: Examples) -> Hashes:
    """[5, rows]: the last fields of `_Keys`."""

    def of(*names: str) -> Hashes:
        return hash_rows(Examples({name: examples.columns[name] for name in names if name in examples.columns}))

    rejected = np.zeros(len(examples), np.uint64)
    if examples.are_pairs:
        rejected = hash_rows(examples.rejected.with_images(examples.images_of_each()))
    labels = examples["desirable"] if "desirable" in examples.columns else np.full(len(examples), _NO_LABEL)
    tokens, weighted = of(*REQUIRED, "images"), of(*REQUIRED, "images", "loss_weights")
    text = of(*REQUIRED) * (np.diff(examples.images.offsets) > 0)
    return np.vstack([tokens, weighted, rejected, labels.astype(np.uint64), text])
