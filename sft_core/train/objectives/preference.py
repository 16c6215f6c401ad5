"""DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024).

Both judge an answer by its reward: its log-probability under the model, less that under the reference. The reference
is the model at the start of the run, whose scores come with the batch.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from sft_core.data.examples import REFERENCE, Examples
from sft_core.data.model_rows import example_weights, weight_by_example
from sft_core.loader.batches import Items
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives import GlobalBatch, Objective, Sums
from sft_core.train.objectives.head import Head
from sft_core.train.objectives.partners import Partners


@dataclass(frozen=True)
class _Rewards(Objective):
    """No loss. It tallies the rows' rewards, each times its weight, and then their weights."""

    length_normalized: bool
    tally_count = 2

    def sums(self, head: Head, batch: PackedBatch) -> Sums:
        rewards, weights = self._rewards_and_weights(head.log_probs(), batch)
        return Sums(rewards.new_zeros(()), weights.sum(), torch.stack([rewards @ weights, weights.sum()]))

    def count(self, examples: Examples) -> float:
        return float(example_weights(examples).sum())

    def _rewards_and_weights(self, log_probs: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """[rows] each."""
        lengths = batch.sum_by_row(torch.ones_like(batch.weights))
        # In fp32, the sum over a long answer would round by more than the first steps change it.
        rewards = (batch.sum_by_row(log_probs.double()) - batch.columns[REFERENCE][:, 0]).float()
        return rewards / lengths if self.length_normalized else rewards, batch.sum_by_row(batch.weights) / lengths


@dataclass(frozen=True, kw_only=True)
class Preference(_Rewards):
    """A mean over examples, to which `sft_weight` adds the cross-entropy of the good answers, a mean over tokens."""

    beta: float
    sft_weight: float
    examples_per_token: float = 0.0
    """Of the global batch. It turns the one mean into the other."""
    tally_count = 5

    def over(self, batch: GlobalBatch) -> Self:
        if not self.sft_weight:
            return self
        count, tokens = batch.sum(self.count), batch.sum(self._good_tokens)
        return dataclasses.replace(self, examples_per_token=count / tokens if tokens else 0.0)

    def sums(self, head: Head, batch: PackedBatch) -> Sums:
        log_probs, is_good = head.log_probs(), self._is_good(batch).float()
        rewards, weights = self._rewards_and_weights(log_probs, batch)
        losses, margins, example_weight = self._losses(self.beta * rewards, weights, batch)
        cross_entropy = -(batch.sum_by_row(log_probs * batch.weights) @ is_good)
        loss = losses @ example_weight + self.sft_weight * self.examples_per_token * cross_entropy
        good, bad, scaled = weights * is_good, weights * (1 - is_good), self.beta * rewards.detach()
        tallies = [(margins > 0).float() @ example_weight, scaled @ good, good.sum(), scaled @ bad, bad.sum()]
        return Sums(loss, example_weight.sum(), torch.stack(tallies))

    def as_pairs(self, examples: Examples) -> Examples:
        """Each example with the other row that the reference must score for it."""
        return examples

    def figures(self, tallies: Sequence[float], count: float) -> dict[str, float]:
        right, good_rewards, good, bad_rewards, bad = tallies
        margin = (good_rewards / good if good else 0.0) - (bad_rewards / bad if bad else 0.0)
        return {"reward_accuracy": right / count, "reward_margin": margin}

    @abstractmethod
    def _losses(self, rewards: Tensor, weights: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor, Tensor]:
        """From rewards times beta, and weights, by row. To each example's loss, margin and weight."""

    @abstractmethod
    def _is_good(self, batch: PackedBatch) -> Tensor:
        """[rows]"""

    @abstractmethod
    def _good_tokens(self, examples: Examples) -> float: ...


@dataclass(frozen=True, kw_only=True)
class Dpo(Preference):
    def _losses(self, rewards: Tensor, weights: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor, Tensor]:
        margins = rewards[0::2] - rewards[1::2]
        return -functional.logsigmoid(margins), margins, weights[0::2]

    def _is_good(self, batch: PackedBatch) -> Tensor:
        return torch.arange(len(batch.rows), device=batch.weights.device) % 2 == 0

    def _good_tokens(self, examples: Examples) -> float:
        return float(weight_by_example(examples).sum())


@dataclass(frozen=True, kw_only=True)
class Kto(Preference):
    partners: Partners
    baseline: Tensor | float = 0.0
    """What a good answer's reward must pass: the mean reward of answers to other prompts, in the global batch."""

    def mismatched(self, items: Items) -> Items:
        rows = self.partners.mismatched(items.examples)
        return items._replace(examples=rows.with_columns(**{REFERENCE: items.examples[REFERENCE][:, 1:]}))

    def as_pairs(self, examples: Examples) -> Examples:
        return examples.with_rejected(self.partners.mismatched(examples))

    def over(self, batch: GlobalBatch) -> Self:
        rewards, weight = batch.tally_mismatched(_Rewards(self.length_normalized))
        return dataclasses.replace(super().over(batch), baseline=(rewards / weight).clamp(min=0))

    def _losses(self, rewards: Tensor, weights: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor, Tensor]:
        is_good, above = self._is_good(batch), rewards - self.beta * self.baseline
        margins = torch.where(is_good, above, -above)
        return torch.where(is_good, *self.partners.class_weights) * (1 - margins.sigmoid()), margins, weights

    def _is_good(self, batch: PackedBatch) -> Tensor:
        return batch.columns["desirable"]

    def _good_tokens(self, examples: Examples) -> float:
        return float(weight_by_example(examples) @ examples["desirable"])
