"""`sft suspects`, with a tiny model that can learn a rule. `benchmarks/suspects.py` has real data."""

import json
import random
from html import escape

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core import SftError, find_suspects, open_dataset, train_model
from sft_core.data.examples import Examples
from sft_core.data.turns import Turns
from sft_core.scoring.adapters import Adapters
from sft_core.scoring.empty_prompt import empty_prompt, without_prompts
from sft_core.scoring.word_model import WordModel
from tests.support import BYTES, chat, chats, sft
from tests.train.families import save_family

pytestmark = pytest.mark.gpu
PLAIN = {"tokenizer": BYTES, "template": "plain"}
LABELS = {"a": "x", "b": "y", "c": "<"}
WRONG = {7: "y", 20: "<", 33: "x", 121: "<"}
"""By line."""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_family("llama", tmp_path_factory.mktemp("llama"))


def records():
    """The letters of a prompt decide its label. The last prompt is that of the first record again."""
    draw = random.Random(0)
    prompts = [f"{draw.randrange(1000)} {'abc'[n % 3] * 4}" for n in range(120)]
    prompts.append(prompts[0])
    return [chat(prompt, WRONG.get(line, LABELS[prompt[-1]])) for line, prompt in enumerate(prompts, 1)]


def line_of(origin):
    return int(origin.rpartition(":")[2])


def test_planted_labels_are_listed_with_the_right_one_and_the_file_excludes_them(build, llama, tmp_path, monkeypatch):
    built = build(records(), val_fraction=0.2, **PLAIN)
    options = [built.url, "--model", llama, "--learning-rate", 0.01, "--epochs", 4]
    printed = sft("suspects", *options, "--top", 4, "--report", tmp_path / "page.html").stdout
    found = {line_of(line["origin"]): line for line in map(json.loads, printed.splitlines())}
    right = {line: LABELS[records()[line - 1]["messages"][0]["content"][-1]] for line in WRONG}
    assert {line: (each["reference"], each["answer"]) for line, each in found.items()} == {
        line: (WRONG[line], right[line]) for line in WRONG
    }
    scores = [each["score"] for each in found.values()]
    assert scores == sorted(scores, reverse=True)
    assert found[121]["reason"].endswith(".jsonl:1.")
    page = (tmp_path / "page.html").read_text()
    assert all(each["origin"] in page for each in found.values())
    assert f"<pre>{escape('<')}</pre>" in page

    monkeypatch.setattr(Adapters, "train", None)
    assert sft("suspects", *options, "--top", 6).stdout.startswith(printed)

    kept_lines = printed.splitlines()[:3]
    (tmp_path / "suspects.jsonl").write_text("\n".join(kept_lines))
    again = build(records(), dedup=False, exclude=[tmp_path / "suspects.jsonl"], **PLAIN)
    assert again.losses == sorted((line_of(json.loads(line)["origin"]), "excluded") for line in kept_lines)


def test_no_adapter_learns_from_the_group_of_a_row_that_it_judges(build, llama, monkeypatch):
    turns = [chat(f"Who is {n}?", answer) for n in range(12) for answer in ("One.", "Another.")]
    built, learnt, prompts = build(turns, **PLAIN), [], []

    def prompts_of(rows):
        return {built.tokenizer.decode(rows.row(row)["input_ids"]).partition("?")[0] for row in range(len(rows))}

    def judge(rows, *_):
        prompts.extend(prompts_of(rows))
        assert not prompts_of(rows) & learnt[-1]
        return np.zeros((len(rows), 5), np.float32)

    monkeypatch.setattr(Adapters, "train", lambda _, rows, __: learnt.append(prompts_of(rows)))
    monkeypatch.setattr("sft_core.scoring.judged_folds.weigh", judge)
    find_suspects(built.url, llama, top=1, max_rows=20)
    assert len(set(prompts)) == len(prompts) == 12
    assert len(learnt) == 3
    assert all(learnt)


