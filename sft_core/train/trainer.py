"""The steps of a run, in one process.

A step only queues work for the device, and reads nothing back. Its loss is logged while the next one runs.
"""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import torch

from sft_core.data.examples import Examples
from sft_core.errors import SftError
from sft_core.loader.batches import Items
from sft_core.train.batching import PackedBatch, idle_batch, lay_out, made_up, prefetched
from sft_core.train.distributed import full_tensor
from sft_core.train.job import Job
from sft_core.train.memory import unless_out_of_memory
from sft_core.train.metrics import Moment, StepFigures, peak_flops
from sft_core.train.model import parallel
from sft_core.train.model.build import BuiltModel
from sft_core.train.objectives import GlobalBatch, Objective
from sft_core.train.objectives.sft import SFT
from sft_core.train.optim import make_optimizer, rate_factor
from sft_core.train.runner import MicrobatchRunner, StepBatch
from sft_core.train.validation import without_gradients

STEPS_AHEAD = {"cpu": 0, "cuda": 1}
"""How many steps the host may queue before it reads a loss."""
Log = Callable[[int, dict[str, float]], None]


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
        self._for_images = model.trainable.for_images()
        self.optimizer = make_optimizer(self.trained, job.settings.weight_decay)
        self.steps_done = 0
        self._has_diverged = torch.zeros((), device=job.ranks.device)
        self.runner = MicrobatchRunner(job, model)
        self._memory, self.choices = self.runner.memory, self.runner.choices

    def step(self, batch: StepBatch) -> StepFigures:
        """One update. The loss is a mean over the global batch, however that is split among ranks and microbatches."""
        ranks, microbatches, size = self._ranks, batch.microbatches, self._memory.size
        count, tokens, computed, flops = ranks.sum(
            self._objective.count(batch.items.examples),
            sum(int(each.rows.lengths.sum()) for each in microbatches),
            sum(each.input_ids.numel() for each in microbatches),
            sum(size.flops(each.rows.lengths, len(each.predicted), each.shared) for each in microbatches),
        )

        scale = ranks.count / count  # Ranks' gradients are averaged.
        objective = self._objective_over(lambda: [batch])
        sums = self.runner.in_memory(batch, lambda microbatches: self.forward_backward(microbatches, scale, objective))
        for parameter in self._for_images:  # Or in a step with no image, one rank would skip what several update.
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        sums = ranks.sum_on_device(sums)
        loss = sums[0] / count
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

        on_host = torch.cat([torch.stack([loss, norm]), sums[1:]])
        on_host = on_host.to("cpu", non_blocking=True) if on_host.is_cuda else on_host
        figures = rate, int(tokens), int(computed), flops / ranks.count
        of_tallies = functools.partial(objective.figures, count=count)
        return StepFigures(self.steps_done, on_host, Moment(ranks.device), *figures, of_tallies)

    def forward_backward(self, batches: list[PackedBatch], scale: float, objective: Objective = SFT) -> torch.Tensor:
        """Add the gradients of `scale` times the batches' summed loss. Gives that sum, and then the tallies."""
        plan, total = self.choices.plan, torch.zeros(1 + objective.tally_count, device=self._ranks.device)
        for number, batch in enumerate(batches, 1):
            accumulating = parallel.accumulating(
                self._wrapped, number == len(batches), plan.reduce_once, plan.keep_gathered
            )
            with accumulating, self._module.quick_products():
                losses = self._wrapped(batch, objective)
                (losses.total * scale).backward()
            if batch.example_count:
                total += torch.cat([losses.total.detach()[None], losses.tallies])
        return total

    def learning_rate(self, steps_done: int) -> float:
        settings = self._settings
        full, lora = (1e-6, 1e-5) if self._job.has_reference else (2e-5, 2e-4)
        peak = settings.learning_rate or (lora if settings.lora_rank else full)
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
        data, ranks = self._job.data, self._ranks
        if not data.val:
            return {}
        objective = self._objective_over(lambda: map(self.lay_out, itertools.chain(*data.val.values())))
        sums = {}
        for source, loader in data.val.items():
            found, count = torch.zeros(1 + objective.tally_count, dtype=torch.float64, device=ranks.device), 0.0
            for items in loader:
                found += self.runner.sums(self.runner.split(items), objective)
                count += objective.count(items.examples)
            sums[source] = ranks.sum(count, *found.tolist())
        count, loss, *tallies = map(sum, zip(*sums.values(), strict=True))
        if not math.isfinite(loss):
            raise SftError(
                f"The validation loss is not finite at step {self.steps_done}. "
                "Check the model, or lower --learning-rate."
            )
        figures = {f"val_{name}": value for name, value in objective.figures(tallies, count).items()}
        of_sources = {f"val_loss/{source}": found[1] / found[0] for source, found in sums.items()}
        return {"val_loss": loss / count} | figures | (of_sources if len(data.manifest.sources) > 1 else {})

    def _objective_over(self, batches: Callable[[], Iterable[StepBatch]]) -> Objective:
        """For a global batch, of which these are this rank's share."""

        def total(count: Callable[[Examples], float]) -> float:
            return self._ranks.sum(sum(count(batch.items.examples) for batch in batches()))[0]

        def tally_mismatched(objective: Objective) -> torch.Tensor:
            sums = [self.runner.sums(batch.mismatched, objective) for batch in batches() if batch.mismatched]
            return self._ranks.sum_on_device(torch.stack(sums).sum(0))[1:]

        return self._objective.over(GlobalBatch(total, tally_mismatched))

    def agree_on_memory(self) -> None:
        """Try the largest pass on every rank, and shrink the plan until it fits on all. A step cannot be redone."""
        vocab_size, longest = self._module.model.config.get_text_config().vocab_size, self._memory.longest_row
        while True:
            plan, layout = self.choices.plan, self.runner.layout(self.choices.plan)
            tokens = self._memory.largest_pass(plan)
            rows = -(-tokens // longest)
            lengths = [longest] + [(tokens - longest) // max(rows - 1, 1)] * (rows - 1)
            largest = lay_out(made_up([n for n in lengths if n], vocab_size).examples, layout)
            if not self._ranks.any(not self._fits(largest)):
                return
            self.runner.shrink(plan, largest)

    def _fits(self, largest: PackedBatch) -> bool:
        device, idle = self._ranks.device, idle_batch(self._module.layout(), self._ranks.device)

        def try_passes() -> torch.Tensor:
            optimizer_bytes = self._memory.parts(self.choices.plan, 0)["optimizer"]
            ballast = torch.empty(optimizer_bytes, dtype=torch.uint8, device=device)  # The state that is yet to come.
            self.forward_backward([idle, largest.to(device), idle], 1)  # The first leaves its gradients.
            return ballast

        with parallel.in_isolation(self._wrapped):
            return unless_out_of_memory(try_passes) is not None

    def lay_out(self, items: Items) -> StepBatch:
        mismatched = self._objective.mismatched(items)
        return self.runner.split(items)._replace(mismatched=mismatched and self.runner.split(mismatched))

    @contextlib.contextmanager
    def _rest_of_epoch(self) -> Iterator[Iterator[StepBatch]]:
        """Each batch is read, laid out and copied while the device works on the one before."""
        with contextlib.closing(iter(self._job.data.train)) as loader:
            wanted = itertools.islice(loader, self._job.data.steps - self.steps_done)
            with contextlib.closing(prefetched(wanted, self.lay_out, self._ranks.device)) as batches:
                yield batches

    def _explain(self, step: int, items: Items, what: str) -> SftError:
        data, ranks = self._job.data, self._ranks
        origins = [origin for found in data.train.origins(*data.position(step - 1)) for origin in found]
        # One at a time, since a NaN may spread to all rows of a microbatch.
        layout = self._module.layout()
        alone = [
            lay_out(items.examples.take([row]), layout, items.decoded).to(ranks.device) for row in range(len(origins))
        ]
        losses = without_gradients(self._module, SFT, parallel.in_step_with_others(alone, self._module, ranks))
        bad = [origin for origin, loss in zip(origins, losses, strict=False) if not loss.objective.isfinite()]
        everyone = ranks.gather((bad, origins))
        rows = [row for bad, _ in everyone for row in bad] or [row for _, read in everyone for row in read]
        return SftError(
            f"The {what} is not finite at step {step}, in the rows from {', '.join(rows[:32])}. "
            "Look at them with `sft inspect --origin`, or lower --learning-rate."
        )
