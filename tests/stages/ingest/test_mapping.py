"""Paths, `records`, tables with no header, and the advice for a shape that fits no schema."""

import json
import re

import pytest
import yaml

from sft_core import Source
from tests.support import chat

U, A = chat("q", "a")["messages"]
QUIZ = {
    "version": "2",
    "data": [
        {
            "title": "Bees",
            "paragraphs": [
                {
                    "context": "Bees dance.",
                    "qas": [
                        {"question": "Who dances?", "answers": [{"text": "Bees", "answer_start": 0}, {"text": "All"}]},
                        {"question": "What do they do?", "answers": [{"text": "dance", "answer_start": 5}]},
                    ],
                }
            ],
        }
    ],
}


@pytest.mark.parametrize(
    ("record", "columns", "texts"),
    [
        ({"translation": {"de": "Ja", "it": "Sì"}}, {"src": "translation.de", "trg": "Translation.IT"}, ["Ja", "Sì"]),
        (
            {"conversation": [{"x": "1", "y": "one"}, {"x": "2"}, {"x": "3", "y": "three"}]},
            {"src": "conversation.x", "trg": "conversation.y"},
            ["1\n2\n3", "one\n\nthree"],
        ),
        ({"prompt": [U], "extra": {"answer": 4.0}}, {"completion": "extra.answer"}, ["q", "4.0"]),
        ({"prompt": "q", "output": ["best", "worse"]}, {"completion": "output.0"}, ["q", "best"]),
        ({"prompt": "q", "output": ["one", "two"]}, {"completion": "output"}, ["q", "one\ntwo"]),
        ({"prompt": "q", "answers": {"text": ["x", "y"], "at": [1, 2]}}, {"completion": "answers.1.text"}, ["q", "y"]),
        ({"prompt": "q", "answers": '[{"text": "x"}]'}, {"completion": "answers.0.text"}, ["q", "x"]),
        ({"prompt": "q", "steps": {"s1": "x", "s2": "y"}}, {"completion": "steps.*"}, ["q", "x\ny"]),
        ({"prompt": "q", "a.b": "column", "a": {"b": "path"}}, {"completion": "a.b"}, ["q", "column"]),
        ({"question": "no", "Question": "yes", "answer": "a"}, {"prompt": "Question"}, ["yes", "a"]),
        ({"input": {"ask": "q"}, "output": "a"}, {"prompt": "input.ask"}, ["q", "a"]),
        ({"body": {"messages": [U, A]}}, {"messages": "body.messages"}, ["q", "a"]),
    ],
)
def test_a_path_reaches_into_a_record(read, record, columns, texts):
    assert read(json.dumps(record), "a.jsonl", columns=columns).texts == [texts]


def test_a_prompt_takes_paths_and_writes_a_list_one_item_a_line(read):
    record = {"question": "Which?", "options": ["A) x", "B) y"], "meta": {"exam": 1.50}, "answer": "B"}
    found = read(json.dumps(record).replace("1.5", "1.50"), prompt="{meta.exam}: {question}\n{options}")
    assert (found.texts, found.warnings) == ([["1.50: Which?\nA) x\nB) y", "B"]], [])


def test_nested_records_see_the_objects_around_them(read):
    found = read(json.dumps(QUIZ, indent=1), records="data.paragraphs.qas", columns={"completion": "answers.0.text"})
    assert found.texts == [["Who dances?\nBees dance.", "Bees"], ["What do they do?\nBees dance.", "dance"]]
    assert (found.lines, list(found.unused)) == ([1, 2], ["version", "title", "answers.answer_start"])


def test_records_may_be_keyed_by_id_and_a_wrong_path_is_named(read):
    keyed = json.dumps({"k1": {"question": "q", "answer": "a"}, "k2": {"question": "r", "answer": "b"}})
    assert read(keyed, records="*").texts == [["q", "a"], ["r", "b"]]
    assert "nothing at data.qas" in read(json.dumps(QUIZ), records="data.qas").ledger.losses[0].detail


def test_a_wrapper_with_two_lists_of_records_is_not_guessed_at(read):
    found = read(json.dumps({side: [{"question": side, "answer": "a"}] for side in ("train", "test")}))
    assert "records: train" in found.ledger.losses[0].detail
    assert not found.records


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'One, two.\tEins, zwei.\n"Three," he said\tDrei\n'),
        ("a.csv", '\ufeff"One, two.","Eins, zwei."\r\n"""Three,"" he said",Drei\r\n'),
        ("a.csv", 'sep=;\nOne, two.;Eins, zwei.\n"""Three,"" he said";Drei\n'),
    ],
)
def test_a_table_with_no_header_has_numbered_columns(read, name, text):
    found = read(text, name, header=False, columns={"src": 1, "trg": "2"})
    assert (found.texts, found.warnings) == ([["One, two.", "Eins, zwei."], ['"Three," he said', "Drei"]], [])


