import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from sft_core import SftError
from tests.support import BYTES, chats, stored_rows, tokenizer_path, write_jsonl

CODE = """\
def fix(record):
    if record["n"] == 2:
        return None
    answers = [10 // (record["n"] - 3)] * record["n"]
    return [{"question": f"q{i}?", "answer": f"{record['n']}: {a}"} for i, a in enumerate(answers)]
"""
RECORDS = [{"n": n} for n in (1, 2, 3, 4)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "tools.py").write_text(CODE)
    return tmp_path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_record_becomes_none_one_or_several_that_keep_its_origin(build, folder, name):
    (folder / name).write_text("\n".join(map(json.dumps, RECORDS)) if name == "a.jsonl" else json.dumps(RECORDS))
    summary = build(sources=[name], transform="tools.py:fix", read=False)
    rows = stored_rows(summary.url, "train")
    assert [row["origin"] for row in rows] == [f"{name}:1", *[f"{name}:4"] * 4]
    assert summary.records.model_dump(include={"read", "kept", "rejected"}) == {
        "read": 7,
        "kept": 5,
        "rejected": {"filtered": 1, "transform_error": 1},
    }


def test_an_exception_names_the_functions_line_and_counts_as_a_fault(build, folder):
    with pytest.raises(SftError, match=r":3: ZeroDivisionError at tools.py:4, in fix"):
        build(RECORDS, transform="tools.py:fix", max_reject_fraction=0.1)


def test_editing_the_function_rebuilds_its_source_and_only_that(build, folder):
    sources = [
        {"path": write_jsonl("a.jsonl", RECORDS[:1]), "transform": "tools.py:fix"},
        write_jsonl("b.jsonl", chats(2)),
    ]
    runs = [build(sources=sources, out="out") for _ in range(2)]
    (folder / "tools.py").write_text(CODE.replace("10", "20"))
    runs.append(build(sources=sources, out="out"))
    assert [run.summary.partitions.encoded for run in runs] == [2, 0, 1]
    assert [run.trained[0] for run in runs[1:]] == [["1: -5<|im_end|>"], ["1: -10<|im_end|>"]]


def test_a_module_can_import_its_neighbours(build, folder):
    (folder / "own_package").mkdir()
    (folder / "own_package/words.py").write_text("ANSWER = 'yes'")
    code = "from .words import ANSWER\ndef fix(record): return {'question': 'q', 'answer': ANSWER}"
    (folder / "own_package/module.py").write_text(code)
    assert build(RECORDS[:1], transform="own_package.module:fix").trained == [["yes<|im_end|>"]]


def test_it_sees_every_column_runs_before_where_and_may_return_numpys_values(build, folder):
    pd.DataFrame({"odd name": [1, 5]}).to_parquet("a.parquet")

    def fix(record):
        return {
            "question": ("a", "b"),
            "answer": np.float64(record["odd name"] / 2),
            "size": np.int64(record["odd name"]),
        }

    built = build(sources=["a.parquet"], transform=fix, where="size > 2", keep=["size"])
    assert (built.trained, built.rows[0]["size"]) == ([["2.5<|im_end|>"]], "5")


def test_the_identity_changes_no_row(build):
    records = ['{"question": "Price?", "answer": 1.50}', *chats(2), json.dumps(chats(1, 5)[0]["messages"])]
    plain, same = build(records), build(records, transform=lambda record: record)
    assert [row["labels"] for row in same.rows] == [row["labels"] for row in plain.rows]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("tools.py:fxi", 'no function "fxi". It defines: fix'),
        ("tool.py:fix", "Cannot read the transform"),
        ("no_such_module:fix", "no Python module"),
        ("broken.py:fix", "NameError at broken.py:2"),
        (lambda record: "text", "gave a str"),
    ],
)
def test_a_transform_that_cannot_work_gets_one_message(build, folder, transform, message):
    (folder / "broken.py").write_text("\nnonsense")
    with pytest.raises(SftError, match=message):
        build(RECORDS, transform=transform)


@pytest.mark.parametrize("transform", ["tools.py", "https://example.org/tools.py:fix"])
def test_a_name_of_another_form_is_refused_with_the_recipe(build, transform):
    with pytest.raises(ValidationError, match="transform"):
        build(RECORDS, transform=transform)


@pytest.mark.slow
def test_a_notebooks_function_reaches_the_workers_and_its_globals_are_in_the_key(folder):
    write_jsonl("a.jsonl", RECORDS[:1])
    cell = f"""
import importlib.util
from sft_core import Recipe, prepare
def fix(record):
    assert importlib.util.find_spec("torch")
    print("a word of the user's")
    return {{"question": "q", "answer": WORD}}
for WORD in ("one", "one", "one two"):
    summary = prepare(Recipe(sources=["a.jsonl"], out="out", tokenizer={tokenizer_path("smol")!r}, transform=fix))
    print(summary.partitions.encoded, summary.splits["train"].trained_tokens)
"""
    assert subprocess.check_output([sys.executable, "-c", cell], text=True).split() == ["1", "2", "0", "2", "1", "3"]


@pytest.mark.slow
def test_nothing_that_reads_a_dataset_imports_its_transform(build, folder):
    (folder / "tools.py").write_text("open('imported', 'w').close()\ndef same(record): return record")
    url = build(chats(8), BYTES, template="plain", transform="tools.py:same", keep=["id"], out="out").url
    (folder / "imported").unlink()
    reading = f"""
from sft_core import open_dataset
from sft_core.cli import app
dataset = open_dataset({url!r})
assert len(list(dataset.loader("train", 4))) == 2 and dataset.tokenizer()
for words in ("inspect --report r.html", "rejects", "verify", "train --direct --out m --max-steps 1 --model {BYTES}"):
    name, *options = words.split()
    app([name, {url!r}, *options], standalone_mode=False)
"""
    subprocess.run([sys.executable, "-c", reading], check=True, capture_output=True)
    assert ((folder / "m/config.json").exists(), (folder / "imported").exists()) == (True, False)
