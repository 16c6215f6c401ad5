"""Parquet and Arrow as `datasets` and pyarrow write them."""

import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sft_core.stages.ingest.formats.row_sizes import row_sizes
from sft_core.store import remote
from tests.support import chat


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def from_datasets(rows, **features):
    sink = io.BytesIO()
    datasets.Dataset.from_list(rows, features=datasets.Features(features)).to_parquet(sink)
    return sink.getvalue()


def test_the_json_feature_is_parsed(read):
    record = chat("q", "a") | {"tools": [{"name": "f", "parameters": {"x": None}}]}
    json_list = datasets.List(datasets.Json())
    (found,) = read(from_datasets([record], messages=json_list, tools=json_list)).records
    assert (found.messages[1].content, found.tools[0]["function"]) == ("a", record["tools"][0])


def test_a_sequence_of_objects_is_a_chat(read):
    sequence = datasets.Sequence({"from": datasets.Value("string"), "value": datasets.Value("string")})
    rows = [{"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}]
    assert read(from_datasets(rows, conversations=sequence)).texts == [["q", "a"]]


@pytest.mark.parametrize(
    ("value", "feature", "text"),
    [(0.1, datasets.Value("float32"), "0.1"), (1, datasets.ClassLabel(names=["no", "yes"]), "yes")],
)
def test_a_value_is_trained_as_its_author_saw_it(read, value, feature, text):
    data = from_datasets([{"question": "q", "answer": value}], question=datasets.Value("string"), answer=feature)
    assert read(data).texts == [["q", text]]


def test_a_time_that_python_cannot_hold_is_no_obstacle(read):
    times = pa.array([2**55], pa.timestamp("ms"))
    found = read(parquet(pa.table({"text": ["a"], "seen": times, "system": times})))
    assert (found.texts, list(found.unused)) == ([["a"]], ["seen", "system"])


@pytest.mark.parametrize(
    ("nanoseconds", "text"), [(10**9, "1970-01-01 00:00:01+00:00"), (1, "1970-01-01 00:00:00.000000001Z")]
)
def test_nanoseconds_are_read_as_they_are_without_pandas(read, nanoseconds, text):
    times = pa.array([nanoseconds], pa.timestamp("ns", "UTC"))
    assert read(parquet(pa.table({"question": ["When?"], "answer": times}))).texts == [["When?", text]]


def test_unused_columns_are_named_and_not_read(read, monkeypatch):
    monkeypatch.setattr("sft_core.stages.ingest.formats.columnar._SAMPLE_BYTES", 10_000)
    table = pa.table(
        {"text": ["a"] * 99, "note": ["See me."] * 99, "scan": [json.dumps([n] * 9999) for n in range(99)]}
    )
    data, sizes, real = parquet(table, compression="none"), [], remote.read
    monkeypatch.setattr(remote, "read", lambda *range: sizes.append(len(found := real(*range))) or found)
    found = read(data)
    assert (len(found.texts), found.unused["note"]) == (99, '"See me."')
    assert [warning.split('"')[1] for warning in found.warnings] == ["note", "scan"]
    assert sum(sizes) < len(data) / 10


def arrow(table):
    sink = io.BytesIO()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def between(middle, outer="a"):
    return [outer, middle, outer]


def repeated(values, indices):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), values)


MIB = 1 << 20
TOO_LARGE = {
    "one cell": lambda: {"text": between("x" * 70 * MIB)},
    "two cells": lambda: dict.fromkeys(("question", "answer"), between("x" * 33 * MIB)),
    "a list": lambda: {"messages": between(chat(*["x" * MIB] * 66)["messages"], chat("q", "a")["messages"])},
    "a dictionary": lambda: {"text": repeated(["a", "x" * 65 * MIB], [0, 1, 0])},
}


@pytest.mark.slow
@pytest.mark.parametrize("write", [parquet, arrow])
@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_record_over_64_mib_is_too_large_and_its_neighbours_are_kept(read, kind, write):
    found = read(write(pa.table(TOO_LARGE[kind]())))
    assert (found.losses, found.lines) == ([(2, "too_large")], [1, 3])


def test_a_huge_value_that_many_rows_repeat_is_never_unpacked(read, monkeypatch):
    monkeypatch.setattr("sft_core.stages.ingest.formats.columnar.MAX_RECORD_BYTES", MIB)
    monkeypatch.setattr("sft_core.stages.ingest.formats.columnar._LARGE_CHUNK_BYTES", MIB)
    texts, held = repeated(["a", "x" * 2 * MIB], [0, *[1] * 300, 0]), []
    turns = pa.StructArray.from_arrays(
        [pa.array(["user", "assistant"] * 302), texts.take(sorted([*range(302)] * 2))], ["role", "content"]
    )
    monkeypatch.setattr(
        "sft_core.stages.ingest.formats.columnar.row_sizes",
        lambda columns, rows: held.extend(c.nbytes for c in columns) or row_sizes(columns, rows),
    )
    for table in ({"text": texts}, {"messages": pa.ListArray.from_arrays(list(range(0, 605, 2)), turns)}):
        found = read(parquet(pa.table(table), store_schema=False, dictionary_pagesize_limit=4 * MIB))
        assert (found.lines, len(found.losses)) == ([1, 302], 300)
    assert max(held) < 5 * MIB


TEXTS = ["ab" * 50, None, "", "c" * 300]


@pytest.mark.parametrize(
    "column",
    [
        *(pa.array(TEXTS, kind) for kind in (pa.large_string(), pa.string_view(), pa.binary(), pa.json_())),
        pa.array(TEXTS).dictionary_encode(),
        pa.array([{"a": [text[:9], text[9:]], "b": 1} if text else None for text in TEXTS]),
        *(
            pa.array([[text] if text else None for text in TEXTS], kind)
            for kind in (pa.large_list(pa.string()), pa.list_(pa.string(), 1), pa.list_view(pa.string()))
        ),
        pa.array([[("k", text)] if text else None for text in TEXTS], pa.map_(pa.string(), pa.string())),
    ],
    ids=lambda column: str(column.type),
)
def test_a_rows_size_is_about_that_of_its_texts_in_any_layout(column):
    for first in range(5):
        sizes = row_sizes([column[first:]], 4 - first).tolist()
        assert sizes == pytest.approx([len(text or "") for text in TEXTS[first:]], abs=20)
