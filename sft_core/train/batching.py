"""Splits a step's examples into microbatches, and lays each out on the CPU ahead of the step.

Their losses are summed, so the split does not change the result. All that depends on the data's values, such as which
positions are trained, is worked out here. The device then needs to tell the host nothing.

An example is one row, or for a pair two, which stay in one microbatch.
"""

import dataclasses
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from sft_core.data.examples import COLUMNS, Examples, Per
from sft_core.data.images import POSITION, ImageValues
from sft_core.data.model_rows import rows_of, target_weights
from sft_core.data.packing import pack
from sft_core.data.rows import Int32, Int64, gather, offsets_of
from sft_core.images.reader import Decoded
from sft_core.loader.batches import Items
from sft_core.train import prefixes

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class BatchLayout:
    """How a model takes its microbatches."""

    packed: bool
    """Rows lie end to end in one sequence. Otherwise each has a sequence of its own, padded on the right."""
    tokens: int = sys.maxsize
    """The most in a microbatch, with its padding. A longer row has one to itself."""
    items: int | None = None
    """The most of the loader's rows, or packed sequences, that a microbatch draws on."""
    multiple: int = 1
    """A packed sequence is padded to a multiple of this."""
    pad_id: int = 0
    length_class: Callable[[Int32], NDArray[Any]] = np.zeros_like
    """Rows share a microbatch only if their lengths are of one class."""
    tree_tokens: int | None = None
    """Packed rows share their prefixes, and a microbatch that is one tree may have this many tokens."""


class Tree(NamedTuple):
    """How rows that share prefixes are put together again."""

    key_places: torch.Tensor
    """The places of each branch's whole row, end to end."""
    key_bounds: torch.Tensor
    """Where each of those starts and ends."""
    prediction_of: torch.Tensor
    """[targets]: rows that train the same token after the same prefix have one prediction of it."""


@dataclass(frozen=True)
class PackedBatch:
    """One forward pass. A place is an index into the flattened `input_ids`."""

    input_ids: torch.Tensor
    """[sequences, width]"""
    position_ids: torch.Tensor
    attention_mask: torch.Tensor | None
    """Only where rows are padded."""
    bounds: torch.Tensor
    """The places where packed rows start and end, or in a tree their branches. Their padding counts as a row."""
    longest: int
    """The most tokens of such a row."""
    tree: Tree | None
    predictors: torch.Tensor
    """[predictions]: the place whose output makes each."""
    predicted: torch.Tensor
    """[predictions]: the trained ids. Outside a tree, each target is a prediction of its own."""
    weights: torch.Tensor
    """[targets]"""
    row_of: torch.Tensor
    """[targets]: counted within this batch."""
    columns: dict[str, torch.Tensor]
    """The rows' further columns, by example or by target. One by token has the values of the trained tokens."""
    example_count: int
    """0 in an idle batch."""
    rows: Examples
    """They stay on the host."""
    shared: Int64
    """[rows]: how many of the first tokens of each are another's."""
    images: ImageValues
    """Those whose tokens the microbatch computes, in the order of those."""
    decoded: Decoded
    """Their pixels, as far as they were made ahead. They stay on the host until the microbatch."""

    def to(self, device: torch.device) -> "PackedBatch":
        """Queue a copy to the device, and return at once."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        tensors: dict[str, Any] = {name: copy(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        tree = self.tree and Tree(*map(copy, self.tree))
        return dataclasses.replace(self, **tensors, tree=tree, columns={n: copy(v) for n, v in self.columns.items()})

    def sum_by_row(self, by_target: torch.Tensor) -> torch.Tensor:
        return by_target.new_zeros(len(self.rows)).index_add(0, self.row_of, by_target)


def microbatches(items: Items, layout: BatchLayout) -> list[PackedBatch]:
    """A rank's share of a step, on the CPU."""
    return [lay_out(items.examples.take(examples), layout, items.decoded) for examples in split(items, layout)]


def split(items: Items, layout: BatchLayout) -> Iterator[Int64]:
    """The examples of each microbatch."""
    examples, starts = items.examples, offsets_of(items.sizes)
    sides = [examples.lengths, examples.rejected.lengths] if examples.are_pairs else [examples.lengths]
    lengths = np.column_stack(sides)
    classes, size = layout.length_class(lengths.max(1)), layout.items or len(starts)
    for first in range(0, len(items.sizes), size):
        drawn = np.arange(starts[first], starts[min(first + size, len(items.sizes))])
        for length_class in np.unique(classes[drawn]):
            chosen = drawn[classes[drawn] == length_class]
            if layout.tree_tokens:
                groups = prefixes.group(examples.take(chosen), layout.tokens, layout.tree_tokens)
            elif layout.packed:
                groups = pack(lengths[chosen].sum(1), layout.tokens)
            else:
                groups = _group_for_padding(lengths[chosen].max(1) * len(sides), layout.tokens)
            yield from (chosen[group] for group in groups)


