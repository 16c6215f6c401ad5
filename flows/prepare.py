"""Raw files to a published version. `pipeline/prepare.py` lists the steps, and here each is a Prefect task.

check → inputs → map(transform) → plan
     → map(spool) beside map(ingest → images → decode → realign → clean → check → chunk → encode)
     → review → keys → split → leaks → exclude → conflicts → decontaminate → weight → dedup → near_dedup → mix
     → draft → map(archive) → map(shard) → publish
"""

from prefect import flow

from sft_core.config.recipe import Recipe
from sft_core.pipeline.prepare import build
from sft_core.pipeline.publish import Summary
from sft_core.tasks import artifacts
from sft_core.tasks.executor import flow_executor
from sft_core.tasks.policy import quoted
from sft_core.tasks.prepare import check
from sft_core.tasks.reporting import reporting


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
    check(quoted(recipe))
    with (
        reporting(),
        flow_executor(recipe.workers, dask) as executor,
        artifacts.showing_progress({"encode": 70, "shard": 30}),
    ):
        return build(recipe, dry_run=dry_run, force=force, rebuild=rebuild, executor=executor)
