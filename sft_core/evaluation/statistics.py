"""Intervals at 95%, for one model's score and for the difference between two.

Rows of one group, such as the turns of a chat, succeed and fail together, so the group is what is resampled. The
jackknife scores all groups but one, for each in turn, and the spread of those scores gives the standard error. Two
models lose the same group each time, so what makes a row hard for both cancels out. It draws nothing at random, and
with Student's t it holds its 95% on few groups, where the percentiles of a bootstrap are too narrow.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import mpmath
import numpy as np

from sft_core.data.results import Comparison
from sft_core.evaluation.metric import Floats, Metric, Tally

_LEVEL, _POWER = 0.95, 0.8
_NO_VARIANCE = 1e-20
_ROUNDING = 1e-6
"""Scores that differ by less than this fraction differ by the order of a sum."""


class Tallied(NamedTuple):
    """One answer, or one row for the loss."""

    group: str
    tally: Tally


def score(metric: Metric, tallies: Sequence[Tallied]) -> float:
    return _jackknife(metric, tallies)[0]


def interval(metric: Metric, tallies: Sequence[Tallied]) -> tuple[float, float] | None:
    """None for one group."""
    whole, without_each = _jackknife(metric, tallies)
    if not len(without_each):
        return None
    variance, t = _variance(without_each), _student(len(without_each) - 1)
    lowest, highest = (0, 1) if _is_rate(tallies) else metric.limits
    if variance < _NO_VARIANCE and math.isfinite(span := highest - lowest):  # All groups agree, and the next may not.
        low, high = _wilson((whole - lowest) / span, len(without_each), t)
        return lowest + span * low, lowest + span * high
    if _is_rate(tallies):  # So many independent answers would vary as much.
        return _wilson(whole, min(whole * (1 - whole) / variance, len(tallies)), t)
    return max(whole - t * math.sqrt(variance), lowest), min(whole + t * math.sqrt(variance), highest)


def compare(metric: Metric, ours: Sequence[Tallied], theirs: Sequence[Tallied]) -> Comparison:
    """Both have the same answers, in the same order."""
    (our_score, our_rest), (their_score, their_rest) = _jackknife(metric, ours), _jackknife(metric, theirs)
    difference, groups = our_score - their_score, max(len(our_rest), 1)
    result = functools.partial(Comparison, score=our_score, against=their_score, difference=difference, groups=groups)
    if groups == 1:
        return result(low=None, high=None, detectable=None, verdict="unclear")

    spread, are_rates = _variance(our_rest - their_rest), _is_rate(ours) and _is_rate(theirs)
    variance = max(spread, (_ROUNDING * their_score) ** 2)
    span = 1 if are_rates else metric.limits[1] - metric.limits[0]
    t = _student(groups - 1)
    errors_to_detect = t + NormalDist().inv_cdf(_POWER)
    least_detectable = 0.0
    if are_rates or (spread < _NO_VARIANCE and math.isfinite(span)):
        # Two models may agree on nearly all answers by chance. Agresti and Min (2005) add half a disagreement each way.
        variance += (span / len(ours)) ** 2
        least_detectable = span * errors_to_detect**2 / len(ours)  # A difference brings disagreements of its own.
    low, high = max(difference - t * math.sqrt(variance), -span), min(difference + t * math.sqrt(variance), span)
    detectable = min(max(errors_to_detect * math.sqrt(variance), least_detectable), span)
    if low <= 0 <= high:
        return result(low=low, high=high, detectable=detectable, verdict="unclear")
    is_better = (difference > 0) == metric.higher_is_better
    return result(low=low, high=high, detectable=detectable, verdict="better" if is_better else "worse")


def _jackknife(metric: Metric, tallies: Sequence[Tallied]) -> tuple[float, Floats]:
    """The score of all groups, and the scores without each. One group has none of those."""
    places = {group: place for place, group in enumerate(dict.fromkeys(each.group for each in tallies))}
    by_group: dict[str, Floats] = defaultdict(lambda: np.zeros(len(places)))
    for group, tally in tallies:
        for name, value in tally.items():
            by_group[name][places[group]] += value
    removed = {name: np.append(0, sums if len(places) > 1 else []) for name, sums in by_group.items()}
    nothing = np.zeros_like(next(iter(removed.values())))
    scores = metric.score(defaultdict(nothing.copy, {name: by_group[name].sum() - removed[name] for name in removed}))
    return float(scores[0]), scores[1:]


def _variance(without_each: Floats) -> float:
    return float((len(without_each) - 1) * without_each.var())


def _is_rate(tallies: Sequence[Tallied]) -> bool:
    return all(dict(each.tally) in ({"total": 0, "count": 1}, {"total": 1, "count": 1}) for each in tallies)


def _wilson(rate: float, count: float, t: float) -> tuple[float, float]:
    """Unlike a rate plus or minus its error, this has a width at 0% and at 100%."""
    pull = t**2 / count
    middle, half = rate + pull / 2, math.sqrt(pull * (rate * (1 - rate) + pull / 4))
    return min(max((middle - half) / (1 + pull), 0), rate), max(min((middle + half) / (1 + pull), 1), rate)


@functools.cache
def _student(freedom: int) -> float:
    """How many standard errors an interval spans on each side."""
    freedom = min(freedom, 2000)  # From there on it changes by under 0.1%.

    def tails(t: float) -> float:
        return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True)) - (1 - _LEVEL)

    return float(mpmath.findroot(tails, (1.9, 13), solver="bisect", tol=1e-9, verify=False))
