"""The build cache: encoded partitions under `cache/`. It may be deleted at any time between builds.

A partition is blobs in `<key>.<n>` files, then an entry in `<key>.json`. The entry comes last, so a partition either
has one or was never finished. The files are not plain Arrow IPC, which has no checksums, and whose lz4 takes some 30
times as long over tokens as `add_tokens` does.
"""

import contextlib
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from sft_core.data.examples import COLUMNS, Ragged
from sft_core.data.hashing import checksum
from sft_core.data.images import NO_IMAGES
from sft_core.data.ledger import Ledger
from sft_core.data.marked import TOKENS, compact, expand
from sft_core.data.rows import Int32, offsets_of
from sft_core.data.schema import examples_of, from_arrow, further_columns, to_arrow, with_examples
from sft_core.errors import SftError
from sft_core.store.manifest import TimedStage
from sft_core.store.sealed import seal, unseal
from sft_core.store.storage import Store

FILE_BYTES = 32 << 20


class StaleCacheError(SftError):
    """A cached partition is gone or damaged. A new plan will encode it again."""


class Blob(NamedTuple):
    path: str
    offset: int
    size: int
    unpacked_size: int
    checksum: str
    """Of the unpacked bytes, so that it names the content whichever release of lz4 packed it."""


class CachedBatch(NamedTuple):
    """A table of rows."""

    tokens: Blob
    optional_columns: dict[str, Blob]
    other_columns: Blob
    """The keys and the text columns."""
    rows: int
    further_columns: list[str]


class PartitionEntry(BaseModel):
    image_stamps: Blob | None = None
    """A table of the ledger's."""

    def paths(self) -> set[str]:
        return {self.image_stamps.path} if self.image_stamps else set()


class CacheEntry(PartitionEntry):
    ledger: Ledger
    """Without its losses, which can be many."""
    batches: list[CachedBatch]
    keys: Blob
    """The key columns of all batches, so that the frame stages read nothing else of them."""
    losses: list[Blob]
    """Each is of later records than the one before."""
    stages: list[TimedStage]
    image_sources: Blob | None = None
    """A table of where the bytes of each image can be read."""

    def paths(self) -> set[str]:
        blobs = [blob for b in self.batches for blob in (b.tokens, *b.optional_columns.values(), b.other_columns)]
        return super().paths() | {blob.path for blob in (*blobs, self.keys, *self.losses, self.image_sources) if blob}


class WordsEntry(PartitionEntry):
    batches: list[Blob]

    def paths(self) -> set[str]:
        return super().paths() | {blob.path for blob in self.batches}


class LastPartitions(BaseModel):
    """What the last build cached, which no manifest names if it published nothing, and the outputs of transforms."""

    keys: list[str]


LAST_PARTITIONS = "cache/last-partitions"
Model = TypeVar("Model", bound=BaseModel)


def entry_path(key: str) -> str:
    return f"cache/{key}.json"


def key_of_file(path: str) -> str:
    return path.removeprefix("cache/").partition(".")[0]


def remove_keys(store: Store, keys: Collection[str]) -> None:
    """All files under these keys. Where that fails, `sft gc` removes them."""
    with contextlib.suppress(SftError):
        store.remove([name for name in (store.list("cache") if keys else ()) if key_of_file(name) in keys])


def write_json(store: Store, path: str, value: BaseModel) -> None:
    store.write(path, seal(value.model_dump(mode="json")))


def read_json(store: Store, path: str, model: type[Model]) -> Model | None:
    """A cached JSON file. A damaged one is as good as none."""
    try:
        return model.model_validate(unseal(store.read_if_present(path) or b""))
    except ValueError:
        return None


def read_entry(store: Store, key: str, model: type[Model]) -> Model:
    entry = read_json(store, entry_path(key), model)
    if entry is None:
        raise StaleCacheError(f"{store.url(entry_path(key))} went missing during the build. Run this again.")
    return entry


