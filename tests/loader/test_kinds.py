"""Batches of pairs, labelled answers and weighted rows hold what pyarrow reads in the shards."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Collator, SftError, open_dataset, with_loader
from tests.support import BYTES, chats

PAIRS = [
    {"prompt": f"Q{n}", "chosen": "Y" * (1 + n % 3), "rejected": "N" * (1 + n * 7 % 40), "w": 1 + n % 4}
    for n in range(24)
]


@pytest.fixture(scope="module")
def kinds(build):
    common = {"tokenizer": BYTES, "template": "plain", "max_length": 80, "loss_weight": "w"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_core.store.shards.block_tokens", lambda _: 150)
        return {kind: build(PAIRS, kind=kind, **common) for kind in ("sft", "pairs", "labelled")}


def padded(values, width, padding, side):
    gap = [padding] * (width - len(values))
    return values + gap if side == "right" else gap + values


def expected_batch(rows, width, pad, side):
    batch = {"loss_weights": [padded(row["loss_weights"], width, 0, side) for row in rows]}
    for prefix in ("", "rejected_") if "rejected_labels" in rows[0] else ("",):
        ids = [row[f"{prefix}input_ids"] for row in rows]
        batch[f"{prefix}input_ids"] = [padded(own, width, pad, side) for own in ids]
        batch[f"{prefix}labels"] = [padded(row[f"{prefix}labels"], width, -100, side) for row in rows]
        batch[f"{prefix}attention_mask"] = [padded([1] * len(own), width, 0, side) for own in ids]
        if side == "left":
            batch[f"{prefix}position_ids"] = [padded(list(range(len(own))), width, 0, side) for own in ids]
    return batch | ({"desirable": [row["desirable"] for row in rows]} if "desirable" in rows[0] else {})


def as_lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


@settings(max_examples=25)
@given(
    kind=st.sampled_from(["sft", "pairs", "labelled"]),
    batching=st.sampled_from(["padding", "bucketing", "grouped"]),
    side=st.sampled_from(["left", "right"]),
    multiple=st.sampled_from([None, 16]),
    to_the_limit=st.booleans(),
    size=st.integers(3, 9),
)
def test_the_loader_and_a_collator_pad_every_column(kinds, kind, batching, side, multiple, to_the_limit, size):
    built, style = kinds[kind], {"padding_side": side, "pad_to_multiple_of": multiple}
    pad, left = built.manifest.tokenizer.pad_id, {tuple(row["input_ids"]): row for row in built.train}
    collate = Collator(pad, pad_to_length=80 if to_the_limit else None, **style)
    for batch in open_dataset(built.url).loader("train", size, batching, pad_to_max_length=to_the_limit, **style):
        real = zip(batch["input_ids"], batch["attention_mask"] == 1, strict=True)
        rows = [left.pop(tuple(ids[mask].tolist())) for ids, mask in real]
        longest = max(len(row.get(name, ())) for row in rows for name in ("labels", "rejected_labels"))
        width = 80 if to_the_limit else longest + -longest % (multiple or 1)
        assert as_lists(batch) == as_lists(collate(rows)) == expected_batch(rows, width, pad, side)
    assert not left


def test_bucketing_sorts_pairs_by_their_longer_side(kinds):
    loader = open_dataset(kinds["pairs"].url).loader("train", 3, "bucketing")
    longer = [torch.maximum(b["attention_mask"].sum(1), b["rejected_attention_mask"].sum(1)).tolist() for b in loader]
    in_order = [length for batch in sorted(longer) for length in batch]
    assert in_order == sorted(in_order)


def test_grouping_keeps_the_two_labelled_rows_of_a_pair_together(kinds):
    loader = open_dataset(kinds["labelled"].url).loader("train", 3, "grouped")
    assert [batch["desirable"].tolist() for batch in loader] == [[True, False] * 3] * 8
    assert all(origins[::2] == origins[1::2] for origins in (loader.origins(0, step) for step in range(8)))


@pytest.mark.parametrize("kind", ["sft", "pairs", "labelled"])
@pytest.mark.parametrize("batching", ["padding", "grouped"])
def test_a_rank_with_no_row_gets_every_key_and_nothing_to_learn(kinds, kind, batching):
    dataset = open_dataset(kinds[kind].url)
    (full,), (idle,) = (dataset.loader("train", 1, batching, rank=rank, world_size=999) for rank in (0, 1))
    assert idle.keys() - full.keys() == {"num_items_in_batch", "output_router_logits"}
    for name, values in full.items():
        assert (idle[name].dtype, idle[name].ndim, len(idle[name])) == (values.dtype, values.ndim, 1)
    assert all((idle[name] == -100).all() for name in idle if name.endswith("labels"))
    assert not idle["loss_weights"].any()


def test_packed_labelled_rows_have_their_label_and_weight_at_each_token(kinds):
    built, found = kinds["labelled"], []
    for batch in open_dataset(built.url).loader("train", 2, "packing"):
        is_trained = batch["labels"] != -100
        found += zip(*(batch[n][is_trained].tolist() for n in ("labels", "desirable", "loss_weights")), strict=True)
    stored = [
        (label, row["desirable"], weight)
        for row in built.train
        for label, weight in zip(row["labels"], row["loss_weights"], strict=True)
        if label != -100
    ]
    assert sorted(found) == sorted(stored)


def test_packing_pairs_is_refused(kinds):
    with pytest.raises(SftError, match=r"Pairs cannot be packed.*bucketing"):
        open_dataset(kinds["pairs"].url).loader(batching="packing")


def test_a_collator_weighs_rows_without_weights_as_1_and_refuses_mixed_kinds():
    plain = {"input_ids": [5, 6], "labels": [-100, 6]}
    rows = [plain, plain | {"loss_weights": None}, plain | {"loss_weights": [1, 0.5]}]
    assert Collator(0)(rows)["loss_weights"].tolist() == [[1, 1], [1, 1], [1, 0.5]]
    with pytest.raises(SftError, match='Only some rows of a batch have "desirable"'):
        Collator(0)([plain, plain | {"desirable": False}])


@pytest.mark.parametrize(("kind", "named"), [("sft", "loss weights"), ("pairs", "rejected"), ("labelled", "labelled")])
def test_a_trainer_that_would_see_only_the_labels_is_refused(kinds, kind, named):
    with pytest.raises(SftError, match=f"{named}.*sft train"):
        with_loader(object, open_dataset(kinds[kind].url))


def test_a_trainer_is_given_rows_whose_weights_are_all_1(build):
    dataset = open_dataset(build(chats(2), BYTES, template="plain", loss_weight=1).url)
    assert hasattr(with_loader(object, dataset), "get_train_dataloader")
