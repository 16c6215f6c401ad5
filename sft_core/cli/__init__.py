"""The `sft` command. Commands import what they need when they run, so that the quick ones stay quick."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from sft_core.cli.command import Command
from sft_core.errors import SftError, StoppedError

_SECONDS_TO_EXIT = 45
_COMMANDS = {
    "init": "building.init",
    "preview": "building.preview",
    "check-template": "building.check_template",
    "prepare": "building.prepare",
    "chunk": "building.chunk",
    "export": "building.export",
    "schema": "building.schema",
    "inspect": "reading.inspect",
    "files": "reading.files",
    "rejects": "reading.rejects",
    "diff": "operating.diff",
    "tag": "operating.tag",
    "rollback": "operating.rollback",
    "verify": "operating.verify",
    "gc": "operating.gc",
    "models": "operating.models",
    "train": "training.train",
    "eval": "training.evaluate",
    "score": "scoring.score",
    "suspects": "scoring.suspects",
    "check-serving": "serving.check_serving",
    "serve": "deploying.serve",
    "deploy": "deploying.deploy",
}
"""The module and function of each, in the order of `--help`."""


def _make_app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        name="sft",
        help="Turn raw fine-tuning data into exact, versioned Parquet shards, and train on them.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_sft)
    for name in names:
        module, function = _COMMANDS[name].split(".")
        app.command(name, cls=Command)(getattr(import_module(f"{__name__}.{module}"), function))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has all commands. It is made on request, since a run needs the imports and options of only one."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _make_app(_COMMANDS)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"sft-core {version('sft-core')}")
        raise typer.Exit


def _sft(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version of sft-core.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Owns the process: its streams, its signals and its end."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Results are UTF-8, whatever the locale says.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Prefect and transformers import millions of objects. Scanning them for cycles costs seconds, also at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run()
    except SystemExit as ending:
        _exit_at_the_latest(ending.code if isinstance(ending.code, int) else 1)
        raise


def _exit_at_the_latest(status: int) -> None:
    """As Python exits, Prefect waits without end for a server to take its last logs."""
    if "prefect" in sys.modules:
        sys.stdout.flush()
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
        timer.daemon = True
        timer.start()


def run() -> None:
    """Run the command in `sys.argv`."""
    try:
        _make_app([name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS)(prog_name="sft")
    except BaseException as ending:
        error = ending if isinstance(ending, SftError) else _interrupted_error(ending)
        if error is None:
            raise
        from sft_core.report.terminal import make_console, say

        stopped = isinstance(error, StoppedError)
        say(make_console(stderr=True), error, "" if stopped else "error: ", "bold red")
        sys.exit(143 if stopped else 2)


def _interrupted_error(ending: BaseException | None) -> SftError | None:
    """Training holds SIGTERM back while it saves. The interruption that follows has the run's outcome as its cause."""
    while ending is not None:
        if not isinstance(ending, Exception) and isinstance(ending.__cause__, SftError):
            return ending.__cause__
        ending = ending.__context__
    return None
