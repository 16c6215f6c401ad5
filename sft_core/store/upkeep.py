"""`sft verify` and `sft gc`."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from sft_core.data.hashing import KEY_PATTERN
from sft_core.data.images import archive_path
from sft_core.errors import DamagedError, DiskFullError, SftError
from sft_core.store.cache import LAST_PARTITIONS, LastPartitions, key_of_file, read_json
from sft_core.store.lease import Lease, lease, live_leases
from sft_core.store.ledgers import UNPUBLISHED, Unpublished, problem_of
from sft_core.store.manifest import (
    VERSION_PATTERN,
    Latest,
    Manifest,
    list_tags,
    list_versions,
    manifest_path,
    read_if_whole,
    read_latest,
    read_manifest,
)
from sft_core.store.row_hashes import hashes_path
from sft_core.store.score_upkeep import score_files_of, unneeded_score_files
from sft_core.store.scores import FOLDER, ScoreFile
from sft_core.store.shards import ShardNote
from sft_core.store.storage import TEMPORARY_PATTERN, Store
from sft_core.store.versions import begin_collection

_OURS = {
    "manifests": rf"{VERSION_PATTERN}\.json",  # First, so that an interrupted run leaves no version with files missing.
    "shards": rf"{KEY_PATTERN}\.parquet",
    "images": rf"{KEY_PATTERN}\.tar",
    "rejects": rf"{KEY_PATTERN}\.jsonl",
    "tokenizers": rf"{KEY_PATTERN}/(tokenizer\.json|tokenizer_config\.json|.*\.jinja|{TEMPORARY_PATTERN})",
    "cache": rf"{KEY_PATTERN}\.(json|shard|archive|hashes|\d+)",
    "leases": rf"(build|gc|read)-{KEY_PATTERN}\.json",
}


def verify(store: Store, manifest: Manifest) -> dict[str, str]:
    """Read every file of a version, and return what is wrong with each bad one."""
    with ThreadPoolExecutor(4) as pool:
        found = zip(manifest.files(), pool.map(partial(problem_of, store), manifest.files()), strict=True)
        return {store.url(file.path): text for file, text in found if text}


def verify_scores(store: Store, manifest: Manifest) -> dict[str, bool]:
    """Whether each file of a version's scores is whole."""
    files = score_files_of(store, manifest)
    with ThreadPoolExecutor(4) as pool:
        return {file.url: is_whole for file, is_whole in zip(files, pool.map(ScoreFile.is_whole, files), strict=True)}


@dataclass
class Garbage:
    kept: list[str] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict)
    """The size of each file that is, or would be, removed."""
    folders: list[str] = field(default_factory=list)
    """Those that go too, unless they hold other files."""
    build_running: bool = False


def collect_garbage(store: Store, keep: int, dry_run: bool = False) -> Garbage:
    """Remove what is needed neither by the newest `keep` versions, nor by those that are tagged or being read."""
    read_manifest(store)
    find = partial(_find_garbage, store, keep)

    def begin() -> Garbage:
        while True:
            seen, garbage = read_latest(store), find()
            if not garbage.files or (seen and begin_collection(store, seen)):
                return garbage

    return find() if dry_run else remove_garbage(store, find, begin)


def remove_garbage(store: Store, find: Callable[[], Garbage], begin: Callable[[], Garbage] | None = None) -> Garbage:
    """Remove the files that `find` gives, in order and under a lease. `begin` does as `find`, and may write."""
    made_room: dict[str, int] = {}
    while True:
        try:
            with lease(store, "gc") as held:
                garbage = (begin or find)()
                store.remove(_while_held(garbage.files, held))
                for folder in _while_held(garbage.folders, held):
                    store.remove_if_empty(folder)
                garbage.files |= made_room
                return garbage
        except DiskFullError:  # There is no room for a lease, so no run can start or end before one file is gone.
            first = dict(islice(find().files.items(), 1))
            if not first:
                raise DiskFullError(f"The disk at {store.root} is full, and nothing can go. Lower --keep.") from None
            store.remove(first)
            made_room |= first


def _while_held(names: Iterable[str], held: Lease) -> Iterator[str]:
    for name in names:
        if held.has_lapsed:
            raise SftError("`sft gc` was paused, and a run may have begun meanwhile. Run it again for the rest.")
        yield name


def _find_garbage(store: Store, keep: int) -> Garbage:
    if live_leases(store, "build"):  # It may reuse any file.
        return Garbage(build_running=True)
    versions = _best_first(store)
    readers = live_leases(store, "read")
    in_use = {*list_tags(store).values(), *readers.values()}
    garbage = Garbage(kept=versions[:keep] + [version for version in versions[keep:] if version in in_use])
    manifests = [read_manifest(store, version) for version in garbage.kept]
    is_needed = _needs_of(store, manifests)
    for folder, pattern in _OURS.items():
        for name, entry in store.list(folder).items():
            if re.fullmatch(f"{folder}/({pattern}|{TEMPORARY_PATTERN})", name) and not is_needed(name):
                garbage.files[name] = entry.size
    with contextlib.suppress(DamagedError):  # What a damaged shard needs cannot be told.
        garbage.files |= {file.name: file.size for file in unneeded_score_files(store, manifests)}
    for name, entry in () if readers else store.list(FOLDER).items():  # A reader may be writing scores.
        if re.fullmatch(f"{FOLDER}/{KEY_PATTERN}/{TEMPORARY_PATTERN}", name):
            garbage.files[name] = entry.size
    return garbage


def _best_first(store: Store) -> list[str]:
    """From the latest back. Those that were rolled back, or never became the latest, displace none that was good."""
    latest = read_latest(store) or Latest(version="")
    good = {latest.version, *latest.published} - set(latest.rolled_back)
    return sorted(list_versions(store), key=lambda version: version not in good)


def _needs_of(store: Store, kept: list[Manifest]) -> Callable[[str], bool]:
    """Gives a function that says whether a file must stay."""
    manifests, versions = list(kept), [manifest.version for manifest in kept]
    unpublished = read_if_whole(store, UNPUBLISHED, Unpublished)
    if unpublished and unpublished.manifest:
        manifests.append(unpublished.manifest)
    files = {file.path for manifest in manifests for file in manifest.files()} | set(map(manifest_path, versions))
    files |= {hashes_path(shard) for manifest in manifests for shard in manifest.shards}
    files |= {unpublished.rejects.path} if unpublished else set()
    partitions = {key for manifest in manifests for file in manifest.inputs for key in file.partitions}
    if last := read_json(store, LAST_PARTITIONS, LastPartitions):
        partitions.update(last.keys)

    def is_needed(name: str) -> bool:
        if name.startswith("leases/"):  # A build that started just now is waiting for this run to end.
            return any(name in live_leases(store, holder) for holder in ("gc", "build", "read"))
        if name.endswith(".shard"):
            note = read_json(store, name, ShardNote)
            return note is not None and note.shard.path in files
        if name.endswith(".archive"):
            return archive_path(key_of_file(name)) in files
        return name in files or key_of_file(name) in partitions

    return is_needed
