"""Plans which images of a version go into which archive, and writes those.

The images stand in input order, each where it first occurs. An archive ends after an image that its own hash chooses,
so adding or replacing an image changes one or two archives, and versions share the rest.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from sft_core import progress
from sft_core.data.hashing import checksum, key_of, sha256
from sft_core.data.images import ARCHIVE, HASH, OFFSET, archive_path, as_keys, as_numbers
from sft_core.images.decoding import media_type
from sft_core.pipeline.encoded import EncodedPartition
from sft_core.pipeline.image_cache import ImageSource, read_sources, waiting_key
from sft_core.pipeline.selection import Selection, keys_by_partition
from sft_core.stages.frames import Part
from sft_core.stages.shard import Slice
from sft_core.store import remote
from sft_core.store.archives import ArchiveNote, offsets_in_archive, serialize
from sft_core.store.cache import StaleCacheError, entry_path, read_images, read_json, remove_keys, write_json
from sft_core.store.manifest import File, ImageCounts
from sft_core.store.storage import Store

ARCHIVE_BYTES = 32 << 20
"""About the usual size. One has from half of this to twice it, but for the last of a file."""
_THREADS = 8


class _Member(NamedTuple):
    source: ImageSource
    partition: str
    """Its key."""
    access: remote.Access


@dataclass(frozen=True)
class ArchiveJob:
    out: str
    key: str
    members: list[_Member]
    rebuild: bool


class Archives:
    """Those of one version."""

    def __init__(self, store: Store, selection: Selection, rebuild: bool) -> None:
        self._store, self.jobs = store, list[ArchiveJob]()
        self._places: dict[str, tuple[str, int]] = {}
        for members in _cut(_kept_images(store, selection)):
            hashes = [member.source.hash for member in members]
            self.jobs.append(ArchiveJob(store.root, key := key_of(hashes), members, rebuild))
            offsets = offsets_in_archive(np.array([member.source.size for member in members])).tolist()
            self._places |= {name: (key, offset) for name, offset in zip(hashes, offsets, strict=True)}
        self._waiting = {waiting_key(p.key) for p in selection.partitions if p.entry.image_sources}

    @property
    def counts(self) -> ImageCounts | None:
        sizes = [member.source.size for job in self.jobs for member in job.members]
        return ImageCounts(count=len(sizes), size=sum(sizes)) if sizes else None

    def placed(self, piece: Slice) -> Slice:
        """With where each of its images is stored."""
        if not len(piece.images):
            return piece
        images = piece.images.copy()
        keys, offsets = zip(*(self._places[name] for name in as_keys(images[:, HASH])), strict=True)
        images[:, ARCHIVE], images[:, OFFSET] = as_numbers(keys), offsets
        return piece._replace(images=images, key=(*piece.key, checksum(images.tobytes())))

    def finish(self, written: list[File | None]) -> list[File]:
        """From the results of the jobs. The cache then needs no image's bytes."""
        if None in written:
            raise StaleCacheError("An image changed during the build. Run this again once all are complete.")
        remove_keys(self._store, self._waiting)
        return [file for file in written if file]


def write_archive(job: ArchiveJob) -> File | None:
    """Unless it is there and as it was written. None if it lacks an image, whose partition must be read again."""
    store, path = Store(job.out), f"cache/{job.key}.archive"
    note = None if job.rebuild else read_json(store, path, ArchiveNote)
    if note is None or not remote.has_fingerprint(store.url(note.file.path), note.fingerprint):
        with ThreadPoolExecutor(_THREADS) as threads:
            found = list(threads.map(lambda member: member.source.read(member.access), job.members))
        images = list(zip(job.members, found, strict=True))
        if stale := {entry_path(member.partition) for member, data in images if data is None}:
            store.remove(stale)
            return None
        data = serialize((f"{m.source.hash}.{media_type(own).partition('/')[2]}", own) for m, own in images if own)
        file = File(path=archive_path(job.key), size=len(data), sha256=sha256(data))
        store.write(file.path, data)
        note = ArchiveNote(file=file, fingerprint=remote.fingerprint(store.url(file.path)))
        write_json(store, path, note)
    progress.report(progress.Event("shard", 1))
    return note.file


def _kept_images(store: Store, selection: Selection) -> Iterator[tuple[EncodedPartition, _Member]]:
    seen = set[str]()
    if not any(partition.entry.image_sources for partition in selection.partitions):
        return
    found = chain.from_iterable(selection.map_parts(_hashes_of_kept))
    for partition, hashes in zip(selection.partitions, found, strict=True):
        sources = read_sources(store, partition.entry.image_sources) if hashes else {}
        for name in hashes:
            if name not in seen:
                seen.add(name)
                yield partition, _Member(sources[name], partition.key, partition.access)


def _hashes_of_kept(part: Part, partitions: list[EncodedPartition]) -> list[list[str]]:
    """For each partition, the hashes of the images in its kept records."""
    store, kept, found = Store(part.scratch.out), part.records()["id"].to_numpy(), []
    for partition, keys in zip(partitions, keys_by_partition(part, partitions), strict=True):
        images, rows = read_images(store, partition.entry), np.flatnonzero(np.isin(keys["id"].to_numpy(), kept))
        found.append(list(dict.fromkeys(as_keys(images.take(rows).values[:, HASH]))) if images else [])
    return found


def _cut(images: Iterator[tuple[EncodedPartition, _Member]]) -> Iterator[list[_Member]]:
    """One that is large enough also ends with its input file, so that a further file leaves it as it is."""
    members, size, file, least = list[_Member](), 0, "", ARCHIVE_BYTES // 2
    for partition, member in images:
        if members and ((partition.file != file and size >= least // 4) or size + member.source.size > 4 * least):
            yield members
            members, size = [], 0
        members.append(member)
        size, file = size + member.source.size, partition.file
        if size >= least and int(member.source.hash[:8], 16) / 2**32 < member.source.size / least:
            yield members
            members, size = [], 0
    if members:
        yield members
