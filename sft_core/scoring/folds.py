"""A version's rows in folds of whole groups, and the sample of them that the adapters learn from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sft_core.data.examples import REQUIRED, Examples
from sft_core.data.hashing import keyed_hash
from sft_core.data.rows import Int64
from sft_core.data.schema import example_columns, examples_of
from sft_core.store.manifest import Manifest
from sft_core.store.row_hashes import group_numbers, hash_tokens
from sft_core.store.shards import read_blocks
from sft_core.store.storage import Store


class FoldedBlock(NamedTuple):
    """The rows of one block that are meant to be right: chosen answers, and good ones."""

    table: pa.Table
    split: str
    fold: Int64

    @property
    def rows(self) -> Examples:
        return examples_of(self.table.select(REQUIRED))


@dataclass(frozen=True)
class Folds:
    """Both splits are in them, since a wrong answer misleads in validation too."""

    store: Store
    manifest: Manifest
    count: int
    seed: int

    def parts(self) -> Iterator[FoldedBlock]:
        for shard in self.manifest.shards:
            for _, table in read_blocks(self.store, shard):
                table = table.filter(table["desirable"]) if "desirable" in example_columns(table.schema) else table
                if len(table):
                    yield FoldedBlock(table, shard.split, fold_of(table, self.count, self.seed))

    def sample(self, most: int) -> pa.Table:
        """The distinct rows of the lowest draws."""
        kept, draws = pa.table({}), np.zeros(0, np.uint64)
        for part in self.parts():
            table = part.table.select(
                [
                    *(name for name in (*REQUIRED, "images") if name in example_columns(part.table.schema)),
                    "source",
                    "group",
                ]
            )
            draws = np.append(draws, keyed_hash(hash_tokens(part.rows), "sample", self.seed))
            places = np.unique(draws, return_index=True)[1][:most]
            draws, kept = draws[places], (pa.concat_tables([kept, table]) if len(kept) else table).take(places)
        return kept


def fold_of(table: pa.Table, count: int, seed: int) -> Int64:
    """By the group alone, which holds twins together across sources too."""
    return (keyed_hash(group_numbers(table["group"]), "fold", seed) % np.uint64(count)).astype(np.int64)
