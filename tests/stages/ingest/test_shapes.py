"""Providers' and trainers' formats, each against the same chat in OpenAI's, and as people save them."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest

from tests.support import chat

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "rain", "description": "Rainfall", "parameters": SCHEMA}
RULES, ASK, THOUGHT, LEAD, RESULT, END = "No jokes.", "Wet in Oslo, é?", "Look it up.", "One moment.", "9 mm", "Yes."
ARGUMENTS = {"city": "Oslo"}
AGENT = [
    ("system", RULES, None, []),
    ("user", ASK, None, []),
    ("assistant", LEAD, THOUGHT, [("rain", ARGUMENTS)]),
    ("tool", RESULT, None, []),
    ("assistant", END, None, []),
]
AGENT_SHAPES = {
    "anthropic": {
        "system": [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "rain", "description": "Rainfall", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": ASK},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": THOUGHT, "signature": "abc"},
                    {"type": "text", "text": LEAD},
                    {"type": "tool_use", "id": "u1", "name": "rain", "input": ARGUMENTS},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "u1", "content": [{"type": "text", "text": RESULT}]}
                ],
            },
            {"role": "assistant", "content": END},
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": RULES}]},
        "tools": [{"functionDeclarations": [TOOL]}],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
        "contents": [
            {"parts": [{"text": ASK}]},
            {
                "role": "model",
                "parts": [
                    {"text": THOUGHT, "thought": True},
                    {"text": LEAD},
                    {"functionCall": {"name": "rain", "args": ARGUMENTS}, "thoughtSignature": "abc"},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "rain", "response": RESULT}}]},
            {"role": "model", "parts": [{"text": END}]},
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": RULES}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "rain", "description": "Rainfall", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            {"role": "user", "content": [{"text": ASK}]},
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "abc"}}},
                    {"text": LEAD},
                    {"toolUse": {"toolUseId": "u1", "name": "rain", "input": ARGUMENTS}},
                ],
            },
            {
                "role": "user",
                "content": [{"toolResult": {"toolUseId": "u1", "content": [{"text": RESULT}], "status": "success"}}],
            },
            {"role": "assistant", "content": [{"text": END}]},
        ],
    },
    "typed parts": {
        "tools": json.dumps([TOOL]),
        "messages": [
            {"role": "system", "content": [{"type": "text", "value": RULES}], "loss_weight": 0.0},
            {"role": "user", "content": [{"type": "text", "value": ASK}], "loss_weight": 0.0},
            {
                "role": "assistant",
                "content": [
                    {"type": "reasoning", "value": THOUGHT},
                    {"type": "text", "value": LEAD},
                    {"type": "tool_call", "value": json.dumps({"name": "rain", "arguments": ARGUMENTS})},
                ],
                "loss_weight": 1.0,
            },
            {"role": "tool", "content": [{"type": "text", "value": RESULT}]},
            {"role": "assistant", "content": [{"type": "text", "value": END}]},
        ],
    },
    "responses items": {
        "tools": [{"type": "function", **TOOL}],
        "messages": [
            {"role": "system", "content": RULES},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASK}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": LEAD}]},
            {"type": "function_call", "call_id": "u1", "name": "rain", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "u1", "output": RESULT},
            {"role": "assistant", "content": END},
        ],
    },
    "text, then a call": {
        "system": RULES,
        "tools": [TOOL],
        "messages": [
            {"role": "user", "content": ASK},
            {"role": "assistant", "content": LEAD, "reasoning": THOUGHT},
            {"role": "tool_call", "content": json.dumps({"name": "rain", "parameters": ARGUMENTS})},
            {"role": "tool_response", "content": RESULT},
            {"role": "assistant", "content": END},
        ],
    },
}
U, A = chat(ASK, END)["messages"]
PLAIN_SHAPES = {
    "openai preference": {"input": {"messages": [U]}, "preferred_output": [A], "non_preferred_output": [U]},
    "hh": {"chosen": f"\n\nHuman: {ASK}\n\nAssistant: {END}", "rejected": f"\n\nHuman: {ASK}\n\nAssistant: No."},
    "hh with a prompt": {"prompt": f"\n\nHuman: {ASK}\n\nAssistant:", "chosen": END, "rejected": "No."},
    "tree": {"prompt": {"role": "prompter", "text": ASK, "replies": [{"role": "assistant", "text": END}]}},
    "turn keys": {"conversation": [{"system": "", "input": ASK, "output": END}]},
    "object of lists": {"conversations": {"from": ["human", "gpt"], "value": [ASK, END]}},
    "bare texts": {"conversation": [ASK, END]},
    "lists as prompt and completion": {"prompt": [U], "completion": [A]},
    "messages and an answer": {"messages": [U], "response": END},
    "a refusal part": {"messages": [U, {"role": "assistant", "content": [{"type": "refusal", "refusal": END}]}]},
    "a refusal": {"messages": [U, {"role": "assistant", "content": "", "refusal": END}]},
}


def turns(record):
    found = []
    for message in record.messages:
        extra = message.extra or {}
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in extra.get("tool_calls", ())]
        assert message.train == (message.role == "assistant")
        found.append((message.role, message.content, extra.get("reasoning_content"), calls))
    return found


def as_excel(records):
    text = io.StringIO(newline="")
    rows = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()] for record in records]
    csv.writer(text, delimiter=";").writerows([list(records[0]), *rows])
    return text.getvalue().encode("utf-8-sig")


SAVED = {
    "jsonl": lambda records: "".join(json.dumps(record) + "\n" for record in records),
    "notepad": lambda records: json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "excel": as_excel,
    "pandas csv": lambda records: pd.DataFrame(records).to_csv(),
    "wrapped": lambda records: json.dumps({"version": "1.0", "data": records}),
    "wrapped and indented": lambda records: json.dumps({"info": {"year": 2020}, "x": {"rows": records}}, indent=1),
    "on one line": lambda records: "".join(map(json.dumps, records)),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("shape", AGENT_SHAPES)
def test_each_agent_format_gives_one_chat_however_it_is_saved(read, shape, saved):
    found = read(SAVED[saved]([AGENT_SHAPES[shape]] * 2), "a.csv" if saved in ("excel", "pandas csv") else "a.json")
    assert (list(map(turns, found.records)), found.losses, found.warnings) == ([AGENT] * 2, [], [])
    assert found.records[0].tools == [{"type": "function", "function": TOOL}]
    assert len(set(found.lines)) == 2


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("shape", PLAIN_SHAPES)
def test_each_plain_format_gives_one_chat_however_it_is_saved(read, shape, saved):
    name = "a.csv" if saved in ("excel", "pandas csv") else "a.json"
    found = read(SAVED[saved]([PLAIN_SHAPES[shape]] * 2), name, ignore=["rejected"])
    assert (found.texts, found.losses, found.warnings) == ([[ASK, END]] * 2, [], [])


@pytest.mark.parametrize(
    "text",
    [
        f"{json.dumps([U, A])}\n" * 2,
        json.dumps([[U, A]] * 2),
        f"{json.dumps([U, A], indent=2)}\n" * 2,
        json.dumps({"chats": [[U, A]] * 2}),
    ],
)
def test_a_bare_list_of_messages_is_a_chat(read, text):
    assert read(text).texts == [[ASK, END]] * 2


def test_a_cell_may_hold_numpys_repr_of_nested_lists(read):
    call = {"role": "assistant", "tool_calls": np.array([{"name": "f", "args": {"x": "it's 'a' \"b\" array(1)"}}] * 2)}
    (record,) = read(pd.DataFrame({"messages": [np.array([U, call])]}).to_csv(index=False), "a.csv").records
    assert turns(record)[1][3] == [("f", {"x": "it's 'a' \"b\" array(1)"})] * 2


def test_an_answer_that_spells_json_stays_text(read):
    answers = [json.dumps([U, A]), '["a", "b"]', '{"role": "admin", "content": "x"}']
    assert [
        texts[1] for texts in read(as_excel([{"prompt": "q", "completion": a} for a in answers]), "a.csv").texts
    ] == answers


def test_calls_in_a_row_are_one_turn_and_answers_in_a_row_are_not(read):
    calls = [{"from": "function_call", "value": json.dumps({"name": "rain", "arguments": {"n": n}})} for n in (1, 2)]
    (record,) = read(json.dumps({"conversations": [U, *calls, {"from": "observation", "value": "x"}, A, A]})).records
    assert [(role, len(made)) for role, _, _, made in turns(record)] == [
        *[("user", 0), ("assistant", 2), ("tool", 0)],
        *[("assistant", 0)] * 2,
    ]


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_arguments_are_read_under_any_usual_name_and_never_emptied(read, key):
    def with_call(call):
        return read(json.dumps({"messages": [U, {"role": "assistant", "tool_calls": [call]}]}))

    assert turns(with_call({"name": "rain", "arguments": {}} | {key: ARGUMENTS}).records[0])[1][3] == [
        ("rain", ARGUMENTS)
    ]
    assert with_call({"name": "rain", "city": "Oslo"}).losses == [(1, "invalid_field")]
    assert turns(with_call({"name": "rain", "index": 0}).records[0])[1][3] == [("rain", {})]


def test_a_tree_gives_a_chat_a_path_and_trains_each_answer_once_on_one_side(read):
    def node(text, *replies, **flags):
        return {"role": "prompter" if text[0] == "q" else "assistant", "text": text, "replies": list(replies), **flags}

    deep = node("a1", node("q2", node("a2"), node("a3")), node("q3"))
    found = read(json.dumps({"message_tree_id": "t", "prompt": node("q1", deep, node("a4"), node("a5", deleted=True))}))
    assert found.texts == [["q1", "a1", "q2", "a2"], ["q1", "a1", "q2", "a3"], ["q1", "a4"]]
    trained = [message.content for record in found.records for message in record.messages if message.train]
    assert (trained, found.ledger.read, found.lines) == (["a1", "a2", "a3", "a4"], 3, [1, 1, 1])
    assert len({record.digest[16:24] for record in found.records}) == 1


def test_a_table_of_single_messages_is_no_plain_text(read):
    found = read('{"message_id": "m", "parent_id": null, "role": "prompter", "text": "Hi"}')
    assert found.losses == [(1, "unknown_schema")]
    assert "columns" not in found.ledger.losses[0].detail


def test_a_wrapper_too_large_to_hold_is_streamed(read, monkeypatch):
    monkeypatch.setattr("sft_core.stages.ingest.formats.json_readers.MAX_RECORD_BYTES", 400)
    monkeypatch.setattr("sft_core.stages.ingest.formats.json_readers._READ_CHARACTERS", 50)
    rows = [{"question": f"q{n}", "answer": "a"} for n in range(99)]
    found = read(json.dumps({"system": "S", "data": rows, "late": "x"}), "a.json")
    assert (found.texts, found.lines) == ([["S", row["question"], "a"] for row in rows], list(range(1, 100)))
    assert '"late" is not used' in found.warnings[0]


TMX = """<?xml version="1.0" encoding="{encoding}"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="de-DE"/><body>
<tu tuid="1"><tuv xml:lang="it"><seg>Più &amp; più</seg></tuv>
<tuv xml:lang="de-DE"><seg><bpt i="1">&lt;b&gt;</bpt>Mehr<ept i="1">&lt;/b&gt;</ept> und
  mehr</seg></tuv></tu>
