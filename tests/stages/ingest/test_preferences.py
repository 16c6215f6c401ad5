"""The formats of pairs and labelled answers, and the records that are neither."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from sft_core.pipeline.first_recipe import draft_recipe
from tests.support import BYTES, chat, sft, tokenizer_path

ASK, GOOD, BAD = "Name a fruit.", "A pear.", "Slate."
PAIR = {"prompt": ASK, "chosen": GOOD, "rejected": BAD}


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text} | more


def gemini(role, text):
    return {"role": role, "parts": [{"text": text}]}


def hh(*texts):
    return "".join(f"\n\n{('Human', 'Assistant')[index % 2]}: {text}" for index, text in enumerate(texts))


def lines(*records):
    return "\n".join(map(json.dumps, records))


def sides(record):
    """The texts of its history, and of each answer."""
    return [[message.content for message in part] for part in (record.history, *record.answers)]


GEMINI = {
    "contents": [gemini("user", ASK)],
    "completions": [
        {"score": 0, "completion": gemini("model", BAD)},
        {"score": 1, "completion": gemini("model", GOOD)},
    ],
}
PAIRS = {
    "TRL, strings": PAIR,
    "TRL, messages": {"prompt": [user(ASK)], "chosen": [bot(GOOD)], "rejected": [bot(BAD)]},
    "TRL, implicit messages": {"chosen": [user(ASK), bot(GOOD)], "rejected": [user(ASK), bot(BAD)]},
    "TRL, implicit strings": {"chosen": f"{ASK} {GOOD}", "rejected": f"{ASK} {BAD}"},
    "implicit lines": {"chosen": f"{ASK}\n{GOOD}", "rejected": f"{ASK}\n{BAD}"},
    "a prompt and whole chats": PAIR | {"chosen": [user(ASK), bot(GOOD)], "rejected": [user(ASK), bot(BAD)]},
    "OpenAI": {"input": {"messages": [user(ASK)]}, "preferred_output": [bot(GOOD)], "non_preferred_output": [bot(BAD)]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": ASK}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "Alpaca": {"instruction": ASK, "input": "", "chosen": GOOD, "rejected": BAD},
    "Alpaca, with an output too": {"instruction": ASK, "output": GOOD, "chosen": GOOD, "rejected": BAD},
    "Alpaca, with two outputs": {"instruction": ASK, "output": [GOOD, BAD]},
    "a chat and a rejected response": chat(ASK, GOOD) | {"rejected_response": BAD},
    "Gemini": GEMINI,
    "HH": {"chosen": hh(ASK, GOOD), "rejected": hh(ASK, BAD)},
    "HH, with a prompt": {"prompt": hh(ASK, ""), "chosen": f" {GOOD}", "rejected": f" {BAD}"},
    "a rendered prompt": {
        "prompt": f"<|im_start|>user\n{ASK}<|im_end|>\n<|im_start|>assistant\n",
        "chosen": f"{GOOD}<|im_end|>",
        "rejected": f"{BAD}<|im_end|>",
    },
    "ranks": {"prompt": ASK, "answers": [{"answer": BAD, "rank": 2}, {"answer": GOOD, "rank": 1}]},
    "ranked messages": {"messages": [user(ASK)], "responses": [bot(BAD, score=-1.5), bot(GOOD, score=0.5)]},
    "ranked lists of messages": {
        "context": [user(ASK)],
        "completions": [{"rank": 1, "completion": [bot(BAD)]}, {"rank": 0, "completion": [bot(GOOD)]}],
    },
    "a list of scores": {"prompt": ASK, "responses": [BAD, GOOD], "scores": [2, 9]},
    "a list of ranks": {"prompt": ASK, "responses": [BAD, GOOD], "ranks": [2, 1]},
    "the best first": {"id": 7, "prompt": ASK, "ranked_responses": [GOOD, BAD]},
}
LABELLED = {
    "TRL, strings": lambda label: {"prompt": ASK, "completion": BAD, "label": label},
    "TRL, messages": lambda label: {"prompt": [user(ASK)], "completion": [bot(BAD)], "label": label},
    "ShareGPT": lambda label: {"conversations": [user(ASK), bot(BAD)], "kto_tag": label},
    "Alpaca": lambda label: {"instruction": ASK, "input": "", "output": BAD, "kto_tag": int(label)},
    "two labels": lambda label: {"prompt": ASK, "completion": BAD, "label": label, "correct": str(label)},
}


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
@pytest.mark.parametrize("name", PAIRS)
def test_each_format_gives_the_same_pair(read, name, kind):
    found = read(lines(PAIRS[name]), review=True, kind=kind)
    assert (list(map(sides, found.records)), found.losses) == ([[[ASK], [GOOD], [BAD]]], [])
    assert found.records[0].digest == read(lines(PAIR), kind=kind).records[0].digest
    assert not [warning for warning in found.warnings if "no scores" not in warning]


@pytest.mark.parametrize("name", ["TRL, strings", "OpenAI", "ShareGPT", "HH", "Gemini", "ranks", "a list of scores"])
def test_without_a_kind_the_chosen_answer_is_trained_and_a_warning_says_how_to_get_pairs(read, name):
    found = read(lines(PAIRS[name]), review=True)
    assert (found.texts, found.records[0].rejected) == ([[ASK, GOOD]], None)
    assert ["kind: pairs" in warning for warning in found.warnings] == [True]


def test_an_unused_field_that_may_be_a_rejected_answer_offers_pairs(read):
    (warning,) = read(lines({"prompt": ASK, "response": GOOD, "worse": BAD})).warnings
    assert "set kind: pairs and columns: {rejected: worse}" in warning


@pytest.mark.parametrize("name", LABELLED)
def test_each_format_gives_a_good_and_a_bad_answer(read, name):
    found = read(lines(*map(LABELLED[name], (True, False))), review=True, kind="labelled")
    assert [(sides(record), record.desirable) for record in found.records] == [
        ([[ASK], [BAD]], True),
        ([[ASK], [BAD]], False),
    ]
    assert (found.warnings, found.losses) == ([], [])


def test_a_label_is_of_the_last_answer_alone(read):
    found = read(lines(chat("Hi", "Hello", ASK, BAD) | {"label": False}), kind="labelled")
    assert found.trained == [[BAD]]


def test_a_labelled_answer_that_spells_a_list_is_text(read):
    assert read(lines({"prompt": ASK, "completion": '["a", "b"]', "label": 0}), kind="labelled").trained == [
        ['["a", "b"]']
    ]


def test_a_label_that_where_reads_is_still_the_label(read):
    records = map(LABELLED["TRL, strings"], (True, False))
    assert [r.desirable for r in read(lines(*records), kind="labelled", where="label = false").records] == [False]


def test_the_history_is_all_that_the_sides_share_and_an_answer_may_have_several_turns(read):
    record = {"chosen": hh("Hi", "Hello", ASK, GOOD, "More?", "Fig."), "rejected": hh("Hi", "Hello", ASK, BAD)}
    (found,) = read(lines(record), kind="pairs", system="Be brief.").records
    assert sides(found) == [["Be brief.", "Hi", "Hello", ASK], [GOOD, "More?", "Fig."], [BAD]]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (("The sky is blue.", "The sky is black."), [["The sky is"], ["blue."], ["black."]]),
        (("Sky?\nIt is blue.", "Sky?\nIt is red."), [["Sky?"], ["It is blue."], ["It is red."]]),
        (("天空是蓝色的", "天空是绿色的"), [["天空是"], ["蓝色的"], ["绿色的"]]),
    ],
)
def test_an_implicit_prompt_ends_between_lines_or_words(read, texts, expected):
    (record,) = read(lines(dict(zip(("chosen", "rejected"), texts, strict=True))), kind="pairs").records
    assert sides(record) == expected


def test_a_rejected_answer_that_looks_like_a_transcript_stays_text(read):
    (record,) = read(lines(PAIR | {"rejected": hh("Who?", "Me.")}), kind="pairs").records
    assert sides(record)[2] == [hh("Who?", "Me.")]


def test_reasoning_beside_a_pair_goes_to_neither_answer(read):
    found = read(lines(PAIR | {"reasoning": "Slate is a stone, so the first wins."}), kind="pairs")
    assert (found.records[0].messages[-1].extra, list(found.unused)) == (None, ["reasoning"])


RANKED = {"prompt": ASK, "responses": ["Fig.", GOOD, "Rock.", BAD, "Lime."], "scores": [5, 9, 3, 1, None]}


@pytest.mark.parametrize(("kind", "worse"), [("pairs", ["Fig.", "Rock.", BAD]), ("labelled", [BAD])])
def test_the_best_of_a_list_meets_each_worse_answer_or_for_labels_the_worst(read, kind, worse):
    found = read(lines(RANKED), kind=kind)
    assert list(map(sides, found.records)) == [[[ASK], [GOOD], [other]] for other in worse]
    assert [path.partition(" ")[0] for path in found.unused] == ["responses"]


@pytest.mark.parametrize(
    ("kind", "record", "reason", "words"),
    [
        ("pairs", chat(ASK, GOOD), "missing_field", "no rejected answer"),
        ("pairs", PAIR | {"rejected": None}, "missing_field", "no rejected answer"),
        ("pairs", LABELLED["Alpaca"](True), "missing_field", "kind: labelled"),
        ("pairs", {"text": "Pears grow on trees."}, "missing_field", "plain text"),
        ("pairs", {"src": "梨", "trg": "Pear"}, "missing_field", "parallel text"),
        ("pairs", {"input_ids": [1, 2], "rejected_input_ids": [1, 3]}, "missing_field", "token ids"),
        ("pairs", PAIR | {"rejected": " "}, "empty_answer", "rejected"),
        ("pairs", PAIR | {"rejected": GOOD}, "equal_answers", "the same"),
        ("pairs", {"chosen": hh(ASK, GOOD), "rejected": hh(ASK, GOOD)}, "equal_answers", "the same"),
        ("pairs", {"chosen": "梨", "rejected": "梨"}, "equal_answers", "the same"),
        ("pairs", RANKED | {"scores": [1] * 5}, "equal_answers", "ranks above"),
        ("sft", RANKED | {"scores": [0] * 5}, "equal_answers", "ranks above"),
        ("pairs", {"prompt": ASK, "answers": [bot(BAD, score=None), bot(GOOD, score="?")]}, "missing_field", "too few"),
        ("pairs", {"prompt": ASK, "responses": [GOOD]}, "missing_field", "too few"),
        ("pairs", {"prompt": ASK, "responses": [BAD, GOOD], "best": 1}, "invalid_field", '"best" may rank'),
        ("pairs", {"prompt": ASK, "responses": [{"text": BAD, "wit": 1}] * 2}, "invalid_field", "responses.wit"),
        ("pairs", {"chosen": hh(ASK, GOOD), "rejected": hh("Name a stone.", BAD)}, "different_prompts", "message 1"),
        ("pairs", {"chosen": hh(ASK, GOOD), "rejected": hh(ASK, "")}, "no_answer", "transcript"),
        ("pairs", {"chosen": hh(ASK, ""), "rejected": hh(ASK, BAD)}, "no_answer", "transcript"),
        (
            "pairs",
            {"chosen": hh("Hi", "Yes", ASK, GOOD), "rejected": hh("Hi", "Yes", ASK, "")},
            "no_answer",
            "rejected",
        ),
        ("pairs", {"chosen": "Pear.", "rejected": "Pebble."}, "empty_prompt", "prompt"),
        ("pairs", {"Frage": ASK, "chosen": "It is a pear.", "rejected": "It is slate."}, "missing_field", "Frage"),
        ("pairs", PAIR | {"rejected": [bot(BAD, weight=0)]}, "no_answer", "needs both"),
        ("pairs", PAIR | {"rejected": [bot(BAD, weight=2)]}, "invalid_field", "only one"),
        ("pairs", PAIR | {"rejected": "\udc80"}, "invalid_encoding", "Unicode"),
        ("labelled", chat(ASK, GOOD), "missing_field", "neither a label"),
        ("labelled", chat(ASK, GOOD) | {"label": None}, "missing_field", "neither a label"),
        ("labelled", chat(ASK, GOOD) | {"label": 3}, "invalid_field", "true or false"),
        ("labelled", chat(ASK, GOOD) | {"label": True, "kto_tag": False}, "invalid_field", "disagree"),
        ("labelled", chat(ASK, GOOD) | {"label": True, "weight": 0}, "undesirable", "weight"),
    ],
)
def test_a_record_that_is_not_of_the_kind_is_rejected_with_its_reason(read, kind, record, reason, words):
    found = read(lines(record), kind=kind)
    (loss,) = (loss for loss in found.ledger.losses if loss.whole)
    assert (found.records, loss.reason) == ([], reason)
    assert words in loss.detail


TABLE = "Asked,Better,Worse,Liked\n" + "".join(
    f"What is {n} and 1?,It is {n + 1}.,No idea {n}.,{n % 2}\n" for n in range(4)
)


@pytest.mark.parametrize("answer", ["chosen", "completion"])
def test_a_table_of_pairs_may_have_any_names(read, answer):
    found = read(TABLE, "a.csv", kind="pairs", columns={"prompt": "Asked", answer: "Better", "rejected": "Worse"})
    assert sides(found.records[1]) == [["What is 1 and 1?"], ["It is 2."], ["No idea 1."]]


def test_a_table_of_labels_may_have_any_names(read):
    columns = {"prompt": "Asked", "completion": "Better", "desirable": "Liked"}
    found = read(TABLE, "a.csv", kind="labelled", columns=columns)
    assert [record.desirable for record in found.records] == [False, True, False, True]


@pytest.mark.parametrize(("kind", "field"), [("pairs", "rejected: Worse"), ("labelled", "desirable: Liked")])
def test_advice_names_the_column_that_the_kind_needs(read, kind, field):
    assert field in read(TABLE, "a.csv", kind=kind).ledger.losses[0].detail


def test_parquet_gives_the_columns_of_pairs_rankings_and_weights(build, tmp_path):
    for name, record in {
        "a": PAIR,
        "b": {"messages": [user("Any?")], "responses": [BAD, GOOD], "scores": [0, 1]},
    }.items():
        pq.write_table(pa.Table.from_pylist([record | {"w": 0.5}]), tmp_path / f"{name}.parquet")
    built = build(sources=[tmp_path / "*.parquet"], tokenizer=BYTES, template="plain", kind="pairs", loss_weight="w")
    assert [(texts[0][:7], min(row["loss_weights"])) for texts, row in zip(built.trained, built.rows, strict=True)] == [
        (GOOD, 0.5)
    ] * 2


def test_init_says_how_to_get_pairs_and_finds_their_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(PAIR))
    (tmp_path / "b.csv").write_text(TABLE)
    done = sft("init", "a.jsonl", "--tokenizer", tokenizer_path("smol"), cwd=tmp_path)
    assert "kind: pairs" in " ".join((done.stdout + done.stderr).split())
    sft("init", "b.csv", "--tokenizer", tokenizer_path("smol"), "--kind", "pairs", "--force", cwd=tmp_path)
    recipe = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    assert (recipe["kind"], recipe["sources"][0]["columns"]["rejected"]) == ("pairs", "Worse")


def test_init_offers_pairs_where_it_can_ask(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(PAIR))
    values = {"sources": [tmp_path / "a.jsonl"], "out": "data", "tokenizer": tokenizer_path("smol")}
    assert draft_recipe(values, lambda _, ways: ways[1]).recipe().kind == "pairs"
    assert draft_recipe(values, lambda *_: None).recipe().kind == "sft"
