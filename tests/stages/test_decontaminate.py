import random
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core import SftError
from sft_core.data.records import Message, Record
from sft_core.data.words import Words
from sft_core.stages.similar.overlap import ItemIndex, find_overlaps
from tests.stages.overlaps import prose
from tests.support import chat, chats, read_jsonl, shared, write_jsonl

QUESTION = "A ferry leaves at noon and sails for three hours. When does it come in?"
texts = st.lists(st.sampled_from("abc"), min_size=1, max_size=24)


def as_words(lists):
    return Words.of(
        [Record("text", [Message("assistant", " ".join(words), True)], number=n) for n, words in enumerate(lists)]
    )


@given(items=st.lists(texts, min_size=1, max_size=4), records=st.lists(texts, min_size=1, max_size=4))
def test_the_rule_is_that_of_plain_python(items, records):
    def spans(words, size):
        return [(tuple(words[n : n + size]), range(n, n + size)) for n in range(len(words) - size + 1)]

    holders = Counter(gram for item in set(map(tuple, items)) for gram in dict(spans(item, 8)))

    def holds(record, item):
        if len(item) < 8:
            return record == item
        sharers = [max(holders[gram] for gram, span in spans(item, 8) if n in span) for n in range(len(item))]
        own, rarest = ({n for n, count in enumerate(sharers) if count <= sorted(sharers)[rank]} for rank in (7, 0))
        held = {n for gram, span in spans(item, 4) if gram in dict(spans(record, 4)) for n in span}
        return len(held & own) >= 8 and 2 * len(held & own) > len(own) and 2 * len(held & rarest) > len(rarest)

    ((ids, found, _),) = find_overlaps(as_words(records), [ItemIndex.of(as_words(items))])
    expected = [(r, i) for r, record in enumerate(records) for i, item in enumerate(items) if holds(record, item)]
    assert sorted(zip(ids.tolist(), found.tolist(), strict=True)) == expected


@pytest.mark.slow
def test_changed_copies_of_gsm8ks_test_questions_are_flagged(build):
    benchmark, draw = shared("gold/gsm8k_test.jsonl"), random.Random(0)
    changes = [
        lambda text: re.sub(r"\d+", lambda _: str(draw.randrange(2, 999)), text),
        lambda text: text.replace(". ", ". The sky was clear that day. ", 1) + " Think step by step.",
        lambda text: "### Problem\n" + text.upper().replace(". ", ".\n- ") + "\n### Solution",
    ]
    questions = [record["question"] for record in read_jsonl(benchmark)]
    for change in changes:
        summary = build(
            [*(chat(change(text), "4") for text in questions), chat("a", "b")], decontaminate=[benchmark], read=False
        )
        assert summary.records.rejected["contaminated"] >= 0.95 * len(questions)


@pytest.mark.slow
def test_of_the_real_files_only_five_gsm8k_training_problems_are_flagged(build):
    sources = sorted(path for path in shared("data").iterdir() if path.suffix != ".md")
    built = build(sources=sources, decontaminate=[shared("gold/gsm8k_test.jsonl")], template="chatml", read=False)
    (ledger,) = Path(built.url).glob("rejects/*")
    origins = [line["origin"] for line in read_jsonl(ledger) if line["reason"] == "contaminated"]
    assert origins == [f"{shared('data/messages_gsm8k*')}:{line}" for line in (21, 1315, 1782, 3727, 5163)]


def test_the_ledger_names_the_item_and_the_summary_counts_by_source(build, tmp_path):
    quiz = write_jsonl(
        tmp_path / "quiz.jsonl",
        [{"question": "Who is it?", "answer": ["x"]}, {"question": QUESTION}, {"question": "Other?"}],
    )
    first = [
        chat(f"Solve: {QUESTION}".replace("three", "two"), "Two."),
        chat("Recite.", QUESTION),
        chat("Well, who is it?", "Me."),
    ]
    second = [{"text": f"Today's quiz. {QUESTION} Good luck."}, chat("Hi", "Hello", "WHO is it", "Me.")]
    sources = [write_jsonl(tmp_path / name, records) for name, records in (("a", first), ("b", second))]
    built = build(
        sources=[*sources, {"path": write_jsonl(tmp_path / "c", [chat("Other?", "No.")]), "split": "val"}],
        decontaminate=[quiz],
        max_reject_fraction=0,
    )
    assert [reject["origin"][-3:] for reject in built.rejects] == ["a:1", "b:1", "b:2"]
    assert "2 of the 3 items of quiz are so short" in built.summary.warnings[0]
    assert built.rejects[0]["detail"] == f"it holds 93% of {quiz}:2, an item of quiz."
    assert built.summary.benchmarks["quiz"].model_dump(exclude={"examples"}) == {
        "items": 3,
        "found": 2,
        "sources": {"a": 1, "b": 2},
    }


