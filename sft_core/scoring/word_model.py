"""A second opinion where the answers are labels: ridge regression on the words of the prompts.

With a few hundred rows it tells labels apart as well as a quick adapter does, and errs on other rows. It too judges
each row by a fit that has not seen the row's group. It keeps quiet where words do not decide the label.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from sft_core.data.rows import offsets_of
from sft_core.data.schema import examples_of
from sft_core.data.turns import Turns
from sft_core.scoring.empty_prompt import OPENING
from sft_core.scoring.folds import fold_of

_FOLDS, _FEWEST_ROWS, _MOST_LABELS = 5, 5, 200
"""An answer is a label if it is short, and so many rows have it."""
_PROMPT_TOKENS, _MOST_TERMS = 400, 50_000
_DOUBTFUL = 0.1
"""Rows whose own label is so far behind another are left out of a second fit."""
_LEAST_KAPPA = 0.5
_NATS = 8
"""About what a lead of 1 is worth."""
Label = tuple[int, ...]


class Opinion(NamedTuple):
    lead: float
    """In nats: how far the best other label is ahead of the row's own."""
    label: Label


class _Question(NamedTuple):
    row: int
    terms: Counter[str]
    label: Label


class WordModel:
    """That of one source."""

    def __init__(self, sample: pa.Table, tokenizer: Any, seed: int) -> None:
        self._tokenizer, self._seed = tokenizer, seed
        common = Counter(label for *_, label in _short_turns(sample)).most_common(_MOST_LABELS)
        self._labels = {label: number for number, (label, count) in enumerate(common) if count >= _FEWEST_ROWS}
        self._weights: list[torch.Tensor] = []
        """[terms, labels] for each fold. None are kept if they are of no use."""
        if len(self._labels) > 1:
            self._learn(sample)

    def opinions(self, table: pa.Table) -> dict[int, Opinion]:
        """Of those rows that have one answer, which is a label."""
        if not self._weights or not (questions := self._questions(table)):
            return {}
        leads, others = self._leads(self._bags(questions), *self._labels_and_folds(questions, table))
        found, labels = zip(questions, leads.tolist(), others.tolist(), strict=True), list(self._labels)
        return {question.row: Opinion(_NATS * lead, labels[other]) for question, lead, other in found}

    def _learn(self, sample: pa.Table) -> None:
        questions = self._questions(sample)
        rows_with = Counter(term for question in questions for term in question.terms)
        # What nearly all prompts have is the template's, or an instruction.
        telling = [(term, n) for term, n in rows_with.most_common(_MOST_TERMS) if 1 < n < 0.9 * len(questions)]
        if not telling:
            return
        self._terms = {term: number for number, (term, _) in enumerate(telling)}
        self._idf = torch.tensor([1 + np.log(len(questions) / n) for _, n in telling], dtype=torch.float32)
        bags, (labels, folds) = self._bags(questions), self._labels_and_folds(questions, sample)
        truth, is_trusted = (
            functional.one_hot(labels, len(self._labels)).float(),
            torch.ones(len(labels), dtype=torch.bool),
        )
        for _ in range(2):
            self._weights = [_ridge(bags, truth, is_trusted & (folds != fold), len(telling)) for fold in range(_FOLDS)]
            leads, _ = self._leads(bags, labels, folds)
            is_trusted = leads < _DOUBTFUL
        by_chance = truth.mean(0).max()
        if ((leads < 0).float().mean() - by_chance) / (1 - by_chance) < _LEAST_KAPPA:
            self._weights = []

    def _questions(self, table: pa.Table) -> list[_Question]:
        return [
            _Question(row, _terms_of(self._tokenizer.decode(prompt[-_PROMPT_TOKENS:])), label)
            for row, prompt, label in _short_turns(table)
            if label in self._labels
        ]

    def _labels_and_folds(self, questions: list[_Question], table: pa.Table) -> tuple[torch.Tensor, torch.Tensor]:
        folds = fold_of(table, _FOLDS, self._seed)[[question.row for question in questions]]
        return torch.tensor([self._labels[question.label] for question in questions]), torch.from_numpy(folds)

    def _bags(self, questions: list[_Question]) -> "_Bags":
        known = [{self._terms[t]: n for t, n in question.terms.items() if t in self._terms} for question in questions]
        terms = torch.tensor([term for each in known for term in each], dtype=torch.long)
        values = (
            torch.tensor([n for each in known for n in each.values()], dtype=torch.float32).log1p() * self._idf[terms]
        )
        sizes = torch.tensor(list(map(len, known)))
        row_of = torch.repeat_interleave(sizes)
        norms = torch.zeros(len(known)).index_add(0, row_of, values.square()).sqrt()
        return _Bags(terms, torch.from_numpy(offsets_of(sizes)[:-1]), values / norms[row_of])

    def _leads(self, bags: "_Bags", labels: torch.Tensor, folds: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[rows]: how far the best other label is ahead, and which that is."""
        predicted = torch.stack([bags.times(weights) for weights in self._weights])[folds, torch.arange(len(folds))]
        best, others = predicted.scatter(1, labels[:, None], -torch.inf).max(1)
        return best - predicted.gather(1, labels[:, None])[:, 0], others


class _Bags(NamedTuple):
    """Rows of TF-IDF, each of length 1, as a sparse matrix."""

    terms: torch.Tensor
    starts: torch.Tensor
    values: torch.Tensor

    def times(self, weights: torch.Tensor) -> torch.Tensor:
        return functional.embedding_bag(self.terms, weights, self.starts, mode="sum", per_sample_weights=self.values)


def _ridge(bags: _Bags, truth: torch.Tensor, counts: torch.Tensor, terms: int) -> torch.Tensor:
    """The weights that fit the rows that count."""
    weights = torch.zeros(terms, truth.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=30, history_size=4, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        total = (bags.times(weights) - truth)[counts].square().sum() + weights.square().sum()
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return weights.detach()


def _short_turns(table: pa.Table) -> Iterator[tuple[int, list[int], Label]]:
    """The prompt and the answer of each row that has one answer, and a short one."""
    rows = examples_of(table)
    turns = Turns.of(rows)
    is_wanted = turns.has_prompt & (turns.length <= OPENING) & (np.bincount(turns.row)[turns.row] == 1)
    for row, start, length in np.column_stack(turns)[is_wanted].tolist():
        ids = rows.row(row)["input_ids"].tolist()
        yield row, ids[:start], tuple(ids[start : start + length])


def _terms_of(text: str) -> Counter[str]:
    """Words, pairs of words, and runs of four letters, which outlast a changed ending."""
    words = [f" {word} " for word in re.findall(r"\w+", text.lower())]
    runs = [word[start : start + 4] for word in words for start in range(len(word) - 3)]
    return Counter([*words, *map("".join, pairwise(words)), *runs])
