import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

U, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
ONE = [("user", "q", False), ("assistant", "a", True)]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


def turns(read, record, **settings):
    (found,) = read(json.dumps(record), "a.jsonl", **settings).records
    return [(message.role, message.content, message.train) for message in found.messages]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [U, A]},
        {"messages": json.dumps([U, A])},
        {"Messages": [{"Role": "User", "Content": "q"}, {"role": "Assistant", "content": "a", "tool_calls": None}]},
        {
            "messages": [
                U | {"content": [{"type": "text", "text": "q"}]},
                A | {"content": [{"type": "text", "text": "a"}]},
            ]
        },
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"conversation": [{"human": "q", "assistant": "a"}]},
        {"instruction": "q", "input": "", "output": "a", "system": "", "history": [], "text": "ignored"},
        {"instruction": "q", "response": "a"},
        {"prompt": "q", "completion": "a"},
        {"prompt": [U], "completion": [A]},
        {"question": "q", "answer": "a", "messages": None},
        {"input": "q", "output": "a"},
        {"prompt": "q", "chosen": "a", "rejected": "no"},
        {"prompt": "q", "chosen": [U, A], "rejected": [U, U]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}},
    ],
)
def test_each_schema_gives_the_same_chat(read, record):
    assert turns(read, record) == ONE


def test_alpaca_has_system_history_and_input(read):
    record = {"instruction": "Do", "input": "this", "output": "Done", "system": "Rules", "history": [["q", "a"]]}
    assert turns(read, record) == [
        ("system", "Rules", False),
        *ONE,
        ("user", "Do\nthis", False),
        ("assistant", "Done", True),
    ]


def test_preference_data_trains_only_the_chosen_answer_and_says_so(read):
    found = read(json.dumps({"chosen": [U, A, U, A]}))
    assert [message.train for message in found.records[0].messages] == [False, False, False, True]
    assert "chosen answer" in found.ledger.warnings[0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [U, {"role": "assistant", "content": None, "tool_calls": [CALL]}], "tools": [{"name": "f"}]},
        {
            "messages": [U, {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": 1}'}}],
            "functions": [{"name": "f"}],
        },
        {
            "conversations": [U, {"from": "function_call", "value": json.dumps(CALL["function"])}],
            "tools": '[{"name": "f"}]',
        },
    ],
)
def test_each_form_of_tool_call_is_read(read, record):
    (found,) = read(json.dumps(record)).records
    assert found.messages[1].extra == {"tool_calls": [CALL]}
    assert found.tools == [{"type": "function", "function": {"name": "f"}}]


def test_parquet_structs_do_not_leak_other_rows_keys(read):
    def record(arguments):
        return {
            "messages": [U, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
        }

    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([record({"x": 1}), record({"y": 2})]), sink)
    assert read(sink.getvalue()).records[0].messages[1].extra == {"tool_calls": [CALL]}


def test_columns_roles_prompt_and_system_map_anything_else(read):
    odd = {"Frage": "q", "Die Antwort": "a", "question": "decoy", "text": "decoy"}
    assert turns(read, odd, columns={"prompt": "frage", "completion": "Die Antwort"}) == ONE
    assert turns(read, odd, columns={"Frage": "question", "Die Antwort": "answer"}) == ONE
    assert turns(read, odd, columns={"text": "Frage"}) == [("assistant", "q", True)]
    prompted = turns(
        read, odd | {"Frage": "{text}"}, columns={"completion": "Die Antwort"}, prompt="{{{Frage}}}!", system="S"
    )
    assert prompted[:2] == [("system", "S", False), ("user", "{{text}}!", False)]
    assert turns(read, {"messages": [U, A | {"role": "Bot"}]}, roles={"bot": "assistant"}) == ONE
    assert turns(read, {"dialogue": "d", "summary": "a"}, prompt="Sum up: {dialogue}")[0][1] == "Sum up: d"


@pytest.mark.parametrize(
    ("record", "reason", "detail"),
    [
        (
            {"id": 1, "Frage": "A question", "Antwort": "An answer"},
            "unknown_schema",
            "{prompt: Frage, completion: Antwort}",
        ),
        ({"messages": [U, A | {"role": "bot"}]}, "unknown_role", "roles: {bot: assistant}"),
        ({"messages": [U]}, "no_answer", "no answer"),
        ({"messages": []}, "no_answer", "no answer"),
        ({"prompt": "", "completion": "a"}, "empty_prompt", "prompt is empty"),
        ({"messages": [U, A | {"content": " "}]}, "empty_answer", "message 2"),
        ({"messages": [U | {"content": [{"type": "image_url"}]}, A]}, "unsupported_content", "no image processor"),
        ({"instruction": "q", "output": None, "text": "all"}, "missing_field", "output"),
        ({"text": ["a"]}, "invalid_field", "must be text"),
        ({"text": "\ud800"}, "invalid_encoding", "Unicode"),
    ],
)
def test_a_bad_record_is_rejected_with_the_remedy(read, record, reason, detail):
    (loss,) = [loss for loss in read(json.dumps(record), "a.jsonl").ledger.losses if loss.whole]
    assert loss.reason == reason
    assert detail in loss.detail


def test_messages_after_the_last_answer_are_listed(read):
    found = read(json.dumps({"messages": [U, A, U]}))
    assert (found.texts, found.losses) == ([["q", "a"]], [(1, "trailing_messages")])


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"question": "q", "answer": "old", "corrected": "a"}, {"columns": {"completion": "corected"}}),
        ({"question": "q", "answer": "old", "corrected": None}, {"columns": {"completion": "corrected"}}),
        ({"text": "q", "summary": "a"}, {"prompt": "Summarize: {txt}"}),
        ({"text": "q", "label": "a"}, {"prompt": "Classify: {text}"}),
        ({"text": "q", "label": "a"}, {"columns": {"prompt": "text", "completion": "lable"}}),
    ],
)
def test_a_mistyped_column_never_lets_a_record_pass_as_something_else(read, record, settings):
    assert read(json.dumps(record), **settings).losses == [(1, "missing_field")]


def test_settings_that_a_record_can_do_without_give_a_warning(read):
    assert "pasage" in read('{"question": "q", "answer": "a"}', columns={"input": "pasage"}).ledger.warnings[0]
    assert "do not use the prompt" in read(json.dumps({"messages": [U, A]}), prompt="{x}").ledger.warnings[0]
    assert "both be the completion" in read('{"prompt": "q", "answer": "b", "output": "a"}').ledger.warnings[0]


def test_pairs_have_a_weight_and_a_system_prompt(read):
    pairs = [{"system": "S", "human": "q", "assistant": "bad", "weight": 0}, {"human": "q", "assistant": "a"}]
    assert turns(read, {"conversation": pairs}) == [("system", "S", False), ONE[0], ("assistant", "bad", False), *ONE]


def test_a_system_prompt_does_not_excuse_an_empty_question(read):
    assert (1, "empty_prompt") in read('{"prompt": "", "completion": "a"}', system="S").losses
