"""Leases tell `sft gc` what is in use, and keep builds from starting while it runs.

Each side writes its own lease first and looks for the other's second, so at least one of them sees the other.
Builds do not exclude each other: their files are named by their content, or at random. A holder that is paused loses
its lease, so no lease is what keeps the latest version whole: `versions` does that.
"""

import contextlib
import itertools
import os
import random
import shlex
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Literal

import psutil

from sft_core import progress
from sft_core.errors import SftError, first_line
from sft_core.store.manifest import read_manifest
from sft_core.store.sealed import seal, unseal
from sft_core.store.storage import Store

Holder = Literal["build", "gc", "read", "train"]
RENEW_SECONDS = 60
EXPIRY_SECONDS = 600


class Lease:
    def __init__(self, store: Store, holder: Holder, version: str | None) -> None:
        self.name = f"leases/{holder}-{uuid.uuid4().hex}.json"
        self._store, self._content = store, seal({"machine": _machine(), "pid": os.getpid(), "version": version})
        self._renewed, self._has_lapsed = time.time(), False

    @property
    def has_lapsed(self) -> bool:
        """Whether others may at some time have taken it for expired."""
        return self._has_lapsed or time.time() - self._renewed > EXPIRY_SECONDS - RENEW_SECONDS

    def renew(self) -> None:
        started = time.time()
        self._store.write(self.name, self._content)
        self._has_lapsed, self._renewed = self.has_lapsed, started


@contextlib.contextmanager
def lease(store: Store, holder: Holder, version: str | None = None) -> Iterator[Lease]:
    held, released = Lease(store, holder, version), threading.Event()

    def keep_renewing() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(SftError, FileNotFoundError):  # The holder meets the same outage, and reports it.
                held.renew()

    held.renew()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        if holder != "gc":
            wait_for_gc(store)
        yield held
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(SftError):  # Then it expires.
            store.remove([held.name])


@contextlib.contextmanager
def reading(store: Store, version: str) -> Iterator[None]:
    """Keep `sft gc` off a version, or say how to where the dataset is read-only."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lease(store, "read", version))
        except SftError as error:
            message = (
                f"Warning: this run cannot mark version {version} as in use, so `sft gc` could remove it. To keep it, "
                f"run `sft tag {shlex.quote(store.root)} {version} NAME` with write access. {first_line(error)}."
            )
            progress.report(progress.Event("read", message=message))
        read_manifest(store, version)  # It may have gone just before the lease came.
        yield


@contextlib.contextmanager
def sole_lease(store: Store, holder: Holder, version: str, on_wait: Callable[[], object]) -> Iterator[None]:
    """Wait until nobody else has one of this kind. Two that see each other both step back."""
    for number in itertools.count():
        if not live_leases(store, holder):
            with lease(store, holder, version):
                if len(live_leases(store, holder)) == 1:
                    yield
                    return
        if number == 0:
            on_wait()
        time.sleep(random.SystemRandom().uniform(1, 5))


def wait_for_gc(store: Store) -> None:
    while live_leases(store, "gc"):
        time.sleep(1)


def live_leases(store: Store, holder: Holder) -> dict[str, str | None]:
    """The name of each, with the version that it reads."""
    return {
        name: owner.get("version")
        for name, entry in store.list("leases").items()
        if name.startswith(f"leases/{holder}-")
        and time.time() - entry.modified < EXPIRY_SECONDS
        and (owner := _owner_if_it_may_live(store, name))
    }


def versions_in_use(store: Store) -> set[str]:
    """Those that are being read, or in a deployment's `out` trained."""
    return set(filter(None, (live_leases(store, "train") | live_leases(store, "read")).values()))


def _owner_if_it_may_live(store: Store, name: str) -> dict[str, Any] | None:
    try:
        owner = unseal(store.read_if_present(name) or b"", required=False)
        return owner if owner["machine"] != _machine() or psutil.pid_exists(owner["pid"]) else None
    except (ValueError, KeyError, TypeError):  # If a live holder's is damaged, it soon writes it again.
        return None


def _machine() -> str:
    """Containers can share a host name without sharing process ids, so the first process's start tells them apart."""
    try:
        return f"{socket.gethostname()}-{psutil.Process(1).create_time():.0f}"
    except psutil.Error:
        return uuid.uuid4().hex