def _group_for_padding(lengths: Int32, tokens: int) -> list[list[int]]:
    """Rows of like length, of which the first is the longest."""
    groups: list[list[int]] = []
    for row in np.argsort(-lengths, kind="stable").tolist():
        if groups and (len(groups[-1]) + 1) * int(lengths[groups[-1][0]]) <= tokens:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def lay_out(examples: Examples, layout: BatchLayout, decoded: Decoded | None = None) -> PackedBatch:
    """One microbatch, on the CPU."""
    rows = rows_of(examples)
    lengths, offsets = rows.lengths, offsets_of(rows.lengths)
    row_of = np.repeat(np.arange(len(rows)), lengths)
    positions = np.arange(offsets[-1]) - offsets[row_of]

    trie = prefixes.Trie.of(rows) if layout.tree_tokens else prefixes.Trie.apart(len(rows))
    back_in_order = np.argsort(trie.order)
    key_places, key_bounds = trie.places(lengths[trie.order]), offsets_of(lengths[trie.order])
    bounds = offsets_of(lengths[trie.order] - trie.shared)
    if layout.packed:
        shape = 1, int(bounds[-1] + -bounds[-1] % layout.multiple)
        places = gather(key_places, key_bounds[back_in_order], lengths.astype(np.int64))
        key_places = np.append(key_places, np.arange(bounds[-1], shape[1]))
        bounds, key_bounds = np.union1d(bounds, shape[1]), np.union1d(key_bounds, len(key_places))
    else:
        shape = len(rows), int(lengths.max())
        places = row_of * shape[1] + positions

    def placed(values: NDArray[Any], padding: int) -> torch.Tensor:
        grid = np.full(shape, padding, np.int64)
        grid.reshape(-1)[places] = values
        return torch.from_numpy(grid)

    trained = np.flatnonzero(rows.is_target)
    _, firsts, prediction_of = np.unique(places[trained], return_index=True, return_inverse=True)
    tree = Tree(*map(torch.from_numpy, (key_places, key_bounds.astype(np.int32), prediction_of)))
    columns = {
        name: torch.tensor(rows[name][trained] if COLUMNS[name].per is Per.TOKEN else rows[name])
        for name in rows.optional.keys() - {"loss_weights", "images"}
    }
    in_order = rows.images.take(trie.order)
    is_own = in_order.values[:, POSITION] >= np.repeat(trie.shared, np.diff(in_order.offsets))
    return PackedBatch(
        input_ids=placed(rows["input_ids"], layout.pad_id),
        position_ids=placed(positions, 0),
        attention_mask=None if layout.packed else placed(np.ones(len(places)), 0),
        bounds=torch.from_numpy(bounds.astype(np.int32)),
        longest=int(np.diff(key_bounds).max()),
        tree=tree if layout.tree_tokens else None,
        predictors=torch.from_numpy(places[trained[firsts] - 1]),
        predicted=torch.from_numpy(rows["labels"][trained[firsts]].astype(np.int64)),
        weights=torch.from_numpy(target_weights(rows)),
        row_of=torch.from_numpy(row_of[trained]),
        columns=columns,
        example_count=len(examples),
        rows=rows,
        shared=trie.shared[back_in_order],
        images=in_order.values[is_own],
        decoded=decoded or {},
    )


def made_up(lengths: list[int], vocab_size: int) -> Items:
    """Rows that are trained whole, for trying a model. Their ids are far from a vocabulary's special tokens."""
    ids = np.random.default_rng(0).integers(vocab_size // 4, vocab_size // 2 + 1, sum(lengths), np.int32)
    return Items(Examples.of(lengths, input_ids=ids, labels=ids), [1] * len(lengths))


def idle_batch(layout: BatchLayout, device: torch.device) -> PackedBatch:
    """A microbatch that weighs nothing, for a rank that has no rows while the others need it to take part."""
    batch = lay_out(made_up([3], 0).examples, layout)
    return dataclasses.replace(batch, weights=torch.zeros_like(batch.weights), example_count=0).to(device)


def prefetched(values: Iterator[T], prepare: Callable[[T], U], device: torch.device) -> Generator[U, None, None]:
    """Read and prepare the next value in a thread, while the caller works on this one."""

    def fetch() -> U | None:
        return next(map(prepare, values), None)

    # A new thread starts on the first GPU, where pinning memory would make a second context.
    on_device = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
    with ThreadPoolExecutor(1, initializer=on_device) as thread:
        future = thread.submit(fetch)
        while (value := future.result()) is not None:
            future = thread.submit(fetch)
            yield value
