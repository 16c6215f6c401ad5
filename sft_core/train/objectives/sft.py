"""Supervised fine-tuning: the cross-entropy of the trained tokens, each times its weight."""

import torch

from sft_core.data.examples import Examples
from sft_core.data.model_rows import weight_by_example
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives import Objective, Sums
from sft_core.train.objectives.head import Head


class _Sft(Objective):
    def sums(self, head: Head, batch: PackedBatch) -> Sums:
        return Sums(head.weighted_loss(batch.weights), batch.weights.sum(), batch.weights.new_zeros(0))

    def count(self, examples: Examples) -> float:
        return float(weight_by_example(examples).sum())


class _SftByRow(_Sft):
    def sums(self, head: Head, batch: PackedBatch) -> Sums:
        log_probs = head.log_probs()
        losses = batch.sum_by_row(-log_probs * batch.weights)
        return Sums(losses.sum(), batch.weights.sum(), torch.stack([batch.sum_by_row(log_probs), losses], 1).detach())


SFT = _Sft()
SFT_BY_ROW = _SftByRow()
"""For scoring. Its tallies are [rows, 2]: the log-probability of each row's targets, and their weighted loss."""
