"""Folders on this machine for models that transformers cannot load where they are.

The processes of a run share one copy, and a later command finds it again. Each holds a shared lock on the copies that
it uses. Making a new copy removes the others, but for those and the newest few.
"""

import contextlib
import fcntl
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from sft_core.errors import SftError
from sft_core.loader.cache import default_folder

_KEPT_UNUSED = 1
_UNFINISHED = ".unfinished"


class LocalCopy:
    """It stays for as long as this object does."""

    def __init__(self, key: str, fill: Callable[[Path], None]) -> None:
        """`key` names the content, which `fill` writes into an empty folder unless it is there."""
        self.path = default_folder() / "models" / key
        try:
            default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.parent.mkdir(exist_ok=True)
            in_use = _open_lock(self.path)
            weakref.finalize(self, os.close, in_use)
            fcntl.flock(in_use, fcntl.LOCK_SH)
            with FileLock(self.path.with_suffix(".filling")):
                if not self.path.exists():
                    self._make(fill)
            os.utime(self.path)
        except OSError as error:
            raise SftError(
                f"Cannot keep a copy of the model in {self.path.parent}: {error.strerror or error}. "
                "Free some space, or set SFT_CACHE_DIR to another folder on a local disk."
            ) from None

    def _make(self, fill: Callable[[Path], None]) -> None:
        _remove_unused(self.path.parent)
        unfinished = self.path.with_suffix(_UNFINISHED)
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        try:
            fill(unfinished)
            unfinished.rename(self.path)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _open_lock(folder: Path) -> int:
    return os.open(folder.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)


def _remove_unused(models: Path) -> None:
    with contextlib.ExitStack() as locks:
        unused = []
        for folder in filter(Path.is_dir, models.iterdir()):
            locks.callback(os.close, lock := _open_lock(folder))
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                unused.append((folder.suffix != _UNFINISHED, folder.stat().st_mtime, folder))
        for place, (is_whole, _, folder) in enumerate(sorted(unused, reverse=True)):
            if place >= _KEPT_UNUSED or not is_whole:
                shutil.rmtree(folder.rename(folder.with_suffix(_UNFINISHED)))  # A kill leaves none that looks whole.
