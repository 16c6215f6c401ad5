"""What the cache keeps of a partition's images: where their bytes are, and whether their files have changed.

An image that has a file is not copied. One that came as bytes waits in the cache until its archive is written.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from sft_core.data.hashing import key_of
from sft_core.data.ledger import Ledger
from sft_core.data.records import Record
from sft_core.stages.base import RecordStage
from sft_core.stages.images import Images
from sft_core.stages.ingest.files.inputs import InputFile
from sft_core.store import remote
from sft_core.store.archives import hash_image
from sft_core.store.cache import Blob, BlobWriter, PartitionEntry, StaleCacheError, read_table
from sft_core.store.storage import Store


class ImageSource(NamedTuple):
    hash: str
    url: str
    offset: int
    size: int
    is_waiting: bool
    """Whether it lies in the cache."""

    def read(self, access: remote.Access) -> bytes | None:
        """None if it is no longer there as it was. `access` is that of the input."""
        try:
            data = remote.read(
                self.url, self.offset, self.offset + self.size, remote.OWN if self.is_waiting else access
            )
        except FileNotFoundError:
            return None
        return data if hash_image(data) == self.hash else None


def waiting_key(partition_key: str) -> str:
    return key_of(partition_key, "images")


class SourceWriter:
    def __init__(self, store: Store, key: str) -> None:
        self._store, self._waiting = store, BlobWriter(store, waiting_key(key))
        self._sources: dict[str, ImageSource] = {}

    def add(self, records: list[Record]) -> None:
        for image in (image for record in records for image in record.images):
            if image.hash in self._sources:
                continue
            if isinstance(image.source, str):
                self._sources[image.hash] = ImageSource(image.hash, image.source, 0, image.size, False)
            else:
                blob = self._waiting.add_bytes(image.source, shrinks=False)
                url = self._store.url(blob.path)
                self._sources[image.hash] = ImageSource(image.hash, url, blob.offset, blob.size, True)

    def finish(self, writer: BlobWriter) -> Blob | None:
        if any(source.is_waiting for source in self._sources.values()):
            self._waiting.flush()
        sources = [source._asdict() for source in self._sources.values()]
        return writer.add_table(pa.Table.from_pylist(sources)) if sources else None


def read_sources(store: Store, blob: Blob | None) -> dict[str, ImageSource]:
    """By their hashes."""
    return {row["hash"]: ImageSource(**row) for row in read_table(store, blob).to_pylist()} if blob else {}


def write_stamps(writer: BlobWriter, ledger: Ledger) -> Blob | None:
    stamps = sorted(ledger.image_stamps.items())
    return writer.add_table(pa.table(list(zip(*stamps, strict=True)), ["path", "stamp"])) if stamps else None


def has_same_images(store: Store, entry: PartitionEntry, stages: Sequence[RecordStage], file: InputFile) -> bool:
    """Whether each path in a cached partition still leads to what it did."""
    if entry.image_stamps is None:
        return True
    folders = next(stage for stage in stages if isinstance(stage, Images)).image_root.for_file(file.url, file.access)
    try:
        stamps = read_table(store, entry.image_stamps).to_pylist()
    except StaleCacheError:
        return False
    return all(str(folders.find(row["path"])) == row["stamp"] for row in stamps)
