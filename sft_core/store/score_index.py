"""Finds the scores that a row has under another block, as it does when a new version cuts its blocks elsewhere.

The index is a temporary SQLite file, so memory does not grow with the number of rows.
"""

import contextlib
import functools
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sft_core.errors import DamagedError
from sft_core.store.row_hashes import Hashes
from sft_core.store.scores import ScoreFile, ScoreStore

_THREADS, _FILES_IN_MEMORY = 8, 2


@contextlib.contextmanager
def indexing(scores: ScoreStore) -> Iterator["ScoreIndex"]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(sqlite3.connect(f"{folder}/index")) as database:
        yield ScoreIndex(scores, database, Path(folder))


class ScoreIndex:
    def __init__(self, scores: ScoreStore, database: sqlite3.Connection, folder: Path) -> None:
        self._scores, self._database, self._folder = scores, database, folder
        self._unread, self._files = scores.files(), list[ScoreFile]()
        self._fetched: set[int] = set()
        self._table = functools.lru_cache(_FILES_IN_MEMORY)(self._read)
        database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE rows (hash INTEGER PRIMARY KEY, file INTEGER)")

    def add(self, file: ScoreFile, hashes: Hashes) -> None:
        rows = zip(hashes.view(np.int64).tolist(), repeat(len(self._files)))
        self._database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", rows)
        self._files.append(file)

    def find(self, hashes: Hashes) -> Iterator[pa.Table]:
        """The scores of those of these rows that have any, each once."""
        self._index_stored_files()
        by_file = defaultdict(list)
        for key in hashes.view(np.int64).tolist():
            if found := self._database.execute("SELECT file FROM rows WHERE hash = ?", (key,)).fetchone():
                by_file[found[0]].append(key)
        for number, keys in sorted(by_file.items()):
            with contextlib.suppress(DamagedError):  # Or `sft gc` has taken it. Its rows are then scored again.
                table = self._table(number)
                yield table.filter(pc.is_in(table["hash"], pa.array(np.array(keys, np.int64).view(np.uint64))))

    def _index_stored_files(self) -> None:
        """Only once a row is missing, since a version that is scored needs no index."""
        with ThreadPoolExecutor(_THREADS) as threads:
            while self._unread:
                files, self._unread = self._unread[: 8 * _THREADS], self._unread[8 * _THREADS :]
                for file, hashes in zip(files, threads.map(ScoreFile.hashes, files), strict=True):
                    self.add(file, hashes)

    def _read(self, number: int) -> pa.Table:
        """A file that is needed again goes to the disk. If the input was shuffled, each block needs all files."""
        copy = self._folder / f"{number}.arrow"
        if copy.exists():
            return pa.ipc.open_file(pa.memory_map(str(copy))).read_all()
        table = self._files[number].read(self._scores.top_k)
        if number in self._fetched:
            with pa.ipc.new_file(str(copy), table.schema) as file:
                file.write_table(table)
        self._fetched.add(number)
        return table
