"""The weights of messages, records and sources, as the shards hold them."""

from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from sft_core import Recipe, SftError
from sft_core.store.row_hashes import read_hashes
from sft_core.store.storage import Store
from tests.support import BYTES, chat, chats, read_jsonl, sft, trl_template, write_jsonl

SMALL = {"tokenizer": BYTES, "template": "chatml"}


def weighted(*weights, **more):
    """A chat whose answers each say their number."""
    record = chat(*(text for n in range(len(weights)) for text in (f"Ask {n}?", f"Say{n}.")))
    for message, weight in zip(record["messages"][1::2], weights, strict=True):
        message |= {"weight": weight} | more
    return record


def runs(built):
    """The text and the weight of each run of trained tokens. Every other token has the weight 1."""
    found = []
    for row in built.rows:
        tokens = list(zip(row["labels"], row.get("loss_weights", [1] * row["length"]), strict=True))
        assert {weight for label, weight in tokens if label < 0} <= {1}
        for (is_trained, weight), run in groupby(tokens, key=lambda token: (token[0] >= 0, token[1])):
            found += [(built.tokenizer.decode([label for label, _ in run]), weight)] if is_trained else []
    return found


def answer_weights(built):
    return sorted((int(text.partition("Say")[2][0]), weight) for text, weight in runs(built) if "Say" in text)


