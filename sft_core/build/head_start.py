"""Lets a build begin while Prefect starts, which takes seconds.

The flow's tasks ask here for their work. The first attempt of each takes over what is under way, with its result or its
error. Any later one, and any in a run without a head start, does the work itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from sft_core import progress
from sft_core.build import partition, plan, workers
from sft_core.errors import TransientError
from sft_core.recipe import Recipe
from sft_core.store.lease import lease
from sft_core.store.storage import Store


@dataclass
class _UnderWay:
    plan: plan.Plan | None
    encodings: dict[tuple[str, ...], Callable[[], None]]


_under_way: ContextVar[_UnderWay | None] = ContextVar("under_way", default=None)


@contextlib.contextmanager
def begin(recipe: Recipe) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(progress.recording())
        with contextlib.suppress(TransientError):  # The flow meets it again, and has the patience for it.
            stack.enter_context(lease(Store(recipe.out), "build"))
            stack.enter_context(workers.pool(recipe.workers))
            planned = plan.make_plan(recipe)
            encodings = {work.keys: workers.submit(partition.encode_partitions, work) for work in planned.workloads}
            stack.callback(_under_way.reset, _under_way.set(_UnderWay(planned, encodings)))
        yield


def make_plan(recipe: Recipe) -> plan.Plan:
    under_way = _under_way.get()
    if under_way is None or under_way.plan is None:
        return plan.make_plan(recipe)
    planned, under_way.plan = under_way.plan, None
    return planned


def encode_partitions(workload: partition.Workload) -> None:
    under_way = _under_way.get()
    wait = under_way.encodings.pop(workload.keys, None) if under_way else None
    (wait or workers.submit(partition.encode_partitions, workload))()
