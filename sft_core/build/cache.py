"""The build cache: encoded partitions under `cache/`. It may be deleted at any time between builds.

A partition is blobs in `<key>.<n>` files, then a receipt in `<key>.json`. The receipt comes last, so a partition
either has one or was never finished.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import tenacity
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from sft_core.build.stages import TimedStage
from sft_core.errors import SftError
from sft_core.hashing import checksum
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
        self._buffer, self._files = bytearray(), 0

    def add(self, data: bytes) -> Blob:
        if len(self._buffer) > FILE_BYTES:
            self.flush()
        packed = pa.compress(data, "lz4", asbytes=True)
        blob = Blob(self._path, len(self._buffer), len(packed), len(data), checksum(data))
        self._buffer += packed
        return blob

    def flush(self) -> None:
        self._store.write(self._path, bytes(self._buffer))
        self._buffer, self._files = bytearray(), self._files + 1

    @property
    def _path(self) -> str:
        return f"cache/{self._key}.{self._files}"


def read_blob(store: Store, blob: Blob) -> bytes:
    try:
        packed = store.read(blob.path, blob.offset, blob.offset + blob.size)
        data: bytes = pa.decompress(packed, blob.unpacked_size, "lz4", asbytes=True)
        if checksum(data) == blob.checksum:
            return data
    except OSError:
        pass
    store.remove([blob.path])
    raise StaleCacheError(f"The cached file {store.url(blob.path)} was damaged, and is now removed. Run this again.")


def read_array(store: Store, blob: Blob, dtype: Any) -> NDArray[Any]:
    return np.frombuffer(read_blob(store, blob), dtype)
