"""Reading a stored ledger: that of a version, or that of the last build which published nothing."""

import hashlib
import io
from collections.abc import Iterator
from itertools import islice

from pydantic import BaseModel

from sft_core.errors import DamagedError, SftError
from sft_core.store import remote
from sft_core.store.manifest import FORMAT, File, Manifest, is_start_of, read_manifest, read_stored
from sft_core.store.storage import Store

UNPUBLISHED = "unpublished.json"
_READ_BYTES = 32 << 20


class StoredLedger(BaseModel):
    format: int = FORMAT
    rejects: File
    sources: dict[str, int]
    """How many lines each has, in the order of the file."""

    @classmethod
    def of(cls, manifest: Manifest) -> "StoredLedger":
        counts = {name: source.records for name, source in manifest.sources.items()}
        lines = {name: sum(c.rejected.values()) + sum(c.dropped_parts.values()) for name, c in counts.items()}
        return cls(rejects=manifest.rejects, sources=lines)

    def lines(self, store: Store, source: str | None = None) -> Iterator[bytes]:
        if source is not None and source not in self.sources:
            raise SftError(f'There is no source "{source}". Choose one of: {", ".join(self.sources)}.')
        if problem_of(store, self.rejects):
            raise DamagedError(
                f"{store.url(self.rejects.path)} is missing or damaged. Run `sft prepare` again to repair it."
            )
        file = io.BufferedReader(remote.RangeFile(store.url(self.rejects.path), self.rejects.size), remote.READ_BYTES)
        if source is None:
            return file
        first = sum(islice(self.sources.values(), list(self.sources).index(source)))
        return islice(file, first, first + self.sources[source])


class Unpublished(StoredLedger):
    is_dry_run: bool = False
    manifest: Manifest | None = None
    """Of a version that a gate or a rollback refused. Its shards are written, so that it can be compared."""


def read_to_compare(store: Store, name: str) -> Manifest:
    """As `read_manifest`, but the version that was last refused will do too."""
    try:
        return read_manifest(store, name)
    except SftError:
        last = read_stored(store, UNPUBLISHED, Unpublished)
        if last and last.manifest and (name == "unpublished" or is_start_of(name, last.manifest.version)):
            return last.manifest
        raise


def problem_of(store: Store, file: File) -> str | None:
    """What is wrong with a stored file, which is read in pieces."""
    digest, size = hashlib.sha256(), 0
    try:
        while size % _READ_BYTES == 0 and (data := store.read(file.path, size, size + _READ_BYTES)):
            digest.update(data)
            size += len(data)
    except FileNotFoundError:
        return "missing"
    if size != file.size:
        return f"has {size} bytes, and should have {file.size}"
    return None if digest.hexdigest() == file.sha256 else "checksum differs"
