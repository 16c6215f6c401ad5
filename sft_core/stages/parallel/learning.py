"""Learns a source's model from a sample of its documents. It is a pure function of that sample."""

from collections.abc import Iterator

import numpy as np

from sft_core.data.rows import Int64, offsets_of
from sft_core.stages.parallel.lexicon import Floats, Lexicon, Lines
from sft_core.stages.parallel.paths import Step, best_path, is_translation
from sft_core.stages.parallel.scores import STEPS, USUAL_CHANCES, Model

Document = tuple[list[str], list[str]]
Pair = tuple[str, str]
_ENOUGH_PAIRS, _SURE, _USUAL_SHARE = 500, 0.8, 0.2
_USUAL_VARIANCE, _LARGEST_VARIANCE, _FEW_PAIRS = 3.0, 5.0, 10
_LEAST_CORRELATION, _SAME_RATIO = 0.5, 0.05


def learn(documents: list[Document]) -> Model:
    """It starts from the documents whose lines match in number and length, or else from lengths alone.

    A lexicon vouches for the pairs that it was learnt from, also for wrong ones. So each half of the sample is aligned
    by what the other half taught, and only the sure pairs of that are learnt in the end.
    """
    firsts = offsets_of([len(src) for src, _ in documents]).tolist()
    halves = range(firsts[-1] // 2), range(firsts[-1] // 2, firsts[-1])
    pairs = {
        first + number: pair
        for first, (src, trg) in zip(firsts, documents, strict=False)
        if _looks_aligned(src, trg)
        for number, pair in enumerate(zip(src, trg, strict=True))
    }
    chances, ratio = USUAL_CHANCES, _first_ratio(documents)
    for _ in range(1 if len(pairs) >= _ENOUGH_PAIRS else 2):
        kinds = np.zeros(len(STEPS))
        for half in halves:
            others = {line: pair for line, pair in pairs.items() if line not in half}
            model, pairs = _fit(others, documents, chances, ratio), others
            for line, step, pair in _steps_in(half, documents, firsts, model):
                kinds[STEPS.index((len(step.src), len(step.trg)))] += 1
                if step.probability > _SURE and step.src and step.trg:
                    pairs[line] = pair
        usual = _USUAL_SHARE * kinds.sum() + 100
        chances = (kinds + usual * USUAL_CHANCES) / (kinds.sum() + usual)
    return _fit(pairs, documents, chances, ratio)


def _first_ratio(documents: list[Document]) -> float:
    """Of the sides' lengths. Their totals give it where lines were split, and their means where lines are missing."""
    src, trg = _lengths(documents)
    by_totals = float((trg.sum() + 1) / (src.sum() + 1))
    by_means = by_totals * len(src) / len(trg)
    if abs(by_means / by_totals - 1) < _SAME_RATIO:
        return by_totals

    def sure_steps(ratio: float) -> int:
        model = _fit({}, documents, USUAL_CHANCES, ratio)
        steps = (step for document in documents for step in best_path(*numbered(*document, model), model))
        return sum(bool(step.probability > _SURE and step.src and step.trg) for step in steps)

    return max(by_totals, by_means, key=sure_steps)


def _lengths(documents: list[Document]) -> list[Int64]:
    return [np.array([len(line.strip()) for document in documents for line in document[side]]) for side in (0, 1)]


def _steps_in(
    lines: range, documents: list[Document], firsts: list[int], model: Model
) -> Iterator[tuple[int, Step, Pair]]:
    """Each with its first line in the whole sample, and its text."""
    for first, (src, trg) in zip(firsts, documents, strict=False):
        if first >= lines.stop or first + len(src) <= lines.start:
            continue
        path = best_path(*numbered(src, trg, model), model)
        for step in path if is_translation(path) else ():
            if first + step.src.start in lines:
                yield (
                    first + step.src.start,
                    step,
                    (" ".join(src[n] for n in step.src), " ".join(trg[n] for n in step.trg)),
                )


def numbered(src: list[str], trg: list[str], model: Model) -> tuple[Lines, Lines]:
    new: dict[str, int] = {}
    return Lines.of(src, model.vocabulary, new), Lines.of(trg, model.vocabulary, new)


def _looks_aligned(src: list[str], trg: list[str]) -> bool:
    if len(src) != len(trg) or len(src) < 4:
        return len(src) == len(trg)
    left, right = (np.log1p(list(map(len, side))) for side in (src, trg))
    left, right = left - left.mean(), right - right.mean()
    return bool((left * right).sum() >= _LEAST_CORRELATION * np.sqrt((left**2).sum() * (right**2).sum()))


def _fit(pairs: dict[int, Pair], documents: list[Document], chances: Floats, ratio: float) -> Model:
    vocabulary: dict[str, int] = {}
    src, trg = (Lines.of([pairs[line][side] for line in sorted(pairs)], {}, vocabulary) for side in (0, 1))
    lengths = _lengths(documents)
    if len(pairs) >= _FEW_PAIRS:
        ratio = float((trg.lengths.sum() + 1) / (src.lengths.sum() + 1))
    left, right = src.lengths * ratio**0.5, trg.lengths / ratio**0.5
    spreads = np.r_[(left - right) ** 2 / ((left + right) / 2 + 4), [_USUAL_VARIANCE / 2] * _FEW_PAIRS]
    return Model(
        vocabulary=vocabulary,
        forward=Lexicon.learn(src, trg, len(vocabulary)),
        backward=Lexicon.learn(trg, src, len(vocabulary)),
        ratio=ratio,
        variance=float(np.clip(2 * np.median(spreads), 0.05, _LARGEST_VARIANCE)),  # A squared t's median is near 0.5.
        mean_length=1 + float(np.r_[lengths[0] * ratio**0.5, lengths[1] / ratio**0.5].mean()),
        chances=chances,
    )
