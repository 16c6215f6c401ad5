"""Runs training as `nproc` processes under torchrun: the parent's side, and each rank's.

The ranks tell their parent what happens through a file of JSON lines, which works however torchrun starts them.
torchrun is a process of its own, because `elastic_launch` would replace the signal handlers of the caller, which may
be a Prefect worker or a notebook, and would load torch into it.
"""

import contextlib
import os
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
from sft_core.train.stopping import on_sigterm

_SECONDS_TO_SAVE = 600


def under_torchrun(url: str, version: str | None, settings: Training) -> TrainResult:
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
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "sft_core.train.launch", str(events)]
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
            raise errors.TransientError(
                "A training process was killed. Run this again to resume. "
                "It may have run out of memory: --dry-run shows what a run needs."
            )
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


def run_rank(train: Callable[[str, str | None, Training], TrainResult], events: str, arguments: str) -> int:
    """Run `train` in a process that torchrun started, and give the process's exit status."""

    def send(kind: str, value: object) -> None:
        with open(events, "ab", buffering=0) as file:
            file.write(orjson.dumps([kind, value], option=orjson.OPT_APPEND_NEWLINE))

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    if os.environ["RANK"] == "0":
        progress.listen(lambda event: send("event", tuple(event)))
    url, version, settings = orjson.loads(arguments)
    try:
        send("result", train(url, version, Training(**settings)).model_dump())
    except errors.SftError as error:
        send(type(error).__name__, str(error))
        return 1
    return 0
