"""Which rows of a split make one record, for `batching: grouped`.

Neither a shard nor a manifest says so. But rows keep the input's order, so a record is a run of rows with one source,
origin and group. It belongs to the block of its first row, and may go on into later blocks and shards.

A repeated source is written in passes, each with some of the records of the one before. So two copies of a record meet
only where a pass holds nothing else, which is in the source's last run. That run is cut wherever its first row recurs.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from sft_core.data.hashing import key_of
from sft_core.data.rows import Int64, offsets_of
from sft_core.loader.cache import BlockRows, locked, using_folder
from sft_core.store import remote
from sft_core.store.manifest import Shard
from sft_core.store.row_hashes import hash_rows
from sft_core.store.sealed import seal, unseal
from sft_core.store.shards import read_column, read_examples, read_footer
from sft_core.store.storage import Store

_LAYOUT = 1
"""Part of each file's name, since releases may share a folder."""
_THREADS = 16


class Records:
    """Where each record of a split starts, in one bit a row. Blocks are numbered through all the shards."""

    def __init__(self, store: Store, shards: list[Shard], cache_dir: Path) -> None:
        with ThreadPoolExecutor(_THREADS) as threads:
            runs = list(threads.map(partial(_cached_runs, store, cache_dir), shards))
        self._sizes = [block.rows for shard in shards for block in shard.blocks]
        self._bits: list[bytes] = []
        for _, of_source in groupby(zip(shards, runs, strict=True), key=lambda pair: pair[0].source):
            own_shards, own_runs = zip(*of_source, strict=True)
            is_start = _record_starts(own_runs)
            edges = offsets_of([block.rows for shard in own_shards for block in shard.blocks])
            self._bits += [np.packbits(is_start[start:end]).tobytes() for start, end in pairwise(edges)]
        self.counts: Int64 = np.array([int.from_bytes(bits).bit_count() for bits in self._bits], np.int64)
        """[blocks]: how many records start in each."""

    def rows_of(self, block: int, index: int) -> list[BlockRows]:
        """The rows of a block's `index`th record, in each block that has some."""
        first, *later = self._starts(block)[index : index + 2].tolist()
        found = [BlockRows(block, range(first, later[0] if later else self._sizes[block]))]
        return found if later else found + self._rest(block)

    def blocks_for(self, block: int) -> list[int]:
        """The blocks that hold the records which start in this one."""
        return [block, *(rows.block for rows in self._rest(block))] if self.counts[block] else []

    def _starts(self, block: int) -> Int64:
        return np.flatnonzero(np.unpackbits(np.frombuffer(self._bits[block], np.uint8)))

    def _rest(self, block: int) -> list[BlockRows]:
        """The rows that a block's last record has in later ones."""
        rest = []
        for later in range(block + 1, len(self._sizes)):
            starts = self._starts(later)
            if end := starts[0] if len(starts) else self._sizes[later]:
                rest.append(BlockRows(later, range(end)))
            if len(starts):
                break
        return rest


class _Runs(BaseModel):
    """A shard's runs of rows with one origin and group."""

    rows: int
    starts: str
    """A bit for each row, in hex."""
    first: str
    last: str
    """With `first`, the origin and group of a run."""
    last_hashes: list[int]
    """Of each row of the last run."""


def _record_starts(shards: tuple[_Runs, ...]) -> NDArray[np.bool_]:
    """[rows], of all the shards of one source."""
    parts = [np.unpackbits(np.frombuffer(bytes.fromhex(runs.starts), np.uint8), count=runs.rows) for runs in shards]
    for part, (before, runs) in zip(parts[1:], pairwise(shards), strict=True):
        part[0] = runs.first != before.last
    is_start = np.concatenate(parts).view(np.bool_)
    last_run = int(is_start[::-1].argmax()) + 1
    hashes = np.array([value for runs in shards for value in runs.last_hashes][-last_run:], np.uint64)
    is_start[-last_run:] = hashes == hashes[0]
    return is_start


def _cached_runs(store: Store, folder: Path, shard: Shard) -> _Runs:
    """Read once a node. No checksum covers a single column, so a shard that was repaired since is read again."""
    url, stamp = store.url(shard.path), None
    with contextlib.suppress(FileNotFoundError):  # Reading it says what is missing.
        stamp = remote.current_stamp(url)
    key = key_of(url, stamp, _LAYOUT)
    path = folder / f"{key}.runs"
    with using_folder(folder), locked(folder, key[:2]):
        with contextlib.suppress(FileNotFoundError, ValueError):
            return _Runs.model_validate(unseal(path.read_bytes()))
        runs = _read_runs(store, shard)
        path.write_bytes(seal(runs.model_dump()))
    return runs


def _read_runs(store: Store, shard: Shard) -> _Runs:
    keys = pc.binary_join_element_wise(read_column(store, shard, "origin"), read_column(store, shard, "group"), " ")
    is_start = np.append(True, pc.not_equal(keys[1:], keys[:-1]).to_numpy()).astype(bool)
    last_start = int(np.flatnonzero(is_start)[-1])
    edges, footer = offsets_of([block.rows for block in shard.blocks]), read_footer(store, shard)
    first_block = int(np.searchsorted(edges, last_start, "right")) - 1
    hashes = [hash_rows(read_examples(store, shard, footer, index)) for index in range(first_block, len(shard.blocks))]
    return _Runs(
        rows=len(keys),
        starts=np.packbits(is_start).tobytes().hex(),
        first=keys[0].as_py(),
        last=keys[-1].as_py(),
        last_hashes=np.concatenate(hashes)[last_start - edges[first_block] :].tolist(),
    )