class BlobWriter:
    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._pieces: list[bytes] = []
        self._files = 0

    def add_table(self, table: pa.Table, shrinks: bool = True) -> Blob:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return self.add_bytes(sink.getvalue().to_pybytes(), shrinks)

    def add_bytes(self, data: bytes, shrinks: bool = True) -> Blob:
        packed = _compress(data) if shrinks else data
        return self._append(data, packed if len(packed) < len(data) else data)

    def add_batch(self, table: pa.Table) -> CachedBatch:
        examples = examples_of(table)
        columns = compact(examples)
        tokens = self.add_tokens(columns.pop(TOKENS).values)
        optional = {
            name: self.add_table(pa.table({name: to_arrow(column, COLUMNS[name].per)}))
            for name, column in columns.items()
        }
        others = self.add_table(table.drop_columns(list(examples.columns)))
        return CachedBatch(tokens, optional, others, len(table), further_columns(table))

    def add_tokens(self, tokens: Int32) -> Blob:
        """Only the high halves of tokens shrink. Leaving the low ones alone is many times quicker, for a like size."""
        low, high = tokens.astype(np.uint16), (tokens >> 16).astype(np.int16)
        return self._append(tokens.data.cast("B"), low.tobytes(), _compress(high.data))

    def flush(self) -> None:
        self._store.write(self._path, b"".join(self._pieces))
        self._pieces, self._files = [], self._files + 1

    def _append(self, data: bytes | memoryview, *packed: bytes) -> Blob:
        if self._size > FILE_BYTES:
            self.flush()
        blob = Blob(self._path, self._size, sum(map(len, packed)), len(data), checksum(data))
        self._pieces += packed
        return blob

    @property
    def _size(self) -> int:
        return sum(map(len, self._pieces))

    @property
    def _path(self) -> str:
        return f"cache/{self._key}.{self._files}"


def read_bytes(store: Store, blob: Blob) -> memoryview:
    def unpack(packed: memoryview) -> memoryview:
        return packed if blob.size == blob.unpacked_size else _decompress(packed, blob.unpacked_size)

    return _read(store, blob, unpack)


def read_table(store: Store, blob: Blob) -> pa.Table:
    return pa.ipc.open_stream(read_bytes(store, blob)).read_all()


def read_batch(store: Store, batch: CachedBatch, rows: Int32 | None = None) -> pa.Table:
    """The table of rows, or only these of them."""
    table = read_table(store, batch.other_columns)
    columns = {TOKENS: Ragged(read_tokens(store, batch.tokens), offsets_of(table["length"].to_numpy()))}
    columns |= {name: from_arrow(read_table(store, blob)[name]) for name, blob in batch.optional_columns.items()}
    if rows is not None:
        table, columns = table.take(rows), {name: column.take(rows) for name, column in columns.items()}
    return with_examples(table, expand(columns))


def read_images(store: Store, entry: CacheEntry) -> Ragged | None:
    """Those of each row of a partition, without its tokens. None if no row has any."""
    if not any("images" in batch.optional_columns for batch in entry.batches):
        return None
    values, counts = [NO_IMAGES], []
    for batch in entry.batches:
        blob = batch.optional_columns.get("images")
        own = (
            from_arrow(read_table(store, blob)["images"]) if blob else Ragged(NO_IMAGES, np.zeros(batch.rows + 1, int))
        )
        values.append(own.values)
        counts.append(np.diff(own.offsets))
    return Ragged(np.concatenate(values), offsets_of(np.concatenate(counts)))


def read_tokens(store: Store, blob: Blob) -> Int32:
    def unpack(packed: memoryview) -> memoryview:
        half = blob.unpacked_size // 2
        tokens = np.frombuffer(_decompress(packed[half:], half), np.int16).astype(np.int32)
        tokens <<= 16
        tokens |= np.frombuffer(packed[:half], np.uint16)
        return tokens.data.cast("B")

    return np.frombuffer(_read(store, blob, unpack), np.int32)


def _read(store: Store, blob: Blob, unpack: Callable[[memoryview], memoryview]) -> memoryview:
    try:
        data = unpack(memoryview(store.read(blob.path, blob.offset, blob.offset + blob.size)))
        if checksum(data) == blob.checksum:
            return data
    except (OSError, ValueError):
        pass
    store.remove([blob.path])
    raise StaleCacheError(f"The cached file {store.url(blob.path)} was damaged, and is now removed. Run this again.")


def _compress(data: bytes | memoryview) -> bytes:
    return bytes(pa.compress(data, "lz4", asbytes=True))


def _decompress(packed: memoryview, size: int) -> memoryview:
    return memoryview(pa.decompress(packed, size, "lz4", asbytes=True))
