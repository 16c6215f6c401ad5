"""The ending that publishes a dataset, without Prefect. `flows/prepare.py` takes the same steps as tasks."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from sft_core.config.recipe import Recipe
from sft_core.pipeline import workers
from sft_core.pipeline.archives import write_archive
from sft_core.pipeline.encoded import EncodedPartition
from sft_core.pipeline.inputs import Inputs, Start, list_inputs
from sft_core.pipeline.partition import Workload, encode_partitions
from sft_core.pipeline.plan import Plan, make_plan, replanning
from sft_core.pipeline.publish import Summary, draft_version, end_dry_run, publish
from sft_core.pipeline.review import review
from sft_core.pipeline.selection import select
from sft_core.pipeline.spools import spooling, write_spool
from sft_core.pipeline.stage_list import STAGES, StageList
from sft_core.pipeline.transforms import transform_partitions, transforming
from sft_core.stages.encode.tokenizer import warm_up
from sft_core.stages.shard import write_shard
from sft_core.store.lease import lease
from sft_core.store.outputs import claim_dataset
from sft_core.store.storage import Store

T = TypeVar("T")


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
    recipe: Recipe, stages: StageList = STAGES, dry_run: bool = False, force: bool = False, rebuild: bool = False
) -> Summary:
    store = Store(recipe.out)
    start = Start.now(store)
    claim_dataset(store)

    @replanning
    def attempt() -> Summary:
        with lease(store, "build"):
            plan, partitions = encode(list_inputs(recipe, store, start, stages, rebuild))
            with workers.skipped_if(plan.is_small):
                draft = draft_version(plan, select(plan, partitions))
                if dry_run:
                    return end_dry_run(plan, draft)
                archived = workers.map_all(write_archive, draft.archives.jobs)
                return publish(plan, draft, workers.map_all(write_shard, draft.shards), archived, force)

    return attempt()


def encode(inputs: Inputs) -> tuple[Plan, list[EncodedPartition]]:
    """From the files to rows in the cache."""
    setup = inputs.setup

    def run(function: Callable[[Workload], T], workloads: list[Workload]) -> list[T]:
        with spooling(setup.store, workloads, partial(workers.submit, write_spool)) as ready:
            # The other workers would stand idle until a large file's first part is there.
            for _ in range(min(len(workloads), setup.recipe.workers or workers.default_count()) - 1):
                workers.submit(warm_up, setup.saved_tokenizer)
            return workers.map_all(function, ready)

    with transforming(inputs, partial(run, transform_partitions)) as transformed:
        pending: Inputs | None = transformed
        while pending:
            plan = make_plan(pending)
            with workers.skipped_if(plan.is_small):
                run(encode_partitions, plan.workloads)
            reviewed = review(pending, plan)
            pending = reviewed.revised
    return plan, reviewed.partitions
