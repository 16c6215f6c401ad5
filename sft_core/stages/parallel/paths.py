"""The best monotone path through two lists of lines, with the probability of each of its steps.

A long document is taken a window at a time, each from the last sure step of the one before, so the work is linear.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sft_core.stages.parallel.lexicon import Floats, Lines
from sft_core.stages.parallel.scores import IMPOSSIBLE, STEPS, Model

_WINDOW, _WIDEST = 80, 640
_SURE, _ANCHOR, _FEWEST_ANCHORS = 0.97, 0.9, 0.15
_SURE_SHARE, _ODD_SHARE = 0.5, 0.1
_UNRELATED_NATS, _FAIR_NATS = 6, 2
"""For a document, and for each line."""
_PAD = 4
_ROWS, _COLUMNS = (np.array(sizes[:-1]) for sizes in zip(*STEPS, strict=True))
"""Of all steps but the last, which stays in its row."""


class Step(NamedTuple):
    src: range
    trg: range
    probability: float
    score: float
    """Its evidence, with the chance of such a step."""
    by_words: float

    @property
    def is_one_to_one(self) -> bool:
        return len(self.src) == len(self.trg) == 1


def is_kept(step: Step) -> bool:
    return bool(step.src and step.trg) and step.probability >= _SURE


def is_translation(path: list[Step]) -> bool:
    """Not if most lines are unsure, and it either scores below chance or needs many odd steps to score at all."""
    fewer_lines = min(path[-1].src.stop, path[-1].trg.stop)
    sure = [step.score for step in path if is_kept(step)]
    if len(sure) > _SURE_SHARE * fewer_lines and sum(sure) > 0:  # A long gap lowers only the whole score.
        return True
    score, odd_steps = sum(step.score for step in path), sum(not step.is_one_to_one for step in path)
    is_forced = odd_steps >= max(2, _ODD_SHARE * len(path)) and score + _UNRELATED_NATS < _FAIR_NATS * fewer_lines
    return score > -_UNRELATED_NATS and not is_forced


def best_path(src: Lines, trg: Lines, model: Model) -> list[Step]:
    path: list[Step] = []
    i, j, size = 0, 0, _WINDOW
    while i < len(src) and j < len(trg):
        is_last = min(len(src) - i, len(trg) - j) <= size and max(len(src) - i, len(trg) - j) <= _WIDEST
        reach = _WIDEST if is_last else size
        steps = list(_window(src.part(i, i + reach), trg.part(j, j + reach), (i, j), model, is_last))
        if not is_last:
            trusted = steps[: max(1, len(steps) * 7 // 8)]
            anchors = [
                n
                for n, step in enumerate(trusted)
                if step.probability > _ANCHOR and step.by_words >= 0 and step.src and step.trg
            ]
            if len(anchors) < _FEWEST_ANCHORS * len(trusted) and size < _WIDEST:  # A long gap, perhaps.
                size *= 2
                continue
            is_anchored = len(anchors) >= _FEWEST_ANCHORS * len(trusted)
            steps, size = (trusted[: anchors[-1] + 1], _WINDOW) if is_anchored else (trusted, size)
        path += steps
        i, j = path[-1].src.stop, path[-1].trg.stop
    path += [Step(range(n, n + 1), range(j, j), 1, 0, 0) for n in range(i, len(src))]
    return path + [Step(range(len(src), len(src)), range(n, n + 1), 1, 0, 0) for n in range(j, len(trg))]


def diagonal_score(src: Lines, trg: Lines, lines: range, model: Model) -> float:
    """That of the path which pairs each of these lines with the one of its number."""
    total = len(lines) * np.log(model.chances[0])
    for first in lines[::_WINDOW]:
        last = min(first + _WINDOW, lines.stop)
        around = (
            max(0, first - _WINDOW // 4),
            last + _WINDOW // 4,
        )  # A word's evidence depends on how common it is here.
        by_length, by_words = model.evidence(src.part(*around), trg.part(*around))
        total += (by_length[0] + by_words[0]).diagonal()[first - around[0] + 1 : last - around[0] + 1].sum()
    return float(total)


def _window(src: Lines, trg: Lines, origin: tuple[int, int], model: Model, is_last: bool) -> Iterator[Step]:
    """Unless it is the last, the path may leave it anywhere along its far sides."""
    scores, by_words = model.evidence(src, trg)
    scores += by_words
    scores += np.log(model.chances)[:, None, None]
    start = np.full(scores.shape[1:], IMPOSSIBLE)
    start[0, 0] = 0
    end = start[::-1, ::-1].copy()
    if not is_last:
        end[-1], end[:, -1] = 0, 0
    best, forward = _sweep(scores, start, add=False), _sweep(scores, start, add=True)
    backward = _sweep(_reversed(scores), end[::-1, ::-1], add=True)[::-1, ::-1]
    i, j = map(int, np.unravel_index((best + end).argmax(), best.shape))
    steps = []
    while i or j:
        options = [
            best[i - a, j - b] + scores[n, i, j] if a <= i and b <= j else -np.inf for n, (a, b) in enumerate(STEPS)
        ]
        kind = options.index(max(options))
        (a, b), score = STEPS[kind], scores[kind, i, j]
        probability = np.exp(forward[i - a, j - b] + score + backward[i, j] - backward[0, 0])
        lines = range(origin[0] + i - a, origin[0] + i), range(origin[1] + j - b, origin[1] + j)
        steps.append(Step(*lines, float(probability), float(score), float(by_words[kind, i, j])))
        i, j = i - a, j - b
    return reversed(steps)


def _sweep(scores: Floats, start: Floats, add: bool) -> Floats:
    """For each cell, the score of the best path to it, or of all paths together."""
    height, width = start.shape
    table = np.full((height + _PAD, width + _PAD), IMPOSSIBLE)
    places = (_PAD - _ROWS[:, None]) * (width + _PAD) + _PAD - _COLUMNS[:, None] + np.arange(width)
    skips = np.arange(width) * scores[-1, 0, -1]
    combine = np.logaddexp if add else np.maximum
    for row in range(height):
        options = table.take(places + row * (width + _PAD)) + scores[:-1, row]
        most = options.max(0)
        if add:
            most += np.log(np.exp(np.maximum(options - most, -50)).sum(0))
        table[row + _PAD, _PAD:] = combine.accumulate(np.maximum(most, start[row]) - skips) + skips
    return table[_PAD:, _PAD:]


def _reversed(scores: Floats) -> Floats:
    """The same steps, for both documents read from their ends."""
    turned = np.full_like(scores, IMPOSSIBLE)
    for kind, (a, b) in enumerate(STEPS):
        turned[kind, a:, b:] = scores[kind, a:, b:][::-1, ::-1]
    return turned