@pytest.mark.parametrize(
    ("kind", "values", "count"),
    [
        ("sft", [chat("Hi", "Hello.")], 1),
        ("sft", [{"text": "A plain text."}, chat("One?", "Yes.", "Two?", "No."), *chats(2) * 2], 6),
        ("pairs", [{"prompt": f"{n}?", "chosen": "Good.", "rejected": "Bad."} for n in range(3)], 3),
        ("labelled", [{"prompt": f"{n}?", "chosen": "Good.", "rejected": "Bad."} for n in range(3)], 3),
    ],
    ids=["one row", "texts, turns and copies", "pairs", "labelled"],
)
def test_each_record_is_listed_once_by_an_answer_that_is_meant_to_be_right(build, llama, kind, values, count):
    found = find_suspects(build(values, kind=kind, dedup=False, **PLAIN).url, llama, epochs=1)
    assert sorted(line_of(each.origin) for each in found) == list(range(1, count + 1))
    assert all(each.reason and "Bad" not in each.reference and len(each.content) == 32 for each in found)


def test_every_pair_that_has_a_suspect_answer_is_listed(build, llama):
    ranked = [{"prompt": f"{n}?", "responses": ["Best.", "Worse.", "Worst."], "scores": [3, 2, 1]} for n in range(2)]
    found = find_suspects(build(ranked, read=False, kind="pairs", **PLAIN).url, llama, epochs=1)
    assert sorted(line_of(each.origin) for each in found) == [1, 1, 2, 2]
    assert len({each.content for each in found}) == 4


def test_a_model_that_was_trained_on_the_rows_is_refused_and_so_is_another_programs_page(build, llama, tmp_path):
    url = build(chats(4), **PLAIN).url
    with pytest.raises(SftError, match="was trained on rows of this dataset"):
        find_suspects(url, train_model(url, model=llama, out=tmp_path / "tuned").out)
    (tmp_path / "page.html").write_text("mine")
    with pytest.raises(SftError, match="is there already"):
        find_suspects(url, llama, report=tmp_path / "page.html")


@pytest.mark.parametrize("words_decide", [True, False])
def test_the_words_of_the_prompts_have_a_say_only_where_they_decide_the_label(build, words_decide):
    draw, topics = random.Random(0), {"Cards": "card pin", "Fees": "charged fee", "Rates": "exchange euros"}
    labels = [draw.choice(list(topics)) for _ in range(90)]
    prompts = [f"{n} my {topics[label if words_decide else draw.choice(labels)]}" for n, label in enumerate(labels)]
    right, labels[5] = labels[5], next(label for label in topics if label != labels[5])
    built = build([*map(chat, prompts, labels), chat("my card pin", "A rare answer")], **PLAIN)
    table = pq.read_table(open_dataset(built.url).files()[0])
    opinions = WordModel(table, built.tokenizer, seed=0).opinions(table)
    assert list(opinions) == list(range(90 * words_decide))
    found = {row: built.tokenizer.decode(each.label[:-1]).strip() for row, each in opinions.items() if each.lead > 0}
    assert found == ({5: right} if words_decide else {})


def test_adapters_that_diverge_stop_the_search(build, llama, tmp_path):
    tuned = train_model(build(chats(80), **PLAIN).url, model=llama, out=tmp_path, learning_rate=0.01).out
    with pytest.raises(SftError, match="Lower --learning-rate"):
        find_suspects(build(chats(30, start=100), **PLAIN).url, tuned, learning_rate=1e9)


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), min_size=1, max_size=3), min_size=1, max_size=4)
)
def test_a_turn_without_its_prompt_keeps_the_template_and_the_opening_of_its_answer(chats_by_size):
    ids, labels, answers = [], [], []
    for number, turns in enumerate(chats_by_size):
        ids.append([])
        for asked, answered in turns:
            answers.append(list(range(100, 100 + answered)))
            prompt = [1, 2, *[10 + number] * asked, 3, 4]
            ids[-1] += prompt + answers[-1]
            labels += [-100] * len(prompt) + answers[-1]
    rows = Examples.of(list(map(len, ids)), input_ids=np.int32(sum(ids, [])), labels=np.int32(labels))  # noqa: RUF017
    assert Turns.of(rows).length.tolist() == list(map(len, answers))
    prompt = empty_prompt(rows).tolist()
    assert (prompt[:2], prompt[-2:]) == ([1, 2], [3, 4])
    alone = without_prompts(rows, np.int32(prompt))
    assert [alone.row(row)["input_ids"].tolist() for row in range(len(alone))] == [prompt + a[:32] for a in answers]
