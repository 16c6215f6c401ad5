"""The workers' side of `contents`."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import tokenizers

from sft_core.data.rows import Int64
from sft_core.data.schema import examples_of
from sft_core.data.words import Words
from sft_core.store.cache import CachedBatch, WordsEntry, read_batch, read_entry, read_table
from sft_core.store.identities import hash_ids
from sft_core.store.storage import Store

T = TypeVar("T")


class Scan(NamedTuple):
    """Some records of one partition."""

    words_key: str
    first_id: int
    ids: Int64


def scan_words(out: str, function: Callable[[Words], T], scans: list[Scan]) -> list[T]:
    store, results = Store(out), []
    for scan in scans:
        for blob in read_entry(store, scan.words_key, WordsEntry).batches:
            words = Words.from_table(read_table(store, blob), scan.first_id)
            if (chosen := np.isin(words.ids, scan.ids)).any():
                results.append(function(words.of_records(chosen)))
    return results


def find_rows(out: str, ids_hashes: list[int], partition: tuple[int, list[CachedBatch]]) -> list[tuple[int, int]]:
    """`partition` is the id of its first record, and its batches."""
    found: list[tuple[int, int]] = []
    first_id, batches = partition
    for table in (read_batch(Store(out), batch) for batch in batches):
        ids, hashes = first_id + table["number"].to_numpy().astype(np.int64), hash_ids(examples_of(table))
        is_wanted = np.isin(hashes, np.array(ids_hashes, np.uint64))
        found += zip(ids[is_wanted].tolist(), hashes[is_wanted].tolist(), strict=True)
    return found


def decode_rows(out: str, tokenizer_path: str, places: list[tuple[CachedBatch, int]]) -> list[str]:
    store = Store(out)
    tokenizer = tokenizers.Tokenizer.from_buffer(store.read(tokenizer_path))
    return [tokenizer.decode(read_batch(store, batch)["input_ids"][row].as_py()) for batch, row in places]