def test_an_instruction_that_all_items_share_flags_nothing(build, tmp_path):
    draw = random.Random(1)
    instruction, questions = prose(draw, 60), [prose(draw, 12) for _ in range(30)]
    quiz = write_jsonl(tmp_path / "quiz.jsonl", [{"prompt": f"{instruction} {question}"} for question in questions])
    built = build([chat(f"{instruction} {prose(draw, 12)}", "a"), chat(questions[7], "a")], decontaminate=[quiz])
    assert built.losses == [(2, "contaminated")]


@pytest.mark.parametrize("size", [2, 3, 10, 40])
@pytest.mark.parametrize(
    ("before", "question", "after"),
    [(25, 12, 0), (25, 5, 0), (300, 12, 1), (0, 10, 30), (12, 9, 12)],
    ids=["instruction", "short questions", "worked examples", "options", "both sides"],
)
def test_what_the_items_of_one_subject_share_flags_nothing_and_hides_no_copy(size, before, question, after):
    draw = random.Random(size)
    subjects = [(prose(draw, before), prose(draw, after)) for _ in range(10)]
    questions = [prose(draw, question) for _ in range(10 * size)]

    def asked(texts):
        return [f" {text} ".join(subjects[n % 10]) for n, text in enumerate(texts)]

    def flagged(texts):
        ((ids, items, _),) = find_overlaps(as_words(map(str.split, texts)), [index])
        return sorted(zip(ids.tolist(), items.tolist(), strict=True))

    index, each = ItemIndex.of(as_words(map(str.split, asked(questions)))), [(n, n) for n in range(len(questions))]
    assert flagged(asked([prose(draw, question) for _ in range(100)])) == []
    assert flagged([f"Solve this. {text} Be brief." for text in asked(questions)]) == each
    if question >= 8:
        assert flagged(questions) == each


def test_a_question_that_a_benchmark_has_twice_in_two_forms_is_still_found(build, tmp_path):
    items = [{"question": text} for text in (f"Maths. {QUESTION}", f"{QUESTION} Say why.", QUESTION)]
    built = build([chat(f"Quick: {QUESTION}", "At 3."), *chats(1)], decontaminate=[write_jsonl(tmp_path / "q", items)])
    assert built.losses == [(1, "contaminated")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("quiz.txt", f"Some other question, long enough to outweigh it by far. {'And more. ' * 20}\n{QUESTION}\n", {}),
        ("quiz.csv", f"id,question\n1,{QUESTION}\n", {}),
        ("quiz.jsonl", f'{{"messages": [{{"role": "user", "content": "{QUESTION}"}}], "label": false}}', {}),
        ("quiz.jsonl", f'{{"src": "{QUESTION}"}}', {}),
        (
            "quiz.json",
            f'{{"items": [{{"q": {{"stem": "{QUESTION}"}}}}]}}',
            {"records": "items", "columns": {"prompt": "q.stem"}},
        ),
    ],
)
def test_a_benchmark_is_read_like_a_source_but_needs_no_answers(build, tmp_path, name, content, settings):
    (tmp_path / name).write_text(content)
    built = build([chat(QUESTION, "At three."), *chats(1)], decontaminate=[{"path": tmp_path / name} | settings])
    assert built.losses == [(1, "contaminated")]


def test_a_dataset_with_splits_gives_its_test_split(build, tmp_path):
    for split, question in (("train", "What is 0 plus 0?"), ("test", QUESTION)):
        write_jsonl(tmp_path / f"{split}.jsonl", [{"question": question}])
    records = [chat(QUESTION, "At three."), *chats(2)]
    assert build(records, decontaminate=[tmp_path]).losses == [(1, "contaminated")]
    assert build(records, decontaminate=[{"path": tmp_path, "split": "train"}]).losses == [(2, "contaminated")]


@pytest.mark.parametrize("records", [[], [{"stem": QUESTION, "key": "A"}], [{"question": " "}]])
def test_a_benchmark_that_gives_no_text_is_an_error(build, tmp_path, records):
    with pytest.raises(SftError, match=r"quiz\.jsonl gives no text"):
        build(chats(2), decontaminate=[write_jsonl(tmp_path / "quiz.jsonl", records)])


def test_changing_the_list_encodes_nothing_again(build, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", chats(5))
    first, second = (write_jsonl(tmp_path / f"quiz{n}.jsonl", chats(1, n)) for n in (1, 2))
    runs = [
        build(sources=[source], out=tmp_path / "out", decontaminate=found) for found in ([], [first], [first, second])
    ]
    assert [(run.summary.partitions.encoded, len(run.rows)) for run in runs] == [(1, 5), (0, 4), (0, 3)]
