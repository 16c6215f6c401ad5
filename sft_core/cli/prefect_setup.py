"""Sets Prefect up for a command, before it is imported."""

import atexit
import contextlib
import os
import re
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Protocol, TypeVar, cast

from sft_core import progress
from sft_core.cli import temporary_server
from sft_core.errors import SftError, first_line

T = TypeVar("T")
_START_SECONDS, _STOP_SECONDS = 180, 60


class FlowRun(Protocol):
    def __call__(self, flow: Callable[..., T], *arguments: object) -> T: ...


def require_server(quiet: bool = True) -> None:
    _configure(quiet)
    if not _own_server(""):
        raise SftError(
            "Schedules need a Prefect server. Run `prefect server start`, "
            "and set PREFECT_API_URL=http://127.0.0.1:4200/api."
        )


def flow_runner() -> FlowRun:
    """Gives a function that runs a flow on the user's server, or else on a temporary one."""
    _configure(quiet=True)
    with contextlib.ExitStack() as stack:
        # Only Prefect can read its profiles. The server starts during that import, in case they name none.
        wait = None if os.environ.get("PREFECT_API_URL") else stack.enter_context(_temporary_server())
        if _own_server(" Or use --direct.") or not wait:
            return lambda flow, *arguments: flow(*arguments)
        progress.report(progress.Event("start", message="Starting a temporary Prefect server. --direct needs none."))
        # Prefect sends its last logs and task states as the interpreter's threads end, which is just before this.
        atexit.register(stack.pop_all().close)
        return lambda flow, *arguments: _run_at(wait(), flow, *arguments)


def _configure(quiet: bool) -> None:
    if quiet:  # The logs still reach the server. The terminal has bars and one message for an error.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")


def _own_server(other_remedy: str) -> bool:
    """Whether the user has named a server. It must answer."""
    from prefect import get_client
    from prefect.settings import get_current_settings

    if not (url := get_current_settings().api.url):
        return False
    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise SftError(
                f"No Prefect server answers at {url}: {first_line(problem)}. "
                f"Start it or fix PREFECT_API_URL.{other_remedy}"
            )
    return True


@contextlib.contextmanager
def _temporary_server() -> Iterator[Callable[[], str]]:
    """Gives a function that waits for the server's URL."""
    command, pipe = [sys.executable, "-P", temporary_server.__file__], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        # In a session of its own, it outlasts Ctrl-C and records how the run ended.
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, start_new_session=True) as server,
    ):

        def wait() -> str:
            answer = cast(IO[str], server.stdout)
            if select.select([answer], [], [], _START_SECONDS)[0] and (url := answer.readline().strip()):
                return url
            log.seek(0)
            causes = ["it gave no answer", *re.findall(r"(?m)^[\w.]+(?:Error|Exception): .*", log.read())]
            raise SftError(
                f"Prefect's temporary server did not start: {causes[-1]}. "
                "Check its database, or set PREFECT_HOME to a new folder. Or use --direct."
            )

        try:
            yield wait
        finally:
            server.terminate()  # It first finishes any migration of the database, and saves what it holds.
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()


def _run_at(url: str, flow: Callable[..., T], *arguments: object) -> T:
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        return flow(*arguments)
