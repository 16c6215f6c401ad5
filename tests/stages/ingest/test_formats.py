import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from sft_core import SftError
from sft_core.stages.ingest.values import MAX_RECORD_BYTES
from sft_core.store.storage import Store
from tests.support import BYTES

PAIRS = [["Née, 1,5?", "007"], ['Say "hi"\tnow', "1.50"], ["Two\nlines\u2028here", "NA"]]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows([["question", "answer"], *rows])
    return text.getvalue()


def binary(write):
    sink = io.BytesIO()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue()


def ipc(kind):
    def write(rows, sink):
        with kind(sink, rows.schema) as writer:
            writer.write(rows)

    return binary(write)


FORMS = {
    "jsonl": JSONL,
    "bom and crlf": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "cr": JSONL.replace("\n", "\r"),
    "blank lines": "\n \n" + JSONL.replace("\n", "\n\n"),
    "fenced": f"```json\n// a comment\n{JSONL}```",
    "key case": JSONL.replace('"question"', '" Question"'),
    "utf-16": JSONL.encode("utf-16"),
    "utf-16 without bom": JSONL.encode("utf-16-be"),
    "array": json.dumps(ROWS),
    "indented array": "\ufeff" + json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "csv": table(),
    "semicolons": table(delimiter=";"),
    "tsv": table(delimiter="\t"),
    "quoted tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "title": "Export of May, final\n\n" + table(),
    "excel": ("sep=;\r\n" + table(delimiter=";") + ";\r\n").encode("utf-16"),
    "parquet": binary(pq.write_table),
    "arrow file": ipc(pa.ipc.new_file),
    "arrow stream": ipc(pa.ipc.new_stream),
}
PACKINGS = {
    "plain": lambda data: data,
    "gzip": lambda data: gzip.compress(data[:20]) + gzip.compress(data[20:]),
    "gzip with padding": lambda data: gzip.compress(data) + bytes(512),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_values_as_written_whatever_the_extension(read, form, packing):
    data = FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode()
    for name in ("data.txt", "data.jsonl", "data.csv"):
        found = read(PACKINGS[packing](data), name)
        assert (found.texts, found.losses) == (PAIRS, [])


cells = st.text(st.sampled_from('ab ,;\t"\n\ré'), max_size=6).map(lambda text: f"x{text}")


@given(rows=st.lists(st.lists(cells, min_size=2, max_size=2), max_size=5), delimiter=st.sampled_from(",;\t"))
def test_any_table_that_python_writes_reads_back(read, rows, delimiter):
    found = read(table(rows, delimiter=delimiter), "a.csv")
    assert found.texts == rows or (delimiter == "\t" and "could join whole rows" in found.ledger.warnings[0])


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8")).map("x{}".format)),
    indent=st.sampled_from([None, 1]),
    size=st.integers(1, 9),
)
def test_a_json_array_reads_back_wherever_the_reads_end(read, texts, indent, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_core.stages.ingest.formats.json_readers._READ_CHARACTERS", size)
        found = read(json.dumps([{"text": text} for text in texts], indent=indent, ensure_ascii=False), "a.json")
    assert (found.texts, found.losses) == ([[text] for text in texts], [])


@pytest.mark.parametrize("wrap", ["{}\n", "[{}]"])
def test_numbers_keep_their_spelling(read, wrap):
    for number in ("1.50", "1e3", "12345678901234567890123", "true"):
        assert read(wrap.format(f'{{"question": "q", "answer": {number}}}')).texts == [["q", number]]


def test_a_broken_line_costs_only_its_own_record(read):
    found = read(f'{{"question": "cut\n{JSONL}null\n[1]\n{{"question": "q", "answer": null}}\n', "a.jsonl")
    assert (found.texts, found.lines) == (PAIRS, [2, 3, 4])
    assert found.losses == [(1, "invalid_json"), (5, "not_an_object"), (6, "not_an_object"), (7, "missing_field")]


def test_a_broken_item_of_an_array_costs_only_itself(read):
    found = read('[{"text": "a"}, {"text": oops}, "text", {"text": "b"},]')
    assert (found.texts, found.losses) == ([["a"], ["b"]], [(2, "invalid_json"), (3, "not_an_object")])


def test_a_stray_quote_does_not_swallow_the_rows_after_it(read):
    found = read('question,answer\na,"open\nb,1\nc,2,3\nd\n"e\ne",4\nf,5\n', "a.csv")
    assert (found.texts, found.lines) == ([["b", "1"], ["e\ne", "4"], ["f", "5"]], [3, 6, 8])
    assert found.losses == [(2, "invalid_row"), (4, "invalid_row"), (5, "invalid_row")]


def test_quotes_in_an_unquoted_tsv_are_text(read):
    rows = [['"Hi," he said', "a"], ['"Quoted"', "b"], ['"open', "c"], ['shut"', "d"]]
    found = read("src\ttrg\n" + "".join("\t".join(row) + "\n" for row in rows), "a.tsv")
    assert found.texts == rows


def test_a_legacy_encoding_is_named_as_the_cause(read):
    data = "question,answer\nCafé?,Oui\nTea?,Yes\n".encode("cp1252")
    found = read(data, "a.csv")
    assert found.losses == [(2, "invalid_encoding")]
    assert "--encoding" in found.ledger.losses[0].detail
    assert read(data, "a.csv", encoding="cp1252").texts[0] == ["Café?", "Oui"]


def test_plain_text_is_one_record_or_cut_as_asked(read):
    text = "\ufeff[Title] one\r\ntwo\r\n\r\nthree\r\n"
    assert read(text, "a.txt").texts == [["[Title] one\ntwo\n\nthree"]]
    assert read(text, format="paragraphs").texts == [["[Title] one\ntwo"], ["three"]]
    assert read(text, format="lines").lines == [1, 2, 4]


def test_two_aligned_files_are_parallel_documents(read, tmp_path):
    (tmp_path / "en").write_text("A\nB\n\nC\n")
    found = read("あ\nい\n\nう\n", trg_path=tmp_path / "en")
    assert (found.texts, found.lines) == ([["あ\nい", "A\nB"], ["う", "C"]], [1, 4])
    with pytest.raises(SftError, match=r"en:2: .* has no such line"):
        read("あ\n", trg_path=tmp_path / "en")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(JSONL.encode() * 9999)[:-30], "damaged or cut short"),
        (pa.compress(JSONL.encode() * 9999, "zstd", asbytes=True)[:-9], "damaged or cut short"),
        (lzma.compress(JSONL.encode() * 9999)[:-30], "damaged or cut short"),
        (pa.compress(JSONL.encode(), "zstd", asbytes=True)[:20] + bytes(99), "damaged or cut short"),
        (FORMS["parquet"][:-30], "damaged or cut short"),
        ('[{"text": "a"},\n{"text": "b', "data:2: record 2 is cut short"),
        ('[{"text": "a"}', "cut short"),
        (b"PK\x03\x04rest", "Excel"),
        (bytes(range(256)) * 9, "is not text"),
        ("question,answer,answer\n", "two columns"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_that_cannot_be_read_whole_is_refused(read, content, message):
    with pytest.raises(SftError, match=message):
        read(content)


def test_deep_nesting_is_rejected(read):
    deep = "[" * 200 + "]" * 200
    lines = [f'{{"text": "a", "x": {"[" * 100_000}}}', f'{{"prompt": "q", "completion": "a", "tools": {deep}}}']
    assert read("\n".join(lines), "a.jsonl").losses == [(1, "too_deep"), (2, "too_deep")]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(b'{"text": "', b'"}\n{"text": "b"}\n'), (b"text,id\n", b",1\nb,2\n")])
