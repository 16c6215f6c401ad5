"""A node-local, size-capped cache of decoded blocks, shared by all ranks and workers on a machine.

A block is downloaded and decoded once a node. Rows are then read from its file, so a process holds only their lengths
and hashes, however large the shuffle window is. A file is a checksum, a line of JSON that describes its columns, the
size in bytes of each cell, and the cells. A cell is what one column has for one row, and they lie column by column.
"""

import contextlib
import os
import resource
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import orjson
import pyarrow.parquet as pq
from filelock import FileLock
from xxhash import xxh3_64_intdigest

from sft_core.data.examples import Examples, Ragged
from sft_core.data.hashing import checksum, key_of
from sft_core.data.marked import TOKENS, compact, expand
from sft_core.data.packing import pack
from sft_core.data.rows import Int32, Int64, offsets_of
from sft_core.errors import SftError
from sft_core.loader.order import LANES, WINDOW_BLOCKS
from sft_core.store.manifest import Block, Shard
from sft_core.store.shards import read_block, read_examples, read_footer
from sft_core.store.storage import Store

_LAYOUT = 2
"""Part of each file's name, since releases may share a folder."""
_CHECKSUM_BYTES = 16
_BLOCKS_IN_USE = 4 * LANES * WINDOW_BLOCKS
"""A window of at most 1.5 times the usual size in each lane, the next one too, and room to evict."""
_THREADS = 4
Place = Sequence[int]
"""A block, and a row in it."""


class BlockRows(NamedTuple):
    """Some rows of one block."""

    block: int
    rows: Sequence[int]


class ExtraColumns(Protocol):
    """Columns that no shard has, such as a model's scores. They are joined to a block once, and cached with it."""

    def key(self, block: Block) -> str:
        """It changes whenever their values do."""

    def add_to(self, examples: Examples, block: Block) -> Examples: ...


def default_folder() -> Path:
    return Path(os.environ.get("SFT_CACHE_DIR") or Path(tempfile.gettempdir()) / f"sft-core-{os.getuid()}")


def locked(folder: Path, name: str) -> FileLock:
    """A lock among all processes that share the cache's folder."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(folder / f"{name}.lock", mode=0o600, poll_interval=0.002)


@contextlib.contextmanager
def using_folder(folder: Path) -> Iterator[None]:
    """Explains a failure of the disk that holds the cache."""
    try:
        yield
    except OSError as error:
        raise SftError(
            f"Cannot use the loader's cache in {folder}: {error.strerror or error}. "
            "Free some space, or set SFT_CACHE_DIR to another folder on a local disk."
        ) from None


def _file_size(block: Block) -> int:
    """Roughly, and without optional columns."""
    return 4 * (block.rows + block.tokens)


def _serialize(examples: Examples) -> bytes:
    """A block's file, after its checksum."""
    columns = compact(examples)
    header = [(name, values.dtype.str, values.shape[1:]) for name, (values, _) in columns.items()]
    sizes = np.concatenate([np.diff(offsets) * values[:1].nbytes for values, offsets in columns.values()])
    return b"".join([orjson.dumps(header), b"\n", sizes.data, *(values.data for values, _ in columns.values())])


