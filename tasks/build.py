"""The steps of a build. On one machine the heavy ones hand their work to the pool; on Dask they do it in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from prefect import Task, get_run_logger
from prefect.events import emit_event
from prefect.events.worker import EventsWorker
from prefect.task_runners import ThreadPoolTaskRunner

from sft_core import progress
from sft_core.build import head_start, partition, plan, publish, select, shard, workers
from sft_core.errors import SftError, first_line, require_extra
from sft_core.hashing import key_of
from sft_core.recipe import Recipe
from sft_core.store.remote import absolute
from sft_core.tasks import artifacts
from sft_core.tasks.policy import step

PUBLISHED_EVENT = "sft.dataset.published"
LAST_ANNOUNCED = "cache/last-announced"


def dataset_resource(url: str) -> dict[str, Any]:
    return {"prefect.resource.id": f"sft.dataset.{key_of(absolute(url))}"}


@step("check")
def check_reachable(recipe: Recipe) -> None:
    plan.check_reachable(recipe)


@step("plan")
def make_plan(recipe: Recipe) -> plan.Plan:
    planned = head_start.make_plan(recipe)
    get_run_logger().info("%d input files, and %d tasks to encode them.", len(planned.files), len(planned.workloads))
    return planned


@step("ingest-clean-chunk-encode")
def encode_partitions(workload: partition.Workload) -> None:
    head_start.encode_partitions(workload)


@step("split")
def select_rows(planned: plan.Plan) -> select.Selection:
    return select.select(planned)


@step("shard")
def write_shard(job: shard.ShardJob) -> shard.Written:
    return workers.submit(shard.write_shard, job)()


@step("publish")
def publish_version(planned: plan.Plan, selection: select.Selection, written: list[shard.Written]) -> publish.Summary:
    # The note outlives a run that dies between publishing and announcing, so that the next one announces for it.
    announced = planned.store.read_if_present(LAST_ANNOUNCED) or (planned.previous or "none").encode()
    planned.store.write(LAST_ANNOUNCED, announced)
    summary = publish.publish(planned, selection, written)
    if summary.version != announced.decode():
        resource = dataset_resource(summary.url) | {"prefect.resource.name": summary.url}
        emit_event(PUBLISHED_EVENT, resource, payload={"uri": summary.url, "version": summary.version})
        EventsWorker.instance().wait_until_empty()
    planned.store.remove([LAST_ANNOUNCED])
    logger = get_run_logger()
    for warning in summary.warnings:
        logger.warning("%s", warning)
    logger.info("Published %s." if summary.published else "Nothing new: %s is still the latest.", summary.version)
    artifacts.show_build(summary)
    return summary


class Mapper(Protocol):
    def __call__(self, task: Task[..., Any], items: Sequence[Any], stage: str) -> list[Any]: ...


@contextmanager
def mapping(count: int | None, dask: str | None) -> Iterator[Mapper]:
    """Gives a function that runs a task on many items: on this machine's cores, or on a Dask cluster."""
    count = count or workers.default_count()
    # A thread more than there are workers, so that none idles while Prefect records a task's end.
    runner: Any = _dask_runner(dask) if dask else ThreadPoolTaskRunner(max_workers=count + 1)

    def map_task(task: Task[..., Any], items: Sequence[Any], stage: str) -> list[Any]:
        parameter = task.fn.__code__.co_varnames[0]
        futures = [runner.submit(task, {parameter: item}) for item in items]
        try:
            results = []
            for item, future in zip(items, futures, strict=True):
                results.append(future.result())
                if dask:  # Its workers cannot report as they go.
                    progress.report(progress.Event(stage, getattr(item, "size", 1)))
            return results
        finally:
            for future in futures:
                future.wrapped_future.cancel()

    with runner, workers.pool(1 if dask else count):
        yield map_task


def _dask_runner(address: str) -> Any:
    require_extra("dask", "prefect_dask")
    from distributed import Client
    from prefect_dask.task_runners import DaskTaskRunner

    try:
        Client(address, timeout=10, set_as_default=False).close()  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise SftError(f"No Dask scheduler answers at {address}: {first_line(error)}. Check --dask.") from None
    return DaskTaskRunner(address=address)
