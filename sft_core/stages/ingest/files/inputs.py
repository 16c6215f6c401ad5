"""Finds the files of a source."""

import glob
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel

from sft_core.config.recipe import Source
from sft_core.data.images import IMAGE_FILES
from sft_core.data.records import Pin
from sft_core.errors import SftError
from sft_core.stages.ingest.files import layouts
from sft_core.stages.ingest.files.marked_splits import pins_of_files
from sft_core.store import remote
from sft_core.store.cache import Blob

_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|parquet|arrow|feather|csv|tsv|txt|tmx|xlsx)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE
)
_CLUTTER = re.compile(r"(^|/)(~\$[^/]*$|\.[^/]*(/|$)|_SUCCESS$|(readme|licen[sc]e)(\.(md|txt))?$)", re.IGNORECASE)
_OF_A_DATASET = (
    r"((latest|unpublished)\.json$|(cache|leases|manifests|rejects|shards|tags|tokenizers)/|images/\w{32}\.tar$)"
)
_BOOKKEEPING = re.compile(r"(^|/)(_[^/]*/|(dataset_infos?|dataset_dict|state)\.json$)")


@dataclass(frozen=True)
class InputFile:
    name: str
    """The path as the user would write it. Origins start with it."""
    url: str
    size: int
    stamp: str
    partner: "InputFile | None" = None
    """The target side of two aligned text files."""
    access: remote.Access = remote.OWN
    pin: Pin = Pin.NONE
    """What its name says, beside a file that is called train."""

    def open(self, on_read: remote.OnRead | None = None) -> remote.RangeFile:
        return remote.RangeFile(self.url, self.size, on_read, self.access)

    def fingerprint(self) -> str:
        """Stands for its content, and its partner's."""
        try:
            return remote.fingerprint(self.url, self.stamp) + (self.partner.fingerprint() if self.partner else "")
        except FileNotFoundError:
            self.check_unchanged()
            raise

    def check_unchanged(self) -> None:
        try:
            unchanged = remote.current_stamp(self.url, self.access) == self.stamp
        except FileNotFoundError:
            unchanged = False
        if not unchanged:
            raise SftError(f"{self.name} changed while it was being read. Run this again once it is complete.")
        if self.partner:
            self.partner.check_unchanged()


class SpoolPlace(NamedTuple):
    out: str
    key: str
    piece_bytes: int


class SpooledPiece(BaseModel):
    """The items of a piece, as they lie in the cache."""

    batches: list[Blob] | None = None
    """None in the one entry of a file that needs no spool."""
    counts_objects: bool = False
    has_header: bool = False
    warnings: list[str] = []
    lines: int = 0


class TransformOutput(NamedTuple):
    out: str
    part: SpooledPiece
    digest: str
    """Of all that the part holds."""


@dataclass(frozen=True)
class Piece:
    """The records of a file that start between two byte offsets."""

    file: InputFile
    start: int
    end: int
    batch_records: int = 16384
    spool: SpoolPlace | None = None
    """Where its items lie, if the file can only be read in order and has several pieces."""
    transformed: TransformOutput | None = None
    """What is read in its place."""
    cost: int = 1
    """How many times the work of plain text a byte of it is."""

    @property
    def size(self) -> int:
        return self.end - self.start


class _Listing(NamedTuple):
    files: dict[str, InputFile]
    """By their names below the folder, or below the fixed start of the glob."""
    dead_links: list[str]
    is_folder: bool


def find_all_files(sources: list[Source], out: str) -> list[tuple[list[InputFile], list[str]]]:
    """`find_files` for each. A shell makes a source of each file, so files are compared across sources."""
    found = [find_files(source, out) for source in sources]
    pins = pins_of_files(file.url for files, _ in found for file in files)
    for source, (files, warnings) in zip(sources, found, strict=True):
        if source.split is None:
            files[:] = [replace(file, pin=pins[file.url]) if file.url in pins else file for file in files]
        if held_out := [file.name for file in files if file.pin == Pin.TEST]:
            warnings.append(f"held out as test data: {_some(held_out)}. To train it, give its source split: train.")
        elif doubtful := _named_test_by_a_glob(source, files):
            warnings.append(f"the glob also names what looks like test data: {_some(doubtful)}. If so, narrow it.")
    return found


def _named_test_by_a_glob(source: Source, files: list[InputFile]) -> list[str]:
    pattern = source.path.rpartition("/")[2]
    if source.split or not glob.has_magic(pattern) or layouts.is_held_out(pattern.replace("*", "-")):
        return []
    return [file.name for file in files if not file.pin and layouts.is_held_out(file.name.rpartition("/")[2])]


def find_files(source: Source, out: str | None = None) -> tuple[list[InputFile], list[str]]:
    """A source's files in name order, and warnings about those passed over. The dataset at `out` is never input."""
    listing = _list(source.path, source)
    if source.trg_path:
        return [_with_partner(listing, source)], []
    files = listing.files
    if out and (listing.is_folder or len(files) > 1):
        ours = re.escape(remote.absolute(out)) + "/" + _OF_A_DATASET
        files = {name: file for name, file in files.items() if not re.match(ours, file.url)}
    if listing.is_folder:
        return _from_folder(files, listing.dead_links, source)
    return list(files.values()), _passed_over(listing.dead_links)


