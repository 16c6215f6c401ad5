"""The word 5-grams of records, without their boilerplate, and their MinHash bands. This runs in workers."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sft_core.data.hashing import keyed_hash
from sft_core.data.rows import Int64, offsets_of
from sft_core.data.words import ANSWER, DIALOGUE, SYSTEM, Hashes, Words, covered, grams, hash_of_each

Keys = NDArray[np.uint64]
SIZE = 5
NO_BOILERPLATE: Hashes = np.zeros(0, np.uint32)
_FEW_WORDS, _SMALL_SHARE, _LONG_ANSWER = 5, 0.1, 20
_MOST_MISSED, _HASHES, _FEWEST_ROWS = 0.005, 72, 3
_BLOCK = 1 << 15
"""So many shingles stay in the CPU's cache through all the permutations."""


@dataclass(frozen=True)
class Shingles:
    values: Hashes
    edges: Int64
    """[records + 1]"""
    counts: NDArray[np.bool_]
    """[shingles]: whether each counts, which boilerplate does only in a record that is nearly all boilerplate."""
    is_own: NDArray[np.bool_]
    """[words]: whether each lies outside all boilerplate."""

    @classmethod
    def of(cls, words: Words, boilerplate: Hashes = NO_BOILERPLATE) -> "Shingles":
        """A record of under five words has one shingle, of all of them."""
        found, is_whole = grams(words.hashes, words.edges, SIZE)
        lengths = np.diff(words.edges)
        is_short = (lengths > 0) & (lengths < SIZE)
        if is_short.any():
            short, firsts = words.of_records(is_short), words.edges[:-1][is_short]
            found[firsts], is_whole[firsts] = hash_of_each(short.hashes, short.edges), True
        values = (found >> np.uint64(32)).astype(np.uint32)
        counts = is_own = np.ones(len(values), bool)
        if len(boilerplate):
            is_common = is_in(values, boilerplate) & is_whole
            is_own = ~covered(is_common & np.repeat(~is_short, lengths), SIZE)
            counts = ~is_common | np.repeat(_is_nearly_all(words, is_own), lengths)
        edges = offsets_of(np.maximum(lengths - SIZE + 1, lengths > 0))
        return cls(values[is_whole], edges, counts[is_whole], is_own)

    def of_record(self, row: int) -> Hashes:
        return self.values[self.edges[row] : self.edges[row + 1]]


def is_in(values: Hashes, wanted: Hashes) -> NDArray[np.bool_]:
    """`wanted` is sorted. A table of its low bits rules out most values, far sooner than a search for each."""
    if not len(wanted):
        return np.zeros(len(values), bool)
    mask = np.uint32((1 << min(28, len(wanted).bit_length() + 5)) - 1)
    table = np.zeros(int(mask) + 1, bool)
    table[wanted & mask] = True
    found = table.take(values & mask)
    suspects = np.flatnonzero(found)
    found[suspects] = wanted.take(np.searchsorted(wanted, values[suspects]), mode="clip") == values[suspects]
    return np.asarray(found)


def _is_nearly_all(words: Words, is_own: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """[records]. A long instruction with a short question and answer of its own is not nearly all boilerplate."""
    is_answer = words.is_of_kind(ANSWER)
    own, answer, own_answer = (
        np.diff(offsets_of(flags)[words.edges]) for flags in (is_own, is_answer, is_own & is_answer)
    )
    has_stock_answer = (answer >= _LONG_ANSWER) & (2 * own_answer < answer)
    return np.asarray((own < _FEW_WORDS) | (has_stock_answer & (own <= _SMALL_SHARE * np.diff(words.edges))))


def band_shape(threshold: float) -> tuple[int, int]:
    """Bands, and rows in each: the most rows at which a pair just at the threshold is missed once in 200 times."""

    def bands(rows: int) -> int:
        return math.ceil(math.log(_MOST_MISSED) / math.log(1 - min(threshold, 0.999) ** rows))

    rows = max((rows for rows in range(_FEWEST_ROWS, 25) if rows * bands(rows) <= _HASHES), default=_FEWEST_ROWS)
    return bands(rows), rows


def band_keys(shingles: Shingles, bands: int, rows: int) -> Keys:
    """[bands, records]: the MinHash of the shingles that count. 0 for a record with none."""
    values, edges = shingles.values, shingles.edges
    if not shingles.counts.all():
        values, edges = values[shingles.counts], offsets_of(shingles.counts)[edges]
    has_any = np.diff(edges) > 0
    starts = np.append(edges[:-1][has_any], len(values))
    factors = keyed_hash(np.arange(bands * rows), "minhash").astype(np.uint32) | np.uint32(1)
    least = np.empty((bands * rows, len(starts) - 1), np.uint32)
    cuts = np.unique(np.searchsorted(starts, np.r_[0 : len(values) : _BLOCK, len(values)]))
    for first, last in pairwise(cuts.tolist()):
        block, inner = values[starts[first] : starts[last]], starts[first:last] - starts[first]
        permuted = np.empty_like(block)
        for row, factor in enumerate(factors):
            np.minimum.reduceat(np.multiply(block, factor, out=permuted), inner, out=least[row, first:last])
    weights = keyed_hash(np.arange(rows), "bands") | np.uint64(1)
    keys = np.zeros((bands, len(has_any)), np.uint64)
    keys[:, has_any] = (least.reshape(bands, rows, len(starts) - 1) * weights[:, None]).sum(1, dtype=np.uint64)
    return keys


def exact_keys(words: Words) -> Keys:
    """[records]: equal for records that have the same words and symbols, system prompts included."""
    return hash_of_each(words.hashes, words.edges) + hash_of_each(words.symbols, offsets_of(words.turns))


def copy_sketch(words: Words, boilerplate: Hashes, threshold: float) -> Keys:
    """The keys by which copies meet: [1 + bands, records]. The first is that of the exact words."""
    bands = band_keys(Shingles.of(words.of_kind(DIALOGUE), boilerplate), *band_shape(threshold))
    return np.vstack([exact_keys(words) * (bands[0] != 0), bands])


def twin_sketch(words: Words, threshold: float) -> Keys:
    """The same for twins. Each band also hashes the answers, so that a shared instruction alone fills no bucket."""
    (bands, rows), answers = band_shape(threshold), Shingles.of(words.of_kind(ANSWER))
    whole = band_keys(Shingles.of(words.of_kind(DIALOGUE)), bands, rows)
    has_long_answer = np.diff(answers.edges) > SIZE  # With a shorter one, only the same words make a twin.
    joint = (whole + band_keys(answers, bands, 1) * np.uint64(3)) * has_long_answer
    return np.vstack([exact_keys(words) * (whole[0] != 0), joint])


def twin_shingles(words: Words) -> list[tuple[Hashes, Hashes]]:
    """The distinct shingles of each record, and those of its answers."""
    parts = Shingles.of(words.of_kind(DIALOGUE)), Shingles.of(words.of_kind(ANSWER))
    return [(np.unique(parts[0].of_record(row)), np.unique(parts[1].of_record(row))) for row in range(len(words.ids))]


def distinct_shingles(words: Words) -> list[tuple[int, Hashes]]:
    """Those of each record and of its system prompt, after its id."""
    dialogue, system = Shingles.of(words.of_kind(DIALOGUE)), Shingles.of(words.of_kind(SYSTEM))
    ids = enumerate(words.ids.tolist())
    return [(number, np.union1d(dialogue.of_record(row), system.of_record(row))) for row, number in ids]
