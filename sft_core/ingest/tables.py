"""Streams CSV and TSV. Every cell stays the text that it is, and a broken row never swallows the next."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from sft_core.errors import RecordError, SftError
from sft_core.ingest.json_readers import skip_line
from sft_core.ingest.values import MAX_RECORD_BYTES, Item, too_large
from sft_core.records import Ledger

_DELIMITERS = ",\t;|"
_LINES_ABOVE_HEADER = 30


class Header(NamedTuple):
    names: list[str]
    line: int
    delimiter: str
    certain: bool
    padded: bool
    """A space follows each delimiter."""
    quoted: bool


def find_header(head: str, delimiter: str | None, is_header: Callable[[Iterable[str]], bool]) -> Header | None:
    """The first line whose cells together make a known schema, or else the top of the table.

    One known word, such as `text`, may as well be a title or a value, so it never makes a lower line the header.
    """
    candidates = []
    lines = list(islice(io.StringIO(head, newline=None), _LINES_ABOVE_HEADER))
    for number, line in enumerate(lines, 1):
        for mark in delimiter or _DELIMITERS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]
            if any(names) and not re.fullmatch(r"sep=.\s*|```\w*\s*", line):
                padded = mark in line and line.count(mark + " ") == line.rstrip().rstrip(mark).count(mark)
                certain = is_header(name for name in names if not is_header([name]))
                candidates.append(Header(names, number, mark, certain, padded, line.startswith('"')))
    wide = [header for header in candidates if sum(map(bool, header.names)) > 1]
    best = [header for header in candidates if header.certain] or wide or candidates
    if not best:
        return None
    header, top = min(best, key=lambda h: (h.line, not is_header(h.names), -len(h.names))), candidates[0]
    if not header.certain and len(top.names) == 1 and is_header(top.names) and not is_header(header.names):
        return top if top.line < header.line else header  # A single column, whose values hold commas.
    return header


def is_table(head: str, header: Header, is_header: Callable[[Iterable[str]], bool]) -> bool:
    """For a file whose name does not say so. Prose can start with a known word and a comma, but is not regular."""
    if header.certain or len(header.names) < 2 or not is_header(header.names):
        return header.certain
    rows = list(islice(csv.reader(io.StringIO(head, newline=None), delimiter=header.delimiter), _LINES_ABOVE_HEADER))
    return {len(row) for row in rows[: max(2, len(rows) - 1)] if row} == {len(header.names)}


def read_table(stream: IO[str], header: Header, name: str, ledger: Ledger) -> Iterator[Item]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    names = [column for column in header.names if column]
    if twice := [column for column in names if names.count(column) > 1]:
        raise SftError(f'{name}:{header.line}: two columns are called "{twice[0]}". Rename one.')
    lines = _Lines(stream)
    above = [line for line in islice(lines, header.line - 1) if line.strip(_DELIMITERS + " \r\n")]
    if above:
        ledger.warn(f"skipped {len(above)} line(s) above the header of {name}.")
    next(lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    width = max(index for index, column in enumerate(header.names, 1) if column)
    while True:
        number = lines.begin_row()
        try:
            cells = next(reader, None)
            if cells is None:
                return
        except csv.Error:
            cells = []
        except RecordError as error:
            lines.retry_after_first()
            yield number, error, 0
            continue
        first = lines.row[0].rstrip("\r\n")
        if not first.strip(header.delimiter + " \t") or first == "```":
            continue
        fits = len(cells) >= width and not any(cells[len(header.names) :])
        if header.delimiter == "\t" and not header.quoted and not header.padded:
            # Many TSV files have no quoting. Quotes that a writer would not have needed are text.
            is_row = [line.count("\t") + 1 == len(header.names) for line in lines.row]
            if is_row[0] and not (fits and (not all(is_row) or (len(is_row) == 1 and '""' in first))):
                if fits and len(is_row) > 1:
                    ledger.warn(f"a quote in {name} could join whole rows into one cell, and is read as text.")
                cells, fits = first.split("\t"), True
                lines.retry_after_first()
        if fits:
            yield number, {key: cell for key, cell in zip(header.names, cells, strict=False) if key}, lines.size
            continue
        problem = f"has {len(cells)} fields, and the header has {len(header.names)}" if cells else "has a stray quote"
        if not cells or all(line.count(header.delimiter) + 1 >= width for line in lines.row[1:-1] or lines.row[1:]):
            lines.retry_after_first()
        elif len(lines.row) > 1:
            problem = f"runs over {len(lines.row)} lines and {problem}"
        remedy = f'Put fields that hold {header.delimiter!r} in quotes, and write a quote inside them as "".'
        remedy = "Add the missing fields." if 0 < len(cells) < width else remedy
        yield number, RecordError("invalid_row", f"the row {problem}: {first[:80]!r}. {remedy}"), 0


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
