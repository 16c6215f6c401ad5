"""The row schema: what the encoder writes, the cache keeps, the frame stages see and a shard holds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sft_core.data.records import Record
from sft_core.data.rows import Rows, ids_of, labels_of
from sft_core.data.targets import Targets

KEYS = pa.schema(
    {
        "number": pa.uint32(),  # With `line`, of the record that the row came from.
        "line": pa.int64(),
        "high": pa.uint64(),  # With `low`, the hash of the record's content.
        "low": pa.uint64(),
        "group": pa.uint64(),
        "asked": pa.uint64(),  # With the next two, what finds a record's twins.
        "whole": pa.uint64(),
        "openings": pa.large_list(pa.uint64()),
        "pin": pa.uint8(),
        "targets": pa.large_list(pa.uint64()),  # With their sizes, what finds an answer that lies on both sides.
        "target_sizes": pa.large_list(pa.int32()),
        "length": pa.int32(),
        "trained": pa.int32(),
        "seams": pa.int32(),
    }
)
"""All that the driver knows of a row."""
ROW = KEYS.append(pa.field("tokens", pa.large_list(pa.int32())))
"""Each of `Record.columns` follows these, and reaches the shards as it is."""
_FURTHER = "+"
"""Starts the name of such a column until then, so that none can be taken for one of ours."""
LOSSES = pa.schema(
    {
        "line": pa.int64(),
        "number": pa.uint32(),
        "reason": pa.string(),
        "detail": pa.string(),
        "whole": pa.bool_(),
        "share": pa.float64(),
    }
)


def row_table(rows: Rows, records: list[Record], targets: Targets) -> pa.Table:
    """`records` has the record of each row."""
    high, low, group, asked = np.frombuffer(b"".join([record.digest for record in records]), ">u8").reshape(-1, 4).T
    is_first = [record is not before for before, record in zip([None, *records], records, strict=False)]
    columns = {
        "number": [record.number for record in records],
        "line": [record.line for record in records],
        "high": high.astype(np.uint64),
        "low": low.astype(np.uint64),
        "group": group.astype(np.uint64),
        "asked": asked.astype(np.uint64),
        "whole": [record.openings[-1] for record in records],
        "openings": [record.openings[:-1] if first else () for record, first in zip(records, is_first, strict=True)],
        "pin": np.array([record.pin for record in records], np.uint8),
        "targets": targets.hashes,
        "target_sizes": targets.sizes,
        "length": rows.lengths,
        "trained": rows.trained,
        "seams": rows.seams,
        "tokens": token_column(rows),
    }
    table = pa.table(columns, schema=ROW)
    return _with_further_columns(table, records, is_first) if records else table


def _with_further_columns(table: pa.Table, records: list[Record], is_first: list[bool]) -> pa.Table:
    for name in records[0].columns or ():
        values = [(record.columns or {})[name] for record in records]
        table = table.append_column(_FURTHER + name, pa.array(values, pa.string()))
    if records[0].as_json:
        lines = [record.as_json if first else None for record, first in zip(records, is_first, strict=True)]
        table = table.append_column("json", pa.array(lines, pa.large_binary()))
    return table


def token_column(rows: Rows) -> pa.Array:
    return pa.LargeListArray.from_arrays(rows.offsets, rows.tokens)


def rows_of(table: pa.Table) -> Rows:
    return Rows.of(pc.list_flatten(table["tokens"]).to_numpy(), table["length"].to_numpy())


def further_columns(table: pa.Table) -> list[str]:
    return [name.removeprefix(_FURTHER) for name in table.column_names if name.startswith(_FURTHER)]


def with_origin(table: pa.Table, file: str, lines_before: int) -> pa.Table:
    lines = pc.add(table["line"], lines_before).cast(pa.string())
    return table.append_column("origin", pc.binary_join_element_wise(file, lines, ":"))


def shard_table(table: pa.Table, source: str) -> pa.Table:
    """Rows that have their origin, in the columns that docs/format.md describes."""
    rows = rows_of(table)
    offsets = pa.array(rows.offsets, pa.int32())
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, ids_of(rows.tokens)),
        "labels": pa.ListArray.from_arrays(offsets, labels_of(rows.tokens)),
        "length": rows.lengths,
        "source": pa.repeat(source, len(rows)),
        "origin": table["origin"],
        "group": table["group"].to_numpy().astype(">u8").tobytes().hex(" ", 8).split(),
    }
    return pa.table(columns | {name: table[_FURTHER + name] for name in further_columns(table)})
