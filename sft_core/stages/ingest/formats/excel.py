"""Reads a sheet of an Excel workbook as its CSV would be read."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import IO, Any

from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.ledger import Ledger
from sft_core.errors import SftError, first_line
from sft_core.stages.ingest.formats.headers import IsHeader, find_header
from sft_core.stages.ingest.formats.tables import check_names, named_cells
from sft_core.stages.ingest.values import Item

MAX_UNPACKED_BYTES = 128 << 20
MAX_CELLS, MAX_CHARACTERS = 20_000_000, 256 << 20
"""A small workbook can hold far-off cells, or one long text many times."""
MAX_ROWS = 1_048_576
"""Excel's own limit."""
_TOP_ROWS, _LONGEST_NAME = 30, 200
_PLAIN_NUMBER = re.compile(r"(#,##)?(0{1,20})(?:\.(0{1,20}))?(%?)")
Row = tuple[int, list[str]]


def read_workbook(
    file: IO[bytes], name: str, sheet: str | None, has_header: bool, is_header: IsHeader, ledger: Ledger
) -> Iterator[Item]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which hold no data.
            rows = _rows(file, name, sheet)
    except (SftError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on what zipfile, zlib, expat or its own parsers raise.
        problem = f"{name} is a zip archive or an Excel workbook, and is damaged or cut short: {first_line(error)}."
        raise SftError(f"{problem} Save it again, or as CSV.") from None
    if not rows:
        return
    names = [str(number) for number in range(1, max(len(cells) for _, cells in rows) + 1)]
    if has_header:
        place = _place_of_header(rows, is_header)
        line, names = rows[place][0], [cell.strip() for cell in rows[place][1]]
        check_names(names, f"{name}:{line}")
        if place:
            ledger.warn(f"skipped {place} line(s) above the header of {name}.")
        rows = [row for row in rows[place + 1 :] if row[1] != rows[place][1]]
    for number, cells in rows:
        width = max(len(names), len(cells))
        padded_names, padded = (items + [""] * (width - len(items)) for items in (names, cells))
        yield number, named_cells(padded_names, padded), sum(map(len, cells))


def _rows(file: IO[bytes], name: str, sheet: str | None) -> list[Row]:
    """Those that are not empty."""
    import openpyxl

    members = zipfile.ZipFile(file).infolist()
    if not any(member.filename.startswith("xl/workbook.xml") for member in members):
        raise SftError(f"{name} is a zip archive, and no .xlsx workbook. Unpack it, or save it as .xlsx or CSV.")
    if sum(m.file_size for m in members if not m.filename.startswith("xl/media/")) > MAX_UNPACKED_BYTES:
        raise _too_large(name, f"unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB")
    chosen = _choose(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False), name, sheet)
    rows, cells, characters = [], 0, 0
    for number, row in enumerate(chosen.iter_rows() if chosen else (), 1):
        if number > MAX_ROWS:
            raise _too_large(name, f"has over {MAX_ROWS:,} rows")
        cells += len(row) or 1
        if cells > MAX_CELLS:
            raise _too_large(name, f"has over {MAX_CELLS:,} cells")
        texts = ["" if cell.value is None else _text(cell) for cell in row]
        if (characters := characters + sum(map(len, texts))) > MAX_CHARACTERS:
            raise _too_large(name, f"has over {MAX_CHARACTERS >> 20} MiB of text")
        if filled := [place for place, text in enumerate(texts, 1) if text.strip()]:
            rows.append((number, texts[: filled[-1]]))
    return rows


def _choose(workbook: Any, name: str, wanted: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # Some programs state them wrongly.
    if wanted is not None:
        if wanted not in sheets:
            raise SftError(f'{name} has no sheet "{wanted}". Set config to one of: {", ".join(sheets)}.')
        return sheets[wanted]
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    filled = [title for title in visible if _has_values(sheets[title])] or visible[:1]
    if len(filled) > 1:
        filled.sort(key=lambda title: re.search("(?i)read ?me|notes|info|instructions|test|val", title) is not None)
        ways = [Advice(f"To read {title}", {"config": title}) for title in filled]
        raise AmbiguousError(f"{name} has several sheets.", ways)
    return sheets[filled[0]] if filled else None


def _has_values(sheet: Any) -> bool:
    return any(any(value is not None for value in row) for row in sheet.iter_rows(max_row=1000, values_only=True))


def _place_of_header(rows: list[Row], is_header: IsHeader) -> int:
    head = io.StringIO()
    csv.writer(head).writerows([" ".join(cell[:_LONGEST_NAME].split()) for cell in row[1]] for row in rows[:_TOP_ROWS])
    header = find_header(head.getvalue(), ",", is_header)
    return header.line - 1 if header else 0


def _text(cell: Any) -> str:
    """As Excel shows it, but for dates, which are in ISO form, and errors such as #N/A, which are empty."""
    value = cell.value
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return "" if cell.data_type == "e" else unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not (form := _PLAIN_NUMBER.fullmatch(cell.number_format or "")):
        return f"{number:f}" if abs(number.adjusted()) < 21 else f"{number:E}"
    thousands, digits, decimals, percent = form.groups("")
    with localcontext(rounding=ROUND_HALF_UP):
        width = len(digits) + len(decimals) + bool(decimals)
        return f"{number * (100 if percent else 1):0{width}{',' if thousands else ''}.{len(decimals)}f}{percent}"


def _too_large(name: str, size: str) -> SftError:
    return SftError(f"{name} {size}, which is the limit for a workbook. Save it as CSV, which has none.")
