"""Raw files to a published version. docs/architecture.md draws it, and `pipeline/stage_list.py` lists the stages.

inputs → map(transform) → plan
     → map(spool) beside map(ingest → images → decode → realign → clean → check → chunk → encode)
     → review → keys → split → leaks → exclude → conflicts → decontaminate → weight → dedup → near_dedup → mix
     → draft → map(archive) → map(shard) → publish
"""

from functools import partial
from typing import TypeVar

from prefect import Task, flow

from sft_core.config.recipe import Recipe
from sft_core.pipeline import workers
from sft_core.pipeline.inputs import Inputs, Start
from sft_core.pipeline.partition import Workload
from sft_core.pipeline.plan import Plan, replanning
from sft_core.pipeline.publish import Summary
from sft_core.pipeline.review import Review
from sft_core.pipeline.spools import spooling
from sft_core.pipeline.transforms import transforming
from sft_core.store.lease import lease
from sft_core.store.storage import Store
from sft_core.tasks import artifacts
from sft_core.tasks import prepare as tasks
from sft_core.tasks.policy import quoted
from sft_core.tasks.reporting import reporting
from sft_core.tasks.runners import results, task_runner

T = TypeVar("T")


@flow(name="sft-prepare", persist_result=False)
def prepare_flow(
    recipe: Recipe, dask: str | None = None, dry_run: bool = False, force: bool = False, rebuild: bool = False
) -> Summary:
    """Build a dataset, and publish it if it differs from the latest version.

    Args:
        recipe: What to read, how to encode it and where to put it.
        dask: The address of a Dask scheduler. Default: the cores of this machine.
        dry_run: Give the summary and the ledger, but write no shard and publish nothing.
        force: Publish past a gate, or after a rollback.
        rebuild: Use no cache.
    """
    tasks.check(quoted(recipe))
    with (
        reporting(),
        task_runner(recipe.workers, dask),
        artifacts.showing_progress({"encode": 70, "shard": 30}),
    ):
        return _build(recipe, Start.now(Store(recipe.out)), dry_run, force, rebuild)


@replanning
def _build(recipe: Recipe, start: Start, dry_run: bool, force: bool, rebuild: bool) -> Summary:
    with lease(store := Store(recipe.out), "build"):
        inputs = tasks.inputs(quoted(recipe), quoted(start), rebuild)

        # The users' transforms, and then the record stages, fused over each partition. Rows go to the cache.
        with transforming(inputs, partial(_map_over_files, tasks.transform, store)) as transformed:
            pending: Inputs | None = transformed
            while pending:  # Again only if the evidence of a whole source changes how it is read.
                plan = tasks.plan(quoted(pending))
                with workers.skipped_if(plan.is_small):
                    _map_over_files(tasks.encode, store, plan.workloads)
                reviewed = tasks.review(quoted(pending), quoted(plan))
                pending = reviewed.revised
        with workers.skipped_if(plan.is_small):
            return _select_and_publish(plan, reviewed, dry_run, force)


def _map_over_files(task: Task[[Workload], T], store: Store, workloads: list[Workload]) -> list[T]:
    with spooling(store, workloads, lambda file: tasks.spool.submit(file).result) as ready:
        submitted = (task.submit(workload) for workload in ready)
        return results(submitted, task.name, [workload.size for workload in workloads])


def _select_and_publish(plan: Plan, reviewed: Review, dry_run: bool, force: bool) -> Summary:
    # The frame stages, one after another, over the keys of all records.
    selection = tasks.keys(quoted(plan), quoted(reviewed))
    for stage in plan.setup.frame_stages:
        selection = tasks.frame_stage.with_options(name=stage.name)(quoted(stage), quoted(selection))

    # The chosen rows go from the cache to shards, and the manifest comes last.
    draft = tasks.draft(quoted(plan), quoted(selection))
    if dry_run:
        return tasks.end_dry_run(quoted(plan), quoted(draft))
    archiving = (tasks.archive.submit(quoted(job)) for job in draft.archives.jobs)
    archived = results(archiving, "shard", [1] * len(draft.archives.jobs))
    sharding = tasks.shard.map(draft.shards)
    written = results(sharding, "shard", [1] * len(draft.shards))
    return tasks.publish(quoted(plan), quoted(draft), quoted(written), quoted(archived), force)
