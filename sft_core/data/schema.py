"""The row schema: what the encoder writes, the cache keeps, the frame stages see and a shard holds.

A table of rows has the columns of its examples, then KEYS, and then the text columns of `Record.columns`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sft_core.data.examples import COLUMNS, REQUIRED, Examples, Per, Ragged
from sft_core.data.images import StoredImage, image_values, stored_images
from sft_core.data.records import Record
from sft_core.data.rows import IGNORED, Int32, offsets_of
from sft_core.data.short_answers import short_answer_keys
from sft_core.data.targets import Targets

KEYS = pa.schema(
    {
        "number": pa.uint32(),  # With `line`, of the record that the row came from.
        "line": pa.int64(),
        "content_hash_hi": pa.uint64(),  # With `content_hash_lo`, the hash of the record's content.
        "content_hash_lo": pa.uint64(),
        "group": pa.uint64(),
        "prompt_hash": pa.uint64(),  # With the next two, what finds a record's twins.
        "messages_hash": pa.uint64(),
        "prefix_hashes": pa.large_list(pa.uint64()),
        "pin": pa.uint8(),
        "targets": pa.large_list(pa.uint64()),  # With their sizes, what finds an answer that lies on both sides.
        "target_sizes": pa.large_list(pa.int32()),
        "length": pa.int32(),
        "trained": pa.int32(),
        "seams": pa.int32(),
        "question": pa.uint64(),  # With `answer`, what finds short answers that conflict. 0 for any other.
        "answer": pa.uint64(),
    }
)
_MEASURES = pa.schema(
    {
        "rejected_length": pa.int32(),
        "rejected_trained": pa.int32(),
        "desirable": pa.bool_(),
        "weighted": pa.int32(),  # The trained tokens up to the last one whose weight is not 1.
    }
)
"""They follow from a row's optional columns, and are 0 without those."""
FRAME_KEYS = pa.unify_schemas([KEYS, _MEASURES])
"""All that the frame stages know of a row."""
_IMAGE = pa.struct(
    {"hash": pa.string(), "position": pa.int32(), "file": pa.string(), "offset": pa.int64(), "size": pa.int64()}
)
_FURTHER = "+"
"""Starts the name of a text column until it reaches a shard, so that none can be taken for one of ours."""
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


def row_table(examples: Examples, records: list[Record], targets: Targets, seams: Int32) -> pa.Table:
    """`records` has the record of each row."""
    high, low, group, asked = np.frombuffer(b"".join([record.digest for record in records]), ">u8").reshape(-1, 4).T
    is_first = [record is not before for before, record in zip([None, *records], records, strict=False)]
    question, answer = np.array(list(map(short_answer_keys, records)), np.uint64).reshape(-1, 2).T
    columns = {
        "number": [record.number for record in records],
        "line": [record.line for record in records],
        "content_hash_hi": high.astype(np.uint64),
        "content_hash_lo": low.astype(np.uint64),
        "group": group.astype(np.uint64),
        "prompt_hash": asked.astype(np.uint64),
        "messages_hash": [record.prefix_hashes[-1] for record in records],
        "prefix_hashes": [
            record.prefix_hashes[:-1] if first else () for record, first in zip(records, is_first, strict=True)
        ],
        "pin": np.array([record.pin for record in records], np.uint8),
        "targets": targets.hashes,
        "target_sizes": targets.sizes,
        "length": examples.lengths,
        "trained": examples.trained_tokens,
        "seams": seams,
        "question": question,
        "answer": answer,
    }
    table = with_examples(pa.table(columns, schema=KEYS), examples)
    return _with_further_columns(table, records, is_first) if records else table


def frame_keys(table: pa.Table) -> pa.Table:
    """Those of a table of rows."""
    examples, found = examples_of(table), {}
    if examples.are_pairs:
        found = {"rejected_length": examples.rejected.lengths, "rejected_trained": examples.rejected.trained_tokens}
    if "desirable" in examples.columns:
        found["desirable"] = examples["desirable"]
    if "loss_weights" in examples.columns:
        trained, starts = offsets_of(examples["labels"] != IGNORED), examples.offsets(Per.TOKEN)[:-1]
        last = np.maximum.reduceat(np.where(examples["loss_weights"] != 1, trained[1:], 0), starts)
        found["weighted"] = np.maximum(last - trained[starts], 0)
    keys = table.select(KEYS.names)
    for field in _MEASURES:
        values = found.get(field.name, np.zeros(len(table), np.int32))
        keys = keys.append_column(field, pa.array(values).cast(field.type))
    return keys


