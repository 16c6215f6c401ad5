"""Runs training or scoring as `nproc` processes under torchrun: the parent's side, and each rank's.

The ranks tell their parent what happens through a file of JSON lines, which works however torchrun starts them.
torchrun is a process of its own, because `elastic_launch` would replace the signal handlers of the caller, which may
be a Prefect worker or a notebook, and would load torch into it.
"""

import contextlib
import faulthandler
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import orjson
import psutil
from pydantic import BaseModel

from sft_core import progress
from sft_core.config.scoring import Scoring
from sft_core.config.training import Training
from sft_core.train.root_cause import RankError, describe_exception, root_cause
from sft_core.train.stopping import on_sigterm

S = TypeVar("S", Training, Scoring)
_SECONDS_TO_SAVE = 600


def needs_torchrun(settings: Training | Scoring) -> bool:
    return (settings.nproc > 1 or settings.sharding == "fsdp") and "LOCAL_RANK" not in os.environ


def under_torchrun(module: str, url: str, version: str | None, settings: Training | Scoring) -> dict[str, Any]:
    """Start the ranks, which each run `module`, and give their result. If they fail, raise the root cause."""
    was_stopped = threading.Event()

    def stop() -> None:
        was_stopped.set()
        _ask_ranks_to_stop(torchrun)

    with (
        tempfile.TemporaryDirectory() as name,
        _start(folder := Path(name), module, url, version, settings) as torchrun,
        on_sigterm(stop),
    ):
        outcomes = list(_follow(folder / "events.jsonl", torchrun))
        raised = [RankError(*value) for kind, value in outcomes if kind == "error"]
        if outcomes and not raised:
            return dict(outcomes[0][1])
        outputs = {int(path.parent.name): path.read_text(errors="replace") for path in folder.rglob("stderr.log")}
        log = (folder / "torchrun.log").read_text(errors="replace")
        raise root_cause(raised, outputs, log, torchrun.returncode, was_stopped.is_set())


def _start(
    folder: Path, module: str, url: str, version: str | None, settings: Training | Scoring
) -> "subprocess.Popen[bytes]":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {
        "GLOO_SOCKET_IFNAME": loopback,
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_SAVE),
        **os.environ,
    }
    events = folder / "events.jsonl"
    events.touch()
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={settings.nproc}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [f"--log-dir={folder}", "--redirects=3"]  # Each rank gets its own stdout.log and stderr.log.
    command += ["-m", module, str(events)]
    command += [orjson.dumps([url, version, settings.model_dump()]).decode()]
    with (folder / "torchrun.log").open("wb") as log:
        # The ranks end when this pipe closes, so none outlives a parent that was killed.
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)


def _ask_ranks_to_stop(torchrun: "subprocess.Popen[bytes]") -> None:
    """Not through torchrun, which in torch 2.11 kills them 30 s later, whether or not they have saved."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(torchrun.pid)
        for process in launcher.children() or [launcher]:
            process.terminate()


def _follow(events: Path, torchrun: "subprocess.Popen[bytes]") -> Iterator[tuple[str, Any]]:
    """Pass progress on, and yield results and errors."""
    with events.open("rb") as file:
        pending, running = b"", True
        while running:
            running = torchrun.poll() is None
            *lines, pending = (pending + file.read()).split(b"\n")
            for kind, value in map(orjson.loads, lines):
                if kind == "event":
                    progress.report(progress.Event(*value))
                else:
                    yield kind, value
            time.sleep(0.1)


def run_rank(work: Callable[[str, str | None, S], BaseModel], kind: type[S], events: str, arguments: str) -> int:
    """Do the work in a process that torchrun started, and give the process's exit status."""

    def send(kind: str, value: object) -> None:
        with open(events, "ab", buffering=0) as file:
            file.write(orjson.dumps([kind, value], option=orjson.OPT_APPEND_NEWLINE))

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    faulthandler.enable(all_threads=False)  # A segfault then says where it happened.
    rank = int(os.environ["RANK"])
    if rank == 0:
        progress.listen(lambda event: send("event", tuple(event)))
    url, version, settings = orjson.loads(arguments)
    try:
        send("result", work(url, version, kind(**settings)).model_dump())
    except KeyboardInterrupt:
        raise  # Python then ends by the signal, like any rank that is killed.
    except BaseException as error:  # torch's CheckpointException is no Exception.
        send("error", tuple(describe_exception(rank, error)))
        return 1
    return 0
