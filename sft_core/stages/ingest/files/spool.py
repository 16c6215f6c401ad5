"""A large file that can only be read in order is read once, into a spool, whose parts are encoded side by side.

Each piece of the file gets a part. Which items that has follows from the file's content alone, since it is cached.
"""

import copyreg
import io
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from sft_core.errors import RecordError
from sft_core.stages.ingest.files.inputs import Piece, SpooledPiece, SpoolPlace
from sft_core.stages.ingest.values import Item, Number, Outputs, Translation
from sft_core.store import remote
from sft_core.store.cache import Blob, BlobWriter, entry_path, read_bytes, read_entry, read_json, write_json
from sft_core.store.storage import Store

_BATCH_SIZE, _BATCH_ITEMS = 512 << 10, 4096


def write_batches(
    place: SpoolPlace, file_size: int, items: Iterable[Item], bytes_per_character: float
) -> Iterator[tuple[int, list[Blob]]]:
    """Gives each piece's start and batches, once reading is past it. With 0 bytes a character, that is at the end."""
    writer, shrinks = BlobWriter(Store(place.out), place.key), not remote.is_local(place.out)
    starts, blobs, position = deque(range(0, file_size, place.piece_bytes)), [], 0.0
    for batch, size in _batched(items):
        blobs.append(writer.add_bytes(dumps(batch, canonical=False), shrinks))
        position += size * bytes_per_character
        if len(starts) > 1 and position >= starts[1]:
            writer.flush()
            yield starts.popleft(), blobs
            blobs = []
    writer.flush()
    for number, start in enumerate(starts):
        yield start, blobs[len(blobs) * number // len(starts) : len(blobs) * (number + 1) // len(starts)]


def _batched(items: Iterable[Item]) -> Iterator[tuple[list[Item], int]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += item[2]
        if size >= _BATCH_SIZE or len(batch) == _BATCH_ITEMS:
            yield batch, size
            batch, size = [], 0
    yield batch, size


def write_part(place: SpoolPlace, start: int, part: SpooledPiece) -> None:
    write_json(Store(place.out), entry_path(f"{place.key}.{start}"), part)


def write_no_parts(place: SpoolPlace) -> None:
    write_json(Store(place.out), entry_path(place.key), SpooledPiece())


def written_part(place: SpoolPlace, start: int) -> SpooledPiece | None:
    return read_json(Store(place.out), entry_path(f"{place.key}.{start}"), SpooledPiece)


def part_of(piece: Piece) -> SpooledPiece:
    if piece.transformed:
        return piece.transformed.part
    if piece.spool is None:
        return SpooledPiece()
    return written_part(piece.spool, piece.start) or read_entry(Store(piece.spool.out), piece.spool.key, SpooledPiece)


def read_batches(out: str, batches: list[Blob]) -> Iterator[Item]:
    for blob in batches:
        yield from loads(read_bytes(Store(out), blob))


def dumps(value: Any, canonical: bool = True) -> bytes:
    """If `canonical`, equal values give equal bytes, whichever of their parts are one object."""
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = canonical
    # Dask can have exceptions pickled with their tracebacks, by a function that `loads` refuses.
    pickler.dispatch_table = copyreg.dispatch_table | {RecordError: RecordError.__reduce__}
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes | memoryview) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    """Makes only what a reader yields, so that whoever can write to the cache cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        return {kind.__name__: kind for kind in (Number, Outputs, RecordError, Translation)}[name]