def _with_further_columns(table: pa.Table, records: list[Record], is_first: list[bool]) -> pa.Table:
    for name in records[0].columns or ():
        values = [(record.columns or {})[name] for record in records]
        table = table.append_column(_FURTHER + name, pa.array(values, pa.string()))
    if records[0].as_json:
        lines = [record.as_json if first else None for record, first in zip(records, is_first, strict=True)]
        table = table.append_column("json", pa.array(lines, pa.large_binary()))
    return table


def example_columns(schema: pa.Schema) -> list[str]:
    """The declared columns that a table has. Text is a record's own column, whatever its name."""
    return [field.name for field in schema if field.name in COLUMNS and field.type != pa.string()]


def examples_of(table: pa.Table) -> Examples:
    """From a table of rows, or a part of a shard."""
    return Examples({name: from_arrow(table[name]) for name in example_columns(table.schema)})


def with_examples(table: pa.Table, examples: Examples) -> pa.Table:
    """The table with these examples in place of its own."""
    table = table.drop_columns(example_columns(table.schema))
    for place, name in enumerate(filter(examples.columns.__contains__, COLUMNS)):
        table = table.add_column(place, name, to_arrow(examples.columns[name], COLUMNS[name].per))
    return table


def with_optional_columns(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """A table of rows with just these of the optional columns. Those that it lacks get their default."""
    table = table.drop_columns([name for name in example_columns(table.schema) if name not in (*REQUIRED, *names)])
    missing = set(names) - set(table.column_names)
    return with_examples(table, examples_of(table).with_defaults(missing)) if missing else table


def to_arrow(column: Ragged, per: Per) -> pa.Array:
    """A list for each example, or one value in a column by example. A vector is a list of fixed size."""
    values = pa.array(column.values.ravel())
    if per is Per.IMAGE:
        values = pa.array(stored_images(column.values), _IMAGE)
    elif column.values.ndim > 1:
        values = pa.FixedSizeListArray.from_arrays(values, column.values.shape[1])
    return values if per is Per.EXAMPLE else pa.ListArray.from_arrays(pa.array(column.offsets, pa.int32()), values)


def from_arrow(column: pa.ChunkedArray) -> Ragged:
    """The inverse of `to_arrow`."""
    if pa.types.is_list(column.type):
        values, offsets = pc.list_flatten(column), offsets_of(pc.list_value_length(column).to_numpy())
    else:
        values, offsets = column, np.arange(len(column) + 1)
    if values.type == _IMAGE:
        return Ragged(image_values([StoredImage(**image) for image in values.to_pylist()]), offsets)
    if pa.types.is_fixed_size_list(values.type):
        return Ragged(pc.list_flatten(values).to_numpy().reshape(-1, values.type.list_size), offsets)
    return Ragged(values.to_numpy(), offsets)


def further_columns(table: pa.Table) -> list[str]:
    return [name.removeprefix(_FURTHER) for name in table.column_names if name.startswith(_FURTHER)]


def with_origin(table: pa.Table, file: str, lines_before: int) -> pa.Table:
    lines = pc.add(table["line"], lines_before).cast(pa.string())
    return table.append_column("origin", pc.binary_join_element_wise(file, lines, ":"))


def shard_table(table: pa.Table, source: str) -> pa.Table:
    """Rows that have their origin, in the columns that docs/format.md describes."""
    columns = {
        **{name: table[name].combine_chunks() for name in example_columns(table.schema)},
        "length": table["length"].combine_chunks(),
        "source": pa.repeat(source, len(table)),
        "origin": table["origin"],
        "group": table["group"].to_numpy().astype(">u8").tobytes().hex(" ", 8).split(),
    }
    return pa.table(columns | {name: table[_FURTHER + name] for name in further_columns(table)})
