"""A folder, local or on S3, in which every file appears whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from filelock import FileLock

from sft_core.errors import SftError
from sft_core.store import remote, s3_writes

TEMPORARY_PATTERN = r"\.[0-9a-f]{32}\.tmp"


class Entry(NamedTuple):
    size: int
    modified: float


class Store:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.root = remote.absolute(os.fspath(url))
        if not (remote.is_local(self.root) or self.root.startswith("s3://")):
            raise SftError(f"Cannot keep files at {self.root.partition('://')[0]}://. Use a local folder or s3://…")

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return remote.read(self.url(name), start, end)

    def read_if_present(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        if remote.is_local(self.root):
            self._replace(name, lambda temporary: temporary.write_bytes(data))
        else:
            s3_writes.put(self.url(name), len(data), lambda start, end: data[start:end])

    def ensure(self, name: str, data: bytes) -> None:
        """Write a file, unless it is there with this content."""
        if self.read_if_present(name) != data:
            self.write(name, data)

    def update(self, name: str, change: s3_writes.Change) -> None:
        """Replace a file by a function of it, with no other `update` between the read and the write."""
        if not remote.is_local(self.root):
            s3_writes.update(self.url(name), change)
            return
        lock = FileLock(self.url("cache/update.lock"))
        with remote.attempt(self.url(name), lambda *_: lock.acquire()):
            if (data := change(self.read_if_present(name))) is not None:
                self.write(name, data)

    def upload(self, name: str, file: Path) -> None:
        if remote.is_local(self.root):
            self._replace(name, lambda temporary: shutil.copyfile(file, temporary))
        else:
            s3_writes.put(self.url(name), file.stat().st_size, partial(remote.read, str(file)))

    def download(self, name: str, file: Path) -> None:
        remote.attempt(self.url(name), lambda filesystem, path: filesystem.get_file(path, str(file)))

    def move(self, name: str, to: str) -> None:
        """Replace the file `to` at once."""
        if remote.is_local(self.root):
            self._replace(to, lambda temporary: shutil.move(self.url(name), temporary))
        else:
            remote.attempt(self.url(to), lambda s3, path: s3.cp_file(self.url(name), path))
        self.remove([name])

    def names(self, folder: str = "", of_folders: bool = False) -> Sequence[str]:
        """The files, or folders, in a folder itself. `list` would walk all below it, and this may be a home folder."""
        try:
            found = remote.attempt(self.url(folder), lambda filesystem, path: filesystem.ls(path, detail=True))
        except FileNotFoundError:
            return []
        paths = (i["name"] for i in found if (i["type"] == "directory") == of_folders and not i["name"].endswith("/"))
        return sorted(PurePath(folder, PurePath(path).name).as_posix() for path in paths)

    def list(self, folder: str) -> dict[str, Entry]:
        """Every file below a folder, by its name from the root."""

        def find(filesystem: Any, path: str) -> dict[str, Entry]:
            return {
                (folder + name.removeprefix(path)).lstrip("/"): Entry(info["size"], _modified(info))
                for name, info in filesystem.find(path, detail=True).items()
                if info["type"] == "file"
            }

        while True:
            with contextlib.suppress(FileNotFoundError):  # Another writer renamed a file while it was being listed.
                return remote.attempt(self.url(folder), find)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                remote.attempt(self.url(name), lambda filesystem, path: filesystem.rm_file(path))
            if remote.is_local(self.root) and name.count("/") > 1:
                with contextlib.suppress(OSError):  # As on S3, a nested folder goes with its last file.
                    os.rmdir(os.path.dirname(self.url(name)))

    def remove_if_empty(self, folder: str) -> None:
        """With the empty folders in it. S3 has none."""
        for path, _, _ in os.walk(self.url(folder), topdown=False) if remote.is_local(self.root) else ():
            with contextlib.suppress(OSError):
                os.rmdir(path)

    def _replace(self, name: str, fill: Callable[[Path], object]) -> None:
        def replace(_: Any, path: str) -> None:
            temporary = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
            temporary.parent.mkdir(parents=True, exist_ok=True)
            try:
                fill(temporary)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)

        remote.attempt(self.url(name), replace)


def _modified(info: dict[str, Any]) -> float:
    return float(info["LastModified"].timestamp() if "LastModified" in info else info["mtime"])
