"""Progress on stderr: bars in a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn

from sft_core import progress
from sft_core.report.terminal import say

_LOG_SECONDS = 10
_UNITS = {"loss": "rows", "generate": "answers", "check": "prompts", "score": "rows", "adapter": "steps"}


@contextlib.contextmanager
def showing_progress(console: Console, first: str) -> Iterator[None]:
    columns = SpinnerColumn(), TextColumn("{task.description:9}"), BarColumn(24), TaskProgressColumn()
    columns += TimeRemainingColumn(), TextColumn("{task.fields[detail]}")  # type: ignore[assignment]
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False)
    task, logged = bars.add_task(first, total=None, detail=""), time.monotonic()

    def update(event: progress.Event) -> None:
        nonlocal task, logged
        if event.message:
            say(console, event.message)
        elif event.total is not None:
            bars.remove_task(task)
            task = bars.add_task(event.stage, total=event.total or None, completed=event.advance, detail="")
        elif event.metrics and "val_loss" in event.metrics:
            say(console, _validation(event.metrics))
        elif (bar := next(iter(bars.tasks), None)) and bar.description == event.stage:
            done = bar.completed + event.advance
            detail = _detail(event, done, bar.total or 0, bar.elapsed or 1)
            bars.update(bar.id, advance=event.advance, detail=detail)
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                say(console, f"{event.stage}: {detail}")

    with bars, progress.listening(update):
        yield


def _validation(metrics: dict[str, float]) -> str:
    sources = [f"{name.removeprefix('val_loss/')} {loss:.4f}" for name, loss in metrics.items() if "/" in name]
    line = f"step {metrics['step']:.0f}: validation loss {metrics['val_loss']:.4f}"
    if "val_reward_accuracy" in metrics:
        line += f", reward accuracy {metrics['val_reward_accuracy']:.1%}"
    if "val_teacher_kl" in metrics:
        line += f", KL from the teacher {metrics['val_teacher_kl']:.4f}"
    return f"{line} ({', '.join(sources)})" if sources else line


def _detail(event: progress.Event, done: float, total: float, seconds: float) -> str:
    if event.metrics:
        loss, rate = event.metrics["loss"], event.metrics["tokens_per_second"]
        return f"step {done:,.0f}/{total:,.0f}  loss {loss:.4f}  {rate:,.0f} tokens/s"
    if event.stage in ("transform", "encode"):
        return f"{done / 1e6:,.0f}/{total / 1e6:,.0f} MB  {done / 1e6 / seconds:,.1f} MB/s"
    return f"{done:,.0f}/{total:,.0f} {_UNITS.get(event.stage, 'shards')}"