def test_a_table_with_no_header_is_never_trained_as_text_without_a_word(read):
    assert "header: false" in read("Yes.\tJa.\nNo.\tNein.\n", "a.txt").ledger.losses[0].detail
    assert "header: false" in read("Yes.,Ja.\nNo.,Nein.\n", "a.csv").ledger.losses[0].detail
    assert read("Yes.\tJa.\nNo.\tNein.\n", "a.txt", format="text").warnings == []
    assert read("\tAn indented line.\n\tAnother.\n", "a.txt").warnings == []


def test_an_answer_that_is_a_list_names_the_path_to_its_first(read):
    assert "output.0" in read('{"instruction": "q", "output": ["best", "worse"]}').ledger.losses[0].detail
    assert '"conversations"' in read('{"conversations": [1]}').ledger.losses[0].detail


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"id": 7, "Reply text": "a", "User question": "q"}, ["q", "a"]),
        ({"translation": {"de": "Ja", "it": "Sì"}}, ["Ja", "Sì"]),
        ({"talk": [{"de_sentence": "Ja", "it_sentence": "Sì", "no": 1}]}, ["Ja", "Sì"]),
        ({"prompt": [U], "extra_info": {"answer": "4", "index": 0}}, ["q", "4"]),
        ({"dialog": [U, A], "rejected_dialog": [U, U]}, ["q", "a"]),
        ({"problem": "q", "solution": "a", "wrong_solution": "b", "level": "Level 1"}, ["q", "a"]),
        ({"url": "http://example.org/a", "body": "Some words."}, ["Some words."]),
        (QUIZ, ["Who dances?\nBees dance.", "Bees"]),
    ],
)
def test_the_advice_for_an_unknown_shape_works_as_it_is_written(read, record, texts):
    (loss,) = read(json.dumps(record), "a.jsonl").ledger.losses
    assert all(key in loss.detail for key in record)
    settings = re.findall(r"records: [\w.]+(?= )|columns: \{.*?\}", loss.detail)
    assert read(json.dumps(record), "a.jsonl", **yaml.safe_load("\n".join(settings))).texts[0] == texts


@pytest.mark.parametrize(
    "record",
    [
        {"role": "user", "content": "A long question"},
        {"ask": "A question", "non_preferred_output": "A bad answer", "x": "one", "y": "two"},
        {"prompt": "q", "response_a": "one", "response_b": "two", "winner": "b"},
        {"prompt": "A question with no answer"},
    ],
)
def test_there_is_no_advice_where_it_could_be_wrong(read, record):
    (loss,) = read(json.dumps(record), "a.jsonl").ledger.losses
    assert (loss.reason, "columns" in loss.detail) == ("unknown_schema", False)


def test_columns_written_the_other_way_round_still_are_where_one_is_called_reasoning():
    assert Source(path="a", columns={"reasoning": "completion"}).columns == {"completion": "reasoning"}
    assert Source(path="a", columns={"reasoning": "response"}).columns == {"reasoning": "response"}


@pytest.mark.parametrize(
    "record",
    [
        {"answerKey": "A", "question": {"stem": "Which?", "choices": [{"label": "A", "text": "This"}]}},
        {"question": "Where?", "answers": [{"text": "Here", "answer_start": 0}]},
        {"src": ["A question", "Another"], "tgt": ["One answer"]},
    ],
)
def test_a_list_inside_a_record_is_never_guessed_to_be_texts_or_a_translation(read, record):
    assert read(json.dumps(record), "a.jsonl").records == []


def test_advice_names_the_main_list_and_never_that_of_bad_examples(read):
    pair = {"input": "q", "output": "a"}
    task = {"Positive Examples": [pair], "Negative Examples": [pair], "Instances": [pair | {"output": ["a"]}] * 2}
    (loss,) = read(json.dumps(task), "a.json").ledger.losses
    assert "set records: Instances and columns: {prompt: input, completion: output.0}" in loss.detail
    assert "records: Negative" not in loss.detail


def test_a_wrapper_with_a_record_on_each_line_is_read(read):
    line = json.dumps({"tools": [""], "messages": [U, A]})
    assert read(f'{{"instances": [\n{line},\n{line}\n]}}', "a.json").texts == [["q", "a"]] * 2


def test_a_bad_first_item_of_a_wrapper_costs_only_itself(read):
    found = read(json.dumps({"data": [{"answer": "a"}, {"question": "q", "answer": "a"}]}), "a.json")
    assert (found.texts, found.losses) == ([["q", "a"]], [(1, "unknown_schema")])


def test_a_broken_list_of_messages_in_a_cell_is_not_trained_as_text(read):
    broken, about = (
        json.dumps({"prompt": p, "completion": "a"}) for p in (json.dumps([U])[:-3], f"{json.dumps([U])} Why?")
    )
    assert read(broken).losses == [(1, "invalid_field")]
    assert read(broken, pretemplated=False).losses == read(about).losses == []


def test_a_value_with_a_separator_is_not_taken_for_the_header_of_one_column(read):
    assert read("quote\nBe bold\nRest; then run\n", "a.csv").losses == [(2, "unknown_schema"), (3, "unknown_schema")]
