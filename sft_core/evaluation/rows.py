"""The validation rows that models are judged on: all, but for those that one of the models was trained on."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from sft_core.data.examples import Examples
from sft_core.data.hashing import permutation
from sft_core.data.schema import example_columns, examples_of
from sft_core.evaluation.questions import Question, questions_of
from sft_core.store.manifest import Manifest
from sft_core.store.row_hashes import Hashes, hash_groups, hash_rows
from sft_core.store.shards import read_blocks
from sft_core.store.storage import Store

T = TypeVar("T")


@dataclass(frozen=True)
class ValidationRows:
    """Those of one source."""

    table: pa.Table
    """With the columns of a shard."""
    left_out: int

    def __len__(self) -> int:
        return len(self.table)

    @property
    def examples(self) -> Examples:
        return examples_of(self.table)

    @property
    def groups(self) -> list[str]:
        return list(self.table["group"].to_pylist())

    def questions(self, most_rows: int) -> list[Question]:
        """Every trained turn of a sample of the rows. A bad answer is no reference."""
        is_labelled = "desirable" in example_columns(self.table.schema)
        table = self.table.filter(self.table["desirable"]) if is_labelled else self.table
        table = table.take(pa.array(sample(list(range(len(table))), most_rows), pa.int64()))
        examples, texts = examples_of(table), table.drop_columns([*example_columns(table.schema), "length"])
        rows = enumerate(texts.to_pylist())
        return [question for place, row in rows for question in questions_of(examples.take([place]), row)]


def sample(values: list[T], most: int) -> list[T]:
    """A fixed random draw, in the same order. An even spacing could fall on the same turn of every chat."""
    return [values[place] for place in np.sort(permutation(len(values), "eval")[:most]).tolist()]


def read_validation(store: Store, manifest: Manifest, trained: Hashes) -> dict[str, ValidationRows]:
    """For each source that has validation rows."""
    found = {}
    for source in manifest.sources:
        if shards := [shard for shard in manifest.shards if (shard.source, shard.split) == (source, "val")]:
            table = pa.concat_tables(table for shard in shards for _, table in read_blocks(store, shard))
            was_trained = np.isin(hash_rows(examples_of(table)), trained)
            was_trained |= np.isin(hash_groups(source, table["group"]), trained)
            found[source] = ValidationRows(table.filter(~was_trained), left_out=int(was_trained.sum()))
    return found
