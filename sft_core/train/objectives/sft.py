"""Supervised fine-tuning: the cross-entropy of the trained tokens."""

import torch

from sft_core.data.examples import Examples
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives import Objective
from sft_core.train.objectives.head import Head


def _loss(head: Head, batch: PackedBatch) -> torch.Tensor:
    return head.weighted_loss(batch.weights)


def _loss_by_example(head: Head, batch: PackedBatch) -> torch.Tensor:
    losses = -head.log_probs() * batch.weights
    return losses.new_zeros(batch.example_count).index_add_(0, batch.example_of, losses)


def _count_targets(examples: Examples) -> float:
    return int(examples.is_target.sum())


SFT = Objective(_loss, _count_targets)
SFT_BY_EXAMPLE = Objective(_loss_by_example, _count_targets)
"""For scoring: its loss has one value for each example."""
