"""How wrong a row looks to a model that has learnt from rows like it, and never saw this one.

Its loss alone would put long answers first, and its mean loss those that are merely hard. So each turn's loss is held
against what a right answer would cost, in two ways. Both are in nats, and the worse one counts.

Misfit: how much likelier the answer's opening is with no prompt than with its own. That finds a wrong label, and an
answer that belongs to another record. A long or a hard answer is unlikely either way, and its prompt still helps.

Surprise: how far a single token's loss is above what the model expected there, which is its entropy. That finds a wrong
word or number. Where the model was unsure, any token is cheap. The more freedom the whole answer leaves, the more
chances it has to surprise, and it is charged for those.
"""

from typing import Any, NamedTuple

import numpy as np

from sft_core.data.examples import Examples
from sft_core.data.model_rows import sum_by_row
from sft_core.data.rows import Float32, Int32, Int64, gather, offsets_of
from sft_core.data.turns import Turns
from sft_core.scoring.empty_prompt import without_prompts
from sft_core.store.scores import Top
from sft_core.train.scorer import Scorer

_TOP_K = 16
_CHARGE = 1.5
"""Times the logarithm of an answer's entropy. At this, right answers of any length score about 0."""
_CONTEXT = 6


class Suspicion(NamedTuple):
    """Against the worst turn of a row."""

    score: float
    misfit: float
    turn: int
    token: int
    """The turn's most surprising."""
    expected: int
    """The id that the model would have put there."""

    @classmethod
    def of(cls, values: Float32) -> "Suspicion":
        score, misfit, *places = values.tolist()
        return cls(score, misfit, *map(int, places))

    def reason(self, answer: list[int], tokenizer: Any) -> str:
        if self.score == self.misfit:
            return "The answer does not fit its prompt: it is likelier with no prompt at all."
        before = tokenizer.decode(answer[max(self.token - _CONTEXT, 0) : self.token])
        found, expected = (tokenizer.decode([number]) for number in (answer[self.token], self.expected))
        where = f'After "{before}"' if before else "At its start"
        return f'{where}, the answer has "{found}" where the model expects "{expected}".'


def weigh(rows: Examples, scorer: Scorer, empty_prompt: Int32) -> Float32:
    """[rows, the fields of `Suspicion`]"""
    turns, (log_probs, top) = Turns.of(rows), scorer.score(rows, _TOP_K)
    assert top
    misfit = np.full(len(turns.row), -np.inf)
    if len(alone := without_prompts(rows, empty_prompt)):
        with_prompt = gather(log_probs, turns.first_targets[turns.has_prompt], alone.trained_tokens.astype(np.int64))
        misfit[turns.has_prompt] = sum_by_row(alone, scorer.score(alone).log_probs - with_prompt)
    entropy = _entropy(top)
    excess, freedom = -log_probs - entropy, np.add.reduceat(entropy, turns.first_targets)
    tokens = _highest_of_each(excess, turns.length)
    surprise = excess[tokens] - _CHARGE * np.log1p(freedom)
    scores, turn_counts = np.maximum(misfit, surprise), np.bincount(turns.row)
    worst = _highest_of_each(scores, turn_counts)
    turn, token = worst - offsets_of(turn_counts)[:-1], (tokens - turns.first_targets)[worst]
    return np.column_stack([scores[worst], misfit[worst], turn, token, top.ids[tokens[worst], 0]]).astype(np.float32)


def _entropy(top: Top) -> Float32:
    """[targets]. Each token of the rest is taken to be a little less likely than the last of the top."""
    of_a_token = np.column_stack([top.log_probs[:, :-1], top.log_probs[:, -2:].min(axis=1) - 1])
    return np.asarray(-(np.exp(top.log_probs) * of_a_token).sum(axis=1))


def _highest_of_each(values: np.typing.NDArray[np.floating], lengths: Int64) -> Int64:
    """The place of the highest value in each run of these lengths."""
    return np.lexsort((-values, np.repeat(np.arange(len(lengths)), lengths)))[offsets_of(lengths)[:-1]]
