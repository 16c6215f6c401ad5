"""Supervised fine-tuning: the cross-entropy of the trained tokens, each times its weight."""

from sft_core.data.examples import Examples
from sft_core.data.model_rows import weight_by_example
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives import Objective, Sums
from sft_core.train.objectives.head import Head


class Sft(Objective):
    def sums(self, head: Head, batch: PackedBatch) -> Sums:
        return Sums(head.weighted_loss(batch.weights), batch.weights.sum(), batch.weights.new_zeros(0))

    def count(self, examples: Examples) -> float:
        return float(weight_by_example(examples).sum())


SFT = Sft()
