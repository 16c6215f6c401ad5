"""A hash of each row's declared columns, by which versions are compared. Those of a shard are kept in the cache."""

from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from sft_core.data.examples import COLUMNS, REQUIRED, Examples
from sft_core.data.hashing import keyed_hash
from sft_core.data.images import CONTENT
from sft_core.data.marked import TOKENS, compact
from sft_core.store.manifest import Shard
from sft_core.store.sealed import seal_bytes, unseal_bytes
from sft_core.store.shards import read_examples, read_footer
from sft_core.store.storage import Store

Hashes = NDArray[np.uint64]
NONE: Hashes = np.zeros(0, np.uint64)


def hash_rows(examples: Examples) -> Hashes:
    """A column counts only where it differs from its default, so a row's hash never depends on what others have."""
    columns = compact(examples)
    tokens, offsets = columns.pop(TOKENS)
    view = tokens.data
    hashes = [xxh3_64_intdigest(view[start:end]) for start, end in pairwise(offsets.tolist())]
    for name, (values, offsets) in columns.items():
        default, values = COLUMNS[name].default, values[:, CONTENT] if name == "images" else values
        for row, (start, end) in enumerate(pairwise(offsets.tolist())):
            if default is None or (values[start:end] != default).any():
                hashes[row] = xxh3_64_intdigest(name.encode() + values[start:end].tobytes(), seed=hashes[row])
    return np.array(hashes, np.uint64)


def hash_tokens(rows: Examples) -> Hashes:
    """Of each row's ids, labels and images alone, which is all that a model's score of it depends on."""
    return hash_rows(Examples({name: rows.columns[name] for name in (*REQUIRED, "images") if name in rows.columns}))


def group_numbers(groups: pa.ChunkedArray) -> Hashes:
    """From a shard's `group` column."""
    return np.frombuffer(bytes.fromhex("".join(groups.to_pylist())), ">u8")


def hash_groups(source: str, groups: pa.ChunkedArray) -> Hashes:
    """Two sources may number their groups alike."""
    return keyed_hash(group_numbers(groups), "group", source)


def hashes_path(shard: Shard) -> str:
    return f"cache/{PurePosixPath(shard.path).stem}.hashes"


def write_hashes(store: Store, shard: Shard, hashes: Hashes) -> None:
    store.write(hashes_path(shard), seal_bytes(hashes.astype("<u8").tobytes()))


def read_hashes(store: Store, shard: Shard) -> Hashes:
    """From the cache, or else from the shard itself."""
    if (data := unseal_bytes(store.read_if_present(hashes_path(shard)) or b"")) is not None:
        return np.frombuffer(data, "<u8")
    footer = read_footer(store, shard)
    blocks = (read_examples(store, shard, footer, index) for index in range(len(shard.blocks)))
    return np.concatenate(list(map(hash_rows, blocks)))
