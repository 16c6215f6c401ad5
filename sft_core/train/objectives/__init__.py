"""What a run minimises. An objective is a function of the output layer and a batch, and a count to divide it by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch

from sft_core.data.examples import Examples
from sft_core.loader.batches import Items
from sft_core.train.batching import PackedBatch
from sft_core.train.objectives.head import Head


class Sums(NamedTuple):
    """Over a microbatch."""

    loss: torch.Tensor
    weight: torch.Tensor
    """The microbatch's part of the count."""
    tallies: torch.Tensor
    """Further numbers, with no gradient."""


class GlobalBatch(NamedTuple):
    """What an objective may ask of a step's examples on all ranks, before their gradients are taken."""

    sum: Callable[[Callable[[Examples], float]], float]
    tally_mismatched: Callable[["Objective"], torch.Tensor]
    """Gives the tallies of another objective on the mismatched rows. They stay on the device."""


class Objective(ABC):
    tally_count = 0

    @abstractmethod
    def sums(self, head: Head, batch: PackedBatch) -> Sums: ...

    @abstractmethod
    def count(self, examples: Examples) -> float:
        """What the loss is a mean over, such as tokens or pairs. The trainer sums it over the global batch."""

    def mismatched(self, items: Items) -> Items | None:
        """Further rows, which are scored and not trained."""
        return None

    def over(self, batch: GlobalBatch) -> Self:
        """The objective for one global batch."""
        return self

    def figures(self, tallies: Sequence[float], count: float) -> dict[str, float]:
        """What to log, from the tallies of a global batch."""
        return {}