def _with_partner(listing: _Listing, source: Source) -> InputFile:
    files, partners = list(listing.files.values()), list(_list(str(source.trg_path), source).files.values())
    if len(files) != 1 or len(partners) != 1:
        raise SftError(f"With trg_path, {source.path} and {source.trg_path} must be one file each. Add sources.")
    return replace(files[0], partner=partners[0])


def _from_folder(files: dict[str, InputFile], links: list[str], source: Source) -> tuple[list[InputFile], list[str]]:
    folder = layouts.Folder(
        source.path, list(files), lambda name: remote.read(files[name].url, access=files[name].access)
    )
    stale = layouts.stale_files(folder)
    names = [name for name in files if not _CLUTTER.search(name) and name not in stale]
    data = [name for name in names if (source.format or _DATA_FILE.search(name)) and not _BOOKKEEPING.search(name)]
    if not data:
        raise SftError(f"{source.path} holds no data files. Name a file, or a glob such as {source.path}/*.")
    chosen = layouts.choose(folder, data, source.config, for_validation=source.split == "val")
    others = [name for name in sorted(set(names) - set(data)) if not name.lower().endswith(IMAGE_FILES)]
    warnings = _passed_over([files[name].name for name in others] + links)
    if left_out := sorted(set(data) - set(chosen)):
        warnings.append(
            f"left out {len(left_out)} file(s) of other splits or configurations: {_some(left_out)}. "
            "A source with split: val reads the validation and test splits. To train one, name it with split: train."
        )
    return [files[name] for name in chosen], warnings


def _passed_over(names: list[str]) -> list[str]:
    return [f"passed over {len(names)} file(s) or link(s): {_some(names)}. Name any that you want."] if names else []


def _some(names: list[str]) -> str:
    return ", ".join(map(_printable, names[:5] if len(names) <= 5 else [*names[:5], "…"]))


def _printable(name: str) -> str:
    """A name that is not UTF-8 has its bytes spelled out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _list(pattern: str, source: Source) -> _Listing:
    access = remote.Access(bool(source.anonymous), None if source.anonymous else source.profile)
    try:
        listing = remote.attempt(pattern, lambda filesystem, path: _list_once(pattern, filesystem, path), access)
        return listing._replace(files={name: replace(file, access=access) for name, file in listing.files.items()})
    except FileNotFoundError:
        where = f" (from here, {remote.absolute(pattern)})" if remote.absolute(pattern) != pattern.rstrip("/") else ""
        raise SftError(f"No file matches {pattern}{where}. Check the path.") from None


def _list_once(pattern: str, filesystem: Any, path: str) -> _Listing:
    """A name that exists is taken as it is, even if it holds brackets."""
    filesystem.invalidate_cache()
    filesystem = _LocalFiles() if remote.is_local(pattern) else filesystem
    try:
        info = remote.info(filesystem, path)
    except FileNotFoundError:
        if not glob.has_magic(pattern):
            raise
        fixed = re.sub(r"[^/]*[*?\[].*", "", pattern)
        base = remote.locate(fixed or ".")[1].rstrip("/") + "/"
        found = filesystem.glob(glob.escape(base) + pattern[len(fixed) :], detail=True)
        files, links = _files_among(found, filesystem, base, fixed)
        if not files:
            raise
        return _Listing(files, links, is_folder=False)
    if info["type"] != "directory":
        file = InputFile(_printable(pattern), remote.absolute(pattern), info["size"], remote.stamp(info))
        return _Listing({"": file}, [], is_folder=False)
    found = filesystem.find(path, detail=True)
    return _Listing(*_files_among(found, filesystem, path + "/", pattern.rstrip("/") + "/"), is_folder=True)


def _files_among(
    found: dict[str, Any], filesystem: Any, base: str, shown_base: str
) -> tuple[dict[str, InputFile], list[str]]:
    """The files, and the links that lead to none."""
    files, links = {}, []
    for path, entry in sorted(found.items()):
        name = path.removeprefix(base)
        if entry.get("islink") and not filesystem.isfile(path):
            links.append(shown_base + name)
        elif entry.get("islink") or (entry["type"] == "file" and not path.endswith("/")):
            entry = filesystem.info(path) if entry.get("islink") else entry
            shown = shown_base + name
            files[name] = InputFile(_printable(shown), remote.absolute(shown), entry["size"], remote.stamp(entry))
    return files, links


class _LocalFiles(LocalFileSystem):  # type: ignore[misc]
    """fsspec passes over a folder that it may not list, and its `on_error` reaches only the top one."""

    def ls(self, path: str, detail: bool = False, **options: Any) -> Any:
        try:
            return super().ls(path, detail, **options)
        except PermissionError as error:
            if re.search(r"/(\.[^/]*|lost\+found)$", path):
                raise
            remedy = "Give access, or name the files with a glob"
            raise SftError(f"Cannot list {_printable(path)}: {error.strerror}. {remedy}.") from None
