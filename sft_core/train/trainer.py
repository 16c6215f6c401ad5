"""The steps of a run, in one process.

A step only queues work for the device, and reads nothing back. Its loss is logged while the next one runs.
"""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import torch

from sft_core.errors import SftError
from sft_core.loader.batches import Items
from sft_core.train import validation
from sft_core.train.batching import Layout, PackedBatch, idle_batch, lay_out, made_up, microbatches, prefetched
from sft_core.train.distributed import full_tensor
from sft_core.train.job import Job
from sft_core.train.memory import MemoryPlan, unless_out_of_memory
from sft_core.train.metrics import Moment, StepFigures, peak_flops
from sft_core.train.model import parallel
from sft_core.train.model.build import BuiltModel
from sft_core.train.objectives import Objective
from sft_core.train.optim import make_optimizer, rate_factor

STEPS_AHEAD = {"cpu": 0, "cuda": 1}
"""How many steps the host may queue before it reads a loss."""
Log = Callable[[int, dict[str, float]], None]


class Batch(NamedTuple):
    """One rank's share of a step, laid out."""

    items: Items
    plan: MemoryPlan
    microbatches: list[PackedBatch]


class _Unread(NamedTuple):
    figures: StepFigures
    started: Moment
    items: Items


class _NotFiniteError(Exception):
    pass


