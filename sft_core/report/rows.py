"""Finds stored rows and rejects to show."""

from collections.abc import Iterator

import orjson
import pyarrow.compute as pc
import tokenizers

from sft_core.loader.dataset import read_file
from sft_core.report.spans import Viewer
from sft_core.store.ledgers import StoredLedger
from sft_core.store.manifest import Manifest
from sft_core.store.rows import StoredRow, read_row
from sft_core.store.shards import read_column
from sft_core.store.storage import Store


def viewer_of(store: Store, manifest: Manifest) -> Viewer:
    file = next(file for file in manifest.tokenizer.files if file.path.endswith("/tokenizer.json"))
    return Viewer(tokenizers.Tokenizer.from_buffer(read_file(store, file)), manifest.tokenizer.template_ids)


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
