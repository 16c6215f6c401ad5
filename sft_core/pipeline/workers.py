"""The worker processes of a build on one machine.

They come from loky, which neither forks nor imports the caller's main module, so a build can start from a notebook, a
script with no guard, or a process full of threads.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

import loky
import pyarrow as pa

from sft_core import progress
from sft_core.errors import SftError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_pool: ContextVar[Executor | None] = ContextVar("pool", default=None)
_ONE_THREAD = (
    "FASTOKENS_BPE_THREADS",
    "RAYON_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
_ENVIRONMENT = dict.fromkeys(_ONE_THREAD, "1") | {
    "LOKY_MAX_MEMORY_LEAK_SIZE": "4e9",  # With its usual limit, loky takes a loaded tokenizer for a leak.
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own allocator cannot reuse what encoding has freed.
}


class Wait(Protocol[T_co]):
    def __call__(self, timeout: float | None = None, /) -> T_co:
        """The result of some work, or TimeoutError."""


def default_count() -> int:
    return int(loky.cpu_count())


@contextlib.contextmanager
def pool(count: int | None) -> Iterator[None]:
    """Inside this, `submit` uses worker processes. Elsewhere, as on a Dask worker, it runs the work in place."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def relay() -> None:
        while event := receiver.recv():
            progress.report(event)

    executor = loky.ProcessPoolExecutor(
        count or default_count(),
        initializer=_start,
        initargs=(os.getpid(), sender),
        env=_ENVIRONMENT,
    )
    relayer = threading.Thread(target=relay, daemon=True)
    relayer.start()
    token = _pool.set(executor)
    try:
        yield
    finally:
        _pool.reset(token)
        executor.shutdown(kill_workers=True)
        sender.send(None)
        relayer.join()


@contextlib.contextmanager
def skipped_if(is_small: bool) -> Iterator[None]:
    """Small work is done in place, before a worker would have started."""
    token = _pool.set(None if is_small else _pool.get())
    try:
        yield
    finally:
        _pool.reset(token)


def submit(function: Callable[..., T], *arguments: Any) -> Wait[T]:
    """Start some work. Where it runs in place, waiting is what runs it."""
    executor = _pool.get()
    if executor is None:
        return lambda timeout=None: function(*arguments)
    with _explained():
        future: Future[T] = executor.submit(function, *arguments)
    return _explained()(future.result)


class _WithoutPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def skip_slow_imports() -> None:
    """For a process of our own. transformers imports torch, and pyarrow pandas, only because they are installed."""
    sys.meta_path.insert(0, hiding := _WithoutPandas())
    pa.array([])  # pyarrow looks for it now, and again only when it is asked for a DataFrame.
    sys.meta_path.remove(hiding)
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise SftError("A worker was killed, perhaps for lack of memory. Run again with fewer --workers.") from None


def _start(parent: int, sender: Connection) -> None:
    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # The parent ends the pool.
    threading.Thread(target=watch_parent, daemon=True).start()
    os.dup2(2, 1)  # What the user's code prints is no part of a command's result.
    os.nice(10)  # The driver and Prefect hand out the work, and must not queue behind it.
    gc.set_threshold(200_000)  # Batches make many objects and no cycles.
    skip_slow_imports()
    progress.listen(sender.send)
