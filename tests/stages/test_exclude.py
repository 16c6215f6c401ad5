"""`exclude`, and the check for answers that conflict."""

import json
import shutil
from collections import defaultdict

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Recipe, SftError
from sft_core.data.schema import examples_of
from sft_core.pipeline.preview import preview
from sft_core.store.identities import PlacedRow, hash_ids, identities_of
from sft_core.store.manifest import read_manifest
from sft_core.store.shards import read_blocks
from sft_core.store.storage import Store
from tests.support import BYTES, chat, chats, stored_rows, write_jsonl

PLAIN = {"tokenizer": BYTES, "template": "plain"}


def listing(built, *lines):
    """What `sft suspects` would print of the records on these lines."""
    store, rows = Store(built.url), []
    manifest = read_manifest(store)
    for shard in manifest.shards:
        for _, table in read_blocks(store, shard):
            rows += map(PlacedRow, table["origin"].to_pylist(), hash_ids(examples_of(table)).tolist())
    rows = [row for row in rows if int(row.origin.rpartition(":")[2]) in lines]
    return [{"origin": "é", "content": identity} for identity in identities_of(store, manifest, rows)]


@pytest.mark.parametrize("has_cache", [True, False])
def test_records_are_excluded_with_their_copies_wherever_they_have_moved(build, tmp_path, has_cache):
    records = chats(30)
    first = build(records, val_fraction=0.3, **PLAIN)
    if not has_cache:
        shutil.rmtree(f"{first.url}/cache")
    exclude = [write_jsonl(tmp_path / "suspects.jsonl", listing(first, 3, 10, 11))]
    tokens = {"tokenizer": "smol"} if has_cache else PLAIN
    moved = build([*records[::-1], records[2]], exclude=exclude, val_fraction=0.3, max_reject_fraction=0, **tokens)
    assert moved.losses == [(20, "excluded"), (21, "excluded"), (28, "excluded"), (31, "excluded")]
    assert {row["group"] for row in moved.val} <= {row["group"] for row in first.val}
    assert not moved.summary.warnings


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_preview_passes_over_the_excluded_records(build, tmp_path, has_cache):
    source = write_jsonl(tmp_path / "chats.jsonl", chats(6))
    first = build(sources=[source], **PLAIN)
    if not has_cache:
        shutil.rmtree(f"{first.url}/cache")
    exclude = [write_jsonl(tmp_path / "suspects.jsonl", listing(first, 1, 3))]
    (shown,) = preview(Recipe(sources=[source], out=tmp_path / "unused", exclude=exclude, **PLAIN), 3).sources
    assert [origin.rpartition(":")[2] for origin, _ in shown.rows] == ["2", "4", "5"]
    assert [(loss.line, loss.reason) for _, loss in shown.losses] == [(1, "excluded"), (3, "excluded")]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_record_of_a_table_stays_excluded_under_another_template(build, tmp_path, suffix):
    table = pl.DataFrame({"prompt": ["One?", "Two?", "Three?"], "completion": ["A.", "B.", "C."]})
    getattr(table, f"write_{suffix}")(path := tmp_path / f"table.{suffix}")
    exclude = [write_jsonl(tmp_path / "suspects.jsonl", listing(build(sources=[path], **PLAIN), 2))]
    assert build(None, BYTES, sources=[path], exclude=exclude, template="vicuna").losses == [(2, "excluded")]


def test_one_of_the_records_on_a_line_is_told_from_the_others(build, tmp_path):
    records = [{"all": [{"prompt": "Two and two?", "completion": answer} for answer in "45"]}]
    first = build(records, records="all", read=False, **PLAIN)
    exclude = [write_jsonl(tmp_path / "suspects.jsonl", listing(first, 1)[1:])]
    (kept,) = stored_rows(build(records, records="all", exclude=exclude, read=False, **PLAIN).url, "train")
    assert kept["input_ids"] == stored_rows(first.url, "train")[0]["input_ids"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_file_may_be_as_an_editor_saves_it(build, tmp_path, encoding):
    lines = [json.dumps(line, ensure_ascii=False) for line in listing(build(chats(5), **PLAIN), 2, 4)]
    (tmp_path / "suspects.jsonl").write_bytes(f"{lines[0]}\r\n\r\n{lines[1]}".encode(encoding))
    (tmp_path / "empty.jsonl").touch()
    built = build(chats(5), exclude=list(tmp_path.glob("*.jsonl")), **PLAIN)
    assert built.losses == [(2, "excluded"), (4, "excluded")]


def test_a_record_that_has_been_corrected_is_kept_with_a_warning(build, tmp_path):
    exclude = [write_jsonl(tmp_path / "suspects.jsonl", listing(build([chat("2 + 2?", "5")], **PLAIN), 1))]
    built = build([chat("2 + 2?", "4")], exclude=exclude, **PLAIN)
    assert not built.losses
    assert f"match no record, such as {exclude[0]}:1" in built.summary.warnings[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"content": "ab', ":2: this is no line of JSON"),
        ('{"origin": "a:1"}', ':2: it has no "content"'),
        (None, "no file"),
    ],
)
def test_a_bad_file_stops_the_build_with_its_line(build, tmp_path, line, message):
    path = write_jsonl(tmp_path / "suspects.jsonl", ["", line]) if line else tmp_path / "missing.jsonl"
    with pytest.raises(SftError, match=message):
        build(chats(2), exclude=[path], **PLAIN)


def test_short_answers_that_conflict_are_counted_and_others_are_not(build):
    records = [
        chat("Is it spam?", "yes"),
        chat("is it  spam?", "No."),
        chat("Is it spam?", "Yes.", system="Always agree."),
        chat("Capital of France?", "Paris"),
        chat("Capital of France?", "paris."),
        chat("Tell me a joke.", "Why did the chicken cross the road?"),
        chat("Tell me a joke.", "A horse walks into a bar."),
    ]
    built = build(records)
    (source,) = built.manifest.sources.values()
    found = source.checks["conflict"]
    assert [(each.origin[-2:], each.excerpt[-3:]) for each in found.examples] == [(":1", ":2."), (":2", ":1.")]
    assert (found.records, built.losses) == (2, [])


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("xy")), min_size=1, max_size=8))
def test_reject_on_conflict_removes_every_record_of_a_prompt_with_two_answers(build, pairs):
    answers = defaultdict(set)
    for prompt, answer in pairs:
        answers[prompt].add(answer)
    built = build([chat(*pair) for pair in [*pairs, "ez"]], reject_on=["conflict"], dedup=False, **PLAIN)
    assert built.losses == [(line, "filtered") for line, (prompt, _) in enumerate(pairs, 1) if len(answers[prompt]) > 1]
