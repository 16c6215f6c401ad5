"""Streams JSON Lines, and JSON arrays of any size.

ijson would stream an array too. But it respells numbers (1e3 as 1E+3), refuses NaN and comments, and cannot go on
after a broken item.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any, AnyStr

from sft_core.data.ledger import Ledger
from sft_core.errors import RecordError, SftError
from sft_core.stages.ingest.schemas.messages import ROLES, is_message
from sft_core.stages.ingest.values import EXACT, MAX_RECORD_BYTES, Item, plain_name, too_deep, too_large

FILLER = re.compile(r"(?:\s+|(?://|```)[^\n]*\n)*+")
"""What can stand between records: space, a comment, or the code fence of a pasted snippet."""
_BETWEEN = re.compile(r"(?:[\s,]+|(?://|```)[^\n]*(?:\n|\Z))*+")
_BRACKET_OR_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+(?P<closed>")?|[][{}]')
_READ_CHARACTERS = 1 << 20
_OPENERS = ("system", "developer", "user")


class _TooLargeError(SftError):
    """A value does not end within the limit on a record."""


def skip_line(stream: IO[AnyStr]) -> int:
    """Move to the next line without holding this one. Returns how far that was."""
    skipped = 0
    while piece := stream.readline(_READ_CHARACTERS):
        skipped += len(piece)
        if piece[-1] in (10, "\n"):
            break
    return skipped


def read_lines(stream: IO[AnyStr], size: float) -> Generator[Item, None, int]:
    """The lines that start in the next `size` bytes, unparsed. Returns their number, blank ones included."""
    number = 0
    while size > 0 and (line := stream.readline(MAX_RECORD_BYTES + 1)):
        number += 1
        size -= len(line)
        if len(line) > MAX_RECORD_BYTES:
            size -= 0 if line[-1] in (10, "\n") else skip_line(stream)
            yield number, too_large(), 0
        elif line[0] in (123, "{", 91, "[") or not _is_filler(line):
            yield number, line, len(line)
    return number


def _is_filler(line: bytes | str) -> bool:
    text = line if isinstance(line, str) else line.decode(errors="replace")
    return FILLER.fullmatch(text.lstrip("\ufeff") + "\n") is not None


def read_values(stream: IO[str], name: str, is_record: Callable[[Any], bool], ledger: Ledger) -> Iterator[Item]:
    """The items of a JSON array, or objects that follow each other, however they are indented."""
    cursor = _Cursor(stream, name)
    while character := cursor.peek():
        if character == "[" and not cursor.opens_chat(is_record):
            yield from cursor.items()
            continue
        try:
            item = cursor.item()
        except _TooLargeError:
            if character != "{":
                raise
            yield from _wrapped_items(cursor, name, ledger)
        else:
            yield item


def _wrapped_items(cursor: "_Cursor", name: str, ledger: Ledger) -> Iterator[Item]:
    """An object too large to hold is given as many, each with one item of its list and the fields before that."""
    fields: dict[str, Any] = {}
    streamed = None
    cursor.position += 1
    while cursor.peek() != "}":
        key = cursor.key()
        if not cursor.opens_list_of_objects():
            fields[key] = cursor.value()[0]
            if streamed:
                ledger.warn(f'"{key}" is not used: it follows the records of {name}, which is too large to look ahead.')
        elif streamed:
            raise cursor.error(f'is too large to hold both "{streamed}" and "{key}"')
        else:
            streamed = key
            for number, item, size in cursor.items():
                yield number, item if isinstance(item, RecordError) else fields | {key: [item]}, size
    cursor.position += 1
    if streamed is None:
        raise cursor.error(f"is larger than {MAX_RECORD_BYTES >> 20} MiB")


class _Cursor:
    """A place in a stream of JSON, with as much of the text after it as one value needs."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._lines_before, self._at_end, self._number = "", 0, False, 0
        self.position = 0

    def peek(self) -> str:
        """The next character that is no filler. Empty at the end."""
        while True:
            gap = _BETWEEN.match(self._text, self.position)
            start = gap.end() if gap else self.position
            if start < len(self._text) - 2 or not self._read_more():  # The last two may open a comment or a fence.
                self.position = start
                return self._text[start : start + 1]

    def items(self) -> Iterator[Item]:
        self.position += 1
        while self.peek() != "]":
            yield self.item()
        self.position += 1

    def item(self) -> Item:
        value, size = self.value()
        self._number += 1
        return self._number, self._text[self.position - size : self.position] if isinstance(value, str) else value, size

    def key(self) -> str:
        key = self.value()[0]
        if not isinstance(key, str) or self.peek() != ":":
            raise self.error("is not valid JSON")
        self.position += 1
        return key

    def value(self) -> tuple[object, int]:
        """With its size."""
        self.peek()
        value, end = self._look_ahead()
        if end is None and self._at_end:
            raise self.error("is cut short or has unbalanced quotes or brackets")
        if end is None:
            problem = f"is larger than {MAX_RECORD_BYTES >> 20} MiB or has unbalanced quotes or brackets"
            raise _TooLargeError(*self.error(problem).args)
        size, self.position = end - self.position, end
        return value, size

    def opens_list_of_objects(self) -> bool:
        return self.peek() == "[" and isinstance(self._first_item(), dict | list)

    def opens_chat(self, is_record: Callable[[Any], bool]) -> bool:
        """A list of messages is one record, and no array of records."""
        first = self._first_item()
        is_opening = is_message(first) and ROLES.get(plain_name(first.get("role", first.get("from")))) in _OPENERS
        if not is_opening or is_record(first):
            return False
        return not any(plain_name(key).endswith(("conversation_id", "tree_id", "parent_id")) for key in first)

    def error(self, problem: str) -> SftError:
        line = self._lines_before + self._text.count("\n", 0, self.position) + 1
        where = f"{self._name}:{line}: record {self._number + 1}"
        return SftError(f"{where} {problem}, and the rest cannot be read. Fix the file.")

    def _first_item(self) -> Any:
        return self._look_ahead(inside=True)[0]

    def _look_ahead(self, inside: bool = False) -> tuple[object, int | None]:
        """The value here, or its first item, and where that ends: None if it does not, within the limit."""
        while True:
            gap = _BETWEEN.match(self._text, self.position + 1) if inside else None
            start = gap.end() if gap else self.position
            value, end = _decode(self._text, start) if start < len(self._text) else (None, None)
            if inside and self._text[start : start + 1] == "]":
                return None, start
            is_complete = end is not None and (end < len(self._text) or self._at_end)
            if is_complete or self._at_end or len(self._text) - self.position > MAX_RECORD_BYTES:
                return value, end
            self._read_more()

    def _read_more(self) -> bool:
        if self._at_end:
            return False
        held = len(self._text) - self.position
        more = self._stream.read(max(_READ_CHARACTERS, min(held, MAX_RECORD_BYTES // 4)))
        if more:
            self._lines_before += self._text.count("\n", 0, self.position)
            self._text, self.position = self._text[self.position :] + more, 0
        self._at_end = not more
        return bool(more)


def _decode(text: str, start: int) -> tuple[object, int | None]:
    """A value or a RecordError, and where it ends, if it does."""
    try:
        return EXACT.raw_decode(text, start)
    except RecursionError:
        return too_deep(), _end_of_value(text, start)
    except ValueError as error:
        problem = error.msg if isinstance(error, json.JSONDecodeError) else error
        return RecordError("invalid_json", f"not valid JSON ({problem})."), _end_of_value(text, start)


def _end_of_value(text: str, start: int) -> int | None:
    """Where the brackets of a broken value close, if they do and its quotes pair up."""
    if text[start] not in "[{":
        return None
    depth = 0
    for match in _BRACKET_OR_STRING.finditer(text, start):
        if match[0][0] == '"' and not match["closed"]:
            return None
        depth += (match[0] in "[{") - (match[0] in "]}")
        if depth == 0:
            return match.end()
    return None
