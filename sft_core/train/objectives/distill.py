"""Distillation: the forward KL from a teacher's stored top k to the student, mixed with the labels' cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass

from sft_core.data.examples import TEACHER_IDS, TEACHER_LOG_PROBS
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives import Sums
from sft_core.train.objectives.head import Head
from sft_core.train.objectives.sft import Sft
from sft_core.train.objectives.top_k import Lesson


@dataclass(frozen=True)
class Distill(Sft):
    teacher_weight: float
    tally_count = 2

    def sums(self, head: Head, batch: PackedBatch) -> Sums:
        log_probs = batch.columns[TEACHER_LOG_PROBS].float().log_softmax(-1)  # Rounded, they did not quite add up.
        lesson = Lesson(batch.columns[TEACHER_IDS].long(), log_probs, self.teacher_weight)
        loss, sums = head.distilled_loss(batch.weights, lesson)
        return Sums(loss, batch.weights.sum(), sums)

    def figures(self, tallies: Sequence[float], count: float) -> dict[str, float]:
        log_prob, divergence = tallies
        return {"label_loss": -log_prob / count, "teacher_kl": divergence / count}
