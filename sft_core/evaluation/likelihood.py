"""The scores that come from how likely a model finds the stored answers: its loss, and what it prefers."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sft_core.data.examples import Examples, Per
from sft_core.data.model_rows import prompt_key, rows_of, weight_by_example
from sft_core.evaluation.metric import Floats, Metric
from sft_core.evaluation.rows import ValidationRows
from sft_core.evaluation.scoring import Tallies
from sft_core.evaluation.statistics import Tallied

_TIE = 1e-4
"""Log-probabilities that are this near differ by rounding, and neither wins."""


def _margin(sums: Mapping[str, Floats]) -> Floats:
    return sums["good"] / sums["good tokens"] - sums["bad"] / sums["bad tokens"]


# They tally rows, and no answer.
LOSS = Metric("loss", lambda _: None, higher_is_better=False, limits=(0, np.inf))
CHOSEN_WINS = Metric("chosen_wins", lambda _: None, limits=(0, 1))
MARGIN = Metric("margin", lambda _: None, _margin)
REWARD_ACCURACY = Metric("reward_accuracy", lambda _: None, limits=(0, 1))


class Scored(NamedTuple):
    """A model's view of some examples."""

    log_probs: Floats
    """[rows]: summed over the targets. A pair has its chosen row and then its rejected one."""
    losses: Floats
    """[examples]: summed over the targets, each times its weight. A pair has that of its chosen row."""


def tally_likelihoods(rows: ValidationRows, scored: Scored) -> Tallies:
    examples = rows.examples
    is_good = examples["desirable"] if "desirable" in examples.columns else np.ones(len(examples), bool)
    found = zip(rows.groups, scored.losses, weight_by_example(examples), is_good, strict=True)
    tallies = {LOSS: [Tallied(group, {"total": loss, "count": count}) for group, loss, count, good in found if good]}
    if has_preferences(examples):
        answers = _Answers.of(rows)
        tallies[CHOSEN_WINS] = answers.tally_wins(scored.log_probs / answers.lengths)
        tallies[MARGIN] = answers.tally_margins(scored.log_probs)
    return {metric: found for metric, found in tallies.items() if found}


def tally_rewards(rows: ValidationRows, rewards: Floats) -> Tallies:
    """`rewards` are [rows]: a model's log-probabilities, less those of its reference."""
    answers = _Answers.of(rows)
    if rows.examples.are_pairs:
        return {REWARD_ACCURACY: answers.tally_wins(rewards)}
    margins = np.where(answers.is_good, rewards, -rewards)
    return {REWARD_ACCURACY: [_win(group, margin) for group, margin in zip(answers.groups, margins, strict=True)]}


def has_preferences(examples: Examples) -> bool:
    return examples.are_pairs or "desirable" in examples.columns


class _Answers(NamedTuple):
    """The first three are by row."""

    groups: list[str]
    is_good: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    rivals: list[tuple[int, int]]
    """A good row and a bad one that answer the same prompt."""

    @classmethod
    def of(cls, rows: ValidationRows) -> "_Answers":
        examples = rows.examples
        lengths = np.diff(rows_of(examples).offsets(Per.TARGET))
        if examples.are_pairs:
            rivals = [(row, row + 1) for row in range(0, len(lengths), 2)]
            return cls(np.repeat(rows.groups, 2).tolist(), np.arange(len(lengths)) % 2 == 0, lengths, rivals)
        by_prompt: dict[bytes, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for row, is_good in enumerate(examples["desirable"]):
            by_prompt[prompt_key(examples.row(row))][0 if is_good else 1].append(row)
        rivals = [rivals for good, bad in by_prompt.values() for rivals in product(good, bad)]
        return cls(rows.groups, examples["desirable"], lengths, rivals)

    def tally_wins(self, scores: Floats) -> list[Tallied]:
        return [_win(self.groups[good], scores[good] - scores[bad]) for good, bad in self.rivals]

    def tally_margins(self, log_probs: Floats) -> list[Tallied]:
        """None unless each class is in two groups, since an interval leaves out one group at a time."""
        if any(len(set(np.array(self.groups)[side])) < 2 for side in (self.is_good, ~self.is_good)):
            return []
        classes = np.where(self.is_good, "good", "bad").tolist()
        found = zip(self.groups, classes, log_probs, self.lengths, strict=True)
        return [Tallied(group, {name: total, f"{name} tokens": count}) for group, name, total, count in found]


def _win(group: str, margin: float) -> Tallied:
    return Tallied(group, {"total": float(margin > _TIE), "count": 1})
