"""A whole build without Prefect."""

import logging

from sft_core.build import workers
from sft_core.build.cache import replanning
from sft_core.build.partition import encode_partitions
from sft_core.build.plan import make_plan
from sft_core.build.publish import Summary, publish
from sft_core.build.select import select
from sft_core.build.shard import write_shard
from sft_core.recipe import Recipe
from sft_core.store.lease import lease
from sft_core.store.storage import Store


def prepare(recipe: Recipe) -> Summary:
    """Build a dataset on all cores, and publish it as the latest version at `recipe.out`."""
    with workers.pool(recipe.workers):
        summary = build(recipe)
    for warning in summary.warnings:
        logging.getLogger("sft_core").warning(warning)
    return summary


@replanning
def build(recipe: Recipe) -> Summary:
    with lease(Store(recipe.out), "build"):
        plan = make_plan(recipe)
        workers.map_all(encode_partitions, plan.workloads)
        selection = select(plan)
        written = workers.map_all(write_shard, selection.shards)
        return publish(plan, selection, written)