def test_a_record_past_the_size_limit_is_rejected_in_bounded_memory(read, before, after):
    data = gzip.compress(before) + gzip.compress(b"a" * (MAX_RECORD_BYTES // 8), 1) * 48 + gzip.compress(after)
    tracemalloc.start()
    found = read(data, "a.csv")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (found.texts, [reason for _, reason in found.losses]) == ([["b"]], ["too_large"])
    assert peak < 3.5 * MAX_RECORD_BYTES


def test_a_known_word_in_a_title_a_value_or_prose_is_no_header(read):
    found = read("word,meaning\napple,a fruit\ntext,written words\ncat,an animal\n", "a.csv")
    assert {reason for _, reason in found.losses} == {"unknown_schema"}
    for prose in ("He read the\ntext, and went home.\nIt rained, hard.", "text, he said\nand left\nquietly"):
        assert read(prose, "a.txt").texts == [[prose]]
    assert read("Text\n" + table(), "a.csv").texts == PAIRS
    assert read('text\n"a, b"\nc\n', "a.csv").texts == [["a, b"], ["c"]]
    assert read("id,text\n1,a\n2,b\n", "a.txt").texts == [["a"], ["b"]]


def test_rows_between_two_stray_quotes_are_read(read):
    found = read('question,answer\n"unclosed,a1\nq2,a2\nq3,a3\nq4,about 5"\n', "a.csv")
    assert (found.lines, found.losses) == ([3, 4, 5], [(2, "invalid_row")])


@pytest.mark.parametrize(
    "text", ["%PDF-1.4 is a version.", "PAR1 \0 is a mark.", "BZh91AY is one too.", '{"text": "a"}']
)
def test_a_named_format_wins_over_what_the_file_looks_like(read, text):
    assert read(text, format="text").texts == [[text]]


def test_a_named_encoding_wins_over_what_the_file_looks_like(read):
    assert read("a\0b\0c\0d\0", format="text", encoding="utf-8").texts == [["a\0b\0c\0d\0"]]
    assert read("\ufeff" + JSONL, encoding="utf-8").texts == PAIRS


def test_objects_that_share_a_line_are_records_of_that_line(read):
    found = read('{"text": "a"}\n{"text": 1.50}{"text": "c"}\n{"text": "d"}{"text"\n', "a.jsonl")
    assert (found.texts, found.lines, found.losses) == ([["a"], ["1.50"], ["c"]], [1, 2, 2], [(3, "invalid_json")])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.zst", "a.csv.xz", "a.json", "a.txt"])
def test_a_file_on_s3_is_fetched_in_few_requests(build, bucket, proxy, tmp_path, name):
    draw = random.Random(0)
    rows = [{"question": draw.randbytes(500).hex(), "answer": "Yes."} for _ in range(600)]
    lines = "question,answer\n" + "".join(f"{row['question']},Yes.\n" for row in rows)
    with xopen(tmp_path / name, "w") as file:
        file.write(json.dumps(rows) if name == "a.json" else lines.replace(",", " ") if name == "a.txt" else lines)
    Store(bucket).upload(f"raw/{name}", tmp_path / name)
    summary = build(None, BYTES, sources=[f"{bucket}/raw/{name}"], template="plain", read=False)
    assert summary.records.kept == (1 if name == "a.txt" else 600)
    assert sum(method == "GET" and f"/raw/{name}" in path for method, path, _ in proxy.requests) <= 6
