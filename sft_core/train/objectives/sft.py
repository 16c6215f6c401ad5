"""Supervised fine-tuning: the cross-entropy of the trained tokens."""

import torch

from sft_core.data.examples import Examples
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives import Objective
from sft_core.train.objectives.head import Head


def _loss(head: Head, batch: PackedBatch) -> torch.Tensor:
    return head.weighted_loss(batch.weights)


def _count_targets(examples: Examples) -> float:
    return int(examples.is_target.sum())


SFT = Objective(_loss, _count_targets)
