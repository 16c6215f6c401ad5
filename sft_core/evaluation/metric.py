"""What a metric is: a tally of each answer, and a score from the sums of those tallies.

Sums are all that an interval needs, so a rate, a loss, macro F1 and chrF get theirs in one way.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sft_core.evaluation.answers import Answer

Tally = Mapping[str, float]
"""Named numbers that add up over answers, of any source. One that is absent is 0."""
Floats = NDArray[np.float64]


class Case(NamedTuple):
    generated: Answer
    reference: Answer
    row: dict[str, Any]
    """The question's, and its `prompt` as text."""


def mean(sums: Mapping[str, Floats]) -> Floats:
    return sums["total"] / sums["count"]


@dataclass(frozen=True)
class Metric:
    """It is known by its name. Two sources may each have their own, as of their own labels."""

    name: str
    tally: Callable[[Case], Tally | None] = field(compare=False)
    """None leaves an answer out. That must depend on its reference alone, so that two models are scored on the same."""
    score: Callable[[Mapping[str, Floats]], Floats] = field(default=mean, compare=False)
    """Each sum is an array, with one entry for each set of answers that is to be scored."""
    higher_is_better: bool = True
    limits: tuple[float, float] = (-math.inf, math.inf)
    """No interval reaches past these."""
