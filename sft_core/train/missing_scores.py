"""Computes the scores that some rows lack, and no others. `sft score`, a teacher and a reference all go through here.

The first rank reads the rows and keeps the store. It hands each chunk to all ranks, which score it together.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sft_core import progress
from sft_core.data.examples import Examples, Per
from sft_core.data.model_rows import rows_of, sum_by_row
from sft_core.errors import DamagedError
from sft_core.store.manifest import Block, Shard
from sft_core.store.row_hashes import NONE, Hashes, hash_tokens
from sft_core.store.score_index import ScoreIndex, indexing
from sft_core.store.scores import ScoreStore, score_table
from sft_core.store.shards import read_examples, read_footer
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks
from sft_core.train.scorer import Scorer, chunks

_SECONDS_BETWEEN_SAVES = 20
"""And so the most work that a kill loses, beside one chunk."""


class Wanted(NamedTuple):
    """Some examples of a dataset."""

    store: Store
    shards: list[Shard]
    only: Mapping[str, NDArray[np.bool_]] = {}
    """For the blocks that are not wanted whole, by their checksums: which examples are."""
    view: Callable[[Examples], Examples] | None = None
    """What is scored of them, if not they themselves."""

    @property
    def total(self) -> int:
        return sum(self._count_in(block) for shard in self.shards for block in shard.blocks)

    def blocks(self) -> Iterator[tuple[Block, Examples]]:
        for shard in self.shards:
            footer = functools.cache(functools.partial(read_footer, self.store, shard))
            for index, block in enumerate(shard.blocks):
                if self._count_in(block):
                    examples = read_examples(self.store, shard, footer(), index)
                    if block.checksum in self.only:
                        examples = examples.take(np.flatnonzero(self.only[block.checksum]))
                    yield block, self.view(examples) if self.view else examples

    def _count_in(self, block: Block) -> int:
        return int(self.only[block.checksum].sum()) if block.checksum in self.only else block.rows


class Filled(NamedTuple):
    scores: ScoreStore
    scored: int
    """The examples of which some row was computed. All others were reused."""


def score_missing(wanted: Wanted, scores: ScoreStore, load: Callable[[], Scorer], ranks: Ranks) -> Filled:
    """All ranks call this together. They `load` the model only if some row needs it."""
    scorer = functools.cache(load)

    def compute(rows: Examples) -> pa.Table:
        found, counts = scorer().score(rows, scores.top_k), np.diff(rows.offsets(Per.TARGET))
        return score_table(hash_tokens(rows), counts, -sum_by_row(rows, found.log_probs) / counts, found.top)

    if not ranks.is_first:
        while isinstance(order := ranks.from_first(None), Examples):
            compute(order)
        assert isinstance(order, Filled)
        return order
    progress.report(progress.Event("score", total=wanted.total))
    with indexing(scores) as index:
        keeper = _Keeper(scores, index, lambda rows: compute(ranks.from_first(rows)), ranks)
        scored = sum(keeper.complete(block, examples) for block, examples in wanted.blocks())
    return ranks.from_first(Filled(scores, scored))


class _Keeper(NamedTuple):
    scores: ScoreStore
    stored: ScoreIndex
    compute: Callable[[Examples], pa.Table]
    ranks: Ranks

    def complete(self, block: Block, examples: Examples) -> int:
        """Give all their rows a score under this block. The result is how many examples that took work for."""
        rows = rows_of(examples)
        hashes = hash_tokens(rows)
        missing = np.setdiff1d(hashes, self._present(block))
        if len(missing) and (copies := list(self.stored.find(missing))):
            self.scores.add(block, table := pa.concat_tables(copies))
            missing = np.setdiff1d(missing, table["hash"])
        distinct, firsts = np.unique(hashes, return_index=True)
        places = np.sort(firsts[np.isin(distinct, missing)])
        scored = len(np.unique(places * len(examples) // len(rows)))
        progress.report(progress.Event("score", len(examples) - scored))
        for table in self._computed(rows.take(places), scored):
            self.stored.add(self.scores.add(block, table), np.asarray(table["hash"]))
        return scored

    def _present(self, block: Block) -> Hashes:
        found = [NONE]
        for file in self.scores.files(block):
            try:
                found.append(np.asarray(file.read(0)["hash"]))
            except DamagedError:
                self.scores.discard(file)
        return np.concatenate(found)

    def _computed(self, rows: Examples, examples: int) -> Iterator[pa.Table]:
        """Their scores, in as many tables as are to be saved."""
        unsaved, saved_at, done = [], time.monotonic(), 0
        for chunk in chunks(rows, self.ranks):
            unsaved.append(self.compute(chunk))
            before, done = done, done + len(chunk)
            progress.report(progress.Event("score", done * examples // len(rows) - before * examples // len(rows)))
            if done == len(rows) or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                yield pa.concat_tables(unsaved)
                unsaved, saved_at = [], time.monotonic()
