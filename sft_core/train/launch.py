"""Starts a training run: in this process, or as `nproc` processes under torchrun.

The ranks tell their parent what happens through a file of JSON lines, which works however torchrun starts them.
torchrun is a process of its own, because `elastic_launch` would replace the signal handlers of the caller, which may
be a Prefect worker or a notebook, and would load torch into it.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson
import psutil

from sft_core import errors, progress
from sft_core.config.training import Training
from sft_core.data.results import TrainResult
from sft_core.store.lease import reading

_SECONDS_TO_SAVE = 600


def check_installed() -> None:
    errors.require_extra("train", "torch", "accelerate", "peft", "matplotlib")


def train(url: str, version: str | None, settings: Training) -> TrainResult:
    check_installed()
    if (settings.nproc > 1 or settings.sharding == "fsdp") and "LOCAL_RANK" not in os.environ:
        return _under_torchrun(url, version, settings)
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


@contextlib.contextmanager
def on_sigterm(handler: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one can have handlers.
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _under_torchrun(url: str, version: str | None, settings: Training) -> TrainResult:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {
        "GLOO_SOCKET_IFNAME": loopback,
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_SAVE),
        **os.environ,
    }
    with tempfile.TemporaryDirectory() as folder:
        events, log = Path(folder, "events.jsonl"), Path(folder, "log.txt")
        events.touch()
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={settings.nproc}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "sft_core.train.rank", str(events)]
        command += [orjson.dumps([url, version, settings.model_dump()]).decode()]
        with (
            log.open("wb") as output,
            # The ranks end when this pipe closes, so none outlives a parent that was killed.
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment) as process,
            on_sigterm(lambda: _ask_ranks_to_stop(process)),
        ):
            outcomes = list(_follow(events, process))
        for kind, value in outcomes:
            if kind != "result":
                raise getattr(errors, kind, errors.SftError)(value)
        if outcomes:
            return TrainResult(**outcomes[0][1])
        tail = log.read_text(errors="replace")[-6000:]
        if "SIGKILL" in tail:
            killed = "A training process was killed. Run this again to resume, unless it ran out of memory."
            raise errors.TransientError(f"{killed} {_ways_to_save_memory(settings)}")
        raise errors.TransientError(f"A training process died. Run this again to resume. Their output ends:\n{tail}")


def _ask_ranks_to_stop(torchrun: "subprocess.Popen[bytes]") -> None:
    """Not through torchrun, which in torch 2.11 kills them 30 s later, whether or not they have saved."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(torchrun.pid)
        for process in launcher.children() or [launcher]:
            process.terminate()


def _follow(events: Path, process: "subprocess.Popen[bytes]") -> Iterator[tuple[str, Any]]:
    """Pass progress on, and yield results and errors."""
    with events.open("rb") as file:
        pending, running = b"", True
        while running:
            running = process.poll() is None
            *lines, pending = (pending + file.read()).split(b"\n")
            for kind, value in map(orjson.loads, lines):
                if kind == "event":
                    progress.report(progress.Event(*value))
                else:
                    yield kind, value
            time.sleep(0.1)
