"""Reads single rows of a version, and what columns its rows have."""

from typing import NamedTuple

import numpy as np

from sft_core.data.rows import Row, offsets_of
from sft_core.data.schema import example_columns, examples_of
from sft_core.store.manifest import FORMAT, Manifest, Shard
from sft_core.store.shards import read_block, read_footer
from sft_core.store.storage import Store


class StoredRow(NamedTuple):
    origin: str
    split: str
    source: str
    tokens: Row


def read_row(store: Store, shard: Shard, number: int) -> StoredRow:
    starts = offsets_of([block.rows for block in shard.blocks])
    index = int(np.searchsorted(starts, number, "right")) - 1
    footer = read_footer(store, shard)
    columns = [*example_columns(footer.schema.to_arrow_schema()), "origin"]
    table = read_block(store, shard, footer, index, columns).slice(number - starts[index], 1)
    return StoredRow(table["origin"][0].as_py(), shard.split, shard.source, examples_of(table).row(0))


def has_weights(store: Store, manifest: Manifest) -> bool:
    """Whether its rows have `loss_weights`. All shards of a version have the same columns."""
    footers = (read_footer(store, shard) for shard in manifest.shards[:1] if manifest.format > FORMAT)
    return any("loss_weights" in example_columns(footer.schema.to_arrow_schema()) for footer in footers)
