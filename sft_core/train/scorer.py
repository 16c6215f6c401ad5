"""What a model makes of rows: the log-probability of each target, and the likeliest tokens in its place.

It takes the trainer's fast paths, and no gradient.
"""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sft_core.data.examples import Examples, Per
from sft_core.data.rows import Float32, gather, offsets_of
from sft_core.errors import SftError
from sft_core.loader.batches import Items
from sft_core.store.scores import Top
from sft_core.train.batching import BatchLayout, PackedBatch, lay_out, split
from sft_core.train.distributed import Ranks
from sft_core.train.memory import unless_out_of_memory
from sft_core.train.model import parallel
from sft_core.train.model.loss_module import LossModule
from sft_core.train.objectives import Objective, Sums
from sft_core.train.objectives.head import Head
from sft_core.train.validation import without_gradients

_PASS_TOKENS = 8192
_CHUNK_TOKENS = {"cpu": 8192, "cuda": 131072}
"""For each rank: some seconds of work."""


class TargetScores(NamedTuple):
    log_probs: Float32
    """[targets]"""
    top: Top | None


@dataclass(frozen=True)
class _Scoring(Objective):
    """No loss. Its tallies are [targets, 1], or with a top k [targets, 2 k + 2]. Ids are exact in fp32."""

    top_k: int

    def sums(self, head: Head, batch: PackedBatch) -> Sums:
        found = head.top(self.top_k) if self.top_k else head.log_probs()[:, None]
        return Sums(found.new_zeros(()), batch.weights.sum(), found)

    def count(self, examples: Examples) -> float:
        return len(examples)


class Scorer:
    """All ranks score together, and each gets the whole result."""

    def __init__(
        self, module: LossModule, name: str, ranks: Ranks, pad_id: int, layout: BatchLayout | None = None
    ) -> None:
        self._module, self._name, self._ranks = module, name, ranks
        usual = module.layout(pad_id=pad_id)
        self._layout = layout or dataclasses.replace(
            usual, tokens=min(usual.tokens, _PASS_TOKENS), tree_tokens=usual.tree_tokens and _PASS_TOKENS
        )

    def score(self, rows: Examples, top_k: int = 0) -> TargetScores:
        """`rows` are one of `chunks`."""
        starts = offsets_of(rows.lengths)
        own = rows.take(np.flatnonzero(starts[:-1] * self._ranks.count // starts[-1] == self._ranks.index))
        while (found := unless_out_of_memory(functools.partial(self._run, own, top_k))) is None:
            self._shrink(own)
        found = np.concatenate(self._ranks.gather(found))
        if not np.isfinite(found[:, 0]).all():
            raise SftError(f"The loss of {self._name} is not finite. Check its weights, or try --precision fp32.")
        top = Top(found[:, 1 : 1 + top_k].astype(np.int32), found[:, 1 + top_k :]) if top_k else None
        return TargetScores(found[:, 0], top)

    def _run(self, rows: Examples, top_k: int) -> Float32:
        groups = list(split(Items(rows, [1] * len(rows)), self._layout))
        microbatches = [lay_out(rows.take(group), self._layout).to(self._module.device) for group in groups]
        microbatches = parallel.in_step_with_others(microbatches, self._module, self._ranks)
        results = without_gradients(self._module, _Scoring(top_k), microbatches)
        offsets = rows.offsets(Per.TARGET)
        targets, found = np.arange(offsets[-1]), np.zeros((offsets[-1], 2 * top_k + 2 if top_k else 1), np.float32)
        for group, losses in zip(groups, results, strict=False):
            found[gather(targets, offsets[group], np.diff(offsets)[group])] = losses.tallies.cpu().numpy()
        return found

    def _shrink(self, rows: Examples) -> None:
        layout = self._layout
        fewer = min(max(layout.tokens, layout.tree_tokens or 0), int(rows.lengths.sum())) // 2
        if parallel.is_sharded(self._module) or not fewer:
            raise SftError(
                f"{self._name} ran out of memory on rows of up to {rows.lengths.max(initial=0):,} tokens. "
                "Try --sharding fsdp on more GPUs, or a dataset with a lower --max-length."
            )
        self._layout = dataclasses.replace(
            layout, tokens=min(layout.tokens, fewer), tree_tokens=layout.tree_tokens and fewer
        )


def chunks(rows: Examples, ranks: Ranks) -> Iterator[Examples]:
    """The rows in order, as many at a time as are worth scoring together."""
    chunk_of = offsets_of(rows.lengths)[:-1] // (_CHUNK_TOKENS[ranks.device.type] * ranks.count)
    for start, end in pairwise([*np.flatnonzero(np.diff(chunk_of, prepend=-1)), len(rows)]):
        yield rows.take(range(start, end))
