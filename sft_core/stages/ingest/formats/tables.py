"""Streams CSV and TSV. Every cell stays the text that it is.

`csv.DictReader` alone would let one stray quote swallow the rows after it, and would cost them silently.
"""

import csv
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import IO

from sft_core.data.ledger import Ledger
from sft_core.errors import RecordError, SftError
from sft_core.stages.ingest.formats.headers import DELIMITERS, Header
from sft_core.stages.ingest.formats.json_readers import skip_line
from sft_core.stages.ingest.values import MAX_RECORD_BYTES, Item, too_large


def read_table(stream: IO[str], header: Header, name: str, ledger: Ledger) -> Iterator[Item]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    check_names(header.names, f"{name}:{header.line}")
    lines = _Lines(stream)
    above = [line for line in list(islice(lines, header.line))[:-1] if line.strip(DELIMITERS + " \r\n")]
    if above:
        ledger.warn(f"skipped {len(above)} line(s) above the header of {name}.")
    return _Table(lines, header, name, ledger).items()


def check_names(names: list[str], origin: str) -> None:
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SftError(
            f'{origin}: two columns are called "{twice[0]}". Rename one, or set header: false if it has none.'
        )


def named_cells(names: list[str], cells: list[str]) -> dict[str, str]:
    named = enumerate(zip(names, cells, strict=False))
    return {key or f"Unnamed: {index}": cell for index, (key, cell) in named if key or cell}  # As in pandas.


class _Table:
    def __init__(self, lines: "_Lines", header: Header, name: str, ledger: Ledger) -> None:
        self._lines, self._header, self._name, self._ledger = lines, header, name, ledger
        self._reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
        self._width = max(index for index, column in enumerate(header.names, 1) if column)
        self._by_name = {name.lower(): name for name in header.names}
        self._may_lack_quoting = header.delimiter == "\t" and not header.quoted and not header.padded

    def items(self) -> Iterator[Item]:
        while True:
            number = self._lines.begin_row()
            try:
                row = self._next_row()
            except StopIteration:
                return
            except RecordError as error:
                yield number, error, 0
            else:
                if row:
                    yield number, row, self._lines.size

    def _next_row(self) -> dict[str, str] | None:
        """None for a line that is no row."""
        try:
            cells = next(self._reader)
        except csv.Error:
            cells = []
        except RecordError:
            self._lines.retry_after_first()
            raise
        first_line = self._lines.row[0].rstrip("\r\n")
        if not first_line.strip(self._header.delimiter + " \t") or first_line == "```":
            return None
        if self._may_lack_quoting and self._quotes_are_text(cells):
            cells = first_line.split("\t")
            self._lines.retry_after_first()
        if not self._fits(cells):
            raise self._invalid_row(cells, first_line)
        if names := self._as_header(cells):
            self._header = self._header._replace(names=names)
            return None
        return named_cells(self._header.names, cells)

    def _as_header(self, cells: list[str]) -> list[str] | None:
        """Where files were joined, the header comes again, perhaps in another order."""
        if self._header.line and cells[-1].strip().lower() in self._by_name:
            written = [cell.lstrip("\ufeff").strip().strip('"').lower() for cell in cells]
            if sorted(written) == sorted(map(str.lower, self._header.names)):
                return [self._by_name[name] for name in written]
        return None

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not any(cells[len(self._header.names) :])

    def _quotes_are_text(self, cells: list[str]) -> bool:
        """Many TSV files have no quoting. Quotes that a writer would not have needed are text."""
        lines = self._lines.row
        is_whole_row = [line.count("\t") + 1 == len(self._header.names) for line in lines]
        if not is_whole_row[0] or not self._fits(cells):
            return is_whole_row[0]
        if len(lines) == 1:
            return '""' not in lines[0]
        if all(is_whole_row):
            self._ledger.warn(f"a quote in {self._name} could join whole rows into one cell, and is read as text.")
        return all(is_whole_row)

    def _invalid_row(self, cells: list[str], first_line: str) -> RecordError:
        """Where the lines that a quote took in look like rows, they are read again as rows."""
        lines, delimiter = self._lines.row, self._header.delimiter
        problem = f"has {len(cells)} fields, and the header has {len(self._header.names)}"
        if not cells:
            problem = "has a stray quote"
        if not cells or all(line.count(delimiter) + 1 >= self._width for line in lines[1:-1] or lines[1:]):
            self._lines.retry_after_first()
        else:
            problem = f"runs over {len(lines)} lines and {problem}"
        remedy = f'Put fields that hold {delimiter!r} in quotes, and write a quote inside them as "".'
        if 0 < len(cells) < self._width:
            remedy = "Add the missing fields."
        return RecordError("invalid_row", f"the row {problem}. {remedy}")


class _Lines:
    """The lines of a stream, with a memory of those in the current row."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._again, self._number = stream, deque[str](), 0
        self.row: list[str] = []
        self.size = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else self._stream.readline(MAX_RECORD_BYTES + 1)
        if not line:
            raise StopIteration
        if len(line) > MAX_RECORD_BYTES and not line.endswith("\n"):
            skip_line(self._stream)
            line += "\n"
        self._number += 1
        self.row.append(line)
        self.size += len(line)
        if self.size > MAX_RECORD_BYTES:
            raise too_large()
        return line

    def begin_row(self) -> int:
        self.row, self.size = [], 0
        return self._number + 1

    def retry_after_first(self) -> None:
        self._again.extendleft(reversed(self.row[1:]))
        self._number -= len(self.row) - 1
        del self.row[1:]
