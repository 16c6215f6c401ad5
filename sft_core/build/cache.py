"""The build cache: encoded partitions under `cache/`. It may be deleted at any time between builds.

A partition is blobs in `<key>.<n>` files, then a receipt in `<key>.json`. The receipt comes last, so a partition
either has one or was never finished.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import tenacity
from pydantic import BaseModel, ValidationError

from sft_core.build.stages import TimedStage
from sft_core.errors import SftError
from sft_core.hashing import checksum
from sft_core.rows import Int32
from sft_core.store.storage import Store

FILE_BYTES = 32 << 20
INDEX = np.dtype(
    [
        ("high", "<u8"),  # With `low`, the hash of the record's content.
        ("low", "<u8"),
        ("group", "<u8"),
        ("line", "<i8"),
        ("blob", "<u4"),  # With `start`, where the row's tokens are.
        ("start", "<u4"),
        ("length", "<i4"),
        ("trained", "<i4"),
    ]
)
"""All that the driver knows of a row."""


class StaleCacheError(SftError):
    """A cached partition is gone or damaged. A new plan will encode it again."""


replanning = tenacity.retry(
    retry=tenacity.retry_if_exception_type(StaleCacheError), stop=tenacity.stop_after_attempt(5), reraise=True
)


class Blob(NamedTuple):
    path: str
    offset: int
    size: int
    unpacked_size: int
    checksum: str
    """Of the unpacked bytes, so that it names the content whichever release of lz4 packed it."""


class Receipt(BaseModel):
    read: int
    lines: int
    seams: int
    tokens: list[Blob]
    index: Blob
    losses: Blob
    schemas: dict[str, int]
    warnings: list[str]
    stages: list[TimedStage]

    def paths(self) -> set[str]:
        return {blob.path for blob in (*self.tokens, self.index, self.losses)}


Model = TypeVar("Model", bound=BaseModel)


def receipt_path(key: str) -> str:
    return f"cache/{key}.json"


def read_note(store: Store, path: str, model: type[Model]) -> Model | None:
    """A cached JSON file. A damaged one is as good as none."""
    try:
        return model.model_validate_json(store.read_if_present(path) or b"")
    except ValidationError:
        return None


class BlobWriter:
    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._pieces: list[bytes] = []
        self._files = 0

    def add(self, data: bytes) -> Blob:
        return self._append(data, _compress(data))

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


def read_blob(store: Store, blob: Blob) -> memoryview:
    return _read(store, blob, lambda packed: _decompress(packed, blob.unpacked_size))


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
