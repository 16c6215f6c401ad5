"""Reads one partition of a file as batches of records."""

import io
import math
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from sft_core.errors import RecordError, SftError, first_line
from sft_core.ingest import columnar, json_readers, sniff, tables, texts
from sft_core.ingest.inputs import InputFile
from sft_core.ingest.mapper import Mapper
from sft_core.ingest.values import Item, SpellingLostError, parse_exactly, parse_fast
from sft_core.recipe import Format, Source
from sft_core.records import Ledger, Record
from sft_core.store import remote

BATCH_BYTES = 2 << 20
BATCH_RECORDS = 16384


class Reader:
    """The records that start between two byte offsets.

    Plain JSON Lines and Parquet can be entered anywhere. Any other file is read whole by the partition at offset 0,
    and gives its other partitions nothing. So a build is planned from sizes alone, without opening a file.
    """

    def __init__(self, file: InputFile, source: Source, start: int = 0, end: float = math.inf) -> None:
        self._file, self._source, self._start, self._end = file, source, start, end
        columns = {"src": "src", "trg": "trg", "group": "group"} if file.partner else source.columns
        self._mapper = Mapper(columns, source.roles, source.system, source.prompt)
        self.read = 0
        """Records so far, rejected ones included."""
        self.lines = 0
        """What later partitions must add to their line numbers."""
        self.fetched = 0
        """Bytes of this partition so far."""

    def batches(self, ledger: Ledger, batch_records: int = BATCH_RECORDS) -> Iterator[list[Record]]:
        batch, filled = [], 0
        for line, value, size in self._guarded_items(ledger):
            self.read += 1
            try:
                record = self._record(value, ledger)
            except RecordError as error:
                ledger.reject(line, error)
            else:
                record.line = line
                batch.append(record)
                filled += size
            if filled >= BATCH_BYTES or self.read % batch_records == 0:
                yield batch
                batch, filled = [], 0
        if batch:
            yield batch

    def _record(self, value: object, ledger: Ledger) -> Record:
        if isinstance(value, bytes | str):
            try:
                return self._mapper(parse_fast(value), ledger)
            except SpellingLostError:
                return self._mapper(parse_exactly(value), ledger)
        if isinstance(value, RecordError):
            raise value
        return self._mapper(value, ledger)

    def _guarded_items(self, ledger: Ledger) -> Iterator[Item]:
        try:
            yield from self._items(ledger)
        except (OSError, pa.ArrowException, UnicodeError, SftError) as error:
            self._file.check_unchanged()
            if isinstance(error, SftError):
                raise
            remedy = (
                "Name its encoding with --encoding" if isinstance(error, UnicodeError) else "Copy or export it again"
            )
            raise SftError(f"{self._file.name} is damaged or cut short: {first_line(error)}. {remedy}.") from None

    def _items(self, ledger: Ledger) -> Iterator[Item]:
        file, source = self._file, self._source
        head, compression = _head(file)
        form = sniff.binary_format(head, file.name) or source.format
        encoding = "" if form in ("parquet", "arrow") else self._encoding(file, head)
        text = head.decode(encoding, "replace") if encoding else ""
        form = "lines" if file.partner else form or sniff.text_format(text, file.name, self._mapper.recognises)
        in_bytes = form == "jsonl" and encoding in ("utf-8", "utf-8-sig") and ("\n" in text or "\r" not in text)
        if compression or not (in_bytes or form == "parquet"):
            if self._start:
                return
            self._end = math.inf
        stream = _open(file, compression, self._count)
        if form in ("parquet", "arrow"):
            stream = _seekable(stream) if compression else remote.RangeFile(file.url, file.size, self._count)  # type: ignore[assignment]
            yield from (
                columnar.read_parquet(stream, self._start, self._end)
                if form == "parquet"
                else columnar.read_arrow(stream)
            )
        elif in_bytes:
            position = stream.seek(self._start - 1) + json_readers.skip_line(stream) if self._start else 0
            self.lines = yield from json_readers.read_lines(stream, self._end - position)
        else:
            yield from self._text_items(_decode(stream, encoding, form in ("csv", "tsv")), form, text, ledger)

    def _text_items(self, stream: IO[str], form: Format, head: str, ledger: Ledger) -> Iterator[Item]:
        name, partner = self._file.name, self._file.partner
        if partner:
            other_head, compression = _head(partner)
            other = _decode(_open(partner, compression), self._encoding(partner, other_head))
            return texts.read_aligned(stream, other, (name, partner.name))
        if form == "jsonl":
            return json_readers.read_lines(stream, math.inf)
        if form in ("csv", "tsv"):
            header = tables.find_header(head, "\t" if form == "tsv" else None, self._mapper.recognises)
            return tables.read_table(stream, header, name, ledger) if header else iter(())
        by_form = {"json": json_readers.read_values, "paragraphs": texts.read_paragraphs, "lines": texts.read_each_line}
        return by_form.get(form, texts.read_text)(stream, name)

    def _encoding(self, file: InputFile, head: bytes) -> str:
        named = self._source.encoding
        return sniff.encoding_of(head, file.name) if named in (None, "utf-8") else str(named)

    def _count(self, start: int, end: int) -> None:
        self.fetched += int(max(0, min(end, self._end) - max(start, self._start)))


def _open(file: InputFile, compression: str | None, on_read: remote.OnRead | None = None) -> IO[bytes]:
    stream = io.BufferedReader(remote.RangeFile(file.url, file.size, on_read), min(file.size + 1, remote.READ_BYTES))
    return io.BufferedReader(pa.CompressedInputStream(stream, compression), 1 << 20) if compression else stream


def _head(file: InputFile) -> tuple[bytes, str | None]:
    """A file's first bytes, unpacked."""
    head = remote.read(file.url, 0, sniff.HEAD_BYTES) if file.size else b""
    compression = sniff.compression_of(head)
    return _open(file, compression).read(sniff.HEAD_BYTES) if compression else head, compression


def _decode(stream: IO[bytes], encoding: str, keep_line_ends: bool = False) -> IO[str]:
    """Bad bytes pass as lone surrogates, so that cleaning rejects just the records that hold them."""
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline="" if keep_line_ends else None)


def _seekable(stream: IO[bytes]) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115  It is deleted when its reader lets go of it.
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy
