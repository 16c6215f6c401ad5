"""Pairs and labelled answers, from a file to the shards. transformers' own template is the oracle for ids."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import SftError
from sft_core.store.manifest import manifest_path
from sft_core.store.storage import Store
from tests.support import BYTES, chat, load_tokenizer, sft, shared, trained_texts, trl_template, write_jsonl

SMALL = {"tokenizer": BYTES, "template": "chatml"}


def pair(*history, chosen="A pear.", rejected="Slate.", system=None, **more):
    return {"prompt": chat(*history, system=system)["messages"], "chosen": chosen, "rejected": rejected} | more


def pairs(count):
    return [
        pair(f"What is {n} plus {n}?", chosen=f"It is {2 * n}.", rejected="No." * (1 + n % 7)) for n in range(count)
    ]


def rejected_side(row):
    return {"input_ids": row["rejected_input_ids"], "labels": row["rejected_labels"]}


def both_sides(built):
    """Of each pair, in either kind."""
    if built.manifest.kind == "pairs":
        return [(row, rejected_side(row)) for row in built.rows]
    assert [row["desirable"] for row in built.rows] == [True, False] * (len(built.rows) // 2)
    assert [row["origin"] for row in built.rows[::2]] == [row["origin"] for row in built.rows[1::2]]
    return list(zip(built.rows[::2], built.rows[1::2], strict=True))


def scored(built):
    """The texts of each pair's answers, without their stop tokens."""
    texts = [[trained_texts(side, built.tokenizer) for side in sides] for sides in both_sides(built)]
    return [tuple("|".join(text.partition("<|im_end|>")[0] for text in side) for side in sides) for sides in texts]


def prompt_of(side):
    return side["input_ids"][: next(place for place, label in enumerate(side["labels"]) if label >= 0)]


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_each_side_is_the_whole_chat_and_only_its_answer_is_scored(build, kind):
    record = pair("Hi", "Hello.", "Name a fruit.", system="Be brief.")
    built = build([record], kind=kind)
    for side, answer in zip(both_sides(built)[0], ("A pear.", "Slate."), strict=True):
        messages = [*record["prompt"], {"role": "assistant", "content": answer}]
        assert side["input_ids"] == load_tokenizer("smol").apply_chat_template(messages, return_dict=False)
        assert trained_texts(side, built.tokenizer) == [f"{answer}<|im_end|>"]
    assert (built.manifest.format, built.manifest.kind, built.records.read) == (2, kind, 1)


@pytest.mark.parametrize("name", ["gold/polite_pairs.json", "data/preference_messages_*"])
def test_the_chosen_sides_of_real_pairs_are_the_rows_and_sides_of_plain_sft(build, name):
    plain, paired = (build(sources=[shared(name)], val_fraction=0.2, kind=kind) for kind in ("sft", "pairs"))
    rows = {row["origin"]: (row["input_ids"], row["labels"], row["group"]) for row in plain.rows}
    assert all(rows[row["origin"]] == (row["input_ids"], row["labels"], row["group"]) for row in paired.rows)
    assert paired.records.rejected.keys() <= {"equal_answers"}
    assert {row["origin"] for row in paired.val} <= {row["origin"] for row in plain.val}


def test_the_counts_of_pairs_cover_both_sides(build):
    built = build(pairs(40), kind="pairs", val_fraction=0.3, **SMALL)
    for split, rows in {"train": built.train, "val": built.val}.items():
        sizes = [[sum(label >= 0 for label in row[name]) for name in ("labels", "rejected_labels")] for row in rows]
        assert built.manifest.splits[split].model_dump() == {
            "rows": len(rows),
            "tokens": sum(len(row["input_ids"]) + len(row["rejected_input_ids"]) for row in rows),
            "trained_tokens": sum(map(sum, sizes)),
            "longer_chosen": sum(chosen > rejected for chosen, rejected in sizes),
        }
    assert built.manifest.longest_row == max(len(side["input_ids"]) for sides in both_sides(built) for side in sides)


def test_pairs_and_single_answers_mix_in_a_labelled_dataset_and_the_good_ones_are_counted(build):
    singles = [chat("Well?", "No.") | {"label": label} for label in (True, False, False)]
    built = build([*singles, pair("A fruit?")], kind="labelled", **SMALL)
    assert [row["desirable"] for row in built.rows] == [True, False, True, False]
    assert (built.losses, built.manifest.splits["train"].desirable) == ([(3, "duplicate")], 2)


