"""What KTO needs of the whole training set: another row's answer for each prompt, and the weight of each class.

A row's partner follows from its hash. So it is the same in any batch, and the reference scores it only once.
"""

from dataclasses import dataclass

import numpy as np

from sft_core.data.examples import Examples
from sft_core.data.hashing import keyed_hash
from sft_core.data.model_rows import example_weights, prompt_key, prompt_of
from sft_core.data.rows import IGNORED, Row
from sft_core.loader.dataset import shards_of
from sft_core.store.manifest import Manifest
from sft_core.store.row_hashes import hash_tokens
from sft_core.store.shards import read_examples, read_footer
from sft_core.store.storage import Store

_POOL = 1024
"""Partners are drawn from the training rows of the lowest hashes, so that memory does not grow with the dataset."""


@dataclass(frozen=True)
class Partners:
    pool: list[Row]
    longest: int
    """A partner's answer is cut where the row would be longer."""
    class_weights: tuple[float, float]
    """Of a good answer and of a bad one. Each class then counts for half."""

    @classmethod
    def read(cls, store: Store, manifest: Manifest, longest: int) -> "Partners":
        pool: dict[int, Row] = {}
        totals = np.zeros(2)
        for shard in shards_of(manifest, "train"):
            footer = read_footer(store, shard)
            for examples in (read_examples(store, shard, footer, index) for index in range(len(shard.blocks))):
                totals += np.bincount(~examples["desirable"], example_weights(examples), 2)
                hashes, highest = hash_tokens(examples).tolist(), max(pool) if len(pool) == _POOL else np.inf
                pool |= {key: examples.take([row]).row(0) for row, key in enumerate(hashes) if key < highest}
                pool = dict(sorted(pool.items(), key=lambda entry: entry[0])[:_POOL])
        good, bad = totals.mean() / totals if totals.all() else (1, 1)
        return cls(list(pool.values()), longest, (float(good), float(bad)))

    def mismatched(self, examples: Examples) -> Examples:
        """Each prompt with its partner's answer, at its own weight."""
        draws = keyed_hash(hash_tokens(examples), "partner") % len(self.pool)
        ids, labels = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
        for index, draw in enumerate(draws.tolist()):
            prompt = prompt_of(examples.row(index))
            partner = self._partner(prompt_key(examples.row(index)), draw)
            answer = slice(len(prompt_of(partner)), len(prompt_of(partner)) + self.longest - len(prompt))
            ids.append(np.append(prompt, partner["input_ids"][answer]))
            labels.append(np.append(np.full_like(prompt, IGNORED), partner["labels"][answer]))
        lengths = [len(row) for row in ids[1:]]
        rows = Examples.of(lengths, input_ids=np.concatenate(ids), labels=np.concatenate(labels))
        rows = rows.with_images(examples.images_of_each()) if "images" in examples.columns else rows
        return rows.with_columns(loss_weights=np.repeat(example_weights(examples), lengths))

    def _partner(self, prompt: bytes, draw: int) -> Row:
        """The first from the draw on that answers another prompt, if any does."""
        rows = (self.pool[(draw + step) % len(self.pool)] for step in range(len(self.pool)))
        return next((row for row in rows if prompt_key(row) != prompt), self.pool[draw])
