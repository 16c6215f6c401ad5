"""Starts a training run: in this process, or as `nproc` processes under torchrun, which each run this module."""

import contextlib
import os
import sys
from typing import Any

from sft_core import errors
from sft_core.config.settings import validate
from sft_core.config.training import Training
from sft_core.data.results import TrainResult
from sft_core.store.lease import reading
from sft_core.train.torchrun import needs_torchrun, run_rank, under_torchrun


def check_installed() -> None:
    errors.require_extra("train", "torch", "accelerate", "peft", "matplotlib")


def train_model(
    dataset: str | os.PathLike[str], training: Training | None = None, version: str | None = None, **settings: Any
) -> TrainResult:
    """Fine-tune a model, as `sft train --direct` does. Keywords are fields of `Training`, and override `training`."""
    given = training.model_dump(exclude_unset=True) if training else {}
    return train(os.fspath(dataset), version, validate(Training, given | settings, "Bad settings"))


def train(url: str, version: str | None, settings: Training) -> TrainResult:
    check_installed()
    if needs_torchrun(settings):
        return TrainResult(**under_torchrun(__name__, url, version, settings))
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # Microbatches of varying size fragment a GPU's memory.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    import transformers

    from sft_core.train.distributed import joining_ranks
    from sft_core.train.job import plan_job
    from sft_core.train.memory import is_out_of_memory
    from sft_core.train.run import run_job

    transformers.logging.disable_progress_bar()
    with joining_ranks() as ranks:
        job = plan_job(url, version, settings, ranks)
        try:
            with reading(job.data.store, job.data.manifest.version) if ranks.is_first else contextlib.nullcontext():
                return run_job(job)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise errors.SftError(f"Training ran out of memory. {job.memory.advice()}") from None
            raise


if __name__ == "__main__":
    sys.exit(run_rank(train, Training, *sys.argv[1:]))
