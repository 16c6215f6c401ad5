"""Finds the one cause of a failed run under torchrun, and whether another try could end differently.

When one rank fails, the others lose their connections to it, and torchrun ends those that are left. So a lost
connection counts only if nothing else went wrong, and a signal only if it was not torchrun that sent it.
"""

import re
import signal
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sft_core import errors
from sft_core.errors import SftError, StoppedError, TransientError

# By their words, because gloo and CUDA raise a plain RuntimeError, and NCCL's watchdog prints and aborts.
_INFRASTRUCTURE = re.compile(
    "Connection (closed|reset) by (remote )?peer|Broken pipe|Timed out waiting|connectFullMesh failed"
    "|Socket (unexpectedly )?closed|timeout caused pair closure"
    "|Dist(Network|Store)Error|nccl(System|Remote)Error|NCCL communicator was aborted|collective operation timeout"
    "|uncorrectable (ECC|NVLink) error|or a hardware error|busy or unavailable|killed by signal: Killed"
)
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_EXIT_IN_LOG = re.compile(r"\(local_rank: (\d+)\)\n +exitcode +: (-?\d+) \(pid: (\d+)\)")
_ENDED_BY_TORCHRUN = re.compile(r"Sending process (\d+) closing signal")
_CHARACTERS_SHOWN, _FRAMES_SHOWN = 4000, 8
# Python's report of a crash starts with the innermost frames, and ends with a list of hundreds of modules.
_REST_OF_CRASH_REPORT = re.compile(rf"((?:  File .*\n){{{_FRAMES_SHOWN}}})(?:  File .*\n)+|Extension modules: .*")


class RankError(NamedTuple):
    """An exception, as a rank sends it to its parent."""

    rank: int
    kind: str
    """The name of a class in `sft_core.errors`."""
    message: str
    is_infrastructure: bool = False


def describe_exception(rank: int, error: BaseException) -> RankError:
    if isinstance(error, SftError):
        return RankError(rank, type(error).__name__, str(error))
    summary = "".join(traceback.format_exception_only(error)).strip()[:_CHARACTERS_SHOWN]
    if _INFRASTRUCTURE.search(f"{summary} {error.__cause__!r}"):
        return RankError(rank, "TransientError", _infrastructure_failed(f"Rank {rank}", summary), True)
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-_FRAMES_SHOWN)).rstrip()
    return RankError(rank, "SftError", f"Rank {rank} failed with {summary}\nIt was raised here:\n{frames}")


def root_cause(
    raised: Sequence[RankError], outputs: Mapping[int, str], log: str, status: int, was_stopped: bool
) -> SftError:
    """The error for a run that gave no result.

    Args:
        raised: What the ranks sent, earliest first.
        outputs: Each rank's stderr.
        log: torchrun's own output, which alone has the ranks' exit statuses.
        status: torchrun's exit status.
        was_stopped: Whether the parent sent SIGTERM.
    """
    for error in raised:
        if not error.is_infrastructure:
            kind: type[SftError] = getattr(errors, error.kind, SftError)
            return kind(error.message)
    infrastructure = [error.message for error in raised]
    was_killed = status < 0 or "SignalException" in log
    for rank, code in _exit_codes(log).items():
        if rank in {error.rank for error in raised}:
            continue
        output = outputs.get(rank, "")
        if code < 0 and -code not in _CRASH_SIGNALS:
            was_killed = True
        elif code == -signal.SIGABRT and _INFRASTRUCTURE.search(output):
            infrastructure.append(_infrastructure_failed(f"Rank {rank}", _tail(output)))
        else:
            ending = f"crashed with {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            return SftError(f"Rank {rank} {ending}. Its output ends:\n{_tail(output)}")
    if was_stopped:
        return StoppedError("Stopped outside a step, so nothing more was saved. Run the same command to go on.")
    if was_killed:
        return TransientError(
            "A training process was killed. Run this again to resume. "
            "It may have run out of memory: --dry-run shows what a run needs."
        )
    if infrastructure:
        return TransientError(infrastructure[0])
    if _INFRASTRUCTURE.search(log):
        return TransientError(_infrastructure_failed("torchrun", _tail(log)))
    return SftError(f"torchrun ended with status {status} and no result. Its output ends:\n{_tail(log)}")


def _exit_codes(log: str) -> dict[int, int]:
    """Of the ranks that failed, but for those that torchrun ended. A signal is negative."""
    ended = _ENDED_BY_TORCHRUN.findall(log)
    return {
        int(rank): int(code)
        for rank, code, pid in _EXIT_IN_LOG.findall(log)
        if pid not in ended or -int(code) not in (signal.SIGTERM, signal.SIGKILL)
    }


def _infrastructure_failed(process: str, detail: str) -> str:
    return f"{process} met a failure of communication or hardware. Run this again to resume.\n{detail}"


def _tail(output: str) -> str:
    return _REST_OF_CRASH_REPORT.sub(r"\1", output).strip()[-_CHARACTERS_SHOWN:]
