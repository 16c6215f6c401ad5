"""SIGTERM asks a run to finish its step and save. The handler that the program had before gets the signal afterwards.

It cannot get it at once, because most handlers raise, as Prefect's does, which would end the step half done. Only
the main thread can handle signals, so in any other the functions here do nothing.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from sft_core.errors import StoppedError


@dataclass
class SigtermHandler:
    """Calls `stop` and holds the signal back. While there is nothing to stop, it passes the signal on at once."""

    earlier: Callable[[int, FrameType | None], object] | int | None
    stop: Callable[[], None] | None = None
    is_held: bool = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.stop:
            self.is_held = True
            self.stop()
        elif not self.is_held:
            self.pass_on(frame)

    def pass_on(self, frame: FrameType | None = None) -> None:
        """Not to the system's default, which would end the process before it could say what it has saved."""
        if callable(self.earlier):
            self.earlier(signal.SIGTERM, frame)


@contextlib.contextmanager
def handling_sigterm() -> Iterator[SigtermHandler]:
    """Install a handler, which nested blocks share. The end of the outermost block passes a held signal on."""
    earlier = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread():
        yield SigtermHandler(earlier)
    elif isinstance(earlier, SigtermHandler):
        yield earlier
    else:
        handler = SigtermHandler(earlier)
        signal.signal(signal.SIGTERM, handler)
        try:
            yield handler
        finally:
            signal.signal(signal.SIGTERM, earlier)
            if handler.is_held:
                _pass_on_held_signal(handler)


def _pass_on_held_signal(handler: SigtermHandler) -> None:
    """If the earlier handler raises, the way the run ended becomes the cause, so that it can still be reported."""
    outcome = sys.exception() or StoppedError("Stopped after the last step. Run the same command to finish.")
    try:
        handler.pass_on()
    except BaseException as interruption:
        raise interruption from outcome


@contextlib.contextmanager
def on_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    """Within the block, SIGTERM calls `stop` and interrupts nothing."""
    with handling_sigterm() as handler:
        outer, handler.stop = handler.stop, stop
        try:
            yield
        finally:
            handler.stop = outer
