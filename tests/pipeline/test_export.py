import json
import re

import pytest

from sft_core import Recipe, SftError
from sft_core.pipeline.export import export
from tests.stages.encode.templates.audit_chats import CHATS, LONG_CHAT
from tests.stages.ingest.test_shapes import AGENT_SHAPES, PLAIN_SHAPES
from tests.support import chat, chats, read_jsonl, sft, tokenizer_path, trl_template, write_jsonl

RECORDS = [
    *CHATS.values(),
    LONG_CHAT,
    *AGENT_SHAPES.values(),
    *PLAIN_SHAPES.values(),
    chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": False}},
    {"text": "A long text. " * 300},
    {"src": "あ\n" * 299 + "あ", "trg": "a\n" * 299 + "a"},
    *chats(30),
]


@pytest.mark.slow
@pytest.mark.parametrize("train_on", ["all-turns", "last-turn"])
def test_preparing_an_export_again_gives_the_same_rows_on_the_same_sides(build, tmp_path, train_on):
    shared = {"tokenizer": tokenizer_path("smol"), "template": trl_template("qwen3"), "max_length": 400, "dedup": False}
    source = {"path": write_jsonl(tmp_path / "a.jsonl", RECORDS), "weight": 1.5}
    first = {"sources": [source], "val_fraction": 0.3, "train_on": train_on, "system": "Be plain."}
    built = build(**shared, **first)
    export(Recipe(**shared, **first, out=tmp_path / "out"))
    for side in ("train", "val"):
        again = build(**shared, sources=[tmp_path / f"out/{side}.jsonl"])
        rows = [[(row["input_ids"], row["labels"]) for row in rows] for rows in (getattr(built, side), again.rows)]
        assert rows[0] == rows[1] != []


@pytest.mark.slow
def test_an_export_is_in_openais_form_with_its_kept_columns_and_its_ledger(tmp_path):
    source = write_jsonl(
        tmp_path / "a.jsonl", [CHATS["one call"] | {"id": 7}, CHATS["an untrained answer"], {"text": " "}]
    )
    options = "--tokenizer", tokenizer_path("smol"), "--template", trl_template("qwen2_5"), "--max-reject-fraction", 1
    done = sft("export", source, *options, "--out", tmp_path / "out", "--keep", "id", "--val-fraction", 0, "--json")
    assert json.loads(done.stdout)["lines"] == {"train": 2, "val": 0}
    first, second = read_jsonl(tmp_path / "out/train.jsonl")
    assert (first["id"], first["tools"]) == ("7", CHATS["one call"]["tools"])
    assert first["messages"][2]["tool_calls"][0]["function"]["arguments"] == '{"place": "Arg1x"}'
    assert second["messages"] == CHATS["an untrained answer"]["messages"]
    assert [line["reason"] for line in read_jsonl(tmp_path / "out/export.rejects")] == ["empty_text"]


def test_an_export_never_overwrites_its_input(tmp_path):
    source = write_jsonl(tmp_path / "train.jsonl", chats(2))
    with pytest.raises(SftError, match="one of the inputs"):
        export(Recipe(sources=[source], out=tmp_path, tokenizer=tokenizer_path("smol")))


def calls(*ids):
    made = [{"type": "function", "function": {"name": f"f{n}", "arguments": "{}"}} for n in range(len(ids))]
    return {
        "role": "assistant",
        "tool_calls": [call | ({"id": given} if given else {}) for call, given in zip(made, ids, strict=True)],
    }


def result(text, **link):
    return {"role": "tool", "content": text, **link}


ASK, ANSWER = chat("Go.", "Done.")["messages"]
CALLING = {
    "no ids": [calls(None), result("f0")],
    "two rounds": [calls(None, None), result("f0"), result("f1"), ANSWER, ASK, calls(None), result("f0")],
    "results by name": [calls(None, None), result("f1", name="f1"), result("f0", name="f0")],
    "ids on calls alone": [calls("call_a", "call_b"), result("f0"), result("f1")],
    "ids on results alone": [calls(None), result("f0", tool_call_id="7")],
    "an id like ours": [calls(None, "call00000"), result("f1", tool_call_id="call00000"), result("f0")],
    "all ids": [calls("call_a", "call_b"), result("f1", tool_call_id="call_b"), result("f0", tool_call_id="call_a")],
}


def test_each_exported_result_names_its_call_and_ids_that_were_given_stay(tmp_path):
    records = [{"messages": [ASK, *messages, ANSWER], "case": name} for name, messages in CALLING.items()]
    settings = {
        "tokenizer": tokenizer_path("smol"),
        "template": trl_template("qwen2_5"),
        "val_fraction": 0,
        "dedup": False,
    }
    export(
        Recipe(sources=[write_jsonl(tmp_path / "a.jsonl", records)], out=tmp_path / "out", keep=["case"], **settings)
    )
    lines = read_jsonl(tmp_path / "out/train.jsonl")
    assert len(lines) == len(CALLING)
    for line in lines:
        made = [call for message in line["messages"] for call in message.get("tool_calls", [])]
        given = [call.get("id") for message in CALLING[line["case"]] for call in message.get("tool_calls", [])]
        for call, own in zip(made, given, strict=True):
            assert call["id"] == own if own else re.fullmatch("[A-Za-z0-9]{9}", call["id"])
        waiting = {call["id"]: call["function"]["name"] for call in made}
        assert len(waiting) == len(made)
        for message in line["messages"]:
            if message["role"] == "tool":
                assert waiting.pop(message["tool_call_id"]) == message["content"], line["case"]
        assert not waiting