def test_a_plain_manifest_has_nothing_of_the_kinds(build):
    built = build(pairs(2), **SMALL)
    stored = json.loads(Store(built.url).read(manifest_path(built.manifest.version)))
    assert (stored["format"], "kind" in stored) == (1, False)
    assert list(stored["splits"]["train"]) == ["rows", "tokens", "trained_tokens"]


TEXT = st.text("abc", min_size=1, max_size=25)


@settings(max_examples=12)
@given(
    records=st.lists(st.tuples(st.lists(TEXT, min_size=1, max_size=7), TEXT, TEXT), min_size=1, max_size=12),
    kind=st.sampled_from(["pairs", "labelled"]),
    overlong=st.sampled_from(["split", "truncate"]),
)
def test_a_long_pair_keeps_both_answers_and_the_most_history_that_fits_both(build, records, kind, overlong):
    limit, expected, written = 110, [], [pair("q", chosen="a", rejected="b", system="S")]
    for turns, chosen, rejected in records:
        turns = turns[: len(turns) - 1 + len(turns) % 2]
        written.append(pair(*turns, chosen=chosen, rejected=f"{rejected}!", system="S"))
    options = {"kind": kind, "dedup": False, **SMALL}
    endings = [
        (number, record | {"prompt": [record["prompt"][0], *record["prompt"][start:]]})
        for number, record in enumerate(written)
        for start in range(1, len(record["prompt"]), 2)
    ]
    uncut = both_sides(build([record for _, record in endings], **options))
    for number in range(len(written)):
        own = [sides for (owner, _), sides in zip(endings, uncut, strict=True) if owner == number]
        expected += [sides for sides in own if all(len(side["labels"]) <= limit for side in sides)][:1]
    built = build(written, max_length=limit, overlong=overlong, **options)
    assert [[side["labels"] for side in sides] for sides in both_sides(built)] == [
        [side["labels"] for side in sides] for sides in expected
    ]
    assert [[prompt_of(side) for side in sides] for sides in both_sides(built)] == [
        [prompt_of(chosen)] * 2 for chosen, _ in expected
    ]
    assert built.records.rejected.keys() <= {"too_long"}


LONG = pair("a" * 40, "b" * 40, "c" * 10, "d" * 10, "Fruit?")


def test_lost_history_is_in_the_ledger_and_max_history_bounds_the_rest(build):
    roomy, tight = (build([LONG], kind="pairs", max_length=150, max_history=most, **SMALL) for most in (None, 0))
    assert roomy.losses == tight.losses == [(1, "history_dropped")]
    assert ["ccc" in built.texts[0] for built in (roomy, tight)] == [True, False]


def test_under_drop_a_long_pair_is_rejected_whole(build):
    built = build([LONG, pair("Fruit?")], kind="labelled", max_length=150, overlong="drop", **SMALL)
    assert (built.losses, len(built.rows)) == ([(1, "too_long")], 2)


def test_answers_that_the_template_writes_alike_are_equal_and_fail_no_build(build):
    thinking = [{"role": "assistant", "content": "A pear.", "reasoning_content": "Hm."}]
    records = [pair("Fruit?", rejected=thinking), pair("Any?", rejected="A pear.</s>"), pair("Stone?")]
    built = build(records, kind="pairs", max_reject_fraction=0, **SMALL)
    assert built.losses == [(1, "equal_answers"), (2, "equal_answers")]


def test_an_answer_of_several_turns_is_scored_whole_or_rejected(build):
    record = {
        "chosen": chat("Fruit?", "Pear.", "More?", "Fig.")["messages"],
        "rejected": chat("Fruit?", "No.")["messages"],
    }
    assert scored(build([record], kind="pairs", **SMALL)) == [("Pear.|Fig.", "No.")]
    assert scored(build([record], kind="pairs", train_on="last-turn", **SMALL)) == [("Fig.", "No.")]
    record["chosen"][1]["reasoning_content"] = "Hm."
    built = build([record, pair("Any?")], kind="pairs", tokenizer="qwen", template=trl_template("qwen3"))
    assert built.losses == [(1, "template_error")]


