"""How a frame stage reaches the cached words and rows of records: through workers, so that the driver holds few."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from sft_core.data.rows import Int64, offsets_of
from sft_core.data.words import Words
from sft_core.pipeline import workers
from sft_core.pipeline.encoded import EncodedPartition
from sft_core.pipeline.scans import Scan, decode_rows, find_rows, scan_words
from sft_core.store.cache import CachedBatch

T = TypeVar("T")
_TASKS = 16
"""The function goes to each task, and can be large."""


@dataclass(frozen=True)
class CachedContents:
    out: str
    tokenizer_path: str
    partitions: list[EncodedPartition]

    def scan(self, function: Callable[[Words], T], ids: Int64) -> list[T]:
        owned = np.split(ids, np.searchsorted(ids, self._first_ids[1:]))
        pairs = zip(self.partitions, owned, strict=True)
        scans = [Scan(str(partition.words_key), partition.records_before, own) for partition, own in pairs if len(own)]
        size = -(-len(scans) // _TASKS) or 1
        tasks = [scans[first : first + size] for first in range(0, len(scans), size)]
        return [result for found in workers.map_all(partial(scan_words, self.out, function), tasks) for result in found]

    def texts(self, ids: list[int]) -> list[str]:
        return (
            workers.submit(decode_rows, self.out, self.tokenizer_path, list(map(self._longest_row, ids)))()
            if ids
            else []
        )

    def with_rows(self, ids_hashes: list[int]) -> list[tuple[int, int]]:
        tasks = [(partition.records_before, partition.entry.batches) for partition in self.partitions]
        return [row for found in workers.map_all(partial(find_rows, self.out, ids_hashes), tasks) for row in found]

    @property
    def _first_ids(self) -> list[int]:
        return [partition.records_before for partition in self.partitions]

    def _longest_row(self, record: int) -> tuple[CachedBatch, int]:
        partition = self.partitions[int(np.searchsorted(self._first_ids, record, "right")) - 1]
        rows = np.flatnonzero(partition.keys["number"].to_numpy() == record - partition.records_before)
        row = rows[partition.keys["length"].to_numpy()[rows].argmax()]
        first_rows = offsets_of([batch.rows for batch in partition.entry.batches])
        batch = int(np.searchsorted(first_rows, row, "right")) - 1
        return partition.entry.batches[batch], int(row - first_rows[batch])
