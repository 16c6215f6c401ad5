"""Whatever changes between two builds, the second gives the version of a clean one."""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Recipe, prepare
from sft_core.pipeline.stage_list import STAGES
from sft_core.stages.base import RecordStage
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage
from tests.support import BYTES, chats, stored_rows, write_jsonl

TOOLS = """
import os
from pathlib import Path
import own_words

def fix(record):
    import own_lazily
    if record["n"] == 1 and Path("outage").read_text() == "yes":
        raise ConnectionError("no answer")
    words = [own_words.WORD, own_lazily.WORD, Path("list.txt").read_text(), os.environ["SUFFIX"], {code!r}]
    return {{"question": f"Is it {{record['n']}}?", "answer": " ".join(words), "n": record["n"]}}
"""
WORLD = {
    "code": ["a", "b"],
    "module": ["c", "d"],
    "lazy": ["e", "f"],
    "file": ["g", "h"],
    "variable": ["i", "j"],
    "outage": ["no", "yes"],
    "first file": [range(6), range(7), range(5, -1, -1)],
    "second file": [range(20, 24), range(3, 9)],
    "settings": [{}, {"where": "n > 0"}, {"max_length": 20}, {"keep": ["n"]}, {"val_fraction": 0.5}, {"strip": ["g"]}],
}
worlds = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in WORLD.items()})


@pytest.fixture
def here(build, tmp_path, monkeypatch):
    """Builds in this process, as a long-lived worker does, which has every chance to remember too much."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("SUFFIX", "")
    return lambda **more: build(None, BYTES, **{"sources": ["a.jsonl"], "template": "plain", "out": "out"} | more)


def arrange(world):
    Path("tools.py").write_text(TOOLS.format(code=world["code"]))
    Path("own_words.py").write_text(f"WORD = {world['module']!r}")
    Path("own_lazily.py").write_text(f"WORD = {world['lazy']!r}")
    Path("list.txt").write_text(world["file"])
    Path("outage").write_text(world["outage"])
    os.environ["SUFFIX"] = world["variable"]
    for name, numbers in (("a.jsonl", world["first file"]), ("b.jsonl", world["second file"])):
        write_jsonl(name, [{"n": n} for n in numbers])
    return {"sources": ["?.jsonl"], "transform": "tools.py:fix", "force": True} | world["settings"]


@pytest.mark.slow
@settings(max_examples=25)
@given(before=worlds, other=worlds, changed=st.sets(st.sampled_from(list(WORLD)), min_size=1))
def test_any_change_between_two_builds_gives_the_version_of_a_clean_one(here, before, other, changed):
    for folder in ("out", "clean"):
        shutil.rmtree(folder, ignore_errors=True)
    here(read=False, **arrange(before))
    after = before | {name: other[name] for name in changed}
    warm, clean = here(**arrange(after)), here(**arrange(after), out="clean", read=False)
    assert warm.summary.version == clean.version
    # Both ran in this process, so the words are checked against the world as well.
    words = " ".join(after[name] for name in ("module", "lazy", "file", "variable", "code"))
    if after["settings"] in ({}, {"val_fraction": 0.5}):
        assert {text for found in warm.trained for text in found} == {f"{words}<eos>"}
        assert ("transform_error" in warm.records.rejected) == (after["outage"] == "yes")


@pytest.mark.slow
def test_a_module_that_changes_between_two_calls_of_prepare_reaches_the_workers(here):
    world = {name: values[0] for name, values in WORLD.items()}
    options = {"sources": ["a.jsonl"], "out": "out", "tokenizer": BYTES, "template": "plain", "workers": 1}
    tokens = []
    for word in ("c", "longer"):
        arrange(world | {"module": word})
        summary = prepare(Recipe(transform="tools.py:fix", val_fraction=0, **options))
        tokens.append(summary.splits["train"].trained_tokens)
    assert tokens[1] - tokens[0] == 6 * 5


COUNTING = """
import os
def fix(record):
    with open("calls", "a") as file:
        file.write(f"{record['n']} ")
    if record["n"] == 2 and os.path.exists("outage"):
        raise ConnectionError("no answer")
    return None if record["n"] == 3 else {"question": f"q{record['n']}", "answer": "a", "other": "b", "n": record["n"]}
