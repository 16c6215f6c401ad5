"""Streams the values of one piece of a file, whatever its format."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from sft_core.config.recipe import Format
from sft_core.data.ledger import Ledger
from sft_core.errors import SftError, first_line
from sft_core.stages.ingest.files import spool
from sft_core.stages.ingest.files.inputs import InputFile, Piece, SpooledPiece
from sft_core.stages.ingest.files.streams import OpenFile
from sft_core.stages.ingest.formats import columnar, excel, json_readers, markup, sniff, tables, texts, tmx
from sft_core.stages.ingest.formats.headers import find_header, numbered_header
from sft_core.stages.ingest.schemas.mapper import Mapper
from sft_core.stages.ingest.values import Item

_TEXT_READERS = {
    "text": texts.read_text,
    "paragraphs": texts.read_paragraphs,
    "lines": texts.read_each_line,
    "exchanges": texts.read_exchanges,
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    format: Format | None
    encoding: str | None
    header: bool | None
    src_lang: str | None
    trg_lang: str | None
    realign: bool | None
    config: str | None
    pretemplated: bool | None


class Reader:
    """Plain JSON Lines and Parquet can be entered anywhere.

    Other JSON and tables go through a spool. Any other file is read whole by the piece at offset 0, and gives its other
    pieces nothing. So a build is planned from sizes alone, without opening a file.
    """

    def __init__(self, piece: Piece, options: ReadOptions, mapper: Mapper, ledger: Ledger) -> None:
        self._piece, self._file, self._start = piece, piece.file, piece.start
        self._end: float = piece.end
        self._options, self._mapper, self._ledger = options, mapper, ledger
        self._fetched = 0
        self.counts_objects = False
        """Whether the file has neither lines nor rows to number its records by."""
        self.has_header = False

    def items(self) -> Iterator[Item]:
        part = spool.part_of(self._piece)
        if part.batches is None:
            with self._explained():
                yield from self._items()
            return
        self.counts_objects, self.has_header, self._ledger.lines = part.counts_objects, part.has_header, part.lines
        for warning in part.warnings:
            self._ledger.warn(warning)
        place = self._piece.transformed or self._piece.spool
        assert place
        yield from spool.read_batches(place.out, part.batches)
        self._fetched += self._piece.size

    def write_spool(self) -> None:
        """The piece is the whole file."""
        place = self._piece.spool
        assert place
        with self._explained():
            opened = OpenFile(self._file, is_named_text=self._options.format is not None)
            if not self._needs_spool(opened):
                spool.write_no_parts(place)
                return
            head = self._decode_head(opened, self._file)[1]
            bytes_per_character = 0 if opened.is_compressed else len(opened.head) / max(len(head), 1)
            for start, batches in spool.write_batches(place, self._file.size, self._items(), bytes_per_character):
                part = SpooledPiece(
                    batches=batches,
                    counts_objects=self.counts_objects,
                    has_header=self.has_header,
                    warnings=self._ledger.warnings,
                )
                spool.write_part(place, start, part)

    def _needs_spool(self, opened: OpenFile) -> bool:
        if self._file.partner or self._options.format in ("parquet", "arrow") or sniff.binary_format(opened.head):
            return False
        encoding, head = self._decode_head(opened, self._file)
        form = self._options.format or self._guess_format(head)
        can_be_entered = _has_plain_lines(form, encoding, head) and not opened.is_compressed
        return form in ("jsonl", "json", "csv", "tsv") and not can_be_entered

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, UnicodeError, SftError) as error:
            self._file.check_unchanged()
            if isinstance(error, SftError):
                raise
            is_encoding = isinstance(error, UnicodeError)
            remedy = "Name its encoding with --encoding" if is_encoding else "Copy or export it again"
            raise SftError(f"{self._file.name} is damaged or cut short: {first_line(error)}. {remedy}.") from None

    def newly_fetched(self) -> int:
        """The bytes of this piece that were fetched since the last call."""
        fetched, self._fetched = self._fetched, 0
        return fetched

    def _items(self) -> Iterator[Item]:
        options = self._options
        form: str | None = options.format
        opened = OpenFile(self._file, self._count, is_named_text=form is not None)
        # One `format` on a recipe can reach Parquet files too, which it could never read. Plain text takes anything.
        if form not in _TEXT_READERS:
            form = sniff.binary_format(opened.head) or form
        if form == "parquet":
            if not opened.is_compressed or self._takes_whole_file():
                yield from columnar.read_parquet(opened.seekable_stream(), self._start, self._end, self._mapper)
        elif form == "arrow":
            if self._takes_whole_file():
                yield from columnar.read_arrow(opened.seekable_stream(), self._mapper)
        elif form == "excel":
            if self._takes_whole_file():
                self.has_header = options.header is not False
                file = opened.seekable_stream(buffer_bytes=1 << 20)
                yield from excel.read_workbook(
                    file, self._file.name, options.config, self.has_header, self._mapper.recognises, self._ledger
                )
        else:
            yield from self._text_items(opened)

    def _text_items(self, opened: OpenFile) -> Iterator[Item]:
        encoding, head = self._decode_head(opened, self._file)
        form = "lines" if self._file.partner else self._options.format or self._guess_format(head)
        if _has_plain_lines(form, encoding, head):
            if not opened.is_compressed or self._takes_whole_file():
                yield from self._lines_of_piece(opened.stream())
        elif self._takes_whole_file():
            yield from self._whole_file(opened, form, encoding, head)

    def _whole_file(self, opened: OpenFile, form: Format, encoding: str, head: str) -> Iterable[Item]:
        name, options = self._file.name, self._options
        if partner := self._file.partner:
            other = OpenFile(partner)
            other_text = other.text(self._decode_head(other, partner)[0])
            read = texts.read_unaligned if options.realign else texts.read_aligned
            return read(opened.text(encoding), other_text, (name, partner.name))
        if form == "jsonl":
            return json_readers.read_lines(opened.text(encoding), math.inf)
        if form == "json":
            self.counts_objects = True
            return json_readers.read_values(opened.text(encoding), name, self._mapper.accepts, self._ledger)
        if form in ("tmx", "xml"):  # Where the first bytes say nothing, the file's own declaration names its encoding.
            stream = opened.stream() if encoding == "utf-8" else opened.text(encoding)
            if form == "tmx":
                return tmx.read_tmx(stream, name, options.src_lang, options.trg_lang)
            self.counts_objects = True
            return markup.read_xml(stream, name)
        if form == "yaml":
            self.counts_objects = True
            return markup.read_yaml(opened.text(encoding), name)
        if form == "markdown":
            return markup.read_markdown(opened.text(encoding), name)
        if form not in ("csv", "tsv"):
            return _TEXT_READERS[form](opened.text(encoding), name)
        delimiter = "\t" if form == "tsv" else None
        if options.header is False:
            header = numbered_header(head, delimiter)
        else:
            header, self.has_header = find_header(head, delimiter, self._mapper.recognises), True
        return (
            tables.read_table(opened.text(encoding, keep_line_ends=True), header, name, self._ledger) if header else ()
        )

    def _decode_head(self, opened: OpenFile, file: InputFile) -> tuple[str, str]:
        encoding = opened.encoding(self._options.encoding)
        head = opened.head.decode(encoding, "replace")
        if self._options.format is None:
            sniff.check_is_supported(opened.head, file.name)
            if self._options.encoding is None:
                sniff.check_is_text(head, file.name)
        return encoding, head

    def _guess_format(self, head: str) -> Format:
        name = self._file.name
        form = sniff.text_format(head, name, self._mapper.recognises)
        if form == "text" and self._options.header is False:
            return "csv"
        if form == "exchanges" and self._options.pretemplated is not None:
            return "text"
        if form == "text":
            sniff.check_is_prose(head, name)
        return form

    def _lines_of_piece(self, stream: IO[bytes]) -> Iterator[Item]:
        position = stream.seek(self._start - 1) + json_readers.skip_line(stream) if self._start else 0
        self._ledger.lines = yield from json_readers.read_lines(stream, self._end - position)

    def _takes_whole_file(self) -> bool:
        self._end = math.inf
        return self._start == 0

    def _count(self, start: int, end: int) -> None:
        self._fetched += int(max(0, min(end, self._end) - max(start, self._start)))


def _has_plain_lines(form: Format, encoding: str, head: str) -> bool:
    """JSON Lines that can be cut at the byte of a line feed."""
    return form == "jsonl" and encoding.startswith("utf-8") and ("\n" in head or "\r" not in head)
