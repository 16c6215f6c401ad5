"""`sft score --list`: each row's stored loss, with where the row came from."""

from collections.abc import Iterator
from typing import Any

from sft_core.data.model_rows import rows_of
from sft_core.data.results import ScoreResult
from sft_core.data.schema import examples_of
from sft_core.errors import SftError
from sft_core.store.manifest import read_manifest
from sft_core.store.row_hashes import hash_tokens
from sft_core.store.scores import ScoreStore
from sft_core.store.shards import read_blocks
from sft_core.store.storage import Store


def list_losses(store: Store, result: ScoreResult) -> Iterator[dict[str, Any]]:
    scores = ScoreStore([store], result.fingerprint, result.top_k)  # Files of a lower k have not been checked.
    for shard in read_manifest(store, result.dataset_version).shards:
        for block, table in read_blocks(store, shard):
            examples = examples_of(table)
            is_scored, found = scores.read(block, hash_tokens(rows_of(examples)))
            if not is_scored.all():
                raise SftError(f"Some of the scores in {result.folder} were removed just now. Run this again.")
            sides = iter(found.select(["tokens", "loss"]).to_pylist())
            for origin in table["origin"].to_pylist():
                line = {"origin": origin, "source": shard.source, "split": shard.split, **next(sides)}
                rejected = next(sides) if examples.are_pairs else {}
                yield line | {f"rejected_{name}": value for name, value in rejected.items()}
