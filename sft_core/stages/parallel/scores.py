"""The evidence that some lines translate some others, in nats: how much likelier they are so than by chance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sft_core.data.rows import offsets_of
from sft_core.stages.parallel.lexicon import Floats, Lexicon, Lines

STEPS = [(1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (1, 3), (3, 2), (2, 3), (4, 1), (1, 4), (1, 0), (0, 1)]
"""How many lines of each side a step takes."""
USUAL_CHANCES = np.array([0.9, 0.025, 0.025, 0.006, 0.003, 0.003, 0.001, 0.001, 0.0005, 0.0005, 0.0175, 0.0175])
IMPOSSIBLE = -1e9
_LONGEST = 4
_EXPLAINED = 0.6
"""The share of a line's words that its partner's account for. The rest come by chance."""
_EQUAL_WORD = 0.6
_LEXICAL_WEIGHT = 0.5
"""Of each direction, since both tell the same."""
_FREEDOM = 5


@dataclass(frozen=True)
class Model:
    vocabulary: dict[str, int]
    forward: Lexicon
    backward: Lexicon
    ratio: float
    """Of the target's length to the source's."""
    variance: float
    """Of the difference in length, for each character."""
    mean_length: float
    chances: Floats
    """[steps]"""

    def evidence(self, src: Lines, trg: Lines) -> tuple[Floats, Floats]:
        """Of lengths, and of words: [steps, src + 1, trg + 1], by the lines at which a step ends. A skip has none."""
        by_length = np.zeros((len(STEPS), len(src) + 1, len(trg) + 1))
        by_words = np.zeros_like(by_length)
        forward, backward = _explained(src, trg, self.forward), _explained(trg, src, self.backward)
        left, right = offsets_of(src.lengths) * self.ratio**0.5, offsets_of(trg.lengths) / self.ratio**0.5
        for step, (a, b) in enumerate(STEPS):
            by_length[step, :a], by_length[step, :, :b] = IMPOSSIBLE, IMPOSSIBLE
            if 0 < a <= len(src) and 0 < b <= len(trg):
                by_length[step, a:, b:] = self._lengths((left[a:] - left[:-a])[:, None], right[b:] - right[:-b])
                one, other = forward[a - 1], backward[b - 1]
                by_words[step, a:, b:] = _LEXICAL_WEIGHT * (one[:, b:] - one[:, :-b] + (other[:, a:] - other[:, :-a]).T)
        return by_length, by_words

    def _lengths(self, left: Floats, right: Floats) -> Floats:
        """Their difference follows Student's t. By chance, lengths would be exponential."""
        mean = (left + right) / 2
        variance = self.variance * (mean + 4)
        # At five degrees of freedom, the constant of the density is 1 / sqrt(7).
        density = -(_FREEDOM + 1) / 2 * np.log1p((left - right) ** 2 / (_FREEDOM * variance)) - np.log(7 * variance) / 2
        return np.asarray(density + np.log(self.mean_length) + mean / self.mean_length)


def _explained(given: Lines, scored: Lines, lexicon: Lexicon) -> list[NDArray[np.float32]]:
    """For spans of 1, 2, … given lines: [spans, scored + 1], the running sum of the evidence of each scored line."""
    words, column, counts = np.unique(scored.words, return_inverse=True, return_counts=True)
    place, translation, chance = lexicon.translations(given.words)
    place, translation = np.r_[place, : len(given.words)], np.r_[translation, given.words]  # A word can stay as it is.
    chance = np.r_[chance, np.full(len(given.words), _EQUAL_WORD)]
    found = np.asarray(np.searchsorted(words, translation))
    is_there = np.r_[words, -1][found] == translation
    cells = given.line_of_word[place[is_there]] * len(words) + found[is_there]
    chances = np.bincount(cells, chance[is_there], len(given) * len(words)).reshape(len(given), len(words))
    usual = lexicon.frequencies.take(words, mode="clip")
    tells = (usual > 0) | np.isin(words, given.words)  # Of any other word, nothing is known.
    ratios = (chances / ((usual + counts / (len(scored.words) + 200)) / 2))[:, tells].astype(np.float32)
    ratios += np.bincount(given.line_of_word, lexicon.unexplained.take(given.words, mode="clip"), len(given))[:, None]
    columns, edges = (np.cumsum(tells) - 1)[column[tells[column]]], offsets_of(tells[column])[scored.edges]
    telling = np.flatnonzero(np.diff(edges))  # The lines that have such a word.
    sums, spans = [], np.zeros((len(given) + 1, ratios.shape[1]), np.float32)
    for size in range(1, min(_LONGEST, len(given)) + 1):
        spans = spans[:-1] + ratios[size - 1 :]
        sizes = (given.edges[size:] - given.edges[:-size] + 1).astype(np.float32)[:, None]
        of_words = np.log(_EXPLAINED * spans / sizes + (1 - _EXPLAINED)).take(columns, 1)
        of_lines = np.zeros((len(spans), len(scored) + 1), np.float32)
        of_lines[:, telling + 1] = np.add.reduceat(of_words, edges[telling], 1)
        sums.append(of_lines.cumsum(1))
    return sums
