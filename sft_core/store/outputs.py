"""Claiming output files, so that no command overwrites a file that is not its own.

A file is ours if it opens with the command's signature. Where its format has no room for one, as JSON Lines has not,
a hidden receipt beside it holds its hash.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel

from sft_core.errors import SftError
from sft_core.store import remote
from sft_core.store.ledgers import UNPUBLISHED, problem_of
from sft_core.store.manifest import FORMAT, LATEST, File, list_versions, read_if_whole
from sft_core.store.sealed import seal
from sft_core.store.storage import Store

FORCE = "Name another place, or pass --force to overwrite it."
_LONGEST_SIGNATURE = 1024


class Receipt(BaseModel):
    format: int = FORMAT
    files: list[File] = []


def claim(
    store: Store,
    names: Iterable[str],
    remedy: str = FORCE,
    *,
    signature: bytes | tuple[bytes, ...] = (),
    receipt: str | None = None,
) -> None:
    """Raise SftError unless each file is absent, empty or ours. Ours start with `signature`. Call it first."""
    known = _read_receipt(store, receipt).files if receipt else []
    for name in names:
        try:
            start = store.read(name, 0, _LONGEST_SIGNATURE)
        except FileNotFoundError:
            continue
        if (
            start
            and not start.startswith(signature)
            and all(problem_of(store, file) for file in known if file.path == name)
        ):
            raise SftError(f"{store.url(name)} is there already, and is not as this command wrote it. {remedy}")


def claim_dataset(store: Store) -> None:
    """Where a version has been published, a `latest.json` that cannot be read is damaged, and not another's."""
    if not list_versions(store):
        claim(store, [LATEST, UNPUBLISHED], "Give the dataset a folder of its own.", signature=b'{"format":')


def folder_and_name(url: str) -> tuple[Store, str]:
    folder, slash, name = url.rpartition("/")
    if not name or folder.endswith(":/"):
        raise SftError(f"{url} is a folder. Name a file in it.")
    return Store(folder + slash or "."), name


def receipt_name(name: str) -> str:
    return f".{name}.sft"


def write_with_receipt(store: Store, files: Mapping[str, Path], receipt: str) -> None:
    """Until all are written, the receipt has the old files and the new, so a kill leaves none that is not ours."""
    new = [describe_file(name, path) for name, path in files.items()]
    store.write(receipt, seal(Receipt(files=_read_receipt(store, receipt).files + new).model_dump()))
    for name, path in files.items():
        store.upload(name, path)
    store.write(receipt, seal(Receipt(files=new).model_dump()))


def describe_file(name: str, path: Path) -> File:
    def digest(*_: object) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return File(path=name, size=path.stat().st_size, sha256=remote.attempt(str(path), digest))


def _read_receipt(store: Store, name: str) -> Receipt:
    return read_if_whole(store, name, Receipt) or Receipt()
