"""Failures. Each message gives the cause and the remedy, because the command line shows nothing else."""

import importlib.util

from sft_core.escapes import escaped


class SftError(Exception):
    """Something that the user can fix: a bad setting, a missing file, damaged data."""

    def __init__(self, message: str) -> None:
        super().__init__(escaped(message))  # It may quote users' text, and a traceback would print that raw.


class TransientError(SftError):
    """An error that may go away by itself, such as an S3 outage. The flows retry these, and only these."""


class ThrottledError(TransientError):
    """A service asks for fewer requests, and may say for how many seconds."""

    seconds = 0.0


class AccessError(SftError):
    """S3 or the Hub refuses the credentials, or holds a file back until it is restored."""


class DamagedError(SftError):
    """A stored file is not as it was written."""


class DiskFullError(SftError):
    pass


class StoppedError(SftError):
    """Training was asked to stop, and saved a checkpoint first."""


class RecordError(Exception):
    """One record cannot be used. The stage that catches this writes it to the ledger and goes on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


def require_extra(extra: str, *modules: str) -> None:
    """Say what to install, before an import fails with a traceback."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise SftError(
            f"This needs {', '.join(missing)}. Install sft-core with its `{extra}` extra: "
            f'pip install ".[{extra}]" in the checkout, or "sft-core[{extra}] @ git+URL".'
        )


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def check_format(found: object, known: int, what: str) -> None:
    if found not in range(1, known + 1):
        raise SftError(f"{what} has format {found}, and this release reads up to format {known}. Upgrade sft-core.")
