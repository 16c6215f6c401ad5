"""What `sft verify` and `sft gc` know of scores."""

import functools
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from sft_core.data.model_rows import rows_of
from sft_core.store.manifest import Manifest
from sft_core.store.row_hashes import NONE, Hashes, hash_tokens
from sft_core.store.scores import ScoreFile
from sft_core.store.shards import read_examples, read_footer
from sft_core.store.storage import Store


def score_files_of(store: Store, manifest: Manifest) -> list[ScoreFile]:
    """Of any model."""
    blocks = {block.checksum for shard in manifest.shards for block in shard.blocks}
    return [file for file in ScoreFile.all_in(store) if file.block in blocks]


def unneeded_score_files(store: Store, kept: list[Manifest]) -> Iterator[ScoreFile]:
    """Those of blocks that are gone, unless they have a row that a kept version has, and has no such score of yet."""
    places = {
        block.checksum: (shard, index)
        for manifest in kept
        for shard in manifest.shards
        for index, block in enumerate(shard.blocks)
    }

    @functools.cache
    def rows_in(block: str) -> Hashes:
        shard, index = places[block]
        return hash_tokens(rows_of(read_examples(store, shard, read_footer(store, shard), index)))

    for _, found in groupby(ScoreFile.all_in(store), key=lambda file: file.model):
        files = list(found)
        orphans = [file for file in files if file.block not in places]
        for top_k in sorted({file.top_k for file in orphans}):
            scored = [file.hashes() for file in files if file.block in places and file.top_k >= top_k]
            lacking = np.setdiff1d(np.concatenate([NONE, *map(rows_in, places)]), np.concatenate([NONE, *scored]))
            yield from (file for file in orphans if file.top_k == top_k and not _has_any(file.hashes(), lacking))


def _has_any(hashes: Hashes, in_order: Hashes) -> bool:
    return bool((np.searchsorted(in_order, hashes, "right") > np.searchsorted(in_order, hashes)).any())
