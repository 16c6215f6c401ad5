"""How a frame stage reaches the cached rows of records: through workers, so that the driver sees no token."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import tokenizers

from sft_core.data.rows import offsets_of
from sft_core.data.schema import examples_of
from sft_core.pipeline.encoded import EncodedPartition
from sft_core.store.cache import read_batch, read_table
from sft_core.store.identities import hash_ids
from sft_core.store.storage import Store
from sft_core.store.tables import Map


@dataclass(frozen=True)
class CachedContents:
    out: str
    tokenizer_path: str
    partitions: list[EncodedPartition]
    map: Map

    def texts(self, ids: list[int]) -> list[str]:
        if not ids:
            return []
        owners = np.searchsorted([partition.records_before for partition in self.partitions], ids, "right") - 1
        records = [(self.partitions[owner], record) for owner, record in zip(owners, ids, strict=True)]
        return self.map(partial(_decode_longest_rows, self.out, self.tokenizer_path), [records])[0]

    def with_rows(self, ids_hashes: list[int]) -> list[tuple[int, int]]:
        return [row for found in self.map(partial(_find_rows, self.out, ids_hashes), self.partitions) for row in found]


def _find_rows(out: str, ids_hashes: list[int], partition: EncodedPartition) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for table in (read_batch(Store(out), batch) for batch in partition.entry.batches):
        ids = partition.records_before + table["number"].to_numpy().astype(np.int64)
        hashes = hash_ids(examples_of(table))
        is_wanted = np.isin(hashes, np.array(ids_hashes, np.uint64))
        found += zip(ids[is_wanted].tolist(), hashes[is_wanted].tolist(), strict=True)
    return found


def _decode_longest_rows(out: str, tokenizer_path: str, records: list[tuple[EncodedPartition, int]]) -> list[str]:
    store, texts = Store(out), []
    tokenizer = tokenizers.Tokenizer.from_buffer(store.read(tokenizer_path))
    for partition, record in records:
        keys, batches = read_table(store, partition.entry.keys), partition.entry.batches
        rows = np.flatnonzero(keys["number"].to_numpy() == record - partition.records_before)
        row = rows[keys["length"].to_numpy()[rows].argmax()]
        first_rows = offsets_of([batch.rows for batch in batches])
        batch = int(np.searchsorted(first_rows, row, "right")) - 1
        ids = read_batch(store, batches[batch])["input_ids"][int(row - first_rows[batch])]
        texts.append(tokenizer.decode(ids.as_py()))
    return texts