class Trainer:
    """Updates a built model, by an objective, on a job's batches."""

    def __init__(self, job: Job, model: BuiltModel, objective: Objective) -> None:
        self._job, self._settings, self._ranks = job, job.settings, job.ranks
        self._module, self._wrapped, self._objective = model.module, model.wrapped, objective
        self.trained = model.trainable.trained()
        self.optimizer = make_optimizer(self.trained, job.settings.weight_decay)
        self.steps_done = 0
        self._has_diverged = torch.zeros((), device=job.ranks.device)
        self._memory, self.choices = job.choose(model.module.paths)
        self._follow(self.choices.plan)

    def step(self, batch: Batch) -> StepFigures:
        """One update. The loss is a mean over the global batch, however that is split among ranks and passes."""
        ranks, examples = self._ranks, batch.items.examples
        count, tokens, computed, flops = ranks.sum(
            self._objective.count(examples),
            int(examples.lengths.sum()),
            sum(each.input_ids.numel() for each in batch.microbatches),
            self._memory.size.flops(examples.lengths, int(examples.is_target.sum())),
        )

        scale = ranks.count / count  # Ranks' gradients are averaged.
        loss = self._in_memory(batch, lambda passes: self.forward_backward(passes, scale))
        loss = ranks.sum_on_device(loss) / count
        limit = self._settings.max_grad_norm or math.inf
        norm = full_tensor(torch.nn.utils.clip_grad_norm_(self.trained.values(), limit)).float()

        # From a loss that is not finite on, the optimizer changes nothing, so that the rows can still be found.
        self._has_diverged = self._has_diverged.masked_fill(~(loss + norm).isfinite(), 1)
        self.optimizer.found_inf = self._has_diverged  # type: ignore[attr-defined]
        rate = self.learning_rate(self.steps_done)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        parallel.clear_gradients(self._wrapped)
        self.steps_done += 1

        on_host = torch.stack([loss, norm])
        on_host = on_host.to("cpu", non_blocking=True) if on_host.is_cuda else on_host
        figures = rate, int(tokens), int(computed), flops / ranks.count
        return StepFigures(self.steps_done, on_host, Moment(ranks.device), *figures)

    def forward_backward(self, batches: list[PackedBatch], scale: float) -> torch.Tensor:
        """Add the gradients of `scale` times the batches' summed loss, and give that sum."""
        plan, total = self.choices.plan, torch.zeros((), device=self._ranks.device)
        for number, batch in enumerate(batches, 1):
            accumulating = parallel.accumulating(
                self._wrapped, number == len(batches), plan.reduce_once, plan.keep_gathered
            )
            with accumulating, self._module.quick_products():
                loss = self._wrapped(batch, self._objective).total
                (loss * scale).backward()
            total += loss.detach()
        return total

    def learning_rate(self, steps_done: int) -> float:
        settings = self._settings
        peak = settings.learning_rate or (2e-4 if settings.lora_rank else 2e-5)
        return peak * rate_factor(steps_done, self._job.data.steps, settings.schedule, settings.warmup_fraction)

    def train(self, log: Log, is_pause: Callable[[], bool]) -> Generator[None, None, None]:
        """Take the steps that are left. It yields, with all figures logged, after each for which `is_pause` holds."""
        device, unread = self._ranks.device, deque[_Unread]()
        peak_flops(device, self._module.dtype)  # It may be measured, which must not count as part of a step.
        while self.steps_done < self._job.data.steps:
            try:
                with self._rest_of_epoch() as batches:
                    for batch in batches:
                        started = unread[-1].figures.ended if unread else Moment(device)
                        unread.append(_Unread(self.step(batch), started, batch.items))
                        pauses = is_pause()
                        while len(unread) > (0 if pauses else STEPS_AHEAD[device.type]):
                            self._log(unread.popleft(), log)
                        if pauses:
                            yield
            except _NotFiniteError as error:  # Only now is the loader free to name the rows.
                raise self._explain(*error.args) from None

    def _log(self, unread: _Unread, log: Log) -> None:
        line = unread.figures.read(unread.started, peak_flops(self._ranks.device, self._module.dtype))
        if not math.isfinite(line["loss"] + line["grad_norm"]):
            raise _NotFiniteError(
                unread.figures.step, unread.items, "gradient" if math.isfinite(line["loss"]) else "loss"
            )
        log(unread.figures.step, line)

    def validate(self) -> dict[str, float]:
        """`val_loss`, and that of each source if there are several. Empty with no validation rows."""
        data, score = self._job.data, functools.partial(validation.losses, self._module, self._objective)

        def losses_of(items: Items) -> torch.Tensor:
            return self._in_memory(self.lay_out(items), score)

        sums = {
            source: validation.summed_loss(losses_of, self._objective, loader, self._ranks)
            for source, loader in data.val.items()
        }
        if not sums:
            return {}
        total, count = map(sum, zip(*sums.values(), strict=True))
        if not math.isfinite(total):
            raise SftError(
                f"The validation loss is not finite at step {self.steps_done}. "
                "Check the model, or lower --learning-rate."
            )
        of_sources = {f"val_loss/{source}": loss / count for source, (loss, count) in sums.items()}
        return {"val_loss": total / count} | (of_sources if len(data.manifest.sources) > 1 else {})

    def agree_on_memory(self) -> None:
        """Try the largest pass on every rank, and shrink the plan until it fits on all. A step cannot be redone."""
        vocab_size, longest = self._module.model.config.get_text_config().vocab_size, self._memory.longest_row
        while True:
            plan, layout = self.choices.plan, self._layout(self.choices.plan)
            tokens = max(plan.microbatch_tokens, longest)
            rows = -(-tokens // longest)
            lengths = [longest] + [(tokens - longest) // max(rows - 1, 1)] * (rows - 1)
            largest = lay_out(made_up([n for n in lengths if n], vocab_size).examples, layout)
            if not self._ranks.any(not self._fits(largest)):
                return
            self._shrink(plan, largest)

    def _fits(self, largest: PackedBatch) -> bool:
        device, idle = self._ranks.device, idle_batch(self._module.layout(), self._ranks.device)

        def try_passes() -> torch.Tensor:
            optimizer_bytes = self._memory.parts(self.choices.plan, 0)["optimizer"]
            ballast = torch.empty(optimizer_bytes, dtype=torch.uint8, device=device)  # The state that is yet to come.
            self.forward_backward([idle, largest.to(device), idle], 1)  # The first leaves its gradients.
            return ballast

        with parallel.in_isolation(self._wrapped):
            return unless_out_of_memory(try_passes) is not None

    def _in_memory(self, batch: Batch, run: Callable[[list[PackedBatch]], torch.Tensor]) -> torch.Tensor:
        """Run a batch's passes. One process that runs out of memory starts over, with smaller ones."""
        while True:
            if batch.plan != self.choices.plan:
                batch = self.lay_out(batch.items)
            passes = parallel.in_step_with_others(batch.microbatches, self._module, self._ranks)
            if (loss := unless_out_of_memory(functools.partial(run, passes))) is not None:
                return loss
            if self._ranks.count > 1:
                raise SftError(
                    f"Training ran out of memory in step {self.steps_done + 1}. Run it again with --microbatch-tokens "
                    f"{batch.plan.microbatch_tokens // 2} or --gradient-checkpointing. It resumes from any checkpoint."
                )
            parallel.abandon_pass(self._wrapped)
            self._shrink(batch.plan, max(passes, key=lambda each: each.input_ids.numel()))

    def _shrink(self, plan: MemoryPlan, largest: PackedBatch) -> None:
        smaller = self._memory.smaller(plan, largest)
        if smaller is None:
            raise MemoryError
        self._follow(smaller)
        self._ranks.report(
            message=f"A pass of {largest.input_ids.numel():,} tokens ran out of memory. Going on with at most "
            f"{smaller.microbatch_tokens:,} tokens a pass, and {smaller.recomputed_blocks} blocks recomputed."
        )

    def _follow(self, plan: MemoryPlan) -> None:
        self.choices.plan = plan
        self._module.use(self._module.paths, plan.recomputed_blocks)

    def _layout(self, plan: MemoryPlan) -> Layout:
        pad_id = self._job.data.manifest.tokenizer.pad_id
        return self._module.layout(plan.microbatch_tokens, self._settings.batch_size, pad_id)

    def lay_out(self, items: Items) -> Batch:
        plan = self.choices.plan
        return Batch(items, plan, microbatches(items, self._layout(plan), self._ranks.device))

    @contextlib.contextmanager
    def _rest_of_epoch(self) -> Iterator[Iterator[Batch]]:
        """Each batch is read, laid out and copied while the device works on the one before."""
        with contextlib.closing(iter(self._job.data.train)) as loader:
            wanted = itertools.islice(loader, self._job.data.steps - self.steps_done)
            with contextlib.closing(prefetched(wanted, self.lay_out, self._ranks.device)) as batches:
                yield batches

    def _explain(self, step: int, items: Items, what: str) -> SftError:
        data, ranks = self._job.data, self._ranks
        origins = [origin for found in data.train.origins(*data.position(step - 1)) for origin in found]
        # One at a time, since a NaN may spread to all rows of a pass.
        layout = self._module.layout()
        alone = [lay_out(items.examples.take([row]), layout).to(ranks.device) for row in range(len(origins))]
        losses = validation.losses(
            self._module, self._objective, parallel.in_step_with_others(alone, self._module, ranks)
        )
        bad = [origin for origin, loss in zip(origins, losses.tolist(), strict=False) if not math.isfinite(loss)]
        everyone = ranks.gather((bad, origins))
        rows = [row for bad, _ in everyone for row in bad] or [row for _, read in everyone for row in read]
        return SftError(
            f"The {what} is not finite at step {step}, in the rows from {', '.join(rows[:32])}. "
            "Look at them with `sft inspect --origin`, or lower --learning-rate."
        )
