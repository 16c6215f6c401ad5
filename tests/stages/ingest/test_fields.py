"""Every field is used or named, and labels are obeyed."""

import copy
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stages.ingest.test_shapes import AGENT_SHAPES, PLAIN_SHAPES
from tests.support import chat, sft, shared, trl_template, write_jsonl

U, A = chat("q", "a")["messages"]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
RECORDS = [
    *AGENT_SHAPES.values(),
    *PLAIN_SHAPES.values(),
    {"messages": [U, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": {"y": 2}}, A]},
    {"instruction": "q", "output": "a", "history": [{"human": "h", "assistant": "i"}]},
    {"src": "a", "trg": "b"},
    {"text": "a"},
]
names = st.text("abcdefghijklmnopqrstuvwxyz_", min_size=1, max_size=8).map("zz{}".format) | st.sampled_from(
    ["id", "system", "input", "context", "summary", "history", "reasoning", "label", "Text", "notes", "value", "src"]
)


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


@pytest.mark.slow
@settings(max_examples=600)
@given(
    record=st.sampled_from(RECORDS),
    additions=st.lists(st.tuples(st.integers(0, 99), names), max_size=3),
    nest=st.booleans(),
)
def test_any_added_field_is_in_the_record_or_listed_as_unused(read, record, additions, nest):
    record, added = copy.deepcopy(record), {}
    places = list(objects_in(record))
    for number, (place, name) in enumerate(additions):
        target = places[place % len(places)]
        if name.lower() not in map(str.lower, target):
            marker = f"Added value {number}"
            target[name], added[marker] = [{"deep": marker}] if nest and name.startswith("zz") else marker, name
    found = read(json.dumps(record), "a.jsonl")
    if any(loss.whole for loss in found.ledger.losses):
        return
    listed = [path.split(".") for path in found.unused]
    kept = repr(found.records)
    for marker, name in added.items():
        holders = [key for key in record if marker in json.dumps(record[key])]
        is_listed = any(
            steps[-1] == name or steps == holders or steps[-1] in ("toolConfig", "cache_control") for steps in listed
        )
        assert marker in kept or is_listed, (name, found.unused)


@pytest.mark.parametrize(
    ("record", "field", "texts"),
    [
        ({"Facts": "Ana has 5.", "Question": "How many?", "Answer": 5}, "Facts", ["Ana has 5.\nHow many?", "5"]),
        ({"question": "Which?", "endings": ["x", "y"], "answer": "B"}, "endings", ["Which?\nA. x\nB. y", "B"]),
        ({"text": "Sum up: fog.", "ground_truth": "Fog."}, "ground_truth", ["Sum up: fog.", "Fog."]),
        ({"question": "q", "answer": "4", "Full solution": "It is 4."}, "Full solution", ["q", "It is 4."]),
        ({"question": "q", "Long_CoT": "Think.", "answer": "a"}, "Long_CoT", ["q", "a"]),
        ({"messages": [U, A], "persona": "A pirate"}, "persona", ["A pirate", "q", "a"]),
    ],
)
def test_unused_content_gets_a_warning_whose_setting_uses_it_and_ignore_silences(read, record, field, texts):
    warning, *others = read(json.dumps(record)).warnings
    assert warning.startswith(f'"{field}" is not used')
    setting, silence = (yaml.safe_load(text) for text in re.findall(r"(?:set|with) (\w+: .*?[]}\"])\.(?: |$)", warning))
    mapped, ignored = read(json.dumps(record), **setting), read(json.dumps(record), **silence)
    assert mapped.texts == [texts]
    assert (field in mapped.unused, ignored.warnings, field in ignored.unused) == (False, others, True)


def test_ids_times_sources_and_repeats_are_listed_with_no_warning(read):
    extra = {"id": "a", "conversationId": 4, "created_at": "May", "ref": "2024-01-05T10:00:00Z", "source": "web"}
    extra |= {"prompt": "q", "text": "<user>q<bot>a", "metadata": {"x": "y z"}, "notes": ""}
    found = read(json.dumps({"messages": [U | {"timestamp": 5}, A]} | extra))
    assert (found.warnings, found.unused.keys()) == ([], {*extra, "messages.timestamp"})


def test_a_field_is_warned_of_once_any_record_has_content_in_it(read):
    rows = [{"question": "q", "answer": "a", "hint": hint} for hint in ("", None, "Count twice.", "Other")]
    assert '"Count twice."' in read("\n".join(map(json.dumps, rows))).warnings[0]
    assert '"Unnamed: 1"' in read("question,,answer\nq,Some facts,a\n", "a.csv").warnings[0]


def test_what_a_schema_passes_over_is_named(read):
    record = {"messages": [{"role": "system", "content": "One"}, U, A | {"mood": "glad"}], "system": "Another"}
    assert [text.split('"')[1] for text in read(json.dumps(record)).warnings] == ["messages.mood", "system"]
    assert read(json.dumps(record), ignore=["mood", "SYSTEM"]).warnings == []
    assert '"input"' in read('{"question": "q", "input": "i j", "answer": "a"}', prompt="Q: {question}").warnings[0]


def test_a_reasoning_column_is_the_answers_reasoning_unless_it_is_a_switch(build):
    records = [
        {"question": "9?", "reasoning": "3 divides it.", "answer": "No."},
        {"question": "7?", "reasoning": "off", "answer": "Yes."},
    ]
    built = build(records, template=trl_template("qwen3"))
    assert built.trained == [
        ["<think>\n3 divides it.\n</think>\n\nNo.<|im_end|>"],
        ["<think>\n\n</think>\n\nYes.<|im_end|>"],
    ]
    mapped = build(
        [{"question": "9?", "cot": "Hm", "answer": "No."}],
        template=trl_template("qwen3"),
        columns={"reasoning": "cot"},
    )
    assert "Hm" in mapped.trained[0][0]


@pytest.mark.parametrize(
    "flag",
    [
        {"loss": False},
        {"loss_mask": 0},
        {"train": "false"},
        {"loss_weight": 0.0},
        {"masked": True},
        {"Training": False},
    ],
)
def test_a_message_that_is_marked_not_to_train_is_context(build, flag):
    record = chat("q", "WRONG", "again", "right")
    record["messages"][1] |= flag
    built = build([record])
    assert (built.trained, built.summary.warnings) == ([["right<|im_end|>"]], [])
    assert "WRONG" not in "".join(build([record], train_on="everything").trained[0])


@pytest.mark.slow
@pytest.mark.parametrize("content", [{"prompt": "q", "completion": "a"}, {"messages": [U, A]}])
@pytest.mark.parametrize("label", [{"label": False}, {"kto_tag": False}, {"label": "FALSE"}, {"is_correct": 0}])
def test_a_record_that_is_marked_as_bad_is_rejected_by_design(build, content, label):
    records = [content | label, {"prompt": "r", "completion": "b"} | dict.fromkeys(label, True)]
    built = build(records, max_reject_fraction=0)
    assert (built.losses, built.trained, built.summary.warnings) == ([(1, "undesirable")], [["b<|im_end|>"]], [])
    assert build(records, ignore=list(label)).losses == []


def test_a_label_that_is_no_verdict_or_is_the_answer_rejects_nothing(read):
    classes = read('{"prompt": "q", "completion": "a", "label": 2}')
    assert (classes.texts, '"label"' in classes.warnings[0]) == ([["q", "a"]], True)
    assert read('{"question": "q", "label": false}', columns={"completion": "label"}).texts == [["q", "false"]]


def test_the_summary_and_the_report_name_schemas_and_unused_fields(build, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [chat("q", "a</s>") | {"id": "<b>7"}, {"text": "t"}, {"text": "u"}])
    built = build(sources=[source])
    counts = built.summary.sources["a"]
    assert (counts.schemas, counts.unused_fields) == ({"messages": 1, "text": 2}, {"id": '"<b>7"'})
    shown = sft("inspect", built.url).stdout
    assert all(text in shown for text in ("1 as messages, 2 as text", "unused: id\n", "</s>, 1 time"))
    sft("inspect", built.url, "--report", tmp_path / "report.html")
    assert "unused <code>id</code></p>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_real_files_get_no_warning_but_those_that_a_setting_answers(build):
    paths = sorted(path for path in shared("data").iterdir() if path.suffix != ".md")
    options = {"template": trl_template("qwen2_5"), "max_length": 8192, "read": False}
    warnings = build(sources=paths, **options).warnings
    assert [warning.partition("_")[0] for warning in warnings] == ["preference"] * 2
    assert all("ignore: [rejected]" in warning for warning in warnings)
