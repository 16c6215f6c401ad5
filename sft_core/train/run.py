"""A run from its plan to its saved model: all that happens between the steps."""

import contextlib
import math
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from accelerate.utils import set_seed

from sft_core.data.results import TrainResult
from sft_core.errors import SftError, StoppedError
from sft_core.train.card import write_card
from sft_core.train.checkpoint.formats import find_in, folder_of
from sft_core.train.checkpoint.resuming import restore, restore_weights
from sft_core.train.checkpoint.saving import Saver
from sft_core.train.checkpoint.state import Checkpoint
from sft_core.train.job import Job, describe_choices, serving_notes
from sft_core.train.metrics import Metrics, write_metrics
from sft_core.train.model.build import BuiltModel, build_model
from sft_core.train.model.export import Export
from sft_core.train.model.positions import max_positions
from sft_core.train.objectives.choice import make_objective
from sft_core.train.objectives.preference import Preference
from sft_core.train.optim import StochasticAdamW
from sft_core.train.out_folder import check_out, checkpoint_steps
from sft_core.train.record import write_record
from sft_core.train.reference import add_reference
from sft_core.train.scorer import Scorer
from sft_core.train.stopping import on_sigterm
from sft_core.train.trackers import tracking
from sft_core.train.trained_rows import write_trained_rows
from sft_core.train.trainer import Trainer

_LEAST_LOSS_INCREASE = 0.1


def run_job(job: Job) -> TrainResult:
    """Train, and save the model. All ranks call this together."""
    settings, ranks = job.settings, job.ranks
    _ = job.base_weights  # Read now, while they are those that will be loaded.
    model, trainer = set_up(job)
    resumed_from = trainer.steps_done
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        export = Export(model.trainable, job.base, job.spec, folder)
        metrics = list(job.checkpoint.metrics) if job.checkpoint else []
        if ranks.is_first:
            export.write_base_files()
            export.write_tokenizer(job.tokenizer, job.data.manifest.tokenizer.stop_ids)
            export.write_processor(job.data.manifest.processor)
            check_out(settings, also=export.needed_files())  # A model may bring files of any name.
            write_trained_rows(
                job.out, job.data.store, job.data.manifest, job.base, lambda note: ranks.report(message=note)
            )
            write_metrics(job.out, metrics)
            for name in settings.report_to:
                stack.enter_context(tracking(name, job.out, settings.model_dump()))
        saved_step = _train(job, trainer, metrics)
        result = _result(job, metrics, resumed_from, saved_step)
        _check_loss(result, settings.max_loss_increase)
        if saved_step < trainer.steps_done:
            best = find_in(folder_of(job.out, saved_step))
            restore_weights(best.folder, best.read(job.vocabulary), trainer.trained)
        trainer.optimizer.state.clear()
        model.module.zero_grad()
        export.write_weights(job.out, ranks, settings.sharding)
    if ranks.is_first:
        notes = list(serving_notes(job.base, job.spec, job.vocabulary))
        write_card(result, settings, job.data.manifest, metrics, job.base_weights.commit, notes)
        write_record(result, settings)
    ranks.barrier()
    return result


def set_up(job: Job) -> tuple[BuiltModel, Trainer]:
    """The model and its trainer, as they are before the next step."""
    settings, ranks = job.settings, job.ranks
    for note in job.notes:
        ranks.report(message=note)
    if job.teacher and job.teacher_weights:
        job.teacher.add_scores(job.teacher_weights, job.data, job.out, settings.sharding == "fsdp")
    model = build_trained_model(job)
    longest = min(job.data.manifest.max_length, max_positions(job.base.config) or sys.maxsize)
    objective = make_objective(settings, job.data.store, job.data.manifest, ranks, longest)
    trainer, notes = Trainer(job, model, objective), list(model.notes)
    optimizer = trainer.optimizer
    if model.module.paths.compiled and isinstance(optimizer, StochasticAdamW) and (problem := optimizer.compile(ranks)):
        notes.append(f"The optimizer is not compiled: {problem}.")
    for note in notes:
        ranks.report(message=note)
    if ranks.count > 1:
        trainer.agree_on_memory()
    ranks.report(message=describe_choices(job.chosen(trainer.choices)))
    if isinstance(objective, Preference):
        layout = trainer.runner.layout(trainer.choices.plan)
        add_reference(job, objective, Scorer(model.module, job.base.name, ranks, layout.pad_id, layout))
    set_seed(settings.seed + ranks.index)  # Equal weights, but different dropout.
    if job.checkpoint:
        restore(folder_of(job.out, job.checkpoint.step), job.checkpoint, trainer.trained, optimizer, ranks)
        trainer.steps_done = job.checkpoint.step
        ranks.report(message=f"Resuming at step {trainer.steps_done}, on version {job.data.manifest.version}.")
        _announce_new_schedule(job, trainer, job.checkpoint.metrics)
    return model, trainer


