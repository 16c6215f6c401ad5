"""Finds the file that a record names. Whoever wrote the record must not be able to have any other file read."""

import contextlib
import os
import posixpath
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from pydantic import BaseModel, Field

from sft_core.errors import AccessError, SftError, TransientError
from sft_core.images.decoding import MOST_BYTES, BadImageError
from sft_core.store import remote


class FoundImage(NamedTuple):
    url: str
    size: int
    stamp: str


class OutsideRootError(BadImageError):
    def __init__(self, url: str) -> None:
        super().__init__(
            "lies outside the folder that images are read from", "Set image_root to a folder that holds it."
        )
        self.url = url


class ImageRoot(BaseModel):
    """What a stage gets for the setting `image_root`. Paths are checked anew in each build, wherever it runs from."""

    folder: str | None
    working_folder: str = Field(default_factory=os.getcwd, exclude=True)

    def for_file(self, url: str, access: remote.Access) -> "ImageFolders":
        own = remote.resolved(url.rpartition("/")[0] or "/")
        if self.folder is None:
            return ImageFolders(((own, own), (self.working_folder, self.working_folder)), access)
        root = _resolved(self.working_folder, os.path.expanduser(self.folder))
        return ImageFolders(((root, root), (own, root)), access)


@dataclass(frozen=True)
class ImageFolders:
    """Where the paths in one input file start."""

    starts: tuple[tuple[str, str], ...]
    """Each folder to try, with the one that a path from there must stay in."""
    access: remote.Access

    def find(self, path: str) -> FoundImage | BadImageError:
        """As text, the result changes whenever the path leads elsewhere, or to a file that has been written."""
        try:
            return self._find(path)
        except BadImageError as error:
            return error

    def _find(self, path: str) -> FoundImage:
        if "://" in path and path.partition("://")[0] not in ("file", "s3", "hf"):
            raise BadImageError("is a URL, and none is ever fetched", "Download it, and give its path.")
        spellings = _spellings(path)
        if any("\0" in spelled for spelled in spellings):
            raise BadImageError("is no path")
        tried = [(_resolved(start, spelled), root) for spelled in spellings for start, root in self.starts]
        outside = [(url, root) for url, root in tried if not f"{url}/".startswith(f"{root.rstrip('/')}/")]
        for url, root in tried:
            if (url, root) not in outside and (found := self._file_at(url)):
                return found
        there = [(url, root) for url, root in outside if os.path.exists(url)]
        if there or len(outside) == len(tried):
            raise OutsideRootError((there or outside)[0][0])
        # No message names a folder, since the ledger is a part of the version, wherever that is built.
        remedy = "If its path starts from another folder, set image_root. To do without, list its column in ignore."
        raise BadImageError("is missing", remedy)

    def read(self, found: FoundImage) -> bytes:
        if found.size > MOST_BYTES:
            raise BadImageError(f"has over {MOST_BYTES >> 20} MiB", "Scale it down.")
        with _as_bad_image():
            return remote.read(found.url, 0, found.size, self.access) if found.size else b""

    def _file_at(self, url: str) -> FoundImage | None:
        with _as_bad_image(), contextlib.suppress(FileNotFoundError):
            entry = remote.attempt(url, remote.info, self.access)
            return FoundImage(url, entry["size"], remote.stamp(entry)) if entry["type"] == "file" else None
        return None


@contextlib.contextmanager
def _as_bad_image() -> Iterator[None]:
    """An outage or an expired key is no fault of one image, and stops the build."""
    try:
        yield
    except (TransientError, AccessError):
        raise
    except (SftError, OSError) as error:
        raise BadImageError(f"cannot be read ({error})") from None


def _spellings(path: str) -> list[str]:
    """As it is written first. Windows has backslashes, a table's cell may be padded, and macOS splits accents off."""
    plain = path.strip().replace("\\", "/")
    plain = unquote(plain) if plain.startswith("file://") else plain
    return list(dict.fromkeys([path, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]))


def _resolved(start: str, path: str) -> str:
    """With no links and no steps upwards."""
    is_absolute = "://" in path or path.startswith("/")
    url = path if is_absolute else f"{start.rstrip('/')}/{path}"
    if remote.is_local(url):
        return os.path.realpath(url.removeprefix("file://"))
    scheme, _, rest = url.partition("://")
    return f"{scheme}:/{posixpath.normpath('/' + rest.lstrip('/'))}"
