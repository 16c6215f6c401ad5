"""Which words translate which: IBM Model 1, learnt from a source's own line pairs."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sft_core.data.rows import Int64, gather, offsets_of

Floats = NDArray[np.float64]
_ONE_EACH = "\u3040-\u309f\u3400-\u9fff\uac00-\ud7a3\u0e00-\u0e7f"
_WORD = re.compile(rf"[{_ONE_EACH}?!:(]|\d+|[\u30a0-\u30ff]+|[^\W\d_{_ONE_EACH}\u30a0-\u30ff]+")
_MARKS = re.compile("[\u0300-\u036f\u0900-\u0903\u093a-\u094f]")
_STEM, _MOST_WORDS, _MOST_CHARACTERS = 5, 200, 4000
_SMOOTHING = 2
_ROUNDS, _SMALLEST_CHANCE = 4, 0.01
_PASSAGE, _FEWEST_PASSAGES = 32, 2


@lru_cache(8192)  # Learning reads each line of its sample several times.
def words_of(line: str) -> tuple[str, ...]:
    """The first letters of each, without accents, so that inflected forms and most names meet. Each counts once."""
    line = line[:_MOST_CHARACTERS]  # Normalizing takes quadratic time in a run of accents.
    if not line.isascii():
        line = unicodedata.normalize("NFC", _MARKS.sub("", unicodedata.normalize("NFKD", line)))
    return tuple(dict.fromkeys([word[:_STEM] for word in _WORD.findall(line.casefold())]))[:_MOST_WORDS]


@dataclass(frozen=True)
class Lines:
    """One side of a document."""

    words: Int64
    """As numbers, which both sides share."""
    edges: Int64
    lengths: Int64
    """[lines]: in characters."""

    @classmethod
    def of(cls, lines: Sequence[str], known: dict[str, int], new: dict[str, int]) -> "Lines":
        """A word that is not `known` gets its number from `new`, which grows."""
        found = list(map(words_of, lines))
        words = [known[w] if w in known else new.setdefault(w, len(known) + len(new)) for line in found for w in line]
        lengths = np.array([len(line.strip()) for line in lines], np.int64)
        return cls(np.array(words, np.int64), offsets_of(np.array(list(map(len, found)), np.int64)), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def part(self, first: int, last: int) -> "Lines":
        edges = self.edges[first : last + 1]
        return Lines(self.words[edges[0] : edges[-1]], edges - edges[0], self.lengths[first:last])

    @property
    def line_of_word(self) -> Int64:
        return np.repeat(np.arange(len(self)), np.diff(self.edges))


@dataclass(frozen=True)
class Lexicon:
    """For one direction. Each array by word has a last item that stands for all unknown words."""

    starts: Int64
    """[words + 2]: where the translations of each given word begin."""
    targets: Int64
    chances: Floats
    unexplained: Floats
    """[words + 1]: the chance that each gives just any word. It is high for one that was seldom seen."""
    frequencies: Floats
    """[words + 1]: of each word on the translated side, or 0 if no word is known to give it."""

    @classmethod
    def learn(cls, given: Lines, translated: Lines, size: int) -> "Lexicon":
        """Line n of one translates line n of the other. `size` is that of the vocabulary."""
        lines, sizes = translated.line_of_word, np.diff(given.edges)
        slot = np.repeat(np.arange(len(lines)), sizes[lines])  # [links]: the translated word that each explains.
        sources = gather(given.words, given.edges[lines], sizes[lines])
        pairs, link = np.unique(sources * size + translated.words[slot], return_inverse=True)
        together = _passages(link, lines[slot] // _PASSAGE, len(pairs))
        source, target = np.divmod(pairs, max(1, size))
        frequencies = np.bincount(translated.words, minlength=size + 1) / max(1, len(translated.words))
        chances, by_chance = np.ones(len(pairs)), frequencies[translated.words]
        for _ in range(_ROUNDS):
            weights = chances[link]
            weights /= (np.bincount(slot, weights, len(lines)) + by_chance)[slot]
            counts = np.bincount(link, weights, len(pairs))
            chances = counts / (np.bincount(source, counts, size)[source] + _SMOOTHING)
        # Words that met in one passage would only vouch for that passage's own pairing, right or wrong.
        kept = (together >= _FEWEST_PASSAGES) & (chances >= _SMALLEST_CHANCE)
        frequencies[np.bincount(target[kept], minlength=size + 1) == 0] = 0
        starts = offsets_of(np.bincount(source[kept], minlength=size + 1))
        unexplained = 1 - np.bincount(source[kept], chances[kept], size + 1).astype(np.float64)
        return cls(starts, target[kept], chances[kept], unexplained, frequencies)

    def translations(self, words: Int64) -> tuple[Int64, Int64, Floats]:
        """For each translation of each word: that word's place, the translation, and its chance."""
        rows = np.minimum(words, len(self.starts) - 2)
        sizes = self.starts[rows + 1] - self.starts[rows]
        entries = np.repeat(self.starts[rows] - offsets_of(sizes)[:-1], sizes) + np.arange(sizes.sum())
        return np.repeat(np.arange(len(words)), sizes), self.targets[entries], self.chances[entries]


def _passages(link: Int64, passage: Int64, size: int) -> Int64:
    """[size]: in how many passages each pair of words is linked. `passage` rises."""
    counts = np.zeros(size, np.int64)
    for links in np.split(link, np.flatnonzero(np.diff(passage)) + 1):
        counts[links] += 1  # An index that repeats is counted once.
    return counts
