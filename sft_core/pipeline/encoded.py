"""The encoded partitions of a build, as the driver sees them: keys and counts, and never a token."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import polars as pl

from sft_core.data.examples import Ragged
from sft_core.pipeline.plan import IO_THREADS, Plan
from sft_core.store.cache import CacheEntry, read_entry, read_images, read_table
from sft_core.store.remote import Access
from sft_core.store.storage import Store


@dataclass(frozen=True)
class EncodedPartition:
    source: int
    file: str
    lines_before: int
    records_before: int
    """In the whole build. With a record's own number, that gives its id."""
    is_fresh: bool
    """Encoded by this build, and not reused."""
    is_idle: bool
    """For the later partitions of a file that had to be read in one go."""
    key: str
    words_key: str | None
    access: Access
    entry: CacheEntry
    keys: pl.DataFrame
    images: Ragged | None
    """Those of each row. None if no row has any."""


def read_partitions(plan: Plan) -> list[EncodedPartition]:
    fresh = {partition.key for workload in plan.workloads for partition in workload.partitions}
    keys = [str(partition.key) for planned in plan.files for partition in planned.partitions]
    found, records = [], 0
    with ThreadPoolExecutor(IO_THREADS) as threads:
        loaded = threads.map(lambda key: _load(plan.setup.store, key), keys)
        for planned in plan.files:
            lines = 0
            for partition in planned.partitions:
                entry, row_keys, images = next(loaded)
                encoded = EncodedPartition(
                    source=planned.source,
                    file=planned.file.name,
                    lines_before=lines,
                    records_before=records,
                    is_fresh=partition.key in fresh,
                    is_idle=partition.piece.start > 0 and entry.ledger.read == 0,
                    key=str(partition.key),
                    words_key=partition.words_key,
                    access=planned.file.access,
                    entry=entry,
                    keys=row_keys,
                    images=images,
                )
                found.append(encoded)
                lines += entry.ledger.lines
                records += entry.ledger.read
    return found


def _load(store: Store, key: str) -> tuple[CacheEntry, pl.DataFrame, Ragged | None]:
    entry = read_entry(store, key, CacheEntry)
    return entry, pl.DataFrame(read_table(store, entry.keys)), read_images(store, entry)
