"""Splits a step's examples into microbatches, and lays each out on the CPU ahead of the step.

Their losses are summed, so the split does not change the result. All that depends on the data's values, such as which
positions are trained, is worked out here. The device then needs to tell the host nothing.
"""

import dataclasses
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from sft_core.data.examples import COLUMNS, Examples, Per
from sft_core.data.packing import pack
from sft_core.data.rows import Int32, Int64, offsets_of
from sft_core.loader.batches import Items

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Layout:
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


@dataclass(frozen=True)
class PackedBatch:
    """One forward pass. A place is an index into the flattened `input_ids`."""

    input_ids: torch.Tensor
    """[sequences, width]"""
    position_ids: torch.Tensor
    attention_mask: torch.Tensor | None
    """Only where rows are padded."""
    bounds: torch.Tensor
    """[rows + 1]: the places where packed rows start and end. Their padding counts as a row."""
    longest: int
    """The most tokens between two bounds."""
    predictors: torch.Tensor
    """[targets]: the place whose output predicts each."""
    targets: torch.Tensor
    """[targets]: the trained ids."""
    weights: torch.Tensor
    """[targets]"""
    example_of: torch.Tensor
    """[targets]: counted within this batch."""
    example_count: int
    columns: dict[str, torch.Tensor]
    """The examples' further columns, by example or by target. One by token has the values of the trained tokens."""

    def to(self, device: torch.device) -> "PackedBatch":
        """Queue a copy to the device, and return at once."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        tensors: dict[str, Any] = {name: copy(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return dataclasses.replace(self, **tensors, columns={name: copy(v) for name, v in self.columns.items()})


def microbatches(items: Items, layout: Layout, device: torch.device) -> list[PackedBatch]:
    """A rank's share of a step, on its way to the device."""
    return [lay_out(items.examples.take(rows), layout).to(device) for rows in split(items, layout)]


def split(items: Items, layout: Layout) -> Iterator[Int64]:
    """The examples of each microbatch."""
    lengths, starts = items.examples.lengths, offsets_of(items.sizes)
    classes, size = layout.length_class(lengths), layout.items or len(starts)
    for first in range(0, len(items.sizes), size):
        drawn = np.arange(starts[first], starts[min(first + size, len(items.sizes))])
        for length_class in np.unique(classes[drawn]):
            rows = drawn[classes[drawn] == length_class]
            groups = (pack if layout.packed else _group_for_padding)(lengths[rows], layout.tokens)
            yield from (rows[group] for group in groups)


def _group_for_padding(lengths: Int32, tokens: int) -> list[list[int]]:
    """Rows of like length, of which the first is the longest."""
    groups: list[list[int]] = []
    for row in np.argsort(-lengths, kind="stable").tolist():
        if groups and (len(groups[-1]) + 1) * int(lengths[groups[-1][0]]) <= tokens:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def lay_out(examples: Examples, layout: Layout) -> PackedBatch:
    """One microbatch, on the CPU."""
    lengths, bounds = examples.lengths, offsets_of(examples.lengths)
    total, example_of = int(bounds[-1]), np.repeat(np.arange(len(examples)), lengths)
    positions = np.arange(total) - bounds[example_of]
    if layout.packed:
        shape, places = (1, total + -total % layout.multiple), np.arange(total)
        bounds = np.union1d(bounds, shape[1])
    else:
        shape = len(examples), int(lengths.max())
        places = example_of * shape[1] + positions

    def placed(values: NDArray[Any], padding: int) -> torch.Tensor:
        grid = np.full(shape, padding, np.int64)
        grid.reshape(-1)[places] = values
        return torch.from_numpy(grid)

    trained = np.flatnonzero(examples.is_target)
    columns = {
        name: torch.tensor(examples[name][trained] if COLUMNS[name].per is Per.TOKEN else examples[name])
        for name in examples.optional
    }
    return PackedBatch(
        input_ids=placed(examples["input_ids"], layout.pad_id),
        position_ids=placed(positions, 0),
        attention_mask=None if layout.packed else placed(np.ones(total), 0),
        bounds=torch.from_numpy(bounds.astype(np.int32)),
        longest=int(np.diff(bounds).max()),
        predictors=torch.from_numpy(places[trained] - 1),
        targets=torch.from_numpy(examples["labels"][trained].astype(np.int64)),
        weights=torch.ones(len(trained)),
        example_of=torch.from_numpy(example_of[trained]),
        example_count=len(examples),
        columns=columns,
    )


def made_up(lengths: list[int], vocab_size: int) -> Items:
    """Rows that are trained whole, for trying a model. Their ids are far from a vocabulary's special tokens."""
    ids = (vocab_size // 4 + np.arange(sum(lengths)) * 7919 % max(vocab_size // 4, 1)).astype(np.int32)
    return Items(Examples.of(lengths, input_ids=ids, labels=ids), [1] * len(lengths))


def idle_batch(layout: Layout, device: torch.device) -> PackedBatch:
    """A pass that weighs nothing, for a rank that has no rows while the others need it to take part."""
    batch = lay_out(made_up([3], 0).examples, layout)
    return dataclasses.replace(batch, weights=torch.zeros_like(batch.weights)).to(device)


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
