"""What a flow adds to the steps of a build: a check before them, and logs, artifacts and the event."""

import contextlib
from collections.abc import Callable
from typing import Any

from prefect import get_run_logger

from sft_core.config.functions import name_of
from sft_core.config.recipe import Recipe, complete_sources
from sft_core.errors import SftError
from sft_core.pipeline import publish as publishing
from sft_core.pipeline.executor import Executor
from sft_core.pipeline.inputs import Inputs
from sft_core.pipeline.plan import Plan, make_plan
from sft_core.pipeline.publish import Draft, Summary
from sft_core.pipeline.setup import check_reachable
from sft_core.stages.shard import Written
from sft_core.store.diff import Diff, diff
from sft_core.store.ledgers import read_to_compare
from sft_core.store.manifest import File, read_manifest
from sft_core.store.storage import Store
from sft_core.tasks import artifacts, events
from sft_core.tasks.policy import step


@step("check")
def check(recipe: Recipe) -> None:
    for source in complete_sources(recipe):
        if callable(source.transform):
            raise SftError(
                f"The transform {name_of(source.transform)} is an object of this process, which only prepare() "
                "can use. For a flow, put it in a file, and set transform: FILE.py:NAME."
            )
    check_reachable(recipe)


def _plan(listed: Inputs, executor: Executor) -> Plan:
    planned = make_plan(listed, executor)
    get_run_logger().info("%d input files, and %d tasks to encode them.", len(planned.files), len(planned.workloads))
    return planned


def _end_dry_run(planned: Plan, drafted: Draft) -> Summary:
    return _shown(publishing.end_dry_run(planned, drafted), drafted, dry_run=True)


def _publish(
    planned: Plan, drafted: Draft, written: list[Written], archived: list[File | None], force: bool
) -> Summary:
    store = planned.setup.store
    events.note_before_publishing(store, planned.previous)
    try:
        summary = publishing.publish(planned, drafted, written, archived, force)
    finally:
        artifacts.show_diff(_changes(store, planned.previous, drafted.version))
    if not events.announce_if_owed(store):
        summary.warnings.append("Prefect did not take the event that starts training. The next run sends it.")
    outcome = "Published %s." if summary.published else "Nothing new: %s is still the latest."
    get_run_logger().info(outcome, summary.superseded_by or summary.version)
    return _shown(summary, drafted, dry_run=False)


def _changes(store: Store, old: str | None, new: str) -> Diff | None:
    with contextlib.suppress(SftError):  # The old one may be damaged, which must not stop the new.
        return diff(store, read_manifest(store, old), read_to_compare(store, new)) if old else None
    return None


def _shown(summary: Summary, drafted: Draft, dry_run: bool) -> Summary:
    """Prefect stores logs and artifacts, so they get the warnings that quote no unused field."""
    warnings = [*drafted.counts.warnings, *summary.warnings[len(drafted.shown_warnings) :]]
    for warning in warnings:
        get_run_logger().warning("%s", warning)
    artifacts.show_build(summary.model_copy(update={"warnings": warnings}), dry_run)
    return summary


REPORTING_STEPS: dict[str, Callable[..., Any]] = {"plan": _plan, "dry-run": _end_dry_run, "publish": _publish}
"""Each takes the place of the step of that name, which it runs and then reports on."""
