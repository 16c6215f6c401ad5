"""The steps of a build, in order. `prepare`, the Prefect flow, `sft chunk` and `sft export` all run this one list."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from sft_core.config.recipe import Recipe
from sft_core.pipeline import workers
from sft_core.pipeline.archives import write_archive
from sft_core.pipeline.encoded import review
from sft_core.pipeline.executor import Executor
from sft_core.pipeline.inputs import Inputs, Start, list_inputs
from sft_core.pipeline.partition import Workload, encode_partitions
from sft_core.pipeline.plan import Plan, make_plan
from sft_core.pipeline.publish import Summary, draft_version, end_dry_run, publish
from sft_core.pipeline.selection import Selection, read_keys, run_frame_stage, scratch_for
from sft_core.pipeline.setup import Setup
from sft_core.pipeline.spools import spooling, write_spool
from sft_core.pipeline.stage_list import STAGES, StageList
from sft_core.pipeline.transforms import transform_partitions, transforming
from sft_core.stages.encode.tokenizer import warm_up
from sft_core.stages.shard import write_shard
from sft_core.store.cache import StaleCacheError
from sft_core.store.lease import lease
from sft_core.store.outputs import claim_dataset
from sft_core.store.storage import Store

T = TypeVar("T")
_RESTARTS = 4
_LOCAL = Executor()


def prepare(recipe: Recipe, *, dry_run: bool = False, force: bool = False, rebuild: bool = False) -> Summary:
    """Build a dataset on all cores, and publish it as the latest version at `recipe.out`.

    A dry run writes no shard and publishes nothing. `force` publishes past a gate, or after a rollback. `rebuild` uses
    no cache.
    """
    with workers.pool(recipe.workers):
        summary = build(recipe, dry_run=dry_run, force=force, rebuild=rebuild)
    for warning in summary.warnings:
        logging.getLogger("sft_core").warning(warning)
    return summary


def build(
    recipe: Recipe,
    stages: StageList = STAGES,
    dry_run: bool = False,
    force: bool = False,
    rebuild: bool = False,
    executor: Executor = _LOCAL,
) -> Summary:
    """Run all steps. A build starts over if a file that it stored is damaged, or was collected while it was paused."""
    store = Store(recipe.out)
    start = Start.now(store)
    claim_dataset(store)

    def attempt() -> Summary:
        with lease(store, "build"):
            inputs = executor.run("inputs", list_inputs, recipe, store, start, stages, rebuild)
            with selecting(inputs, executor) as (plan, selection):
                draft = executor.run("draft", draft_version, plan, selection)
            if dry_run:
                return executor.run("dry-run", end_dry_run, plan, draft)
            with workers.skipped_if(plan.is_small):
                archived = executor.map(write_archive, draft.archives.jobs, "archive")
                written = executor.map(write_shard, draft.shards, "shard")
            return executor.run("publish", publish, plan, draft, written, archived, force)

    for _ in range(_RESTARTS):
        with contextlib.suppress(StaleCacheError, FileNotFoundError):
            return attempt()
    return attempt()


@contextlib.contextmanager
def selecting(inputs: Inputs, executor: Executor = _LOCAL) -> Iterator[tuple[Plan, Selection]]:
    """Run the steps from the files to the records that are kept. The selection can be read until the block ends."""
    over_files = partial(_map_over_files, executor, inputs.setup)

    # The users' transforms, and then the record stages, fused over each partition. Rows go to the cache.
    with transforming(inputs, partial(over_files, "transform", transform_partitions)) as transformed:
        pending: Inputs | None = transformed
        while pending:  # Again only if the evidence of a whole source changes how it is read.
            plan = executor.run("plan", make_plan, pending, executor)
            with workers.skipped_if(plan.is_small):
                over_files("encode", encode_partitions, plan.workloads)
            partitions, pending = executor.run("review", review, pending, plan)

    # The frame stages, one after another. Each maps over the keys of the records, by part or by hash bucket.
    with workers.skipped_if(plan.is_small), scratch_for(plan, partitions, executor) as scratch:
        selection = executor.run("keys", read_keys, plan, partitions, scratch, executor)
        for stage in plan.setup.frame_stages:
            selection = executor.run(stage.name, run_frame_stage, stage, selection)
        yield plan, selection


def _map_over_files(
    executor: Executor, setup: Setup, step: str, function: Callable[[Workload], T], workloads: list[Workload]
) -> list[T]:
    with spooling(setup.store, workloads, partial(executor.submit, write_spool, step="spool")) as ready:
        # The other workers would stand idle until a large file's first part is there.
        idle = min(len(workloads), setup.recipe.workers or workers.default_count()) - 1
        executor.warm_up(warm_up, setup.saved_tokenizer, idle)
        return executor.map(function, ready, step)
