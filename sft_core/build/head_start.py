"""Lets a build begin while Prefect starts, which takes seconds.

The flow's tasks ask here for their work. The first attempt of each takes over what is under way, with its result or its
error. Any later one, and any in a run without a head start, does the work itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from sft_core import progress
from sft_core.build import partition, plan, workers
from sft_core.errors import SftError
from sft_core.recipe import Recipe
from sft_core.store.lease import lease
from sft_core.store.storage import Store


@dataclass
class _UnderWay:
    planned: plan.Plan | SftError | None = None
    encodings: dict[tuple[str, ...], Callable[[], None]] = field(default_factory=dict)


_under_way: ContextVar[_UnderWay | None] = ContextVar("under_way", default=None)


@contextlib.contextmanager
def begin(recipe: Recipe) -> Iterator[None]:
    under_way = _UnderWay()
    with progress.recording(), contextlib.ExitStack() as stack:
        stack.callback(_under_way.reset, _under_way.set(under_way))
        try:
            stack.enter_context(lease(Store(recipe.out), "build"))
            stack.enter_context(workers.pool(recipe.workers))
            under_way.planned = planned = plan.make_plan(recipe)
            for workload in planned.workloads:
                under_way.encodings[workload.keys] = workers.submit(partition.encode_partitions, workload)
        except SftError as error:  # It is the flow's, to record and perhaps to retry.
            under_way.planned = error
        yield


def make_plan(recipe: Recipe) -> plan.Plan:
    under_way = _under_way.get() or _UnderWay()
    planned, under_way.planned = under_way.planned, None
    if isinstance(planned, SftError):
        raise planned
    return planned or plan.make_plan(recipe)


def encode_partitions(workload: partition.Workload) -> None:
    wait = (_under_way.get() or _UnderWay()).encodings.pop(workload.keys, None)
    (wait or workers.submit(partition.encode_partitions, workload))()
