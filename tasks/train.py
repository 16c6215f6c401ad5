"""The training step. A retry resumes from the last checkpoint."""

import contextlib
import signal
from collections.abc import Iterator
from unittest import mock

from prefect import get_run_logger

from sft_core import progress
from sft_core.config.training import Training
from sft_core.data.results import TrainResult
from sft_core.errors import StoppedError
from sft_core.tasks import artifacts
from sft_core.tasks.policy import step
from sft_core.train import launch
from sft_core.train.stopping import handling_sigterm

_LOG_EVERY = 10


@step("train")
def train(dataset: str, version: str | None, training: Training) -> TrainResult:
    logger = get_run_logger()
    rows: dict[int, dict[str, float]] = {}

    def record(event: progress.Event) -> None:
        if event.message:
            logger.info("%s", event.message)
        if event.metrics:
            number = int(event.metrics["step"])
            rows[number] = rows.get(number, {}) | event.metrics
            if "val_loss" in event.metrics or number % _LOG_EVERY == 0:
                logger.info("%s", ", ".join(f"{name} {value:.6g}" for name, value in event.metrics.items()))
            if "val_loss" in event.metrics and number:
                artifacts.show_metrics(list(rows.values()))

    with progress.listening(record), artifacts.showing_progress({"train": 100}), _saving_when_cancelled():
        try:
            result = launch.train(dataset, version, training)
        except StoppedError as stopped:
            logger.info("%s", stopped)  # The run's state will name only the signal.
            raise
    if rows and result.val_loss is None:  # Otherwise the last evaluation has shown them.
        artifacts.show_metrics(list(rows.values()))
    artifacts.show_result("Training", result)
    return result


@contextlib.contextmanager
def _saving_when_cancelled() -> Iterator[None]:
    """Put our SIGTERM handler before Prefect's, which then ends the run once the step is saved.

    A worker announces a cancellation or an eviction before it sends SIGTERM. Prefect's engine accepts that only while
    the installed handler is the one under this private name. Otherwise the run counts as crashed, or is killed at once.
    """
    with handling_sigterm() as handler, contextlib.ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) is handler:
            stack.enter_context(mock.patch("prefect.utilities.engine._prefect_sigterm_handler", handler, create=True))
        yield
