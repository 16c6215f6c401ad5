"""The map-style dataset behind the loader: from (epoch, step) to one rank's batch, in any process."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sft_core.config.training import Batching
from sft_core.data.examples import Examples
from sft_core.data.rows import Int64
from sft_core.images.reader import Decoded
from sft_core.loader.cache import BlockCache, BlockRows, ExtraColumns, Place
from sft_core.loader.order import Sequential, Shuffled
from sft_core.loader.records import Records
from sft_core.store.manifest import Shard
from sft_core.store.storage import Store


@dataclass(frozen=True)
class Ordering:
    """All that the order of batches depends on. A saved state fits any loader with the same."""

    version: str
    split: str
    batching: Batching
    seed: int
    global_batch_size: int


class Items(NamedTuple):
    """One rank's share of a step."""

    examples: Examples
    sizes: list[int]
    """The examples in each item: one, those of a packed sequence, or under `grouped` those of a record."""
    decoded: Decoded = {}
    """The pixels of their images, as far as they have been made ahead."""


@dataclass
class _Local:
    """What a process has open."""

    cache: BlockCache
    pid: int = field(default_factory=os.getpid)
    epoch: int = -1
    order: Any = None
    requested: set[tuple[int, int]] = field(default_factory=set)


@dataclass(eq=False)
class Batches(torch.utils.data.Dataset[Any]):
    store: Store
    shards: list[Shard]
    max_length: int
    ordering: Ordering
    first: int
    last: int
    """With `first`, this rank's slice of the global batch."""
    view: Callable[[Items], Any] | None
    """Makes a batch of its items, in the process that read them. None: they are the batch."""
    cache_dir: Path
    cache_bytes: int | None
    extra: ExtraColumns | None = None
    _local: _Local | None = None

    def __post_init__(self) -> None:
        is_grouped = self.ordering.batching == "grouped"
        self._records = Records(self.store, self.shards, self.cache_dir) if is_grouped else None

    def __len__(self) -> int:
        return self._order(0, None).steps

    @property
    def item_count(self) -> int:
        """The rows, packed sequences or records of an epoch."""
        return int(self._block_items().sum())

    def __getitem__(self, position: tuple[int, int]) -> Any:
        cache, places, sizes = self._rows(*position)
        items = Items(cache.read(places), sizes)
        return self.view(items) if self.view else items

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_local": None}

    def origins(self, epoch: int, step: int) -> list[list[str]]:
        """For each sequence of a batch, where its rows came from."""
        cache, places, sizes = self._rows(epoch, step)
        origins = iter(cache.origins(places))
        if self.ordering.batching == "packing":
            return [list(islice(origins, size)) for size in sizes]
        return [[origin] for origin in origins]

    def rows_in(self, steps: int) -> dict[str, NDArray[np.bool_]]:
        """For each block, by its checksum: which of its rows any rank reads in the first steps of the first epoch."""
        blocks = [block for shard in self.shards for block in shard.blocks]
        found = {block.checksum: np.zeros(block.rows, bool) for block in blocks}
        of_all = replace(self, first=0, last=self.ordering.global_batch_size, _local=None)
        with contextlib.closing(of_all):
            for step in range(steps):
                for block, row in of_all._rows(0, step)[1]:
                    found[blocks[block].checksum][row] = True
        return found

    def close(self) -> None:
        if self._local and self._local.pid == os.getpid():
            self._local.cache.close()
        self._local = None

    def _opened(self) -> _Local:
        if self._local is None or self._local.pid != os.getpid():
            _keep_freed_pages()
            cache = BlockCache(self.store, self.shards, self.max_length, self.cache_dir, self.cache_bytes, self.extra)
            self._local = _Local(cache)
        return self._local

    def _rows(self, epoch: int, step: int) -> tuple[BlockCache, Sequence[Place], list[int]]:
        """The rows of all items, and how many each item has."""
        local = self._opened()
        if local.epoch != epoch:
            local.epoch, local.order, local.requested = epoch, self._order(epoch, local.cache), set()
        items: Int64 = local.order.items(step, self.first, self.last)
        if self._records:
            places, sizes = _flattened([self._records.rows_of(block, index) for block, index in items.tolist()])
        elif self.ordering.batching == "packing":
            places, sizes = _flattened([[pack] for pack in local.cache.packs(items)])
        else:
            places, sizes = items.tolist(), [1] * len(items)
        for stretch in local.order.upcoming(step, self.first, self.last):
            if stretch not in local.requested:
                local.requested.add(stretch)
                for block in local.order.blocks_of(stretch):
                    local.cache.prefetch(self._records.blocks_for(block) if self._records else [block])
        return local.cache, places, sizes

    def _order(self, epoch: int, cache: BlockCache | None) -> Shuffled | Sequential:
        ordering, counts = self.ordering, self._block_items()
        if ordering.split == "val":
            return Sequential(counts, ordering.global_batch_size)
        bucket_by = cache.lengths if cache and ordering.batching == "bucketing" else None
        key = ordering.version, ordering.seed, epoch
        sources = [shard.source for shard in self.shards for _ in shard.blocks]
        return Shuffled(counts, sources, ordering.global_batch_size, key, bucket_by)

    def _block_items(self) -> Int64:
        if self._records:
            return self._records.counts
        blocks = [block for shard in self.shards for block in shard.blocks]
        return np.array([b.packs if self.ordering.batching == "packing" else b.rows for b in blocks], np.int64)


def _flattened(items: list[list[BlockRows]]) -> tuple[Sequence[Place], list[int]]:
    """The rows of all items, and how many each has. Only a record may have some in several blocks."""
    places = [(block, row) for item in items for block, rows in item for row in rows]
    return places, [sum(len(rows) for _, rows in item) for item in items]


def _keep_freed_pages() -> None:
    """glibc keeps twice the largest block that was ever freed, and hands the rest back: see mallopt(3).

    In a young process that is less than a few batches, and mapping their pages anew takes a third of the loader's time.
    """
    np.empty(16 << 20, np.uint8)
