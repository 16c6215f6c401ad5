"""Raw files to a published version:

plan → map(ingest, clean, chunk, encode) → split → map(shard) → publish
"""

from prefect import flow

from sft_core.build.cache import replanning
from sft_core.build.publish import Summary
from sft_core.recipe import Recipe
from sft_core.store.lease import lease
from sft_core.store.storage import Store
from sft_core.tasks import artifacts, build
from sft_core.tasks.policy import opaque


@flow(name="sft-prepare", persist_result=False)
def prepare_flow(recipe: Recipe, dask: str | None = None) -> Summary:
    """Build a dataset, and publish it if it differs from the latest version.

    Args:
        recipe: What to read, how to encode it and where to put it.
        dask: The address of a Dask scheduler. Default: the cores of this machine.
    """
    build.check_reachable(opaque(recipe))
    with (
        lease(Store(recipe.out), "build"),
        build.mapping(recipe.workers, dask) as map_task,
        artifacts.showing_progress({"encode": 70, "shard": 30}),
    ):
        return _build(recipe, map_task)


@replanning
def _build(recipe: Recipe, map_task: build.Mapper) -> Summary:
    plan = build.make_plan(opaque(recipe))
    map_task(build.encode_partitions, plan.workloads, "encode")
    selection = build.select_rows(opaque(plan))
    written = map_task(build.write_shard, selection.shards, "shard")
    return build.publish_version(opaque(plan), opaque(selection), opaque(written))
