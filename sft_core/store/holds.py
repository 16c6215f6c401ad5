"""What a rollback holds back: the rows of the versions that it undid, whatever their order, origins and ledger."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from sft_core.data.hashing import checksum
from sft_core.errors import DamagedError
from sft_core.store.manifest import Counts, HeldRows, Latest, Manifest, manifest_path, read_if_whole
from sft_core.store.row_hashes import NONE, Hashes, read_hashes
from sft_core.store.storage import Store


def held_rows(store: Store, latest: Latest) -> dict[str, HeldRows]:
    """By version. `latest.json` keeps them, since `sft gc` removes those versions first."""
    found = {version: latest.held_rows[version] for version in latest.rolled_back if version in latest.held_rows}
    return found | rows_of_versions(store, (version for version in latest.rolled_back if version not in found))


def rows_of_versions(store: Store, versions: Iterable[str]) -> dict[str, HeldRows]:
    """Of those that are still stored."""
    found = {}
    for version in versions:
        if manifest := read_if_whole(store, manifest_path(version), Manifest):
            with contextlib.suppress(DamagedError):  # Then only its name is held.
                found[version] = rows_of_version(store, manifest)
    return found


def rows_of_version(store: Store, manifest: Manifest) -> HeldRows:
    return describe_rows(
        manifest, lambda split: (read_hashes(store, shard) for shard in manifest.shards if shard.split == split)
    )


def describe_rows(counts: Counts, hashes_of: Callable[[str], Iterable[Hashes]]) -> HeldRows:
    sides = [np.sort(np.concatenate([NONE, *hashes_of(split)])) for split in ("train", "val")]
    return HeldRows(splits=counts.splits, checksum=checksum(np.concatenate(sides).astype("<u8").tobytes()))
