"""Runs a rank's share of a step in microbatches that fit, and makes them smaller when memory runs out."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from sft_core.errors import SftError
from sft_core.loader.batches import Items
from sft_core.train.batching import BatchLayout, PackedBatch, microbatches
from sft_core.train.job import Job
from sft_core.train.memory import MemoryPlan, unless_out_of_memory
from sft_core.train.model import parallel
from sft_core.train.model.build import BuiltModel
from sft_core.train.objectives import Objective
from sft_core.train.validation import without_gradients

T = TypeVar("T")


class StepBatch(NamedTuple):
    """One rank's share of a step, laid out."""

    items: Items
    plan: MemoryPlan
    microbatches: list[PackedBatch]
    mismatched: "StepBatch | None" = None


class MicrobatchRunner:
    """Holds the plan of microbatches. All ranks run their batches together."""

    def __init__(self, job: Job, model: BuiltModel) -> None:
        self._job, self._ranks, self._module, self._wrapped = job, job.ranks, model.module, model.wrapped
        self.memory, self.choices = job.choose(model.module.paths)
        self._follow(self.choices.plan)

    def split(self, items: Items) -> StepBatch:
        plan = self.choices.plan
        return StepBatch(items, plan, [each.to(self._ranks.device) for each in microbatches(items, self.layout(plan))])

    def in_memory(self, batch: StepBatch, run: Callable[[list[PackedBatch]], T]) -> T:
        """Run a batch's microbatches. One process that runs out of memory starts over, with smaller ones."""
        while True:
            if batch.plan != self.choices.plan:
                batch = self.split(batch.items)
            taken = parallel.in_step_with_others(batch.microbatches, self._module, self._ranks)
            if (result := unless_out_of_memory(functools.partial(run, taken))) is not None:
                return result
            if self._ranks.count > 1:
                raise SftError(
                    f"Training ran out of memory. Run it again with --microbatch-tokens "
                    f"{batch.plan.microbatch_tokens // 2} or --gradient-checkpointing. It resumes from any checkpoint."
                )
            parallel.abandon_pass(self._wrapped)
            self.shrink(batch.plan, max(taken, key=lambda each: each.input_ids.numel()))

    def shrink(self, plan: MemoryPlan, largest: PackedBatch) -> None:
        smaller = self.memory.smaller(plan, largest)
        if smaller is None:
            raise MemoryError
        self._follow(smaller)
        self._ranks.report(
            message=f"A microbatch of {largest.input_ids.numel():,} tokens ran out of memory. Going on with at most "
            f"{smaller.microbatch_tokens:,} tokens a microbatch, and {smaller.recomputed_blocks} blocks recomputed."
        )

    def _follow(self, plan: MemoryPlan) -> None:
        self.choices.plan = plan
        self._module.use(self._module.paths, plan.recomputed_blocks)

    def layout(self, plan: MemoryPlan) -> BatchLayout:
        pad_id = self._job.data.manifest.tokenizer.pad_id
        return self._module.layout(plan.microbatch_tokens, self._job.settings.batch_size, pad_id, plan.tree_tokens)

    def sums(self, batch: StepBatch, objective: Objective) -> torch.Tensor:
        """This rank's loss, without what a model adds to it, and then the tallies. No gradient is taken."""

        def add_up(taken: list[PackedBatch]) -> torch.Tensor:
            total = torch.zeros(1 + objective.tally_count, device=self._ranks.device)
            for each, losses in zip(taken, without_gradients(self._module, objective, taken), strict=True):
                if each.example_count:
                    total += torch.cat([losses.objective[None], losses.tallies])
            return total

        return self.in_memory(batch, add_up)
