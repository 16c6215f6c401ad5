"""Publishing, tagging and rolling back. Each takes effect in one write, and none can undo another's.

The latest version is whole however long a writer is paused. It looks for the version's files between reading
`latest.json` and replacing it, and `sft gc` changes that file before it removes any other. So either the writer sees
that files are gone, or its write fails and it looks again.
"""

import contextlib
import re
import time
from collections.abc import Callable

from sft_core.errors import DamagedError, SftError
from sft_core.store.cache import StaleCacheError
from sft_core.store.holds import held_rows
from sft_core.store.lease import lease, live_leases, wait_for_gc
from sft_core.store.manifest import (
    LATEST,
    TAG_PATTERN,
    VERSION_PATTERN,
    Latest,
    Manifest,
    Tag,
    manifest_path,
    parse,
    read_if_whole,
    read_manifest,
    tag_path,
)
from sft_core.store.sealed import seal
from sft_core.store.storage import Store

_HISTORY = 1000


class _GcRunningError(Exception):
    pass


def publish(store: Store, manifest: Manifest, started: float, admit: Callable[[Latest | None], bool]) -> Latest:
    """Write the manifest, and point `latest.json` at it if `admit` says so of the one that it would replace.

    `admit` may raise too, and then nothing is written. Gives what `latest.json` holds afterwards.
    """
    admit(read_if_whole(store, LATEST, Latest))
    _check_built(store, manifest)
    path = manifest_path(manifest.version)
    store.ensure(path, seal(manifest.model_dump(mode="json")))

    def change(latest: Latest | None) -> Latest:
        _check_built(store, manifest, path)
        if not admit(latest) and latest:  # It may have changed since.
            return latest
        moved = _pointing_at(manifest.version, latest)
        # A build that finds nothing new writes nothing, unless an older one is still to end.
        is_alone = moved is latest and sum(name.startswith("leases/build-") for name in store.list("leases")) < 2
        return moved if is_alone else moved.model_copy(update={"started": started})

    return _change_outside_gc(store, change)


def roll_back(store: Store, name: str) -> tuple[str, list[str]]:
    """Make a version the latest. Gives it, and the versions that were published after it, which are now held back."""
    manifest, held = read_manifest(store, name), list[str]()

    def change(latest: Latest | None) -> Latest:
        _check_stored(store, manifest)
        if latest and latest.version != manifest.version:
            since = latest.published.get(manifest.version, time.time())
            later = [other for other, moment in latest.published.items() if moment > since]
            held[:] = dict.fromkeys([latest.version, *later])
        moved = _pointing_at(manifest.version, latest)
        moved = moved.model_copy(update={"rolled_back": list(dict.fromkeys([*moved.rolled_back, *held]))[-_HISTORY:]})
        return moved.model_copy(update={"held_rows": held_rows(store, moved)})

    with lease(store, "build"):
        _change_outside_gc(store, change)
    return manifest.version, held


def tag(store: Store, name: str, label: str) -> tuple[str, str | None]:
    """Gives the version, and the one that had the tag before."""
    _check_label(label)
    manifest = read_manifest(store, name)
    with lease(store, "build"):
        _check_stored(store, manifest)
        before = read_if_whole(store, tag_path(label), Tag)
        store.write(tag_path(label), seal(Tag(version=manifest.version).model_dump()))
    return manifest.version, before.version if before else None


def untag(store: Store, name: str, label: str) -> None:
    _check_label(label)
    if read_manifest(store, label).version != read_manifest(store, name).version:
        raise SftError(f'The tag "{label}" is not on version {name}. `sft inspect` lists the tags.')
    store.remove([tag_path(label)])


def begin_collection(store: Store, seen: Latest) -> bool:
    """Make the write of any paused build fail. False if `latest.json` is no longer as it was `seen`."""
    marked = seen.model_copy(update={"collections": seen.collections + 1, "held_rows": held_rows(store, seen)})
    return _change_latest(store, lambda latest: latest if latest and latest != seen else marked) == marked


def _check_label(label: str) -> None:
    if not re.fullmatch(TAG_PATTERN, label) or re.fullmatch(f"latest|unpublished|{VERSION_PATTERN}", label):
        raise SftError(
            f'"{label}" cannot be a tag. Use letters, digits and . _ -, and no name that already means a version.'
        )


def _check_built(store: Store, manifest: Manifest, *more: str) -> None:
    if missing := _missing_file(store, manifest, *more):
        raise StaleCacheError(f"{store.url(missing)} was removed during the build. Run this again.")


def _check_stored(store: Store, manifest: Manifest) -> None:
    if missing := _missing_file(store, manifest, manifest_path(manifest.version)):
        raise DamagedError(f"Version {manifest.version} lacks a whole {missing}. Choose another, or prepare it again.")


def _missing_file(store: Store, manifest: Manifest, *more: str) -> str | None:
    folders = {path.partition("/")[0] for path in (*more, *(file.path for file in manifest.files()))}
    sizes = {path: entry.size for folder in sorted(folders) for path, entry in store.list(folder).items()}
    missing = [file.path for file in manifest.files() if sizes.get(file.path) != file.size]
    return next(iter(missing + [path for path in more if path not in sizes]), None)


def _pointing_at(version: str, latest: Latest | None) -> Latest:
    latest = latest or Latest(version="")
    if latest.version == version:
        return latest
    earlier = [item for item in latest.published.items() if item[0] != version]
    return latest.model_copy(
        update={
            "version": version,
            "published": dict([*earlier, (version, time.time())][-_HISTORY:]),
            "rolled_back": [held for held in latest.rolled_back if held != version],
            "held_rows": {held: rows for held, rows in latest.held_rows.items() if held != version},
        }
    )


def _change_outside_gc(store: Store, change: Callable[[Latest | None], Latest]) -> Latest:
    """A collection that has begun may still remove the files that `change` finds."""

    def unless_collecting(latest: Latest | None) -> Latest:
        if live_leases(store, "gc"):
            raise _GcRunningError
        return change(latest)

    while True:
        with contextlib.suppress(_GcRunningError):
            return _change_latest(store, unless_collecting)
        wait_for_gc(store)


def _change_latest(store: Store, change: Callable[[Latest | None], Latest]) -> Latest:
    results = []

    def update(data: bytes | None) -> bytes | None:
        latest = None
        with contextlib.suppress(DamagedError):  # It is written anew.
            latest = parse(store, LATEST, data, Latest)
        results.append(change(latest))
        changed = seal(results[-1].model_dump())
        return None if changed == data else changed

    store.update(LATEST, update)
    return results[-1]
