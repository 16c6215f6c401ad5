"""No answer is both scored and trained after the same history."""

from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Recipe
from sft_core.pipeline.export import export
from tests.support import BYTES, chat, trl_template, write_jsonl

STOP = "<|im_end|>"


def answers(built, rows):
    """From the shards alone: the text of a row up to the end of each trained answer, without case or spacing."""
    found = set()
    for row in rows:
        end = 0
        for is_trained, run in groupby(row["labels"], key=lambda label: label != -100):
            end += len(list(run))
            if is_trained:
                found.add("".join(built.tokenizer.decode(row["input_ids"][:end]).casefold().split()))
    return found


def lines(rows):
    return {int(row["origin"].rpartition(":")[2]) for row in rows}


spellings = st.sampled_from(
    [str, str.upper, str.title, "{} ".format, " {}\n".format, lambda text: text.replace(" ", "  ")]
)
texts = st.builds(lambda text, spell: spell(text), st.sampled_from(["où est-ce", "tell me", "so be it"]), spellings)
records = st.lists(st.tuples(texts, texts), min_size=1, max_size=3).map(lambda turns: chat(*sum(turns, ())))


@pytest.mark.slow
@settings(max_examples=40)
@given(
    first=st.lists(records, min_size=4, max_size=14),
    added=st.lists(records, max_size=6),
    options=st.sampled_from([{}, {"template": "vanilla"}, {"max_length": 56, "template": "plain"}, {"dedup": False}]),
    seed=st.integers(0, 20),
)
def test_no_answer_is_scored_and_trained_and_appending_moves_no_training_row(build, first, added, options, seed):
    options = {"template": "chatml", "val_fraction": 0.6, "seed": seed} | options
    before, after = build(first, BYTES, **options), build(first + added, BYTES, **options)
    for built in (before, after):
        assert not answers(built, built.train) & answers(built, built.val)
        assert built.summary.splits["val"].trained_tokens == sum(t != -100 for r in built.val for t in r["labels"])
    assert not lines(before.train) & lines(after.val)


@pytest.mark.parametrize(
    "other", [lambda q: q + " ", str.upper, lambda q: q.replace(" ", "\u00a0"), lambda q: q.rstrip("?")]
)
def test_questions_that_differ_only_in_spelling_lie_on_one_side(build, other):
    questions = [f"Où est le {n}?" for n in range(60)]
    records = [record for q in questions for record in (chat(q, "Ici."), chat(other(q), "Là."))]
    built = build(records, BYTES, template="plain", val_fraction=0.5)
    pairs = [{(line - 1) // 2 for line in lines(rows)} for rows in (built.train, built.val)]
    assert (bool(pairs[1]), pairs[0] & pairs[1]) == (True, set())


def greeted(count):
    return [chat("Hi", "How can I help?", f"Question {n}", f"Answer {n}") for n in range(count)]


@pytest.mark.parametrize("more", [[], [chat("Hi", "How can I help?")]], ids=["alone", "with the bare greeting"])
@pytest.mark.parametrize("template", ["chatml", trl_template("qwen2_5")])
def test_a_greeting_that_opens_every_chat_is_context_and_empties_nothing(build, template, more):
    built = build(greeted(30) + more, "smol", template=template, val_fraction=0.5)
    trained = built.trained
    assert len(built.val) > 8
    assert {len(found) for found in trained[len(built.train) :]} == {1}
    assert all(found[0] == f"How can I help?{STOP}" for found in trained[: len(built.train)])
    assert built.summary.shared_answers == 1


def test_where_everything_is_trained_validation_starts_after_the_shared_answer(build):
    built = build(greeted(30), BYTES, template="chatml", train_on="everything", val_fraction=0.5)
    scored = ["".join(found) for found in built.trained[len(built.train) :]]
    assert scored
    assert all("Question" in text and "help" not in text for text in scored)


def test_a_shared_system_prompt_alone_changes_nothing(build):
    records = [chat(f"Question {n}", f"Answer {n}", system="Be brief.") for n in range(20)]
    built = build(records, BYTES, template="chatml", train_on="everything", val_fraction=0.5)
    assert (bool(built.val), min(label for row in built.val for label in row["labels"]) >= 0) == (True, True)


def test_a_row_of_only_the_shared_turn_leaves_validation_and_its_chat_stays(build):
    records = greeted(20)
    for record in records:
        record["messages"][1]["reasoning_content"] = "They greet me."
    built = build(records, "smol", template=trl_template("qwen3"), val_fraction=0.5)
    assert len(built.train) == 2 * len(lines(built.train))
    assert 0 < len(built.val) == len(lines(built.val))
    assert not answers(built, built.train) & answers(built, built.val)


def test_a_sentence_that_two_documents_share_is_not_scored(build):
    documents = [{"src": f"はい\nあ{n}", "trg": f"Yes.\na{n}"} for n in range(20)]
    built = build(documents, BYTES, chunk_lines=1, val_fraction=0.5)
    assert 0 < len(built.val) == len(lines(built.val))
    assert not answers(built, built.train) & answers(built, built.val)


def test_a_candidate_with_nothing_left_trains(build):
    records = [chat(f"Question {n}", f"Answer {n}", "Thanks", "Welcome") for n in range(10)]
    records += [chat("Thanks", "Welcome", f"Question {n}", f"Answer {n}") for n in range(10)]
    built = build(records, BYTES, template="vanilla", val_fraction=0.5)
    assert built.summary.moved_to_training
    assert not answers(built, built.train) & answers(built, built.val)
    assert lines(built.rows) == set(range(1, 21))


def test_a_pinned_source_scores_no_trained_answer_either(build, tmp_path):
    pinned = {"path": write_jsonl(tmp_path / "b", [*greeted(5)[3:], chat("hi", "how can I help?")]), "split": "val"}
    built = build(None, BYTES, sources=[write_jsonl(tmp_path / "a", greeted(3)), pinned], template="chatml")
    assert (len(built.train), built.trained[3:]) == (3, [[f"Answer 3{STOP}"], [f"Answer 4{STOP}"]])
    assert built.losses == [(3, "duplicate")]


@pytest.mark.slow
@pytest.mark.parametrize("template", ["chatml", "vanilla"])
def test_an_export_has_the_same_answers_as_context(build, tmp_path, template):
    options = {"template": template, "sources": [write_jsonl(tmp_path / "a", greeted(20))], "val_fraction": 0.5}
    export(Recipe(out=tmp_path / "e", tokenizer=BYTES, **options))
    again = build(None, BYTES, sources=[tmp_path / "e" / "val.jsonl"], template=template)
    assert [row["labels"] for row in again.rows] == [row["labels"] for row in build(None, BYTES, **options).val]
