"""The executor of a flow: each step is a Prefect task, on this machine's cores or on a Dask cluster."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from sft_core import progress
from sft_core.errors import SftError, first_line, require_extra
from sft_core.pipeline import workers
from sft_core.pipeline.executor import Executor
from sft_core.pipeline.partition import Workload
from sft_core.tasks import policy
from sft_core.tasks.prepare import REPORTING_STEPS

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


@policy.step("driver")
def _in_driver(work: Callable[[], T]) -> T:
    return work()


@policy.step("worker")
def _in_worker(work: Callable[[], T]) -> T:
    """On one machine this hands the work to a process. A Dask worker does it in place."""
    return workers.submit(work)()


class PrefectExecutor(Executor):
    """Work without a name belongs to the task that maps it, and is retried with that task.

    A task gets its work as a `partial`, which neither Prefect nor Dask searches for futures. That can take seconds.
    """

    def run(self, step: str, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        work = partial(REPORTING_STEPS.get(step, function), *arguments, **options)
        return cast(T, _in_driver.with_options(name=step)(work))

    def submit(self, function: Callable[[Item], T], item: Item, step: str | None = None) -> workers.Wait[T]:
        if step is None:
            return super().submit(function, item)
        return _in_worker.with_options(name=step).submit(partial(function, item)).result

    def map(self, function: Callable[[Item], T], items: Iterable[Item], step: str | None = None) -> list[T]:
        if step is None:
            return super().map(function, items)
        task, submitted = _in_worker.with_options(name=step), list[tuple[Item, PrefectFuture[T]]]()
        try:
            submitted.extend((item, task.submit(partial(function, item))) for item in items)
            return [self._result(future, item, step) for item, future in submitted]
        finally:
            for _, future in submitted:  # A failure cancels those not begun.
                future.wrapped_future.cancel()  # type: ignore[attr-defined]

    def warm_up(self, function: Callable[[Item], object], item: Item, count: int) -> None:
        """Nothing, since a task that waited for its worker would count that time as its own."""

    def _result(self, future: PrefectFuture[T], item: object, step: str) -> T:
        return future.result()


class DaskExecutor(PrefectExecutor):
    """Sends all work to a cluster, which repeats that of a worker that dies."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def map(self, function: Callable[[Item], T], items: Iterable[Item], step: str | None = None) -> list[T]:
        if step is not None:
            return super().map(function, items, step)
        if not (calls := [partial(function, item) for item in items]):
            return []
        futures = self._client.map(operator.call, calls, pure=False)
        try:
            return list(self._client.gather(futures))
        finally:
            self._client.cancel(futures)

    def _result(self, future: PrefectFuture[T], item: object, step: str) -> T:
        """Dask's workers cannot report their progress as they go."""
        result = future.result()
        progress.report(progress.Event(step, item.size) if isinstance(item, Workload) else progress.Event("shard", 1))
        return result


@contextmanager
def flow_executor(count: int | None, dask: str | None) -> Iterator[Executor]:
    """Give this flow run its task runner, which `@flow` cannot, since the choice lies in the run's parameters.

    On one machine each thread has a worker process, so no task waits for one. ProcessPoolTaskRunner would run the
    caller's script again in every process, unless it has a `__main__` guard.
    """
    count, flow_run = count or workers.default_count(), FlowRunContext.get()
    assert flow_run is not None
    with ExitStack() as stack:
        runner: TaskRunner[Any] = ThreadPoolTaskRunner(max_workers=count)
        executor = PrefectExecutor()
        if dask:
            executor = DaskExecutor(stack.enter_context(_dask_client(dask)))
            from prefect_dask.task_runners import DaskTaskRunner

            runner = DaskTaskRunner(address=dask)
        with runner, workers.pool(1 if dask else count), flow_run.model_copy(update={"task_runner": runner}):
            yield executor


def _dask_client(address: str) -> Any:
    require_extra("dask", "prefect_dask")
    from distributed import Client

    try:
        return Client(address, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise SftError(f"No Dask scheduler answers at {address}: {first_line(error)}. Check --dask.") from None