LAYOUTS = {
    "pieces": SMALL,
    "pieces, cut": SMALL | {"max_length": 100},
    "jinja": {},
    "jinja, cut": {"max_length": 64},
    "a row for each turn": {"tokenizer": "qwen", "template": trl_template("qwen3")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4)
@given(weights=st.lists(st.sampled_from([0, 0.25, 1, 2, 3.5]), max_size=5), factor=st.sampled_from([1, 0.5, 4]))
def test_each_answer_weighs_as_its_message_times_its_record(build, layout, weights, factor):
    weights = [*weights, 2]
    record = weighted(*weights, **{"reasoning_content": "Hm."} if "each turn" in layout else {})
    built = build([record | {"w": factor}], loss_weight="w", **LAYOUTS[layout])
    assert answer_weights(built) == [(n, weight * factor) for n, weight in enumerate(weights) if weight]
    for message in record["messages"][1::2]:
        message["weight"] = int(message["weight"] > 0)
    plain = build([record], **LAYOUTS[layout])
    assert [(r["input_ids"], r["labels"]) for r in built.rows] == [(r["input_ids"], r["labels"]) for r in plain.rows]


@pytest.mark.parametrize("options", [{}, SMALL])
def test_where_everything_is_trained_a_prompt_weighs_as_its_record(build, options):
    built = build([weighted(2, 4)], train_on="everything", loss_weight=0.5, **options)
    assert answer_weights(built) == [(0, 1), (1, 2)]
    assert {weight for text, weight in runs(built) if "Ask" in text} == {0.5}


def test_weights_follow_truncation_span_masks_and_typed_control_tokens(build):
    limit = build([weighted(2, 3)], **SMALL).rows[0]["length"] - 3
    assert runs(build([weighted(2, 3)], overlong="truncate", max_length=limit, **SMALL))[-1] == ("Say", 3)
    record = weighted(2, 3)
    record["messages"][1] |= {"train_detail": [{"begin_offset": 3, "end_offset": 4, "train": True}]}
    record["messages"][3]["content"] = "Type <|im_start|>."
    assert runs(build([record])) == [("0.<|im_end|>", 2), ("Type <|im_start|>.<|im_end|>", 3)]


@pytest.mark.parametrize("name", ["loss_weight", "loss_scale"])
def test_a_message_may_call_its_weight_otherwise_unless_that_is_ignored(build, name):
    record = weighted(1, **{name: "0.5"})
    assert [answer_weights(build([record], ignore=ignore, **SMALL)) for ignore in ([], [name])] == [
        [(0, 0.5)],
        [(0, 1)],
    ]


@pytest.mark.parametrize(
    "record", [{"text": "abc " * 60}, {"src": "一\n二", "trg": "One\nTwo"}, {"input_ids": [5, 6], "labels": [-100, 6]}]
)
def test_every_row_of_a_text_a_document_or_ids_has_its_weight(build, record):
    built = build([record | {"meta": {"w": 3}}], loss_weight="meta.w", chunk_lines=1, max_length=150, **SMALL)
    assert ({weight for _, weight in runs(built)}, built.summary.sources.popitem()[1].unused_fields) == ({3}, {})


def test_a_source_has_its_own_weight_and_the_rows_of_others_keep_their_hashes(build, tmp_path):
    first, second = (write_jsonl(tmp_path / f"{n}.jsonl", chats(3, 3 * n)) for n in range(2))
    plain = build(sources=[first, second], **SMALL)
    mixed = build(sources=[{"path": first, "loss_weight": 1}, second], loss_weight=0.25, **SMALL)
    assert [weight for _, weight in runs(mixed)] == [1] * 3 + [0.25] * 3
    assert (plain.manifest.format, mixed.manifest.format) == (1, 2)
    hashes = []
    for built in (plain, mixed):
        store = Store(built.url)
        cached = [read_hashes(store, shard).tolist() for shard in built.manifest.shards]
        store.remove(list(store.list("cache")))
        assert cached == [read_hashes(store, shard).tolist() for shard in built.manifest.shards]
        hashes.append(cached)
    assert [before == after for before, after in zip(*hashes, strict=True)] == [True, False]


@pytest.mark.parametrize(
    ("records", "options"),
    [
        ([weighted(0, 1), weighted(1.0, True)], {}),
        ([weighted(2)], {"loss_weight": 0.5}),
        ([weighted(1) | {"w": 1}, weighted(1, 1) | {"w": 0}], {"loss_weight": "w"}),
        ([weighted(1), weighted(3)], {}),
    ],
    ids=["flags", "a product of 1", "a column of flags", "a duplicate"],
)
def test_with_no_weight_but_0_and_1_in_its_rows_a_dataset_is_plain(build, records, options):
    built = build(records, **options, **SMALL)
    assert (built.manifest.format, "loss_weights" in built.rows[0]) == (1, False)


def test_a_weight_changes_neither_the_split_nor_the_sample(build, tmp_path):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", chats(40)), "weight": 0.5}
    builds = [build(sources=[source], loss_weight=weight, val_fraction=0.2, **SMALL) for weight in (None, 2, 3)]
    assert len({tuple((row["origin"], row["split"]) for row in built.rows) for built in builds}) == 1
    assert len({built.manifest.version for built in builds}) == 3


def test_an_answer_that_validation_has_as_context_loses_its_weight(build, tmp_path):
    other = weighted(2, 3)
    other["messages"][2]["content"] = "Another?"
    train, val = write_jsonl(tmp_path / "a.jsonl", [weighted(2, 3)]), write_jsonl(tmp_path / "b.jsonl", [other])
    assert answer_weights(build(sources=[train, {"path": val, "split": "val"}], **SMALL)) == [(0, 2), (1, 3), (1, 3)]


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_a_pair_has_its_weight_on_the_chosen_side_and_labelled_rows_each_on_their_own(build, kind):
    built = build([{"prompt": "A?", "chosen": "B.", "rejected": "C.", "w": 3}], kind=kind, loss_weight="w", **SMALL)
    assert [(text[:2], weight) for text, weight in runs(built)] == [("B.", 3), ("C.", 3)][: 1 + (kind == "labelled")]


@pytest.mark.parametrize("value", [-1, "nan", "inf", 1e39, "heavy", [1]])
def test_what_is_no_weight_rejects_its_record(build, value):
    records = [weighted(value) | {"w": 1}, weighted(1) | {"w": value}, weighted(1), weighted(1) | {"w": 0}]
    built = build([*records, weighted(1) | {"w": "2"}], loss_weight="w", **SMALL)
    assert built.losses == [(1, "invalid_field"), (2, "invalid_field"), (3, "missing_field"), (4, "undesirable")]


@pytest.mark.parametrize("value", [-1, "-1", "nan", float("inf"), True, ""])
def test_a_setting_that_is_no_weight_is_refused(value):
    with pytest.raises(ValidationError, match="a number from 0"):
        Recipe(sources=["a"], out="b", tokenizer="c", loss_weight=value)


@pytest.mark.parametrize("record", [chat("A?", "B."), {"text": "Some text."}])
@pytest.mark.parametrize("options", [{}, {"loss_weight": 2}])
def test_a_records_own_weight_stops_the_build_until_it_is_named_or_ignored(build, record, options):
    records = [record | {"weight": 0.5}]
    with pytest.raises(SftError, match=r"set loss_weight: weight\. .* set ignore: \[weight\]"):
        build(records, **options, **SMALL)
    assert {weight for _, weight in runs(build(records, loss_weight="weight", **SMALL))} == {0.5}
    assert build(records, ignore=["weight"], **SMALL).manifest.format == 1


def test_a_setting_that_spells_a_number_is_one_as_on_the_command_line():
    recipes = [Recipe(sources=["a"], out="b", tokenizer="c", loss_weight=value) for value in ("0.5", "w")]
    assert [recipe.loss_weight for recipe in recipes] == [0.5, "w"]


def test_rows_of_ids_are_never_trained_without_their_weights_or_label(build):
    ids = {"input_ids": [5, 6], "labels": [-100, 6]}
    records = [ids | {"loss_weights": [1, 2]}, ids | {"desirable": False}, ids | {"loss_weights": [1, 1.0]}]
    assert build(records, **SMALL).losses == [(1, "unsupported_content"), (2, "undesirable")]


@pytest.mark.slow
def test_chunks_keep_the_column_of_weights(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"src": "一", "trg": "One", "w": 0.5}])
    sft("chunk", path, "--tokenizer", BYTES, "--loss-weight", "w", "--out", tmp_path / "out.jsonl", "--workers", 1)
    assert read_jsonl(tmp_path / "out.jsonl")[0]["w"] == 0.5
