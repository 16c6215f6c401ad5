"""Streams Parquet and Arrow. Columns that nothing uses, and that could be no evidence, are not read."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sft_core.errors import RecordError
from sft_core.stages.ingest.formats.row_sizes import longest_entry, row_sizes
from sft_core.stages.ingest.schemas.mapper import Mapper
from sft_core.stages.ingest.schemas.unused import may_be_content
from sft_core.stages.ingest.schemas.unused_content import is_named_as_content, may_hold_evidence
from sft_core.stages.ingest.values import MAX_RECORD_BYTES, Item, Unread, as_parsed, parse_exactly, too_large

_BATCH_ROWS = 256
_SAMPLE_BYTES = 16 << 20
"""An unused column gives its example from a row group in which it is smaller than this."""
_LARGE_CHUNK_BYTES = 8 << 20
_MOST_EVIDENCE_BYTES = 64 << 10
_LARGE_MEAN_BYTES = 32 << 10
_KIND_OF_COLUMN = {"text": "text", "input_ids": "tokens"}
_NOT_READ = "(not read:"
Convert = Callable[[Any], Any]


def read_parquet(file: IO[bytes], start: int, end: float, mapper: Mapper) -> Iterator[Item]:
    """The row groups that begin between two byte offsets."""
    open_file = partial(pq.ParquetFile, file, buffer_size=1 << 20, pre_buffer=False)
    parquet, rows_before, columns = open_file(), 0, None
    open_again = partial(open_file, metadata=parquet.metadata)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        if group.num_rows and start <= group.column(0).data_page_offset < end:
            if columns is None:
                columns = _Columns(parquet.schema_arrow, mapper, _large_columns(parquet))
                columns.sample(partial(_first_values, parquet, index))
            packed = [path for path in _large_chunks(group, columns.used) if _has_long_entry(open_again, index, path)]
            reader = open_again(read_dictionary=packed) if packed else parquet
            batches = reader.iter_batches(_batch_rows(group, columns.used), [index], columns.used, use_threads=False)
            yield from columns.items(batches, rows_before)
        rows_before += group.num_rows


def read_arrow(file: IO[bytes], mapper: Mapper) -> Iterator[Item]:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
    columns, rows_before = _Columns(reader.schema, mapper), 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        if not rows_before and batch.num_rows:
            columns.sample(batch.slice(0, _BATCH_ROWS).column)
        yield from columns.items([batch.select(columns.used)], rows_before)
        rows_before += batch.num_rows


def _batch_rows(group: pq.RowGroupMetaData, names: list[str]) -> int:
    """Fewer of large rows, such as those with photos."""
    prefixes, chunks = tuple(f"{name}." for name in names), map(group.column, range(group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
    return int(np.clip(_SAMPLE_BYTES * group.num_rows // max(size, 1), 1, _BATCH_ROWS))


def _large_columns(parquet: pq.ParquetFile) -> set[str]:
    """Those that would cost much to fetch, and whose values are mostly too long to be evidence."""
    sizes = Counter[str]()
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            sizes[chunk.path_in_schema] += chunk.total_uncompressed_size
    most = max(_SAMPLE_BYTES, _LARGE_MEAN_BYTES * parquet.metadata.num_rows)
    large = [f"{path}." for path, size in sizes.items() if size > most]
    return {name for name in parquet.schema_arrow.names for path in large if path.startswith(f"{name}.")}


def _large_chunks(group: pq.RowGroupMetaData, names: list[str]) -> Iterator[str]:
    """The paths of the texts in these columns that have a dictionary, and room for a huge value."""
    prefixes = tuple(f"{name}." for name in names)
    for chunk in map(group.column, range(group.num_columns)):
        is_text = chunk.physical_type == "BYTE_ARRAY" and f"{chunk.path_in_schema}.".startswith(prefixes)
        if is_text and chunk.has_dictionary_page and chunk.total_uncompressed_size > _LARGE_CHUNK_BYTES:
            yield chunk.path_in_schema


def _has_long_entry(open_again: Callable[..., pq.ParquetFile], index: int, path: str) -> bool:
    """Whether a batch that repeats one value of the dictionary could fill the memory. One row brings all of it."""
    batch = next(open_again(read_dictionary=[path]).iter_batches(1, [index], [path], use_threads=False))
    return longest_entry(batch.to_struct_array()) * _BATCH_ROWS > MAX_RECORD_BYTES


def _first_values(parquet: pq.ParquetFile, index: int, name: str) -> pa.Array:
    group = parquet.metadata.row_group(index)
    chunks = [group.column(number) for number in range(group.num_columns)]
    size = sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{name}."))
    if size > _SAMPLE_BYTES:
        return pa.array([f"{_NOT_READ} {size / 1e6:,.0f} MB in {group.num_rows:,} rows)"])
    # A dictionary can make a small column of huge values, so few are unpacked.
    return next(parquet.iter_batches(16, [index], [name], use_threads=False)).column(0)


class _Columns:
    """Which columns are read follows from their names, types and sizes, and never from the rows that come first."""

    def __init__(self, schema: pa.Schema, mapper: Mapper, large: Collection[str] = ()) -> None:
        self._names, features = schema.names, _features(schema)
        self._converters = {field.name: _converter(field.type, features.get(field.name)) for field in schema}
        is_known = mapper.recognises(schema.names)  # If not, the records may lie inside any column.
        unused = [name for name in schema.names if is_known and not mapper.may_use(name, schema.names)]
        kinds = ["chat", *(kind for name, kind in _KIND_OF_COLUMN.items() if name in map(str.lower, schema.names))]
        evidence = [
            field.name
            for field in schema
            if field.name in unused
            and _may_hold_evidence(field, features.get(field.name), kinds)
            and not mapper.unused.is_ignored(field.name)
        ]
        named = {name for name in evidence for kind in kinds if is_named_as_content(name, kind)}
        self._whole = [name for name in schema.names if name not in unused or name in named]
        self._if_small = [name for name in evidence if name not in named and name not in large]
        """Large values of these are taken for data of another kind, and are not unpacked."""
        self.used = self._whole + self._if_small
        self._unread: dict[str, Unread] = {}

    def sample(self, first_values: Callable[[str], pa.Array]) -> None:
        """Finds an example to show of each column whose values may stay unread."""
        for name in self._names:
            if name not in self._whole:
                column = first_values(name)
                sizes = row_sizes([column], len(column))
                if len(column) and sizes[0] > _SAMPLE_BYTES:
                    self._unread[name] = Unread(f"{_NOT_READ} {sizes[0] / 1e6:,.0f} MB in one row)")
                    continue
                values = self._values(name, column[: int((sizes.cumsum() <= _SAMPLE_BYTES).sum())])
                self._unread[name] = Unread(max(values, key=lambda v: (may_be_content(v), v is not None), default=None))

    def items(self, batches: Iterable[pa.RecordBatch], number: int) -> Iterator[Item]:
        blank = dict.fromkeys(self._names) | self._unread
        for batch in batches:
            sizes = row_sizes([batch.column(name) for name in self._whole], batch.num_rows)
            is_small = {}
            for name in self._if_small:
                own = row_sizes([batch.column(name)], batch.num_rows)
                is_small[name] = own <= _MOST_EVIDENCE_BYTES
                sizes += own * is_small[name]
            totals = sizes.tolist()
            for first, end in _slices(totals):
                if totals[first] > MAX_RECORD_BYTES:
                    yield number + first + 1, too_large(), 0
                    continue
                cells = [self._values(name, batch.column(name)[first:end]) for name in self._whole]
                cells += [self._small_values(n, batch.column(n)[first:end], is_small[n][first:end]) for n in is_small]
                for place, row in enumerate(zip(*cells, strict=True), first):
                    yield number + place + 1, blank | dict(zip(self.used, row, strict=True)), totals[place]
            number += batch.num_rows

    def _small_values(self, name: str, column: pa.Array, is_small: NDArray[np.bool_]) -> list[Any]:
        if is_small.all():
            return self._values(name, column)
        unread = self._unread[name]
        return [self._values(name, column[n : n + 1])[0] if small else unread for n, small in enumerate(is_small)]

    def _values(self, name: str, column: pa.Array) -> list[Any]:
        try:
            if "[ns" in str(column.type):  # Or the values would depend on whether pandas is there.
                column = column.cast(_with_times(column.type, _in_microseconds))
            values = column.to_pylist(maps_as_pydicts="lossy")
        except (OverflowError, ValueError):  # Python has no year past 9999, and no nanoseconds.
            values = column.cast(_with_times(column.type, lambda _: pa.string())).to_pylist(maps_as_pydicts="lossy")
        convert = self._converters[name]
        return [None if value is None else convert(value) for value in values]


def _may_hold_evidence(field: pa.Field, feature: Any, kinds: list[str]) -> bool:
    """Bytes are none, and nor are embeddings."""
    type_name, is_nested = str(field.type), pa.types.is_nested(field.type)
    has_text = "string" in type_name or "json" in type_name or "ClassLabel" in str(feature)
    if "binary" in type_name or (is_nested and not has_text and ("float" in type_name or "double" in type_name)):
        return False
    return any(may_hold_evidence(field.name, kind, has_text or is_nested) for kind in kinds)


def _slices(sizes: list[int]) -> Iterator[tuple[int, int]]:
    """The rows to unpack together. Each slice is within the limit on a record, or is one row."""
    first = total = 0
    for row, size in enumerate(sizes):
        if row > first and (total + size > MAX_RECORD_BYTES or row - first == _BATCH_ROWS):
            yield first, row
            first, total = row, 0
        total += size
    if sizes:
        yield first, len(sizes)


def _features(schema: pa.Schema) -> dict[str, Any]:
    """What `datasets` says of the columns, such as the names of a class label."""
    try:
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _converter(kind: pa.DataType, feature: Any) -> Convert:
    """From a value as pyarrow gives it, to the value as it would be in JSON."""
    feature = feature if isinstance(feature, dict) else {"feature": feature[0]} if feature else {}
    if feature.get("_type") == "Json" or getattr(kind, "extension_name", None) == "arrow.json":
        return _parse_json
    if feature.get("_type") == "ClassLabel" and (names := feature.get("names")):
        return lambda number: names[number] if number in range(len(names)) else None
    if pa.types.is_struct(kind):
        return _struct_converter(kind, feature)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        convert = _converter(kind.value_type, feature.get("feature"))
        return lambda items: [None if item is None else convert(item) for item in items]
    if pa.types.is_float32(kind):
        return lambda value: as_parsed(float(str(np.float32(value))))  # The shortest decimal that gives this float32.
    return as_parsed


def _struct_converter(kind: pa.StructType, feature: dict[str, Any]) -> Convert:
    """A struct has every row's keys, with nulls for those that this row lacks."""
    converters = {field.name: _converter(field.type, feature.get(field.name)) for field in kind}
    return lambda value: {key: converters[key](item) for key, item in value.items() if item is not None}


def _parse_json(text: str) -> Any:
    try:
        return parse_exactly(text)
    except RecordError:
        return text


def _with_times(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times(field.type, change)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_with_times(kind.value_type, change))
    return change(kind) if pa.types.is_temporal(kind) else kind


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    return pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else kind
