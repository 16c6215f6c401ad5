"""A step's examples, split and laid out."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sft_core.data.examples import COLUMNS, Column, Examples, Per
from sft_core.loader.batches import Items
from sft_core.train.batching import BatchLayout, lay_out, microbatches, prefetched, split

CPU = torch.device("cpu")
ROWS = st.lists(st.lists(st.booleans(), min_size=1, max_size=12).map(lambda mask: [*mask, True]), max_size=12)
LAYOUTS = st.builds(
    BatchLayout,
    packed=st.booleans(),
    tokens=st.integers(1, 60),
    items=st.none() | st.integers(1, 5),
    multiple=st.sampled_from([1, 8]),
    pad_id=st.just(0),
)


def items_of(masks):
    """Every token has an id of its own, from 1."""
    trained = np.array([flag for mask in masks for flag in mask], bool)
    ids = np.arange(1, len(trained) + 1, dtype=np.int32)
    examples = Examples.of([len(mask) for mask in masks], input_ids=ids, labels=np.where(trained, ids, -100))
    return Items(examples, [1] * len(masks))


@given(ROWS, LAYOUTS)
def test_every_target_is_predicted_once_from_the_token_before_it_in_its_own_row(masks, layout):
    items, found = items_of(masks), []
    position_of = [0, *(position for mask in masks for position in range(len(mask)))]
    for batch in microbatches(items, layout):
        ids = batch.input_ids.flatten()
        assert (ids[batch.predictors] + 1).tolist() == batch.predicted.tolist()
        assert batch.position_ids.flatten().tolist() == [position_of[number] for number in ids]
        assert batch.example_count <= (layout.items or len(masks))
        assert batch.example_count == 1 or (ids > 0).sum() <= layout.tokens
        if layout.packed:
            assert len(ids) % layout.multiple == 0
            starts = [place for place, number in enumerate(ids) if number and not position_of[number]]
            assert batch.bounds.tolist() == sorted({*starts, int((ids > 0).sum()), len(ids)})
            assert batch.longest == batch.bounds.diff().max()
        else:
            assert batch.example_count == 1 or len(ids) <= layout.tokens
            assert batch.attention_mask.tolist() == (batch.input_ids > 0).int().tolist()
        found += batch.predicted.tolist()
    labels = items.examples["labels"].tolist()
    assert sorted(found) == [label for label in labels if label > 0 and position_of[label]]


def test_a_batch_size_counts_packed_sequences_and_not_their_rows():
    examples = items_of([[False, True]] * 6).examples
    groups = split(Items(examples, [3, 1, 2]), BatchLayout(packed=True, items=2))
    assert [rows.tolist() for rows in groups] == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize("packed", [True, False])
def test_a_further_column_reaches_the_objective_by_target_or_by_example(monkeypatch, packed):
    for name, per in {"weight": Per.TOKEN, "scores": Per.TARGET, "good": Per.EXAMPLE}.items():
        monkeypatch.setitem(COLUMNS, name, Column(per, np.float32))
    examples = items_of([[True, False, True], [False, True, True]]).examples
    examples = examples.with_columns(weight=np.arange(6) / 2, scores=[[3, 30], [5, 50], [6, 60]], good=[1, 0])
    batch = lay_out(examples.take([1, 0]), BatchLayout(packed)).to(CPU)
    assert (batch.predicted.tolist(), batch.row_of.tolist()) == ([5, 6, 3], [0, 0, 1])
    assert {name: values.tolist() for name, values in batch.columns.items()} == {
        "weight": [2, 2.5, 1],
        "scores": [[5, 50], [6, 60], [3, 30]],
        "good": [0, 1],
    }


def test_the_next_batch_is_prepared_while_this_one_is_in_use():
    prepared = [threading.Event() for _ in range(3)]
    batches = prefetched(iter(range(3)), lambda number: prepared[number].set() or number, CPU)
    assert next(batches) == 0
    assert prepared[1].wait(30)
    assert not prepared[2].is_set()
    assert list(batches) == [1, 2]
