"""The steps of a build. On one machine the heavy ones hand their work to a process; on Dask they do it in place."""

import contextlib

from prefect import get_run_logger

from sft_core.config.functions import name_of
from sft_core.config.recipe import Recipe, complete_sources
from sft_core.errors import SftError
from sft_core.pipeline import publish as publishing
from sft_core.pipeline import review as reviewing
from sft_core.pipeline import workers
from sft_core.pipeline.archives import ArchiveJob, write_archive
from sft_core.pipeline.inputs import Inputs, Start, list_inputs
from sft_core.pipeline.partition import Partition, Workload, encode_partitions
from sft_core.pipeline.plan import Plan, make_plan
from sft_core.pipeline.publish import Draft, Summary
from sft_core.pipeline.selection import Selection, read_keys, run_frame_stage
from sft_core.pipeline.setup import check_reachable
from sft_core.pipeline.spools import write_spool
from sft_core.pipeline.transforms import transform_partitions
from sft_core.stages.frames import FrameStage
from sft_core.stages.ingest.transformed import Transformed
from sft_core.stages.shard import ShardJob, Written, write_shard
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


@step("inputs")
def inputs(recipe: Recipe, start: Start, rebuild: bool) -> Inputs:
    return list_inputs(recipe, Store(recipe.out), start, rebuild=rebuild)


@step("transform")
def transform(workload: Workload) -> list[Transformed]:
    return workers.submit(transform_partitions, workload)()


@step("plan")
def plan(listed: Inputs) -> Plan:
    planned = make_plan(listed)
    get_run_logger().info("%d input files, and %d tasks to encode them.", len(planned.files), len(planned.workloads))
    return planned


@step("spool")
def spool(partition: Partition) -> None:
    workers.submit(write_spool, partition)()


@step("encode")
def encode(workload: Workload) -> None:
    workers.submit(encode_partitions, workload)()


@step("review")
def review(listed: Inputs, planned: Plan) -> reviewing.Review:
    return reviewing.review(listed, planned)


@step("keys")
def keys(planned: Plan, reviewed: reviewing.Review) -> Selection:
    return read_keys(planned, reviewed.partitions)


@step("frame-stage")
def frame_stage(stage: FrameStage, selection: Selection) -> Selection:
    return run_frame_stage(stage, selection)


@step("draft")
def draft(planned: Plan, selection: Selection) -> Draft:
    return publishing.draft_version(planned, selection)


@step("shard")
def shard(job: ShardJob) -> Written:
    return workers.submit(write_shard, job)()


@step("archive")
def archive(job: ArchiveJob) -> File | None:
    return workers.submit(write_archive, job)()


@step("dry-run")
def end_dry_run(planned: Plan, drafted: Draft) -> Summary:
    return _shown(publishing.end_dry_run(planned, drafted), drafted, dry_run=True)


@step("publish")
def publish(planned: Plan, drafted: Draft, written: list[Written], archived: list[File | None], force: bool) -> Summary:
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
