"""Finds the header of a table, and with it the separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

DELIMITERS = ",\t;|"
_LINES_ABOVE_HEADER = 30

IsHeader = Callable[[Iterable[str]], bool]
"""Whether column names make a known schema."""


class Header(NamedTuple):
    names: list[str]
    line: int
    """The last before the rows."""
    delimiter: str
    certain: bool
    """Its names make a schema only together."""
    padded: bool
    """A space follows each delimiter."""
    quoted: bool


def find_header(head: str, delimiter: str | None, is_header: IsHeader) -> Header | None:
    """The first line whose cells together make a known schema, or else the top of the table.

    One known word, such as `text`, may as well be a title or a value, so it never makes a lower line the header.
    """
    candidates = list(_candidates(head, delimiter or DELIMITERS, is_header))
    if not candidates:
        return None
    certain = [header for header in candidates if header.certain]
    wide = [header for header in candidates if sum(map(bool, header.names)) > 1 or _is_after_index(header)]
    last_line = {header.delimiter: header.line for header in wide}
    wide = [header for header in wide if header.line == 1 or header.line < last_line[header.delimiter]]  # Has rows.
    best = min(certain or wide or candidates, key=lambda h: (h.line, not is_header(h.names), -len(h.names)))
    top = candidates[0]
    is_one_column = len(top.names) == 1 and is_header(top.names) and top.line < best.line  # Its values hold commas.
    return top if is_one_column and not is_header(best.names) else best


def _is_after_index(header: Header) -> bool:
    """pandas writes a table of one column with its index, which has no name."""
    return header.line == 1 and len(header.names) == 2 and not header.names[0]


def numbered_header(head: str, delimiter: str | None) -> Header | None:
    """For a table that has none. Its separator is the first that gives most rows one width."""
    options: list[tuple[bool, bool, int, int, str]] = []
    for mark in delimiter or "\t;|,":
        text = io.StringIO(re.sub(r"\A(sep=.|```\w*)\s*", "", head), newline=None)
        quote = None if mark == "\t" and not head.startswith('"') else '"'
        rows = islice(csv.reader(text, delimiter=mark, quotechar=quote), _LINES_ABOVE_HEADER)
        if widths := Counter(len(row) for row in rows if any(row)):
            ((width, count),) = widths.most_common(1)
            options.append((width > 1, count / widths.total() > 0.5, -len(options), width, mark))
    if not options:
        return None
    *_, width, mark = max(options)
    skipped = int(re.match(r"(sep=.|```\w*)\s*$", head, re.MULTILINE) is not None)
    return Header([str(number) for number in range(1, width + 1)], skipped, mark, True, False, head.startswith('"'))


def is_table(head: str, header: Header, is_header: IsHeader) -> bool:
    """For a file whose name does not say so. Prose can start with a known word and a comma, but is not regular."""
    if header.certain or len(header.names) < 2 or not is_header(header.names):
        return header.certain
    rows = list(islice(csv.reader(io.StringIO(head, newline=None), delimiter=header.delimiter), _LINES_ABOVE_HEADER))
    return {len(row) for row in rows[: max(2, len(rows) - 1)] if row} == {len(header.names)}


def _candidates(head: str, delimiters: str, is_header: IsHeader) -> Iterator[Header]:
    """Each of the first lines, cut at each delimiter."""
    for number, line in enumerate(islice(io.StringIO(head, newline=None), _LINES_ABOVE_HEADER), 1):
        if re.fullmatch(r"sep=.\s*|```\w*\s*", line):
            continue
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if any(names):
                inner_delimiters = line.rstrip().rstrip(delimiter).count(delimiter)
                padded = delimiter in line and line.count(delimiter + " ") == inner_delimiters
                certain = is_header(name for name in names if not is_header([name]))
                yield Header(names, number, delimiter, certain, padded, line.startswith('"'))