def test_the_rejected_side_is_cleaned_and_checked_for_secrets_but_may_be_a_bad_answer(build):
    refusal, key = "I'm sorry, but I cannot help with that.", "ghp_" + "aB3xK9mQ7" * 4
    records = [pair("A?", rejected=f"{refusal}</s>"), pair("B?", chosen=refusal), pair("C?", rejected=f"Use {key}")]
    built = build(records, kind="pairs", reject_on=["refusal"], **SMALL)
    assert (scored(built), built.losses) == ([("A pear.", refusal)], [(2, "filtered"), (3, "secret")])
    singles = [chat("A?", refusal) | {"label": label} for label in (False, True)]
    assert build(singles, kind="labelled", reject_on=["refusal"], **SMALL).losses == [(2, "filtered")]


def test_only_a_pair_with_both_answers_alike_is_a_duplicate(build):
    story = " ".join(f"word{letter}{other}" for letter in "abcdefgh" for other in "abcdefgh")
    records = [
        pair("Tell it.", chosen=story),
        pair("Tell it.", chosen=story, rejected="Never."),
        pair("Tell it.", chosen="Slate.", rejected=story),
        pair("Tell it.", chosen=story),
        pair("Tell it!", chosen=f"{story} end"),
    ]
    assert build(records, kind="pairs", near_dedup=0.7, **SMALL).losses == [(4, "duplicate"), (5, "near_duplicate")]
    singles = [chat("Tell it.", story + "!" * n) | {"label": label} for n, label in enumerate((True, False, False))]
    assert build(singles, kind="labelled", near_dedup=0.7, **SMALL).losses == [(3, "near_duplicate")]


def test_a_pair_that_holds_a_benchmark_item_goes_whole(build, tmp_path):
    item = "Which of the two old harbours of this island was built first, and by whom?"
    benchmark = write_jsonl(tmp_path / "test.jsonl", [{"question": item}])
    built = build([pair(item), pair("Fruit?")], kind="labelled", decontaminate=[benchmark], **SMALL)
    assert (built.losses, len(built.rows)) == ([(1, "contaminated")], 2)


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_no_prompt_lies_on_both_sides_and_validation_scores_whole_answers(build, kind):
    """Records share a prompt under other groups, or only once their early history is cut."""
    records = [
        pair(*["x" * 90 + str(copy), "Yes."] * (n % 2), f"What is {n}?", rejected=f"No {copy}.", batch=f"{n} {copy}")
        for n in range(40)
        for copy in range(2)
    ]
    built = build(records, kind=kind, val_fraction=0.6, max_length=100, columns={"group": "batch"}, **SMALL)
    train, val = ({tuple(prompt_of(row)) for row in rows} for rows in (built.train, built.val))
    assert (bool(val), train & val) == (True, set())
    assert sorted(scored(built)) == [("A pear.", "No 0.")] * 40 + [("A pear.", "No 1.")] * 40


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_sampling_and_mixing_take_whole_pairs_and_count_both_sides(build, tmp_path, kind):
    sources = [{"path": write_jsonl(tmp_path / "a.jsonl", pairs(60)), "weight": 0.5}]
    built = build(sources=sources, kind=kind, tokens=2000, **SMALL)
    assert sum(len(side["labels"]) for sides in both_sides(built) for side in sides) == pytest.approx(2000, abs=100)


def test_another_rejected_answer_or_label_makes_another_version(build, tmp_path):
    variants = [pair("A?"), pair("A?", rejected="Stone."), *(chat("A?", "B.") | {"label": n} for n in (0, 1))]
    versions = {
        build(sources=[write_jsonl(tmp_path / "a.jsonl", [record])], kind=kind, **SMALL).manifest.version
        for record, kind in zip(variants, ["pairs"] * 2 + ["labelled"] * 2, strict=True)
    }
    assert len(versions) == 4


def test_a_file_with_no_pairs_stops_the_build(build):
    with pytest.raises(SftError, match="no rejected answer, which kind: pairs needs"):
        build([chat("A?", "B.")], kind="pairs", **SMALL)


@pytest.mark.parametrize(
    ("arguments", "words"), [(["preview", "--train-on", "everything"], "only answers"), (["chunk"], "Leave out kind")]
)
def test_what_cannot_serve_pairs_says_so(tmp_path, arguments, words):
    path = write_jsonl(tmp_path / "a.jsonl", pairs(1))
    done = sft(*arguments, path, "--kind", "pairs", "--tokenizer", BYTES, "--out", tmp_path / "out", status=2)
    assert words in " ".join(done.stderr.split())