"""


@pytest.fixture
def calls(here):
    """Builds, and gives the records on which the transform was called."""
    Path("tools.py").write_text(COUNTING)

    def run(numbers, **options):
        write_jsonl("a.jsonl", [{"n": n} for n in numbers])
        Path("calls").write_text("")
        run.summary = here(transform="tools.py:fix", read=False, **options)
        return sorted(map(int, Path("calls").read_text().split()))

    return run


def test_a_transform_runs_once_in_every_build_and_what_follows_is_cached(calls):
    assert calls(range(5), where="n < 9", realign=True) == calls(range(5), where="n < 9", realign=True) == [*range(5)]
    assert calls.summary.partitions.model_dump() == {"encoded": 0, "reused": 1}
    assert not any(b"other" in path.read_bytes() for path in Path("out/cache").glob("*.[0-9]"))


def test_under_transform_cache_it_runs_once_a_record(calls, monkeypatch):
    monkeypatch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", 27)
    assert calls(range(8), transform_cache="v1") == [*range(8)]
    changes = {"where": "n > 0", "max_length": 99, "columns": {"completion": "other"}, "template": "alpaca"}
    assert calls(range(8), transform_cache="v1", **changes | {"max_length": 999}) == []
    collect_garbage(Store("out"), 1)
    assert calls([9, *range(9)], transform_cache="v1") == [8, 9]
    cached = calls.summary.version
    assert len(calls([9, *range(9)], transform_cache="v2")) == len(
        calls([9, *range(9)], transform_cache="v2", rebuild=True)
    )
    assert (calls.summary.version, calls.summary.partitions.reused) == (cached, 0)


@pytest.mark.parametrize("tag", [None, "v1"])
def test_an_error_is_never_remembered(calls, tag):
    Path("outage").touch()
    calls(range(5), transform_cache=tag)
    assert calls.summary.records.rejected == {"filtered": 1, "transform_error": 1}
    Path("outage").unlink()
    assert calls(range(5), transform_cache=tag) == ([2] if tag else [*range(5)])
    assert calls.summary.records.rejected == {"filtered": 1}


def test_a_damaged_output_is_made_again(calls):
    calls(range(5), transform_cache="v1")
    version = calls.summary.version
    for path in Path("out/cache").glob("*.0"):
        path.write_bytes(bytes(path.stat().st_size))
    assert (calls(range(5), transform_cache="v1"), calls.summary.version) == ([*range(5)], version)


@pytest.mark.parametrize(("tag", "advice"), [(None, 1), ("v1", 0)])
def test_the_summary_after_a_slow_transform_names_transform_cache(here, monkeypatch, tag, advice):
    ticks = iter(range(10**6))
    monkeypatch.setattr("sft_core.stages.ingest.transformed.time", type("Clock", (), {"perf_counter": ticks.__next__}))
    write_jsonl("a.jsonl", chats(3))
    built = here(transform=lambda record: record, transform_cache=tag)
    assert (sum("transform_cache" in text for text in built.summary.warnings), built.manifest.warnings) == (advice, [])


@pytest.mark.parametrize(
    "value",
    [
        "record['answer'].strip",
        "{'a', 'b'}",
        "object()",
        "(word for word in 'ab')",
        "[{'deep': json}]",
        "{object(): 1}",
    ],
)
def test_a_value_with_no_json_form_is_a_transform_error(here, value):
    Path("tools.py").write_text(
        f"import json\ndef fix(record): return {{'answer': {value}}} if record['question'] == 'bad' else record"
    )
    write_jsonl("a.jsonl", [{"question": name, "answer": "a"} for name in ("good", "bad")])
    built = here(transform="tools.py:fix")
    assert (built.losses, "no JSON form" in built.rejects[0]["detail"]) == ([(2, "transform_error")], True)


@pytest.mark.parametrize(
    ("value", "text"),
    [("datetime.date(2024, 1, 2)", "2024-01-02"), ("decimal.Decimal('1.50')", "1.50"), ("http.HTTPStatus.OK", "200")],
)
def test_a_value_with_one_plain_text_is_trained_as_that(here, value, text):
    Path("tools.py").write_text(
        f"import datetime, decimal, http\ndef fix(record): return record | {{'answer': {value}}}"
    )
    write_jsonl("a.jsonl", [{"question": "q"}])
    assert here(transform="tools.py:fix").trained == [[f"{text}<eos>"]]


def ending_with(word):
    @dataclasses.dataclass(frozen=True)
    class Sign(RecordStage):
        name = "sign"

        def run(self, batches, ledger):
            for records in batches:
                for record in records:
                    record.messages[-1].content = word()
                yield records

    return [STAGES[0], Sign, *STAGES[1:]]


@pytest.mark.parametrize("change", ["code", "file", "variable"])
def test_a_users_own_stage_is_cached_by_its_output(here, monkeypatch, change):
    write_jsonl("a.jsonl", chats(1))
    runs = []
    for word in ("one", "two", "two"):
        Path("word.json").write_text(json.dumps(word))
        monkeypatch.setenv("SUFFIX", word)
        ways = {
            "code": eval(f"lambda: {word!r}"),
            "file": lambda: json.loads(Path("word.json").read_text()),
            "variable": lambda: os.environ["SUFFIX"],
        }
        runs.append(here(stages=ending_with(ways[change])))
    assert [(run.trained[0][0], run.summary.partitions.encoded) for run in runs] == [
        ("one<eos>", 1),
        ("two<eos>", 1),
        ("two<eos>", 0),
    ]


def test_rebuild_trusts_nothing_in_the_cache(here):
    write_jsonl("a.jsonl", chats(3))
    first = here()
    written = {path: path.stat().st_mtime_ns for path in Path("out/shards").iterdir()}
    again = here(rebuild=True)
    assert (again.summary.version, again.summary.partitions.reused) == (first.summary.version, 0)
    assert all(path.stat().st_mtime_ns > moment for path, moment in written.items())
    assert stored_rows("out", "train") == first.train
