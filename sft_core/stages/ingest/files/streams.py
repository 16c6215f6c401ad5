"""A file as a stream of unpacked bytes, or of text."""

import io
import json
import shutil
import tempfile
from typing import IO, Any

from xopen import xopen

from sft_core.errors import SftError, first_line
from sft_core.stages.ingest.files.inputs import InputFile
from sft_core.store import remote

HEAD_BYTES = 1 << 16


class OpenFile:
    def __init__(self, file: InputFile, on_read: remote.OnRead | None = None, is_named_text: bool = False) -> None:
        self._file, self._on_read = file, on_read
        stored = io.BufferedReader(file.open(), HEAD_BYTES)
        # The mark of bzip2 is three letters, with which a text can start too.
        self.is_compressed = not (is_named_text and stored.peek()[:64].isascii())
        unpacked = self._unpack(stored)
        self.is_compressed = unpacked is not stored
        self.head = unpacked.read(HEAD_BYTES)

    def stream(self) -> IO[bytes]:
        raw = self._file.open(self._on_read)
        return self._unpack(_ReadAhead(raw, min(self._file.size + 1, remote.READ_BYTES)))

    def seekable_stream(self, buffer_bytes: int = 0) -> IO[bytes]:
        """By default with no read-ahead, for formats that are read in ranges."""
        if not self.is_compressed:
            raw = self._file.open(self._on_read)
            return io.BufferedReader(raw, buffer_bytes) if buffer_bytes else raw  # type: ignore[return-value]
        copy = tempfile.TemporaryFile()  # noqa: SIM115  It is deleted when its reader lets go of it.
        shutil.copyfileobj(self.stream(), copy)
        copy.seek(0)
        return copy

    def encoding(self, named: str | None) -> str:
        return "utf-8-sig" if named == "utf-8" else named or json.detect_encoding(self.head)

    def text(self, encoding: str, keep_line_ends: bool = False) -> IO[str]:
        """Bad bytes pass as lone surrogates, so that cleaning rejects just the records that hold them."""
        return io.TextIOWrapper(self.stream(), encoding, "surrogateescape", newline="" if keep_line_ends else None)

    def _unpack(self, stored: IO[bytes]) -> IO[bytes]:
        unpacked = xopen(stored, "rb", threads=0) if self.is_compressed else stored
        return stored if unpacked is stored else io.BufferedReader(_Unpacked(unpacked), 1 << 20)


class _ReadAhead(io.BufferedReader):
    read1 = io.BufferedReader.read
    """Text is read through this. The usual one passes the buffer by, which is a request to S3 for every 8 KB."""


class _Unpacked(io.RawIOBase):
    """Each codec has errors of its own for damaged data. This makes them one."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))  # type: ignore[attr-defined]
        except (SftError, MemoryError):
            raise
        except Exception as error:
            raise OSError(first_line(error)) from None
