"""Shards: plain Parquet files whose row groups can be fetched and checked one at a time."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from sft_core.data.examples import Examples
from sft_core.data.hashing import checksum, sha256
from sft_core.data.packing import pack
from sft_core.data.rows import Int32, offsets_of
from sft_core.data.schema import example_columns, examples_of, shard_table
from sft_core.errors import DamagedError
from sft_core.store.manifest import Block, Shard, Span
from sft_core.store.remote import RangeFile
from sft_core.store.storage import Store

BLOCK_TOKENS = 256 * 1024
PARQUET_OPTIONS = {
    "compression": "zstd",
    "use_dictionary": ["source"],
    "write_statistics": ["length", "source"],
    # Pages that fit the CPU's cache are written and read faster, for 2% more bytes.
    "data_page_size": 128 << 10,
    "write_batch_size": 16 << 10,
}


class ShardNote(BaseModel):
    """In the cache, under the key of its rows."""

    shard: Shard
    fingerprint: str


def block_tokens(max_length: int) -> int:
    """A block holds at least 128 full sequences, so that packing inside it wastes under 1%."""
    return min(max(BLOCK_TOKENS, 128 * max_length), 2**28)


def serialize(
    tables: Iterable[pa.Table], lengths: Int32, *, key: str, split: str, source: str, max_length: int
) -> tuple[Shard, bytes]:
    """A shard's entry in the manifest, and its bytes. `tables` are its rows, of which one block is held at a time."""
    edges = offsets_of(lengths)
    marks = np.linspace(0, edges[-1], max(1, round(int(edges[-1]) / block_tokens(max_length))) + 1)
    block_rows = np.diff(np.unique(np.searchsorted(edges, marks))).tolist()
    groups = (shard_table(table, source) for table in _regroup(tables, block_rows))
    first, sink, extents = next(groups), io.BytesIO(), []
    # The key keeps the copies of a repeated source apart: readers such as `datasets` may read a path only once.
    with pq.ParquetWriter(sink, first.schema.with_metadata({"sft_core.key": key}), **PARQUET_OPTIONS) as writer:
        for group in chain([first], groups):
            start = sink.tell()
            writer.write_table(group, row_group_size=len(group))
            extents.append((start, sink.tell()))
    data = sink.getvalue()
    view = memoryview(data)
    blocks = [
        Block(
            offset=start,
            size=end - start,
            checksum=checksum(view[start:end]),
            rows=len(sizes),
            tokens=int(sizes.sum()),
            packs=len(pack(sizes, max_length)),
        )
        for (start, end), sizes in zip(extents, np.split(lengths, np.cumsum(block_rows)[:-1]), strict=True)
    ]
    end = extents[-1][1]
    footer = Span(offset=end, size=len(data) - end, checksum=checksum(view[end:]))
    digest = sha256(data)
    path = f"shards/{digest[:32]}.parquet"
    return Shard(
        path=path, size=len(data), sha256=digest, split=split, source=source, footer=footer, blocks=blocks
    ), data


def _regroup(tables: Iterable[pa.Table], sizes: Iterable[int]) -> Iterator[pa.Table]:
    """The same rows, cut to other sizes."""
    remaining = iter(tables)
    rest = next(remaining)
    for wanted in sizes:
        pieces = []
        while wanted > len(rest):
            pieces.append(rest)
            wanted, rest = wanted - len(rest), next(remaining)
        yield pa.concat_tables([*pieces, rest[:wanted]])
        rest = rest[wanted:]


def read_footer(store: Store, shard: Shard) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(b"PAR1" + _read_span(store, shard, shard.footer)))


def read_block(store: Store, shard: Shard, footer: pq.FileMetaData, index: int, columns: Sequence[str]) -> pa.Table:
    block = shard.blocks[index]
    file = _Fragment(_read_span(store, shard, block), block.offset, shard.size)
    return pq.ParquetFile(file, metadata=footer, pre_buffer=False).read_row_group(index, columns, use_threads=False)


def read_examples(store: Store, shard: Shard, footer: pq.FileMetaData, index: int) -> Examples:
    """A block's rows, with each declared column that the shard has."""
    return examples_of(read_block(store, shard, footer, index, example_columns(footer.schema.to_arrow_schema())))


def read_blocks(store: Store, shard: Shard) -> Iterator[tuple[Block, pa.Table]]:
    """Each with all its columns."""
    footer = read_footer(store, shard)
    names = footer.schema.to_arrow_schema().names
    return ((block, read_block(store, shard, footer, index, names)) for index, block in enumerate(shard.blocks))


def read_column(store: Store, shard: Shard, name: str) -> pa.ChunkedArray:
    """One small column of a whole shard, without its tokens."""
    file = RangeFile(store.url(shard.path), shard.size)
    reader = pq.ParquetFile(file, metadata=read_footer(store, shard), pre_buffer=False)
    try:
        return reader.read([name], use_threads=False)[name]
    except (OSError, pa.ArrowInvalid):
        raise _damaged(store, shard, "is damaged") from None


def _read_span(store: Store, shard: Shard, span: Span) -> bytes:
    try:
        data = store.read(shard.path, span.offset, span.offset + span.size)
    except FileNotFoundError:
        raise _damaged(store, shard, "is missing") from None
    if checksum(data) != span.checksum:
        raise _damaged(store, shard, f"is damaged at bytes {span.offset} to {span.offset + span.size}")
    return data


def _damaged(store: Store, shard: Shard, problem: str) -> DamagedError:
    return DamagedError(f"The shard {store.url(shard.path)} {problem}. Run `sft prepare` again to repair it.")


class _Fragment(io.BytesIO):
    """One row group, at its place in a file of which the rest was never fetched."""

    def __init__(self, data: bytes, offset: int, file_size: int) -> None:
        super().__init__(data)
        self._offset, self._file_size = offset, file_size

    def seek(self, position: int, whence: int = io.SEEK_SET, /) -> int:
        position += (0, self.tell(), self._file_size)[whence]
        return super().seek(max(0, position - self._offset)) + self._offset

    def tell(self) -> int:
        return super().tell() + self._offset
