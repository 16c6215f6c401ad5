"""What a run minimises. An objective is a function of the output layer and a batch, and a count to divide it by."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from sft_core.data.examples import Examples
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives.head import Head


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Head, PackedBatch], torch.Tensor]
    """Summed over a microbatch, and 0 where all its weights are."""
    count: Callable[[Examples], float]
    """What the loss is a mean over, such as tokens or pairs. The trainer sums it over the global batch."""