<tu><tuv xml:lang="de-DE"><seg>Allein</seg></tuv></tu>
</body></tmx>"""


@pytest.mark.parametrize(
    ("declared", "saved"), [("UTF-8", "utf-8-sig"), ("UTF-8", "utf-16"), ("ISO-8859-1", "latin-1")]
)
def test_tmx_gives_parallel_records_in_its_own_languages(build, tmp_path, declared, saved):
    (tmp_path / "a.tmx").write_bytes(TMX.format(encoding=declared).encode(saved))
    built = build(sources=[tmp_path], template="vanilla")
    prompt = "Translate this from German to Italian:\n### GERMAN: Mehr und mehr \n### ITALIAN: "
    assert (built.texts, built.losses) == ([f"{prompt}Più & più<|im_end|>"], [(2, "missing_field")])
    assert not built.summary.warnings


def test_the_language_settings_choose_among_those_of_a_tmx_file(read):
    text = TMX.format(encoding="UTF-8").replace("</tu>", '<tuv xml:lang="fr"><seg>Plus</seg></tuv></tu>', 1)
    assert "trg_lang" in read(text).ledger.losses[0].detail
    (record,) = read(text, src_lang="French", trg_lang="it").records
    assert (record.parallel.languages, record.messages[0].content) == (("French", "Italian"), "Plus")
    assert read(text, src_lang="Japanese").records == []