class _Entry:
    def __init__(self, path: str, data: bytes, rows: int, capacity: int) -> None:
        self._path, self._rows, self._capacity = path, rows, capacity
        self._descriptor: int | None = None
        start = data.index(b"\n", _CHECKSUM_BYTES) + 1
        header = orjson.loads(data[_CHECKSUM_BYTES:start])
        self.value_types = {name: np.dtype((dtype, tuple(shape))) for name, dtype, shape in header}
        sizes = np.frombuffer(data, np.int64, len(header) * rows, start)  # [cells]
        counts = dict(zip(self.value_types, sizes.reshape(-1, rows) // 4, strict=True))
        self.lengths: Int32 = np.maximum(counts[TOKENS], counts.get("rejected_input_ids", 0)).astype(np.int32)
        """Of a pair, that of its longer side."""
        positions, view = start + sizes.nbytes + offsets_of(sizes), memoryview(data)
        hashes = np.array([xxh3_64_intdigest(view[a:b]) for a, b in pairwise(positions.tolist())], np.uint64)
        self._positions, self._hashes = positions.data, hashes.data  # A memoryview is quicker to index.

    def read(self, column: int, row: int) -> bytes | None:
        """A cell. None if the file has been evicted or damaged since it was checked."""
        if self._descriptor is None:
            try:
                self._descriptor = os.open(self._path, os.O_RDONLY)
            except FileNotFoundError:
                return None
        cell, positions = column * self._rows + row, self._positions
        start = positions[cell]
        data = os.pread(self._descriptor, positions[cell + 1] - start, start)
        return data if xxh3_64_intdigest(data) == self._hashes[cell] else None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    __del__ = close

    @cached_property
    def packs(self) -> list[list[int]]:
        return pack(self.lengths, self._capacity)


class BlockCache:
    """Belongs to one process. Close it before a fork."""

    def __init__(
        self,
        store: Store,
        shards: Sequence[Shard],
        capacity: int,
        folder: Path,
        limit: int | None,
        extra: ExtraColumns | None = None,
    ) -> None:
        self._extra = extra
        self._store, self._shards, self._capacity, self._folder = store, shards, capacity, folder
        self._blocks = [(number, index) for number, shard in enumerate(shards) for index in range(len(shard.blocks))]
        sizes = sorted(_file_size(block) for shard in shards for block in shard.blocks)
        enough = sum(sizes[-_BLOCKS_IN_USE:])
        self._limit, self._limit_grows = limit or max(2 << 30, enough), not limit
        self._footers = lru_cache(_BLOCKS_IN_USE)(lambda number: read_footer(store, shards[number]))
        self._footer_locks = [threading.Lock() for _ in shards]
        self._entries: dict[int, _Entry] = {}
        # A file that is evicted while it is open keeps its space, which would break a tight limit.
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 if self._limit >= enough else 0
        self._now, self._later = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(1)

    def close(self) -> None:
        for threads in (self._now, self._later):
            threads.shutdown(cancel_futures=True)
        self._entries.clear()

    def prefetch(self, blocks: Iterable[int]) -> None:
        """Errors wait until the block is needed, and are met again then."""
        for block in blocks:
            self._later.submit(self._ensure, block)

    def lengths(self, items: Int64) -> Int64:
        self._open(items[:, 0].tolist())
        return np.array([self._entries[block].lengths[row] for block, row in items.tolist()], np.int64)

    def packs(self, items: Int64) -> list[BlockRows]:
        """The rows of each of these packed sequences."""
        self._open(items[:, 0].tolist())
        return [BlockRows(block, self._entries[block].packs[index]) for block, index in items.tolist()]

    def read(self, places: Sequence[Place]) -> Examples:
        """With no rows, the result still has the dataset's columns."""
        self._open([block for block, _ in places])
        entries = self._entries
        entry = next(iter(entries.values()), None) or self._load(0)
        columns, stays_open = {}, len(entries) <= self._most_open
        for column, (name, value_type) in enumerate(entry.value_types.items()):
            cells = []
            for block, row in places:
                while (cell := entries[block].read(column, row)) is None:
                    entries[block] = self._load(block)
                if not stays_open:
                    entries[block].close()
                cells.append(cell)
            offsets = np.array([0, *accumulate(map(len, cells))], np.int64) // value_type.itemsize
            columns[name] = Ragged(np.frombuffer(bytearray().join(cells), value_type), offsets)
        return expand(columns)

    def origins(self, places: Sequence[Place]) -> list[str]:
        blocks = {block for block, _ in places}
        columns = {block: read_block(*self._place(block), ["origin"])["origin"] for block in blocks}
        return [columns[block][row].as_py() for block, row in places]

    def _place(self, block: int) -> tuple[Store, Shard, pq.FileMetaData, int]:
        number, index = self._blocks[block]
        with self._footer_locks[number]:
            return self._store, self._shards[number], self._footers(number), index

    def _open(self, needed: Iterable[int]) -> None:
        blocks = set(needed)
        if not blocks <= self._entries.keys():
            missing = sorted(blocks - self._entries.keys())
            old = [block for block in self._entries if block not in blocks]
            for block in old[: max(0, len(self._entries) + len(missing) - _BLOCKS_IN_USE // 2)]:
                del self._entries[block]
            self._entries.update(zip(missing, self._now.map(self._load, missing), strict=True))

    def _load(self, block: int) -> _Entry:
        """Check the file once a process: it may be left from a run that lost power."""
        while True:
            path, rows = self._ensure(block)
            with contextlib.suppress(FileNotFoundError):
                data = path.read_bytes()
                if checksum(memoryview(data)[_CHECKSUM_BYTES:]).encode() == data[:_CHECKSUM_BYTES]:
                    os.utime(path)
                    return _Entry(str(path), data, rows, self._capacity)
                path.unlink()

    def _ensure(self, block: int) -> tuple[Path, int]:
        number, index = self._blocks[block]
        shard = self._shards[number]
        key = key_of(self._store.url(shard.path), index, _LAYOUT, self._extra and self._extra.key(shard.blocks[index]))
        path = self._folder / f"{key}.block"
        with using_folder(self._folder):
            if not path.exists():
                with locked(self._folder, key[:2]):
                    if not path.exists():
                        self._fetch(block, path)
        return path, shard.blocks[index].rows

    def _fetch(self, block: int, path: Path) -> None:
        _, shard, _, index = place = self._place(block)
        examples = read_examples(*place)
        data = _serialize(self._extra.add_to(examples, shard.blocks[index]) if self._extra else examples)
        temporary = path.with_name(f"{path.name[:2]}.tmp")  # The lock on these two characters guards it.
        with temporary.open("wb") as file:
            file.write(checksum(data).encode())
            file.write(data)
        with locked(self._folder, "usage"):
            if self._limit_grows:  # The manifest does not tell the size of optional columns.
                self._limit = max(self._limit, min(len(self._blocks), _BLOCKS_IN_USE) * len(data))
            self._evict_for(_CHECKSUM_BYTES + len(data))
            temporary.replace(path)

    def _evict_for(self, size: int) -> None:
        """A running total spares a scan of the folder for each block. It can only err on the high side."""
        usage = self._folder / "usage"
        total = usage.read_bytes() if usage.exists() else b""
        used = int.from_bytes(total) if total else self._limit  # With no total, the scan finds it.
        if used + size > self._limit:
            files = []
            for path in self._folder.glob("*.block"):
                with contextlib.suppress(FileNotFoundError):
                    files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
            used = sum(file_size for _, file_size, _ in files)
            for _, file_size, path in sorted(files):
                if used + size > 0.85 * self._limit:
                    path.unlink(missing_ok=True)
                    used -= file_size
        usage.write_bytes((used + size).to_bytes(8))
