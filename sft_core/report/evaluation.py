"""The HTML report of an evaluation: its scores and differences with their intervals, and the answers behind them."""

from collections.abc import Iterator
from typing import NamedTuple

from sft_core.data.results import Comparison, Evaluation, Generation, Scores
from sft_core.report.html import claim_page, render_page, write_page
from sft_core.report.scores import RANGES, figure
from sft_core.report.spans import count_image_slots, printable

_KIND = "Evaluation"
_ANSWERS = 10
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 1200, 2400
_Range = tuple[float, float]


class _Mark(NamedTuple):
    """A score and its interval, each as a share of the width of its axis."""

    at: float
    low: float
    high: float


class _Line(NamedTuple):
    model: int
    score: float
    interval: _Range | None
    mark: _Mark


def claim_evaluation_report(url: str) -> None:
    """Raise SftError if the file is there and is no such report. Call it before any work."""
    claim_page(url, _KIND)


def write_evaluation_report(evaluation: Evaluation, url: str) -> None:
    models = [evaluation, *([evaluation.against] if evaluation.against else [])]
    page = render_page(
        "evaluation.html",
        _KIND,
        evaluation.model,
        evaluation=evaluation,
        models=models,
        answers=_notable_answers(models),
        score_lines={name: _score_lines([model.sources[name] for model in models]) for name in evaluation.sources},
        difference_marks=_difference_marks,
        figure=figure,
        prompt_end=_prompt_end,
        shortened=_shortened,
    )
    write_page(url, page)


def _mark(value: float, interval: _Range | None, axis: _Range) -> _Mark:
    start, width = axis[0], axis[1] - axis[0] or 1
    return _Mark(*((each - start) / width for each in (value, *(interval or (value, value)))))


def _score_lines(scores: list[Scores]) -> dict[str, list[_Line]]:
    """By metric, a line for each model that has it. A served one has no loss."""
    by_model, lines = [each.by_metric() for each in scores], {}
    for metric in dict.fromkeys(metric for own in by_model for metric in own):
        found = {n: (own[metric], scores[n].intervals.get(metric)) for n, own in enumerate(by_model) if metric in own}
        drawn = [0.0, *(value for score, interval in found.values() for value in (score, *(interval or ())))]
        axis = RANGES.get(metric, (min(drawn), max(drawn)))
        lines[metric] = [_Line(model, *result, _mark(*result, axis)) for model, result in found.items()]
    return lines


def _difference_marks(result: Comparison) -> tuple[_Mark, _Mark]:
    """The difference, and the band of those too small to detect. The axis has 0 in its middle."""
    interval = None if result.low is None or result.high is None else (result.low, result.high)
    detectable = result.detectable or 0
    reach = 1.1 * max(map(abs, (result.difference, detectable, *(interval or ())))) or 1
    return _mark(result.difference, interval, (-reach, reach)), _mark(0, (-detectable, detectable), (-reach, reach))


def _notable_answers(models: list[Evaluation]) -> dict[str, list[tuple[Generation, ...]]]:
    """By heading, each model's answer to some prompts."""
    ranges = dict(_observed_ranges(models)) | RANGES

    def shortfall(answer: Generation) -> float:
        """Each metric adds up to 1, so a wrong answer outweighs any change in wording. F1 would repeat `label`."""
        own = {name: (score, *ranges[name]) for name, score in answer.scores.items() if name != "label_f1"}
        return sum((best - score) / (best - worst or 1) for score, worst, best in own.values())

    def top(weights: list[float]) -> list[tuple[Generation, ...]]:
        places = sorted(range(len(weights)), key=lambda place: -weights[place])[:_ANSWERS]
        return [tuple(model.generations[place] for model in models) for place in places if weights[place] > 1e-9]

    ours, *other = ([shortfall(answer) for answer in model.generations] for model in models)
    if not other:
        return {"The worst answers": top(ours)}
    gains = [before - after for before, after in zip(other[0], ours, strict=True)]
    return {"Most worsened": top([-gain for gain in gains]), "Most improved": top(gains)}


def _observed_ranges(models: list[Evaluation]) -> Iterator[tuple[str, _Range]]:
    scores = [answer.scores for model in models for answer in model.generations]
    for name in {name for each in scores for name in each}:
        values = [each[name] for each in scores if name in each]
        yield name, (min(values), max(values))


def _prompt_end(prompt: str) -> str:
    """Secrets are masked before a text is cut, since a part of one is not recognized."""
    text = printable(count_image_slots(prompt))
    left_out = len(text) - _PROMPT_CHARACTERS
    return f"[{left_out:,} characters not shown]\n{text[left_out:]}" if left_out > 0 else text


def _shortened(answer: str) -> str:
    text, half = printable(answer), _ANSWER_CHARACTERS // 2
    left_out = len(text) - 2 * half
    return f"{text[:half]}\n[{left_out:,} characters not shown]\n{text[-half:]}" if left_out > 0 else text
