"""The executor, which decides where the steps of a build run. `tasks/executor.py` has the one for Prefect and Dask."""

from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

from sft_core.pipeline import workers

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class Executor:
    """Runs work in the processes of the enclosing `workers.pool`, or inline where there is none.

    `step` names the work in the diagram of a build. A flow gives each piece of named work a Prefect task.
    """

    def run(self, step: str, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        """Run a step in the driver."""
        return function(*arguments, **options)

    def submit(self, function: Callable[[Item], T], item: Item, step: str | None = None) -> workers.Wait[T]:
        """Start one piece of work in a worker."""
        return workers.submit(function, item)

    def map(self, function: Callable[[Item], T], items: Iterable[Item], step: str | None = None) -> list[T]:
        """Apply a function to each item in the workers, and return the results in order. A call may be repeated."""
        return [wait() for wait in [self.submit(function, item, step) for item in items]]

    def warm_up(self, function: Callable[[Item], object], item: Item, count: int) -> None:
        """Have idle workers load what they will need. No result depends on it."""
        for _ in range(count):
            workers.submit(function, item)
