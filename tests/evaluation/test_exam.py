"""How much room an answer gets, with a script in place of a model."""

import pytest

from sft_core import open_dataset
from sft_core.config.evaluation import EvaluationSettings
from sft_core.evaluation.answers import Answer, AnswerReader
from sft_core.evaluation.exam import Contestant, Exam
from sft_core.evaluation.rows import read_validation
from sft_core.evaluation.scoring import evaluation_of
from sft_core.store.row_hashes import NONE
from sft_core.store.storage import Store
from tests.support import BYTES, chat, trl_template, write_jsonl

THINKING = "<think>" + "Hm. " * 400 + "</think>"


def scores_of(build, reference, answer, **settings):
    """A token is a byte. Gives the scores, and how often the script was asked."""
    built = build([chat(f"{n}?", reference.format(n)) for n in range(1, 9)], BYTES, template="plain", val_fraction=1)
    tokenizer, asked = open_dataset(built.url).tokenizer(), []

    def reply(questions, rooms):
        asked.append(rooms)
        texts = [answer.format(question.row["origin"][-1]) for question in questions]
        read = AnswerReader(tokenizer).read
        return [read(text[:room], "", len(text) < room) for text, room in zip(texts, rooms, strict=True)]

    rows, stops = read_validation(Store(built.url), built.manifest, NONE), built.manifest.tokenizer.stop_ids
    sheet = Exam(rows, tokenizer, stops, EvaluationSettings(model="m", **settings)).give_to(Contestant(reply, None))
    (scores,) = evaluation_of(sheet, "m", "v").sources.values()
    return scores, len(asked)


@pytest.mark.parametrize(
    ("reference", "answer", "times_asked"),
    [
        ("{}00", "Step by step. " * 20 + "So it is {}00.", 1),
        ("{}00", THINKING + "{}00", 2),
        ("<think>Hm.</think>{}00", THINKING + "{}00", 1),
    ],
    ids=["working", "reasoning", "reasoning in the reference"],
)
def test_a_model_has_room_to_work_out_what_the_reference_only_states(build, reference, answer, times_asked):
    scores, asked = scores_of(build, reference, answer)
    assert (scores.number, scores.cut_off, asked) == (1, 0, times_asked)


def test_an_answer_that_is_cut_off_is_wrong_and_counted_apart(build):
    limited, asked = scores_of(build, "{}00", THINKING + "{}00", max_new_tokens=99)
    assert (limited.number, limited.cut_off, limited.stop_rate, asked) == (0, 8, 0, 1)
    endless, asked = scores_of(build, "{}00", "{0}00 " * 999)
    assert (endless.number, endless.cut_off, asked) == (0, 8, 1)


def test_calls_are_scored_only_in_sources_that_offer_tools(build, tmp_path):
    tools = [{"type": "function", "function": {"name": "get", "description": "Gets.", "parameters": {}}}]
    call = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'
    records = {"calls": chat("A?", call) | {"tools": tools}, "declines": chat("B?", "No.") | {"tools": tools}}
    records["prose"] = chat("C?", "Yes.")
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", [record]) for name, record in records.items()]
    built = build(sources=sources, template=str(trl_template("qwen2_5")), val_fraction=1)
    rows, stops = read_validation(Store(built.url), built.manifest, NONE), built.manifest.tokenizer.stop_ids
    exam = Exam(rows, built.tokenizer, stops, EvaluationSettings(model="m"))
    sheet = exam.give_to(Contestant(lambda questions, _: [Answer("No.", "No.")] * len(questions), None))
    scores = {name: found.by_metric() for name, found in evaluation_of(sheet, "m", "v").sources.items()}
    assert {name: found.get("tool_calls") for name, found in scores.items()} == {
        "calls": 0,
        "declines": 1,
        "prose": None,
    }
