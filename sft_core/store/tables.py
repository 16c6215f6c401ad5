"""Tables that frame stages pass between tasks, in slots: one for each part of the records, or for each hash bucket.

A task reads one slot of each table that it is given. It stores its result in one file, cut by the slots that its rows
go to, and the driver gets only their places. In a small build the tables stay in memory.
"""

import io
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.data.hashing import checksum, keyed_hash
from sft_core.data.rows import Int64
from sft_core.store.cache import Blob, read_bytes
from sft_core.store.storage import Store

T = TypeVar("T")
Item = TypeVar("Item")
Stored = pl.DataFrame | bytes | Blob
"""A frame: itself, or as Arrow IPC, or the place of that in a file."""
Route = Callable[[pl.DataFrame], NDArray[Any]]
"""Gives the slot of each row."""
SMALLEST_FILE = 32 << 10
"""A smaller result goes to the driver, which is cheaper than a request to S3."""


class Map(Protocol):
    def __call__(self, function: Callable[[Item], T], items: Iterable[Item], /) -> list[T]:
        """Apply a function to each item, as `Executor.map` does."""


def map_inline(function: Callable[[Item], T], items: Iterable[Item], /) -> list[T]:
    return list(map(function, items))


@dataclass(frozen=True)
class Scratch:
    """Where the tables of one build lie."""

    out: str
    key: str | None
    """That of their files in the cache. None keeps them in memory."""

    def put(self, frames: Sequence[pl.DataFrame]) -> list[Stored]:
        """Store frames in one file. Each call writes a new one, so a task that is repeated disturbs no reader."""
        if self.key is None:
            return list(frames)
        packed = [frame.write_ipc_stream(None, compression="lz4").getvalue() for frame in frames]
        if sum(map(len, packed)) < SMALLEST_FILE:
            return list(packed)
        path, offsets = f"cache/{self.key}.{uuid.uuid4().int}", accumulate(map(len, packed), initial=0)
        Store(self.out).write(path, b"".join(packed))
        return [Blob(path, at, len(data), len(data), checksum(data)) for at, data in zip(offsets, packed, strict=False)]

    def get(self, stored: Stored) -> pl.DataFrame:
        if isinstance(stored, pl.DataFrame):
            return stored
        data = read_bytes(Store(self.out), stored) if isinstance(stored, Blob) else stored
        return pl.read_ipc_stream(io.BytesIO(data))

    def read(self, slot: Sequence[Stored]) -> pl.DataFrame:
        return pl.concat(map(self.get, slot), rechunk=True)

    def cut(self, frame: pl.DataFrame, route: Route) -> "Output":
        """Store a task's result, by the slots that its rows go to."""
        slots = route(frame)
        if len(frame) and slots.min() == slots.max():
            frames = {int(slots[0]): frame}
        else:
            found = frame.with_columns(slot=slots).partition_by("slot", as_dict=True, include_key=False)
            frames = {slot: own for (slot,), own in found.items()}
        return Output(frame.schema, len(frame), dict(zip(frames, self.put(list(frames.values())), strict=True)))


class Output(NamedTuple):
    """What the driver gets of one task's result."""

    schema: pl.Schema
    rows: int
    by_slot: dict[int, Stored]


@dataclass(frozen=True)
class Table:
    slots: list[list[Stored]]
    """Each has at least one frame, and has them in the order of the tasks that gave them."""
    rows: int

    @classmethod
    def of(cls, outputs: Sequence[Output], count: int) -> "Table":
        slots = [list[Stored]() for _ in range(count)]
        for output in outputs:
            for slot, stored in output.by_slot.items():
                slots[slot].append(stored)
        empty: list[Stored] = [pl.DataFrame(schema=outputs[0].schema)]
        return cls([slot or empty for slot in slots], sum(output.rows for output in outputs))


def by_hash(column: str, buckets: int) -> Route:
    return lambda frame: keyed_hash(frame[column].to_numpy(), "bucket") % np.uint64(buckets)


def by_id(first_ids: Int64) -> Route:
    """To the part that has each row's `id`."""
    return lambda frame: np.searchsorted(first_ids, frame["id"].to_numpy(), "right") - 1
