"""Finds benchmark items in records, by the word 4-grams that they share. This runs in workers.

An item is known by its own words. A passage that another item has too is an instruction, a worked example, a document
or a list of options, and a record that holds it does not hold the item.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sft_core.data.rows import Int64, gather, offsets_of
from sft_core.data.words import ASKED, Words, covered, grams, hash_of_each
from sft_core.stages.similar.shingles import is_in

_SIZE, _FEWEST_WORDS = 4, 8
_PASSAGE = 8
"""Two items seldom share so many words in a row by chance."""
_NEVER = np.iinfo(np.int64).max
_COMMON_SHARE, _COMMON_BETWEEN = 0.2, (10, 100)
Overlaps = tuple[Int64, Int64, NDArray[np.float64]]
"""For each find: the record's id, the item's index, and the share of the item that is covered."""


@dataclass(frozen=True)
class ItemIndex:
    """For one benchmark."""

    grams: NDArray[np.uint64]
    """In order, and without those that many items share, or that hold no word of the item's own."""
    places: Int64
    """Of each gram, among the words of all items."""
    item_edges: Int64
    own_before: Int64
    """[words + 1]: how many own words lie before each place. With too few, the least shared ones count too."""
    rarest_before: Int64
    """The same for the words that the fewest items share. They tell an item from the others that it is most like."""
    wholes: dict[int, list[int]]
    """The items with too few such words, by the hash of all their words. Only an equal turn matches one."""

    @classmethod
    def of(cls, items: Words) -> "ItemIndex":
        whole_hashes, lengths = hash_of_each(items.hashes, items.edges), np.diff(items.edges)
        found, holders = _grams_and_holders(items, whole_hashes, _SIZE)
        is_usable = (holders > 0) & (holders <= np.clip(_COMMON_SHARE * len(items.ids), *_COMMON_BETWEEN))
        is_word_usable = covered(is_usable, _SIZE)
        sharers = np.where(is_word_usable, _sharers(items, whole_hashes), _NEVER)
        ranked = np.append(sharers[np.lexsort((sharers, np.repeat(np.arange(len(lengths)), lengths)))], 0)
        fewest, enough = (ranked[items.edges[:-1] + np.clip(lengths - 1, 0, rank)] for rank in (0, _FEWEST_WORDS - 1))
        own_before, rarest_before = (
            offsets_of(is_word_usable & (sharers <= np.repeat(most, lengths))) for most in (enough, fewest)
        )
        wholes: dict[int, list[int]] = {}
        for item in np.flatnonzero(np.diff(own_before[items.edges]) < _FEWEST_WORDS).tolist():
            wholes.setdefault(int(whole_hashes[item]), []).append(item)
        places = np.flatnonzero(is_usable)
        places = places[own_before[places + _SIZE] > own_before[places]]
        places = places[np.argsort(found[places])]
        return cls(found[places], places, items.edges, own_before, rarest_before, wholes)

    def find(self, words: Words, found: NDArray[np.uint64], is_whole: NDArray[np.bool_]) -> Overlaps:
        """`found` and `is_whole` are the grams of these words."""
        suspects = np.flatnonzero(is_whole & is_in(_high(found), _high(self.grams)))
        first, last = (np.searchsorted(self.grams, found[suspects], side) for side in ("left", "right"))
        stride = int(self.item_edges[-1]) + _SIZE
        hits = np.repeat(_owners(words.edges, suspects), last - first) * stride + gather(
            self.places, first, last - first
        )
        hits = np.unique(hits)  # Each is a record and a place in an item.
        places, count = hits % stride, len(self.item_edges) - 1
        pairs, inverse = np.unique(hits // stride * count + _owners(self.item_edges, places), return_inverse=True)
        records, items = np.divmod(pairs, count)
        ends = places + _newly_covered(hits)

        def held_and_all(before: Int64) -> tuple[NDArray[Any], Int64]:
            return np.bincount(inverse, before[ends] - before[places]), np.diff(before[self.item_edges])[items]

        (held, own), (held_rarest, rarest) = held_and_all(self.own_before), held_and_all(self.rarest_before)
        is_found = (2 * held > own) & (held >= _FEWEST_WORDS) & (2 * held_rarest > rarest)
        equal = np.array(self._equal_turns(words), np.int64).reshape(-1, 2)
        shares = np.r_[held[is_found] / own[is_found], np.ones(len(equal))]
        return words.ids[np.r_[records[is_found], equal[:, 0]]], np.r_[items[is_found], equal[:, 1]], shares

    def _equal_turns(self, words: Words) -> list[tuple[int, int]]:
        if not self.wholes:
            return []
        hashes = hash_of_each(words.hashes, offsets_of(words.sizes))
        turns = np.flatnonzero(np.isin(hashes, np.fromiter(self.wholes, np.uint64)))
        records = _owners(offsets_of(words.turns), turns).tolist()
        return [
            (record, item)
            for record, turn in zip(records, turns, strict=True)
            for item in self.wholes[int(hashes[turn])]
        ]


def find_overlaps(words: Words, indexes: list[ItemIndex]) -> list[Overlaps]:
    """In user turns, plain texts and source sides, for each benchmark."""
    asked = words.of_kind(ASKED)
    found, is_whole = grams(asked.hashes, asked.edges, _SIZE)
    return [index.find(asked, found, is_whole) for index in indexes]


def _grams_and_holders(items: Words, whole_hashes: NDArray[np.uint64], size: int) -> tuple[NDArray[np.uint64], Int64]:
    """[words]: the gram from each on, and how many items hold it, or 0 at an item's end. Copies count once."""
    found, is_whole = grams(items.hashes, items.edges, size)
    places, holders = np.flatnonzero(is_whole), np.zeros(len(found), np.int64)
    distinct = np.unique(found[places] + whole_hashes[_owners(items.edges, places)], return_index=True)[1]
    values, counts = np.unique(found[places][distinct], return_counts=True)
    holders[places] = counts[np.searchsorted(values, found[places])]
    return found, holders


def _sharers(items: Words, whole_hashes: NDArray[np.uint64]) -> Int64:
    """[words]: how many items have the most common passage that each lies in."""
    holders = _grams_and_holders(items, whole_hashes, _PASSAGE)[1]
    sharers = np.maximum(holders, 1)
    for step in range(1, _PASSAGE):
        sharers[step:] = np.maximum(sharers[step:], holders[:-step])
    return sharers


def _high(values: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (values >> np.uint64(32)).astype(np.uint32)


def _owners(edges: Int64, places: Int64) -> Int64:
    return np.searchsorted(edges, places, "right") - 1


def _newly_covered(places: Int64) -> Int64:
    """For grams at rising places: the words of each that the next does not cover too."""
    return np.minimum(np.diff(places, append=places[-1:] + _SIZE), _SIZE)
