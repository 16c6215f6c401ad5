"""What a run shows in Prefect."""

import contextlib
import contextvars
import re
import time
from collections.abc import Iterator
from typing import Any

from prefect import artifacts
from pydantic import BaseModel

from sft_core import progress
from sft_core.pipeline.publish import Summary
from sft_core.report.changes import describe_diff
from sft_core.report.terminal import describe_overlaps, describe_preferences
from sft_core.store.current import Current, Decision
from sft_core.store.diff import Diff
from sft_core.tasks.reporting import in_background

_UPDATE_SECONDS = 5
_MOST_ROWS = 100


@contextlib.contextmanager
def showing_progress(shares: dict[str, int]) -> Iterator[None]:
    """One progress bar, of which each stage has a share in percent."""
    bar: list[Any] = []
    context, updated = contextvars.copy_context(), time.monotonic()

    @in_background
    def show(percent: float) -> None:
        if bar:
            artifacts.update_progress_artifact(bar[0], percent)
        else:
            bar.append(artifacts.create_progress_artifact(percent, key="progress"))

    done, totals = dict.fromkeys(shares, 0), dict.fromkeys(shares, 1)

    def update(event: progress.Event) -> None:
        nonlocal updated
        if event.stage not in shares:
            return
        if event.total is not None:
            done[event.stage], totals[event.stage] = 0, max(1, event.total)
        done[event.stage] += event.advance
        if time.monotonic() - updated > _UPDATE_SECONDS:
            updated = time.monotonic()
            percent = sum(share * min(1, done[stage] / totals[stage]) for stage, share in shares.items())
            context.copy().run(show, percent)  # Events come from other threads too.

    show(0)
    with progress.listening(update):
        yield
    show(100)


@in_background
def show_build(summary: Summary, dry_run: bool) -> None:
    stages = [
        {"stage": stage.name, **stage.model_dump(exclude={"name"}), "seconds": summary.stage_seconds[stage.name]}
        for stage in summary.stages
    ]
    artifacts.create_table_artifact(stages, key="stages", description="Rows through each stage")
    records = summary.records
    outcome = "A dry run for" if dry_run else "Published at" if summary.published else "Already the latest at"
    outcome = f"Superseded by {summary.superseded_by} at" if summary.superseded_by else outcome
    lines = [
        f"# Version {summary.version}",
        f"{outcome} {_literal(summary.url)}.",
        f"Read {records.read:,} records and kept {records.kept:,}. "
        f"Encoded {summary.partitions.encoded} partitions and reused {summary.partitions.reused}.",
        "| split | rows | tokens | trained tokens |\n|---|--:|--:|--:|\n"
        + "\n".join(f"| {n} | {c.rows:,} | {c.tokens:,} | {c.trained_tokens:,} |" for n, c in summary.splits.items()),
        *(f"- {reason}: {count:,}" for reason, count in (records.rejected | records.dropped_parts).items()),
        *describe_preferences(summary.splits),
        *map(_literal, describe_overlaps(summary)),
        *(f"Warning: {_literal(warning)}" for warning in summary.warnings),
    ]
    artifacts.create_markdown_artifact("\n\n".join(lines), key="dataset-summary")


@in_background
def show_diff(found: Diff | None) -> None:
    lines = describe_diff(found) if found else ["There is no earlier version to compare with."]
    text = "\n".join(f"{line.removesuffix(line.lstrip(' '))}- {_literal(line)}" for line in lines)
    artifacts.create_markdown_artifact(f"# Changes\n\n{text}", key="dataset-diff")


@in_background
def show_metrics(rows: list[dict[str, float]]) -> None:
    every = max(1, len(rows) // _MOST_ROWS)
    shown = [row for index, row in enumerate(rows) if index % every == 0 or "val_loss" in row]
    of_sources = sorted({name for row in shown for name in row if name.startswith("val_loss/")})
    columns = ("step", "loss", "val_loss", *of_sources, "tokens_per_second", "learning_rate")
    artifacts.create_table_artifact(
        [{name: row.get(name) for name in columns} for row in shown], key="training-metrics"
    )


@in_background
def show_result(title: str, result: BaseModel) -> None:
    lines = [f"- {name}: {_literal(str(value))}" for name, value in result.model_dump().items()]
    artifacts.create_markdown_artifact("\n".join([f"# {title}", *lines]), key=f"{title.lower()}-summary")


@in_background
def show_decision(key: str, version: str, decision: Decision | None, current: Current, warnings: list[str]) -> None:
    outcome = "Not judged" if decision is None else "Promoted" if decision.promoted else "Not promoted"
    lines = [decision.reason] if decision else []
    if decision and decision.drift:
        lines.append(f"The unclear differences of the promotions in a row add up to {decision.drift:+.3g}.")
    is_said = decision and decision.reason == current.reason
    lines.append(f"The current model is {current.model}." + ("" if is_said else f" {current.reason}"))
    lines += [f"Warning: {warning}" for warning in warnings]
    artifacts.create_markdown_artifact("\n\n".join([f"# {outcome}: {version}", *map(_literal, lines)]), key=key)


def _literal(text: str) -> str:
    """Paths and warnings hold users' text, which must not act as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>&|#!~])", r"\\\1", " ".join(text.split()))
