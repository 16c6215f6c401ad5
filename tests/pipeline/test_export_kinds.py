"""An export of pairs, labelled answers or weights builds again to the same rows, and TRL reads it as we do."""

import contextlib
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Recipe, SftError
from sft_core.data.examples import COLUMNS
from sft_core.pipeline.export import export
from tests.support import BYTES, chat, read_jsonl, tokenizer_path, trl_template, write_jsonl

PLAIN = {"tokenizer": BYTES, "template": "chatml", "dedup": False, "max_reject_fraction": 1}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(port):
    return answer(
        "", tool_calls=[{"type": "function", "function": {"name": "tide", "arguments": f'{{"at": "{port}"}}'}}]
    )


RESULT = {"role": "tool", "content": "4 m"}
PAIRS = [
    {"prompt": "Name a fruit.", "chosen": "Pear.", "rejected": "Leek.", "system": "Be brief."},
    {
        "chosen": chat("Hello.", "Hi.", "A nut?", "Pecan.")["messages"],
        "rejected": chat("Hello.", "Hi.", "A nut?", "No.")["messages"],
    },
    {"prompt": chat("Brest?")["messages"], "chosen": [call("Brest")], "rejected": [call("Cork")], "tools": TOOLS},
    {
        "prompt": chat("Cork?")["messages"],
        "chosen": [call("Cork"), RESULT, answer("4 m.")],
        "rejected": [answer("Low.")],
    },
    {
        "prompt": [*chat("Oban?")["messages"], call("Oban"), RESULT],
        "chosen": [answer("4 m.")],
        "rejected": [answer("9 m.")],
    },
]
LABELLED = [
    {"prompt": "Name a tree.", "completion": "Oak.", "label": True},
    chat("Hello.", "Hi.", "A bird?", "Bat.") | {"label": False},
]


@pytest.fixture(scope="module")
def exported(build, tmp_path_factory):
    """Returns the build and the lines of its training side, after checking that the export builds to the same rows."""

    def run(records, shared, again=None, **first):
        folder = tmp_path_factory.mktemp("export")
        first = {"sources": [write_jsonl(folder / "a.jsonl", records)], "val_fraction": 0} | first
        built = build(**shared, **first)
        with mock.patch("sft_core.pipeline.workers.pool", contextlib.nullcontext):  # A worker takes seconds to start.
            summary = export(Recipe(**shared, **first, out=folder / "out"))
        for side in ("train", "val"):
            path, rows = folder / f"out/{side}.jsonl", getattr(built, side)
            assert summary.lines[side] == len(read_jsonl(path))
            assert columns(
                build(**shared, **again or {}, sources=[path]).rows if summary.lines[side] else []
            ) == columns(rows)
        return built, read_jsonl(folder / "out/train.jsonl")

    return run


def columns(rows):
    defaults = [{"loss_weights": [1] * row["length"]} for row in rows]
    return [
        default | {name: row[name] for name in COLUMNS if name in row}
        for row, default in zip(rows, defaults, strict=True)
    ]


@pytest.mark.parametrize(("kind", "records"), [("pairs", PAIRS), ("labelled", PAIRS + LABELLED)])
def test_trl_renders_each_exported_side_as_the_shards_hold_it(exported, kind, records):
    import datasets
    from trl.data_utils import apply_chat_template, is_conversational, maybe_extract_prompt

    shared = PLAIN | {"kind": kind, "tokenizer": tokenizer_path("smol"), "template": trl_template("qwen2_5")}
    built, lines = exported(records, shared, loss_weight=0.5)
    assert not built.rejects
    tokenizer = built.tokenizer
    tokenizer.chat_template = trl_template("qwen2_5").read_text()
    assert len(datasets.Dataset.from_list(lines, on_mixed_types="use_json")) == len(built.train)
    for line, row in zip(lines, built.train, strict=True):
        assert is_conversational(line)
        assert maybe_extract_prompt(line) == line
        texts = apply_chat_template(line, tokenizer, tools=line.get("tools"))
        sides = {"chosen": "", "rejected": "rejected_"} if kind == "pairs" else {"completion": ""}
        for name, prefix in sides.items():
            ids, labels = row[f"{prefix}input_ids"], row[f"{prefix}labels"]
            start = next(place for place, label in enumerate(labels) if label != -100)
            assert (tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:])) == (texts["prompt"], texts[name])
        assert texts.get("label") == row.get("desirable")


TEXT = st.text("abc", min_size=1, max_size=30)
PAIR = st.builds(
    lambda history, chosen, rejected, weight: {
        "prompt": chat(*history[: len(history) - 1 + len(history) % 2], system="S")["messages"],
        "chosen": [answer(f"Y{chosen}")],
        "rejected": [answer(f"N{rejected}")],
        "w": weight,
    },
    st.lists(TEXT, min_size=1, max_size=7),
    TEXT,
    TEXT,
    st.sampled_from([1, 0.1, 3]),
)


@settings(max_examples=8)
@given(
    records=st.lists(PAIR, min_size=1, max_size=12),
    kind=st.sampled_from(["pairs", "labelled"]),
    max_history=st.sampled_from([None, 40]),
)
def test_weighted_pairs_that_lose_history_build_again_to_the_same_rows(exported, records, kind, max_history):
    shared = PLAIN | {"kind": kind, "max_length": 150, "max_history": max_history}
    exported([*records, PAIRS[0] | {"w": 2}], shared, loss_weight="w", val_fraction=0.2)


def test_both_labelled_lines_of_a_pair_have_the_history_that_fitted_the_longer(exported):
    prompt = chat("An early question.", "An early answer.", "Next?")["messages"]
    pair = {"prompt": prompt, "chosen": [answer("Long. " * 10)], "rejected": [answer("Short.")]}
    _, lines = exported([pair], PLAIN | {"kind": "labelled", "max_length": 150})
    assert [(line["prompt"], line["label"]) for line in lines] == [(prompt[2:], True), (prompt[2:], False)]


def test_a_chat_has_its_weights_in_its_messages_and_needs_no_setting(exported):
    record = chat("a", "b", "c", "d", "e", "f")
    record["messages"][1]["weight"], record["messages"][3]["weight"] = 0.1, 0
    _, (line,) = exported([record], PLAIN, loss_weight=3)
    assert [message.get("weight") for message in line["messages"]] == [None, 0.3, None, 0, None, 3]


@pytest.mark.parametrize(
    ("record", "train_on"),
    [
        ({"text": "A plain text."}, "all-turns"),
        ({"input_ids": [70, 71, 72], "labels": [-100, 71, 72]}, "all-turns"),
        (chat("All is", "trained."), "everything"),
    ],
)
def test_a_weight_that_no_message_can_hold_gets_a_column_in_every_line(exported, record, train_on):
    records, shared = [record | {"w": 0.25}, chat("a", "b") | {"w": 1}], PLAIN | {"train_on": train_on}
    _, lines = exported(records, shared, again={"loss_weight": "loss_weight"}, loss_weight="w")
    assert [line["loss_weight"] for line in lines] == [0.25, 1]
    with pytest.raises(SftError, match="loss_weight: loss_weight"):
        exported(records, shared, loss_weight="w")


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_sides_that_part_before_a_later_user_turn_build_again(exported, kind):
    sides = {
        name: chat("Hello.", first, "A nut?", "Pecan.")["messages"]
        for name, first in (("chosen", "Hi."), ("rejected", "Go."))
    }
    built, _ = exported([sides], PLAIN | {"kind": kind})
    assert built.train
