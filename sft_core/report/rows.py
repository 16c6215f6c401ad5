"""Finds stored rows and rejects to show."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow.compute as pc
import tokenizers

from sft_core.data.rows import Row, offsets_of
from sft_core.data.schema import example_columns, examples_of
from sft_core.loader.dataset import read_file
from sft_core.report.spans import Viewer
from sft_core.store.ledgers import StoredLedger
from sft_core.store.manifest import Manifest, Shard
from sft_core.store.shards import read_block, read_column, read_footer
from sft_core.store.storage import Store


class StoredRow(NamedTuple):
    origin: str
    split: str
    source: str
    tokens: Row


def viewer_of(store: Store, manifest: Manifest) -> Viewer:
    file = next(file for file in manifest.tokenizer.files if file.path.endswith("/tokenizer.json"))
    return Viewer(tokenizers.Tokenizer.from_buffer(read_file(store, file)), manifest.tokenizer.template_ids)


def read_row(store: Store, shard: Shard, number: int) -> StoredRow:
    starts = offsets_of([block.rows for block in shard.blocks])
    index = int(np.searchsorted(starts, number, "right")) - 1
    footer = read_footer(store, shard)
    columns = [*example_columns(footer.schema.to_arrow_schema()), "origin"]
    table = read_block(store, shard, footer, index, columns).slice(number - starts[index], 1)
    return StoredRow(table["origin"][0].as_py(), shard.split, shard.source, examples_of(table).row(0))


def names(short: str, path: str) -> bool:
    """The folders before a file's name may be left out."""
    return path == short or path.endswith(f"/{short}")


def rows_from(store: Store, manifest: Manifest, origin: str) -> Iterator[StoredRow]:
    sources = {file.source for file in manifest.inputs if names(origin.rpartition(":")[0], file.path)}
    for shard in manifest.shards:
        if shard.source in sources:
            origins = read_column(store, shard, "origin")
            found = pc.or_(pc.equal(origins, origin), pc.ends_with(origins, f"/{origin}"))
            yield from (read_row(store, shard, number) for number in pc.indices_nonzero(found).to_pylist())


def read_rejects(store: Store, manifest: Manifest) -> Iterator[dict[str, str]]:
    return map(orjson.loads, StoredLedger.of(manifest).lines(store))
