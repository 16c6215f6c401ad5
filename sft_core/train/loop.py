"""The training loop of one process."""

import contextlib
import math
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import set_seed

from sft_core.data.results import TrainResult
from sft_core.errors import SftError, StoppedError
from sft_core.loader.collate import Batch
from sft_core.train import checkpoints, outputs, saving
from sft_core.train.network import Network
from sft_core.train.out_folder import check_out
from sft_core.train.passes import real_tokens, sequences, trained_tokens
from sft_core.train.plan import Plan
from sft_core.train.record import write_record
from sft_core.train.sharding import whole
from sft_core.train.stopping import on_sigterm
from sft_core.train.trackers import tracking

_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class Run:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._settings, self._ranks = plan, plan.settings, plan.ranks
        self._step, self._metrics = 0, outputs.Metrics()
        self._stop_asked = threading.Event()
        self.network = Network(plan)
        for note in [*plan.notes(), *self.network.choose_shortcuts()]:
            self._ranks.report(message=note)
        if self.network.tunable.is_resized:
            self._ranks.report(message=f"Resized the embeddings to {len(plan.tokenizer):,} tokens.")
        self._ranks.report(message=self.network.tunable.describe())
        self._set_up_optimizer()
        set_seed(self._settings.seed + self._ranks.index)  # Equal weights, but different dropout.
        if plan.checkpoint:
            self._restore(plan.checkpoint)
        self.network.share_gradients()

    def __call__(self) -> TrainResult:
        plan, resumed_from = self._plan, self._step
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if self._ranks.is_first:
                saving.write_settings_files(self.network.tunable, plan, folder)
                check_out(self._settings, also=saving.files_in(folder))  # A model may bring files of any name.
                outputs.write_metrics(plan.out, self._metrics)  # An `out` that cannot be written fails now.
                for name in self._settings.report_to:
                    stack.enter_context(tracking(name, plan.out, self._settings.model_dump()))
            self._ranks.report(advance=self._step, total=plan.steps)
            with on_sigterm(self._stop_asked.set):
                if not plan.checkpoint:
                    self._evaluate()
                while self._step < plan.steps:
                    with contextlib.closing(iter(plan.train)) as batches:
                        self._epoch(batches)
            return self._finish(resumed_from, folder)

    def _set_up_optimizer(self) -> None:
        settings, steps, trained = self._settings, self._plan.steps, self.network.trained.values()
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._peak_rate = settings.learning_rate or (2e-4 if settings.lora_rank else 2e-5)
        self.optimizer = torch.optim.AdamW(groups, self._peak_rate, fused=True)
        warmup = int(settings.warmup_fraction * steps)
        scheduler: Any = transformers.get_scheduler(_SCHEDULES[settings.schedule], self.optimizer, warmup, steps)
        self._schedule = scheduler.lr_lambdas[0]  # A function of the step alone, so it has no state to save.

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        checkpoints.restore(self._plan.out, checkpoint, self.network.trained, self.optimizer, self._ranks)
        self._step, self._metrics = checkpoint.step, checkpoint.metrics
        self._ranks.report(message=f"Resuming at step {self._step}, on version {self._plan.manifest.version}.")

    def _epoch(self, batches: Iterator[Batch]) -> None:
        settings, started = self._settings, time.perf_counter()
        for batch in batches:
            metrics, tokens = self._update(batch)
            self._log(metrics | {"tokens_per_second": tokens / (time.perf_counter() - started)}, advance=1)
            is_last = self._step == self._plan.steps
            if is_last or self._step % settings.eval_every == 0:
                self._evaluate()
            (stops,) = self._ranks.sum(self._stop_asked.is_set())
            if is_last or stops or self._step % settings.checkpoint_every == 0:
                self._save()
            if is_last:
                return
            if stops:
                raise StoppedError(f"Stopped after step {self._step}, which is saved. Run the same command to go on.")
            started = time.perf_counter()

    def _update(self, batch: Batch) -> tuple[dict[str, float], float]:
        """One optimizer step. The loss is divided by the trained tokens of the global batch."""
        ranks = self._ranks
        count, tokens = ranks.sum(trained_tokens(batch), real_tokens(batch))
        (total,) = ranks.sum(self.network.learn(batch, weight=ranks.count / count))  # Ranks' gradients are averaged.
        limit = self._settings.max_grad_norm or math.inf
        norm = float(whole(torch.nn.utils.clip_grad_norm_(self.network.trained.values(), limit)))
        if not math.isfinite(total + norm):
            raise self._not_finite(batch, "gradient" if math.isfinite(total) else "loss")
        rate = self._peak_rate * self._schedule(self._step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._step += 1
        return {"loss": total / count, "learning_rate": rate, "grad_norm": norm}, tokens

    def _not_finite(self, batch: Batch, what: str) -> SftError:
        origins = self._plan.train.origins(*self._plan.position(self._step))
        # One at a time, since a NaN spreads to all rows of a pass. Sharded ranks must all score equally often.
        losses = [self.network.score(sequences(batch, n, n + 1)) for n in range(self._ranks.max(len(origins)))]
        bad = [row for found, loss in zip(origins, losses, strict=False) if not math.isfinite(loss) for row in found]
        everyone = self._ranks.gather((bad, [origin for found in origins for origin in found]))
        rows = [row for bad, _ in everyone for row in bad] or [row for _, read in everyone for row in read]
        return SftError(
            f"The {what} is not finite at step {self._step + 1}, in the rows from {', '.join(rows[:32])}. "
            "Look at them with `sft inspect --origin`, or lower --learning-rate."
        )

    def _evaluate(self) -> None:
        sums = {}
        for source, loader in self._plan.val.items():
            loss, count = 0.0, 0
            for batch in loader:
                loss += self.network.score(batch)
                count += trained_tokens(batch)
            sums[source] = self._ranks.sum(loss, count)
        if not sums:
            return
        total, tokens = map(sum, zip(*sums.values(), strict=True))
        if not math.isfinite(total):
            raise SftError(
                f"The validation loss is not finite at step {self._step}. Check the model, or lower --learning-rate."
            )
        of_sources = {f"val_loss/{source}": loss / count for source, (loss, count) in sums.items()}
        self._log({"val_loss": total / tokens} | (of_sources if len(self._plan.manifest.sources) > 1 else {}))

    def _save(self) -> None:
        plan = self._plan
        checkpoint = checkpoints.Checkpoint(
            step=self._step,
            settings=self._settings.model_dump(),
            loader=plan.train.state_dict(),
            metrics=self._metrics,
            began_in_format_1=plan.began_in_format_1,
        )
        keep = self._settings.keep_checkpoints
        checkpoints.save(plan.out, checkpoint, self.network.trained, self.optimizer, self._ranks, keep)
        if self._ranks.is_first:
            outputs.write_metrics(plan.out, self._metrics)
        self._ranks.wait()

    def _finish(self, resumed_from: int, folder: Path) -> TrainResult:
        plan, is_first = self._plan, self._ranks.is_first
        validation = [line["val_loss"] for line in self._metrics if "val_loss" in line]
        result = TrainResult(
            steps=self._step,
            val_loss_before=validation[0] if validation else None,
            val_loss=validation[-1] if validation else None,
            train_loss=[line["loss"] for line in self._metrics if "loss" in line][-1],
            resumed_from=resumed_from,
            dataset=plan.data.root,
            dataset_version=plan.manifest.version,
            out=plan.out.root,
        )
        self.optimizer.state.clear()
        saving.write_weights(self.network.tunable, plan, folder)
        if is_first:
            write_record(result, self._settings)
        self._ranks.wait()
        return result

    def _log(self, metrics: dict[str, float], advance: int = 0) -> None:
        if not self._metrics or self._metrics[-1]["step"] != self._step:
            self._metrics.append({"step": self._step})
        self._metrics[-1] |= metrics
        self._ranks.report(advance=advance, metrics={"step": self._step} | metrics)
