import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sft_core.data.packing import pack
from sft_core.loader.order import Sequential, Shuffled

counts = st.lists(st.integers(1, 12), min_size=1, max_size=600).map(np.array)


def whole_epoch(order, batch):
    return [tuple(item) for step in range(order.steps) for item in order.items(step, 0, batch).tolist()]


@given(counts=counts, size=st.integers(1, 6), world=st.integers(1, 8), bucketing=st.booleans())
def test_an_epoch_holds_every_item_once_and_ranks_slice_it(counts, size, world, bucketing):
    batch, sources = size * world, [str(n % 3) for n in range(len(counts))]
    order = Shuffled(counts, sources, batch, "key", (lambda items: items.sum(1) % 7) if bucketing else None)
    items = whole_epoch(order, batch)
    assert sorted(items) == [(block, index) for block, count in enumerate(counts) for index in range(count)]
    assert order.steps == math.ceil(counts.sum() / batch)
    for step in range(order.steps)[::-17]:
        slices = [order.items(step, rank * size, (rank + 1) * size) for rank in range(world)]
        assert np.array_equal(np.concatenate(slices), order.items(step, 0, batch))
        assert max(map(len, slices)) - min(map(len, slices)) <= 1 <= len(slices[0]) <= size
        assert set(slices[0][:, 0]) <= {
            b for stretch in order.upcoming(step, 0, size) for b in order.blocks_of(stretch)
        }


@given(counts=counts, size=st.integers(1, 6), world=st.integers(1, 8))
def test_validation_sees_every_item_once(counts, size, world):
    order = Sequential(counts, size * world)
    slices = [order.items(step, rank * size, (rank + 1) * size) for step in range(order.steps) for rank in range(world)]
    assert np.concatenate(slices).tolist() == [[block, n] for block, count in enumerate(counts) for n in range(count)]
    assert max(map(len, slices)) <= size


def test_sources_are_mixed_in_every_stretch_and_a_rank_needs_only_its_share_of_blocks():
    sources = ["big"] * 900 + ["small"] * 100
    order = Shuffled(np.full(1000, 64), sources, 64, "key")
    blocks = np.array(whole_epoch(order, 64))[:, 0]
    assert np.abs((blocks >= 900).reshape(20, -1).mean(1) - 0.1).max() < 0.03
    assert len(set(blocks.reshape(-1, 64)[:, :8].ravel())) <= 1000 / 8 + 2


@given(st.lists(st.integers(1, 50)).map(lambda lengths: np.array(lengths, np.int32)))
def test_packing_is_best_fit_decreasing(lengths):
    expected = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        fitting = [rows for rows in expected if lengths[rows].sum() + lengths[row] <= 50]
        if fitting:
            max(fitting, key=lambda rows: lengths[rows].sum()).append(row)
        else:
            expected.append([row])
    assert pack(lengths, 50) == expected
