"""Starts a training run: in this process, or as `nproc` processes under torchrun, which each run this module."""

import contextlib
import os
import re
import sys

from sft_core import errors
from sft_core.config.training import Training
from sft_core.data.results import TrainResult
from sft_core.store.lease import reading
from sft_core.train.torchrun import run_rank, under_torchrun


def check_installed() -> None:
    errors.require_extra("train", "torch", "accelerate", "peft", "matplotlib")


def train(url: str, version: str | None, settings: Training) -> TrainResult:
    check_installed()
    if (settings.nproc > 1 or settings.sharding == "fsdp") and "LOCAL_RANK" not in os.environ:
        return under_torchrun(url, version, settings)
    import transformers

    from sft_core.train.loop import Run
    from sft_core.train.plan import Plan
    from sft_core.train.ranks import joining_ranks

    transformers.logging.disable_progress_bar()
    try:
        with joining_ranks() as ranks:
            plan = Plan(url, version, settings, ranks)
            with reading(plan.data, plan.manifest.version) if ranks.is_first else contextlib.nullcontext():
                return Run(plan)()
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            raise errors.SftError(f"Training ran out of memory. {_ways_to_save_memory(settings)}") from None
        raise


def _ways_to_save_memory(settings: Training) -> str:
    ways = {
        "--gradient-checkpointing": not settings.gradient_checkpointing,
        "a lower --batch-size with the same --global-batch-size": settings.batch_size != 1,
        "--sharding fsdp on several GPUs": settings.sharding == "none" and not settings.load_in_4bit,
        "a higher --nproc": settings.sharding == "fsdp",
        "--lora-rank": not settings.lora_rank,
        "--load-in-4bit": settings.lora_rank and not settings.load_in_4bit and settings.sharding == "none",
    }
    named = ", ".join(way for way, helps in ways.items() if helps)
    return (
        f"Try {named + ', or ' if named else ''}a dataset with a lower --max-length. --dry-run shows what each needs."
    )


if __name__ == "__main__":
    sys.exit(run_rank(train, *sys.argv[1:]))
