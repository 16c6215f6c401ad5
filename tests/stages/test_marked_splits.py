"""Splits that the input has of its own, and the sizes of those that are drawn."""

import json
from collections import Counter

import pandas as pd
import pytest

from sft_core import Recipe
from sft_core.pipeline.chunks import write_chunks
from sft_core.pipeline.export import export
from tests.support import BYTES, chat, chats, write_jsonl


@pytest.fixture
def sides(build, tmp_path, monkeypatch):
    """Builds, and gives the side of each record by its origin, or the reason why it has none."""
    monkeypatch.chdir(tmp_path)

    def run(*sources, **settings):
        built = build(None, BYTES, sources=list(sources), **{"template": "chatml"} | settings)
        return {r["origin"]: r["reason"] for r in built.rejects} | {row["origin"]: row["split"] for row in built.rows}

    return run


def marked(values, wrap=lambda value: {"split": value}):
    return [{"question": f"q{n}", "answer": "a"} | wrap(value) for n, value in enumerate(values)]


def in_order(found):
    return [found[origin] for origin in sorted(found)]


@pytest.mark.parametrize(
    ("values", "wrap"),
    [
        (["train", "test", "validation"], lambda value: {"split": value}),
        (["TRAIN", "Test", "dev"], lambda value: {"Split": value}),
        (["train_sft", "test_sft", "val"], lambda value: {"data_split": value}),
        (["train", "eval", "valid"], lambda value: {"metadata": {"split": value}}),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_split_column_holds_out_test_records_and_sends_validation_there(sides, values, wrap, name):
    records = marked(values, wrap)
    write_jsonl(name, records) if name == "a.jsonl" else pd.DataFrame(records).to_parquet(name)
    assert in_order(sides(name, val_fraction=0.99, max_reject_fraction=0)) == ["train", "held_out", "val"]


def test_a_split_column_counts_only_where_some_record_says_train_and_it_is_not_ignored(sides):
    write_jsonl("a", marked(["test", "validation"]))
    write_jsonl("b", [{"text": "Some words.", "split": "train"}])
    assert in_order(sides("a")) == ["train", "train"]
    assert in_order(sides("a", "b")) == ["held_out", "val", "train"]
    assert in_order(sides("a", "b", ignore=["split"])) == ["train"] * 3
    assert in_order(sides({"path": "a", "split": "train"}, "b")) == ["train"] * 3


def test_a_source_pinned_to_train_still_holds_back_what_its_own_column_does(sides):
    write_jsonl("a", marked(["train", "test", "validation"]))
    assert in_order(sides({"path": "a", "split": "train"})) == ["train", "held_out", "held_out"]


def test_records_that_say_train_are_drawn_for_validation_if_none_says_validation(sides):
    write_jsonl("a", marked(["train"] * 40 + ["test"]))
    assert set(sides("a", val_fraction=0.5).values()) == {"train", "val", "held_out"}


@pytest.mark.parametrize(
    ("names", "sources"),
    [
        (["d/train.jsonl", "d/test.jsonl", "d/val.jsonl"], ["d/*.jsonl"]),
        (["d/train.jsonl", "d/test.jsonl", "d/val.jsonl"], ["d/train.jsonl", "d/test.jsonl", "./d/val.jsonl"]),
        (["d/Sums-Train-01.jsonl", "d/sums_test.jsonl", "d/sums.dev.jsonl"], ["d/*"]),
        (["d/train/0.jsonl", "d/test/0.jsonl", "d/validation/0.jsonl"], ["d/*/*.jsonl"]),
        (["d/split=train/0.jsonl", "d/split=test/0.jsonl", "d/split=val/0.jsonl"], ["d/*/0.jsonl"]),
    ],
)
def test_beside_a_train_file_the_others_are_what_they_are_called(sides, tmp_path, names, sources):
    for name, record in zip(names, [chat("a", "b"), {"question": "It has no answer."}, chat("c", "d")], strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(name, [record])
    found = {origin.removeprefix("./"): side for origin, side in sides(*sources, max_reject_fraction=0).items()}
    assert [found[f"{name}:1"] for name in names] == ["train", "held_out", "val"]


def test_a_test_file_is_trained_alone_elsewhere_or_by_its_sources_word(sides, tmp_path):
    (tmp_path / "other").mkdir()
    for number, name in enumerate(["train.jsonl", "test.jsonl", "other/test.jsonl"]):
        write_jsonl(name, chats(1, number))
    assert sides("train.jsonl", "test.jsonl", out="o")["test.jsonl:1"] == "held_out"
    assert sides("test.jsonl", out="o") == {"test.jsonl:1": "train"}
    assert set(sides("train.jsonl", "other/test.jsonl", {"path": "test.jsonl", "split": "train"}).values()) == {"train"}


@pytest.mark.slow
def test_an_export_keeps_its_sides_when_it_is_prepared(sides, tmp_path):
    before = Counter(sides(write_jsonl("a", chats(40)), val_fraction=0.3).values())
    export(Recipe(sources=["a"], out="e", tokenizer=BYTES, template="chatml", val_fraction=0.3))
    assert Counter(sides("e/*.jsonl", val_fraction=0.3).values()) == before


@pytest.mark.parametrize(
    ("settings", "fewest", "most"),
    [
        ({"val_fraction": 0.2}, 540, 660),
        ({"val_fraction": 0.025}, 50, 50),
        ({"val_fraction": 0.2, "max_val": 50}, 50, 50),
    ],
)
def test_the_default_cap_holds_only_for_the_default_fraction(build, settings, fewest, most):
    summary = build(marked([None] * 3000), BYTES, read=False, template="plain", **settings)
    assert fewest <= summary.splits["val"].rows <= most


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (lambda n: chat("Classify this.", f"Class {n}", system=f"Text {n}"), {}),
        (lambda n: chat("Go on.", f"Story {n}"), {}),
        (lambda n: chat(f"q{n}", "a") | {"user": "unknown"}, {"columns": {"group": "user"}}),
    ],
)
def test_a_large_group_trains(sides, record, settings):
    write_jsonl("a", [*map(record, range(101)), *(r | {"user": "one"} for r in chats(3))])
    assert Counter(sides("a", val_fraction=1, **settings).values()) == {"train": 101, "val": 3}
    write_jsonl("a", map(record, range(100)))
    assert Counter(sides("a", val_fraction=1, **settings).values()) == {"val": 100}


def test_a_group_that_grows_too_large_gives_its_place_to_no_training_row(sides):
    records = chats(20)
    before = sides(write_jsonl("a", records), val_fraction=0.9, max_val=1)
    (line,) = [int(origin[2:]) for origin, side in before.items() if side == "val"]
    question = records[line - 1]["messages"][0]["content"]
    write_jsonl("a", records + [chat(question, f"Answer {n}") for n in range(100)])
    assert set(sides("a", val_fraction=0.9, max_val=1).values()) == {"train"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"both_directions": True}, {"columns": {"group": "book"}}])
def test_the_chunks_of_a_document_stay_on_one_side_with_no_setting(sides, tmp_path, options):
    documents = [
        {"src": f"あ{n}\nい{n}\nう{n}", "trg": f"a {n}\nb {n}\nc {n}", "book": f"book {n // 2}"} for n in range(30)
    ]
    recipe = Recipe(sources=[write_jsonl("a", documents)], out="chunks", tokenizer=BYTES, chunk_lines=1, **options)
    write_chunks(recipe, with_origin=False)
    found, by_document = sides("chunks", val_fraction=0.5), {}
    for line, text in enumerate((tmp_path / "chunks").read_text().splitlines(), 1):
        number = int(json.loads(text)["src"][1:])
        by_document.setdefault(number // 2 if "columns" in options else number, set()).add(found[f"chunks:{line}"])
    assert {frozenset(side) for side in by_document.values()} == {frozenset(["train"]), frozenset(["val"])}
