"""What `exclude` knows a record by, wherever it has moved.

That is the hash of its content, which outlasts a change of the tokenizer or the template. Only the build cache has it,
so where that was deleted, the hash of the ids of one of the record's rows stands in. Either is written in hex.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from sft_core.data.examples import Examples
from sft_core.data.images import HASH
from sft_core.data.schema import examples_of
from sft_core.errors import SftError
from sft_core.store.cache import CacheEntry, entry_path, read_batch, read_json, read_table
from sft_core.store.manifest import Input, Manifest
from sft_core.store.row_hashes import Hashes
from sft_core.store.storage import Store

IDENTITY_PATTERN = "[0-9a-f]{16}|[0-9a-f]{32}"


class PlacedRow(NamedTuple):
    origin: str
    ids_hash: int


def hash_ids(examples: Examples) -> Hashes:
    """Not of the labels, which may differ with the side that a row is on."""
    rows = map(examples.row, range(len(examples)))
    sides = ([row[name].tobytes() for name in ("input_ids", "rejected_input_ids") if name in row] for row in rows)
    images = (images[:, HASH].tobytes() for images in examples.images_of_each())
    return np.array(
        [xxh3_64_intdigest(b"|".join(ids) + own) for ids, own in zip(sides, images, strict=True)], np.uint64
    )


def identities_of(store: Store, manifest: Manifest, rows: Sequence[PlacedRow]) -> list[str]:
    found: dict[PlacedRow, str] = {}
    for file in manifest.inputs:
        places = (row.origin.rpartition(":") for row in rows)
        if lines := [int(line) for path, _, line in places if path == file.path]:
            with contextlib.suppress(SftError):
                found.update(_cached_rows(store, file, lines))
    return [found.get(row, f"{row.ids_hash:016x}") for row in rows]


def _cached_rows(store: Store, file: Input, lines: list[int]) -> Iterator[tuple[PlacedRow, str]]:
    """After a partition that is missing, the origins are wrong, and so match no row."""
    lines_before = 0
    for entry in filter(None, (read_json(store, entry_path(key), CacheEntry) for key in file.partitions)):
        is_wanted = np.isin(read_table(store, entry.keys)["line"], np.subtract(lines, lines_before))
        for batch in entry.batches:
            places, is_wanted = np.flatnonzero(is_wanted[: batch.rows]), is_wanted[batch.rows :]
            if len(places):
                table = read_batch(store, batch, places.astype(np.int32))
                keys = table.select(["line", "content_hash_hi", "content_hash_lo"]).to_pylist()
                for key, ids_hash in zip(keys, hash_ids(examples_of(table)).tolist(), strict=True):
                    row = PlacedRow(f"{file.path}:{lines_before + key['line']}", ids_hash)
                    yield row, f"{key['content_hash_hi']:016x}{key['content_hash_lo']:016x}"
        lines_before += entry.ledger.lines
