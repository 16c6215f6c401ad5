"""Prompts in several columns, answers that are objects, tool use in other trainers' forms, spans and token ids."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import SftError
from tests.support import chat, load_tokenizer, read_jsonl, sft, tokenizer_path, trl_template, write_jsonl

U, A = chat("q", "a")["messages"]
SCHEMA = {"type": "object", "properties": {"type": {"type": "string", "enum": ["STRING"]}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"type": "it's"}}}


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"question": "Why?", "instruction": "Be brief.", "answer": "a"}, ["Be brief.\nWhy?", "a"]),
        ({"instruction": "q", "context": "c", "input": "i", "output": "a"}, ["q\ni\nc", "a"]),
        ({"prompt": "Be brief: Why?", "question": "Why?", "answer": "a"}, ["Be brief: Why?", "a"]),
        ({"question": "q", "choices": ["x", "y"], "answer": "B"}, ["q\nA. x\nB. y", "B"]),
        ({"question": "q", "options": ["(a) x", "(b) y"], "answer": "b"}, ["q\n(a) x\n(b) y", "b"]),
        ({"question": "q", "options": {"A": 1.50, "B": "y"}, "answer": "A"}, ["q\nA. 1.5\nB. y", "A"]),
        (
            {"question": "q", "choices": {"text": ["x", "y"], "label": ["C", "D"]}, "answer": "D"},
            ["q\nC. x\nD. y", "D"],
        ),
        ({"question": "q", "option_a": "x", "option_b": "y", "answer": "B"}, ["q\nA. x\nB. y", "B"]),
        ({"question": "Red or tan?", "choices": ["Red", "tan"], "answer": "tan"}, ["Red or tan?", "tan"]),
        ({"prompt": "q", "completion": "a", "options": {"temperature": 1}}, ["q", "a"]),
        ({"prompt": "q", "completion": {"é": [1, None]}}, ["q", '{"é": [1, null]}']),
        ({"input": {"x": 1}, "output": [{"kind": "oak"}]}, ['{"x": 1}', '[{"kind": "oak"}]']),
        ({"messages": [U, {"role": "assistant", "content": {"ok": True}}]}, ["q", '{"ok": true}']),
        (
            {"system": [{"text": "One."}, {"text": "Two"}, {"text": ", three."}], "messages": [U, A]},
            ["One.\nTwo, three.", "q", "a"],
        ),
    ],
)
def test_a_record_is_read_whole(read, record, texts):
    assert read(json.dumps(record), review=True).texts == [texts]


def test_an_object_keeps_the_spelling_of_its_numbers(read):
    assert read('{"prompt": "q", "completion": {"price": 1.50}}\n').texts == [["q", '{"price": 1.50}']]


def test_several_columns_make_one_answer(read, tmp_path):
    table = 'prompt,tool,args\nq,dig,"{""depth"": 2}"\n'
    assert read(table, "a.csv", columns={"completion": ["tool", "args"]}).texts == [
        ["q", '{"tool": "dig", "args": {"depth": 2}}']
    ]
    mapping = "--column", "completion=tool", "--column", "completion=args"
    assert '"depth"' in sft("preview", tmp_path / "a.csv", "--tokenizer", tokenizer_path("smol"), *mapping).stdout


@pytest.mark.parametrize("answer", [{"text": ["x"], "answer_start": [3]}, {"value": "x", "aliases": ["y"]}])
def test_a_wrapper_around_an_answer_is_not_trained_as_json(read, answer):
    found = read(json.dumps({"question": "q", "answer": answer}))
    ((advice, *_),) = found.ledger.advice.values()
    assert read(json.dumps({"question": "q", "answer": answer}), **advice.settings).texts == [["q", "x"]]


@pytest.mark.parametrize("wrap", ["{}", "[{}]"])
def test_a_tree_may_stand_at_the_top(read, wrap):
    tree = {"role": "prompter", "text": "q", "replies": [{"role": "assistant", "text": t, "replies": []} for t in "ab"]}
    assert read(wrap.format(json.dumps(tree))).texts == [["q", "a"], ["q", "b"]]


@pytest.mark.parametrize(
    "field", [{"image": "a.jpg"}, {"images": ["a.png"]}, {"video": "a.mp4"}, {"file_name": "a.JPG"}]
)
def test_a_record_with_an_image_is_never_trained_as_text(build, field):
    with pytest.raises(SftError, match="a video or a sound" if "video" in field else "no image processor") as stop:
        build([chat("<image>\nWhat is it?", "A hat.") | field])
    assert "system" not in str(stop.value)
    assert len(build([chat("q", "a") | dict.fromkeys(field)]).rows) == 1


GLAIVE = {
    "system": "SYSTEM: You help with access to the following functions. Use them if required -\n"
    + json.dumps(TOOL["function"], indent=4),
    "chat": "USER: q\n\n\n"
    'ASSISTANT: <functioncall> {"name": "f", "arguments": \'{"type": "it\'s"}\'} <|endoftext|>\n\n\n'
    "FUNCTION RESPONSE: 7\n\n\nASSISTANT: a <|endoftext|>\n\n\n",
}
GLM_TURN = {"role": "tool", "name": "f", "parameters": {"type": "it's"}, "observation": 7}
GEMINI_SCHEMA = {"type": "OBJECT", "properties": {"type": {"type": "STRING", "enum": ["STRING"]}}}
TWICE_ENCODED = {"type": "function", "function": {"name": "f", "arguments": json.dumps(json.dumps({"type": "it's"}))}}


def agent(call=CALL, **fields):
    turns = [U, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}, A]
    return {"system": "You help.", "tools": [TOOL], "messages": turns} | fields


@pytest.mark.parametrize(
    "record",
    [
        GLAIVE,
        agent(tools=[TOOL["function"]], messages=[U, GLM_TURN, A]),
        agent(tools=[{"functionDeclarations": [TOOL["function"] | {"parameters": GEMINI_SCHEMA}]}]),
        agent(tools=[{"name": "f", "description": "d", "input_schema": SCHEMA, "cache_control": {"type": "x"}}]),
        agent(
            tools=[{"toolSpec": {"name": "f", "description": "d", "inputSchema": {"json": SCHEMA}}}, {"cachePoint": {}}]
        ),
        agent(TWICE_ENCODED),
    ],
)
def test_other_forms_of_tool_use_give_the_row_of_openais(build, record):
    ours, theirs = (build([each], template=trl_template("qwen2_5")) for each in (record, agent()))
    assert (ours.texts, ours.trained) == (theirs.texts, theirs.trained)


@given(order=st.permutations(range(4)), key=st.sampled_from(["tool_call_id", "name"]))
def test_results_follow_the_order_of_their_calls(read, order, key):
    calls = [{"id": f"f{n}", "function": {"name": f"f{n}", "arguments": {}}} for n in range(4)]
    results = [{"role": "tool", key: f"f{n}", "content": str(n)} for n in order]
    record = {"messages": [U, {"role": "assistant", "tool_calls": calls}, *results, A]}
    assert read(json.dumps(record)).texts == [["q", "", "0", "1", "2", "3", "a"]]


def test_ernie_lists_turns_with_a_label_for_each(read):
    found = read(json.dumps({"system": "s", "src": ["q", "r"], "tgt": ["a", "b"], "label": [0, 1]}), review=True)
    assert (found.texts, found.trained, found.warnings) == ([["s", "q", "a", "r", "b"]], [["b"]], [])


def test_lists_in_two_languages_are_not_taken_for_ernie(read):
    record = json.dumps({"src": ["Der Zug kommt heute leider zu spät."], "tgt": ["The train is very late today."]})
    with pytest.raises(SftError, match="two languages") as stop:
        read(record, review=True)
    assert [read(record, review=True, **way.settings).records[0].kind for way in stop.value.advice] == [
        "parallel",
        "chat",
    ]


def test_personachat_trains_the_true_candidate_after_the_persona(read):
    turns = [{"history": ["q"], "candidates": ["x", "a"]}, {"history": ["q", "a", "r"], "candidates": ["y", "b"]}]
    whole = read(json.dumps({"personality": ["I ski.", "I hum."], "utterances": turns}))
    assert (whole.texts, whole.trained) == ([["I ski.\nI hum.", "q", "a", "r", "b"]], [["a", "b"]])
    assert read(json.dumps({"personality": ["I ski."]} | turns[1])).trained == [["b"]]


def with_spans(pieces):
    details, start = [], 0
    for text, train in pieces:
        details.append({"begin_offset": start, "end_offset": start + len(text) - 1, "train": train})
        start += len(text)
    return {"messages": [U, {"role": "assistant", "content": "".join(t for t, _ in pieces), "train_detail": details}]}


@pytest.mark.parametrize(("tokenizer", "template"), [("smol", "auto"), ("sentencepiece", "llama2")])
@settings(max_examples=8)
@given(
    pieces=st.lists(st.tuples(st.sampled_from([" oak", " 日本語", " tall tree", " 👩‍🔬"]), st.booleans()), max_size=4)
)
def test_a_span_mask_trains_its_spans_and_the_stop_and_changes_no_token(build, tokenizer, template, pieces):
    record = with_spans([("No", False), *pieces, (" yes", True)])
    built = build([record], tokenizer, template=template)
    plain = build([chat("q", record["messages"][1]["content"])], tokenizer, template=template)
    assert built.rows[0]["input_ids"] == plain.rows[0]["input_ids"]
    expected = "".join(text for text, train in pieces if train) + " yes" + built.tokenizer.eos_token
    assert "".join("".join(built.trained[0]).split()) == "".join(expected.split())


def test_parts_may_carry_the_mask_and_a_bad_span_is_rejected(build):
    parts = [{"type": "text", "text": "Moss.", "train": False}, {"type": "text", "text": " Tin."}]
    overlapping = with_spans([("ab", True), ("cd", False)])
    overlapping["messages"][1]["train_detail"][1]["begin_offset"] = 1
    built = build([{"messages": [U, A | {"content": parts}]}, overlapping])
    assert (built.trained, built.losses) == ([[" Tin.<|im_end|>"]], [(2, "invalid_field")])


IDS, LABELS = [1, 400, 500, 600, 2], [-100, -100, 500, 600, 2]


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": IDS, "labels": LABELS},
        {"input_ids": IDS, "completion_mask": [0, 0, 1, 1, 1], "text": "ignored"},
        {"input_ids": [*IDS, 2], "labels": [*LABELS, 2], "attention_mask": [1, 1, 1, 1, 1, 0]},
    ],
)
def test_a_row_of_ids_is_trained_as_it_is(build, record):
    built = build([record, chat("q", "a"), record])
    assert ((built.rows[0]["input_ids"], built.rows[0]["labels"]), built.losses) == ((IDS, LABELS), [(3, "duplicate")])


def test_rows_of_ids_are_checked_like_any_other(build):
    secret = load_tokenizer("smol").encode("My key is " + "ghp_" + "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xY1zC3")
    bad = [
        {"input_ids": [1, 10**6]},
        {"input_ids": [1, 2**40]},
        {"input_ids": IDS, "labels": [*IDS[1:], -100]},
        {"input_ids": IDS, "labels": [2]},
        {"input_ids": IDS, "labels": [-100] * 5},
        {"input_ids": IDS * 20, "labels": LABELS * 20},
        {"input_ids": secret},
    ]
    built = build([*bad, {"input_ids": list(range(100, 200))}], max_length=64)
    assert [reason for _, reason in built.losses] == [*["invalid_field"] * 4, "no_answer", "too_long", "secret"]
    assert [row["length"] for row in built.rows] == [64, 36]


def test_an_export_keeps_spans_and_ids(build, tmp_path):
    records = [with_spans([("Moss.", False), (" Tin.", True)]), {"input_ids": IDS, "labels": LABELS}]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    sft("export", source, "--tokenizer", tokenizer_path("smol"), "--out", tmp_path / "out", "--val-fraction", 0)
    assert read_jsonl(tmp_path / "out" / "train.jsonl") == records
