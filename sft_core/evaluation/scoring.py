"""From the tallies of a model's answers to its scores, and to its comparison with another."""

from collections import defaultdict
from typing import NamedTuple

from sft_core.data.results import Comparison, Evaluation, Generation, Scores
from sft_core.evaluation.metric import Case, Floats, Metric
from sft_core.evaluation.statistics import Tallied, compare, interval, score

Tallies = dict[Metric, list[Tallied]]


class SourceSheet(NamedTuple):
    """How a model did on one source."""

    rows: int
    left_out: int
    tallies: Tallies
    generations: list[Generation]
    log_probs: Floats | None = None
    """Of each row."""


Sheet = dict[str, SourceSheet]
"""By source."""


def tally_cases(cases: list[Case], metrics: list[Metric]) -> tuple[Tallies, list[Generation]]:
    """A metric that applies to none of the cases is absent."""
    tallies: Tallies = {metric: [] for metric in metrics}
    generations = []
    for case in cases:
        own = {}
        for metric in metrics:
            if (tally := metric.tally(case)) is not None:
                tallies[metric].append(Tallied(case.row["group"], tally))
                own[metric.name] = score(metric, tallies[metric][-1:])
        texts = {"reference": case.reference.text, "generated": case.generated.text}
        row = {name: case.row[name] for name in ("source", "origin", "prompt")}
        generations.append(Generation(**row, **texts, stopped=case.generated.stopped, scores=own))
    return {metric: found for metric, found in tallies.items() if found}, generations


def evaluation_of(sheet: Sheet, model: str, version: str) -> Evaluation:
    sources = {source: _scores(part) for source, part in sheet.items()}
    generations = [generation for part in sheet.values() for generation in part.generations]
    return Evaluation(dataset_version=version, model=model, sources=sources, generations=generations)


def compare_sheets(ours: Sheet, theirs: Sheet) -> dict[str, Comparison]:
    """Each metric that both have, over all the sources that have it."""
    first, second = _over_sources(ours), _over_sources(theirs)
    return {metric.name: compare(metric, first[metric], second[metric]) for metric in first if metric in second}


def _scores(part: SourceSheet) -> Scores:
    intervals = {metric.name: interval(metric, tallies) for metric, tallies in part.tallies.items()}
    counts = {
        "rows": part.rows,
        "left_out": part.left_out,
        "generated": len(part.generations),
        "cut_off": sum(not generation.stopped for generation in part.generations),
        "intervals": {name: found for name, found in intervals.items() if found},
    }
    return Scores.model_validate(counts | {metric.name: score(metric, found) for metric, found in part.tallies.items()})


def _over_sources(sheet: Sheet) -> Tallies:
    joined: Tallies = defaultdict(list)
    for part in sheet.values():
        for metric, tallies in part.tallies.items():
            joined[metric] += tallies
    return joined