def build_trained_model(job: Job) -> BuiltModel:
    settings, memory = job.settings, job.memory
    is_sharded = settings.sharding == "fsdp"
    own_dropout = not job.has_reference  # With it, a model would differ from its reference before it has learnt.
    return build_model(
        job.base,
        job.spec,
        job.ranks,
        memory.dtype,
        memory.paths,
        is_sharded,
        settings.seed,
        own_dropout=own_dropout,
        images=job.data.images,
    )


def _announce_new_schedule(job: Job, trainer: Trainer, metrics: Metrics) -> None:
    step, last = trainer.steps_done, [line["learning_rate"] for line in metrics if "learning_rate" in line][-1]
    if step < job.data.steps and not math.isclose(last, trainer.learning_rate(step - 1)):
        job.ranks.report(
            message=f"The schedule now spans {job.data.steps:,} steps, so the learning rate jumps from {last:.2g} "
            f"to {trainer.learning_rate(step):.2g}."
        )


def _train(job: Job, trainer: Trainer, metrics: Metrics) -> int:
    """The steps, with validation and checkpoints between them. It adds to `metrics`, and gives the step to save."""
    settings, ranks, steps = job.settings, job.ranks, job.data.steps
    stop_asked, stops = threading.Event(), False
    stored = ranks.from_first(checkpoint_steps(job.out))
    best = _best_step(metrics, stored) if settings.keep_best else None

    def log(step: int, line: dict[str, float]) -> None:
        if line:
            if not metrics or metrics[-1]["step"] != step:
                metrics.append({"step": step})
            metrics[-1] |= line
            ranks.report(advance=int("loss" in line), metrics={"step": step} | line)

    def is_due(every: int) -> bool:
        return trainer.steps_done == steps or trainer.steps_done % every == 0

    def is_pause() -> bool:
        nonlocal stops
        saver.check()
        stops = trainer.steps_done < steps and ranks.any(stop_asked.is_set())
        return stops or is_due(settings.eval_every) or is_due(settings.checkpoint_every)

    ranks.report(advance=trainer.steps_done, total=steps)
    with on_sigterm(stop_asked.set), contextlib.closing(Saver(job.out, ranks, settings.keep_checkpoints)) as saver:
        if not job.checkpoint:
            log(0, trainer.validate())
        with contextlib.closing(trainer.train(log, is_pause)) as pauses:
            for _ in pauses:
                step = trainer.steps_done
                if is_due(settings.eval_every):
                    log(step, trainer.validate())
                    best = _best_step(metrics, [best, step]) if settings.keep_best else None
                if stops or step == best or is_due(settings.checkpoint_every):
                    checkpoint = _checkpoint(job, trainer, metrics)
                    saver.save(checkpoint, trainer.trained, trainer.optimizer, stops or step == steps, spared=best)
                if stops:
                    raise StoppedError(f"Stopped after step {step}, which is saved. Run the same command to go on.")
    return best or steps


def _validation_losses(metrics: Metrics) -> dict[int, float]:
    return {int(line["step"]): line["val_loss"] for line in metrics if "val_loss" in line}


def _best_step(metrics: Metrics, steps: Sequence[int | None]) -> int | None:
    """Of these steps, the one with the lowest validation loss."""
    losses = {step: loss for step, loss in _validation_losses(metrics).items() if step in steps}
    return min(losses, key=losses.__getitem__, default=None)


def _checkpoint(job: Job, trainer: Trainer, metrics: Metrics) -> Checkpoint:
    return Checkpoint(
        step=trainer.steps_done,
        settings=job.settings.model_dump(),
        loader=job.data.loader_state(trainer.steps_done),
        metrics=metrics,
        model=job.spec,
        base=job.base_weights,
        teacher=job.teacher_weights,
        choices=trainer.choices,
    )


def _result(job: Job, metrics: Metrics, resumed_from: int, saved_step: int) -> TrainResult:
    losses = _validation_losses(metrics)
    return TrainResult(
        steps=job.data.steps,
        val_loss_before=losses.get(0),
        val_loss=losses[max(step for step in losses if step <= saved_step)] if losses else None,
        saved_step=saved_step,
        train_loss=[line["loss"] for line in metrics if "loss" in line][-1],
        resumed_from=resumed_from,
        dataset=job.data.store.root,
        dataset_version=job.data.manifest.version,
        out=job.out.root,
    )


def _check_loss(result: TrainResult, max_increase: float) -> None:
    before, after = result.val_loss_before, result.val_loss
    if before is not None and after is not None and after - before > max(max_increase * before, _LEAST_LOSS_INCREASE):
        raise SftError(
            f"The validation loss rose from {before:.4g} to {after:.4g}, by more than max_loss_increase "
            f"({max_increase:g}) allows, so no model is saved. The checkpoints are in {result.out}. Train into a new "
            "--out with a lower --learning-rate, or run this again with a higher --max-loss-increase to save it anyway."
        )
