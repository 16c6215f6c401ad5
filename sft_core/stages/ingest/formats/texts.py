"""Streams plain text: whole, by paragraph or by line, or as two files of aligned lines."""

import re
from collections.abc import Iterator
from itertools import groupby, islice, zip_longest
from typing import IO

from sft_core.errors import SftError
from sft_core.stages.ingest.schemas.rendered import read_chat
from sft_core.stages.ingest.values import MAX_RECORD_BYTES, Item

DOCUMENT_LINES = 1000
_OPENING = re.compile(r"(?:<[^<>\s]{1,30}>|\[INST\]){1,2}+(?:system|user)?|[^:：\n]{1,20}[:：]|\S.{0,19}")
_CONTINUES_A_CHAT = re.compile(r"(?i)user|human")


def read_text(stream: IO[str], name: str) -> Iterator[Item]:
    text = stream.read(MAX_RECORD_BYTES + 1)
    if len(text) > MAX_RECORD_BYTES:
        raise _too_large(name, "Read it with --format paragraphs or --format lines.")
    if text := text.rstrip():
        yield 1, {"text": text}, len(text)


def read_each_line(stream: IO[str], name: str) -> Iterator[Item]:
    return (
        (number, {"text": line}, len(line))
        for number, line in enumerate(limited_lines(stream, name), 1)
        if line.strip()
    )


def read_paragraphs(stream: IO[str], name: str) -> Iterator[Item]:
    for blank, run in groupby(enumerate(limited_lines(stream, name), 1), key=lambda pair: not pair[1].strip()):
        lines, size = [], 0
        for number, line in () if blank else run:
            lines.append((number, line))
            size += len(line) + 1
            if size > MAX_RECORD_BYTES:
                raise _too_large(f"{name}:{lines[0][0]}", "Read the file with --format lines.")
        if lines:
            yield lines[0][0], {"text": "\n".join(line for _, line in lines)}, size


def read_exchanges(stream: IO[str], name: str) -> Iterator[Item]:
    """Rendered chats, one after another. The next opens as the first does, once a chat has its answer."""
    lines, start, size = list[str](), 0, 0
    opening, needs_gap, last_opening = None, False, 0
    for number, line in enumerate(limited_lines(stream, name), 1):
        if opening is None and (found := _OPENING.match(line)):
            opening, needs_gap = found[0], _CONTINUES_A_CHAT.search(found[0]) is not None
        is_apart = not needs_gap or len(lines) == 1 or (lines and not lines[-1].strip())
        if opening and line.startswith(opening):
            if is_apart and read_chat("\n".join(lines[last_opening:])):
                yield start, {"text": "\n".join(lines).rstrip()}, size
                lines, size = [], 0
            last_opening = len(lines)
        if lines or line.strip():
            start, size = start if lines else number, size + len(line) + 1
            lines.append(line)
        if size > MAX_RECORD_BYTES:
            raise _too_large(f"{name}:{start}", "Put a blank line between its chats.")
    if lines:
        yield start, {"text": "\n".join(lines).rstrip()}, size


def read_aligned(src: IO[str], trg: IO[str], names: tuple[str, str]) -> Iterator[Item]:
    """A document ends at a line that is blank in both files, or after DOCUMENT_LINES lines."""

    def pairs() -> Iterator[tuple[int, str, str]]:
        for number, pair in enumerate(zip_longest(limited_lines(src, names[0]), limited_lines(trg, names[1])), 1):
            if None in pair and (pair[0] or pair[1] or "").strip():
                short, long = names if pair[0] is None else reversed(names)
                remedy = "Give both files equal line counts, or set realign: true"
                raise SftError(f"{long}:{number}: {short} has no such line. {remedy}.")
            yield number, pair[0] or "", pair[1] or ""

    for blank, run in groupby(pairs(), key=lambda pair: not (pair[1].strip() or pair[2].strip())):
        while not blank and (lines := list(islice(run, DOCUMENT_LINES))):
            numbers, left, right = zip(*lines, strict=True)
            document = {"src": "\n".join(left), "trg": "\n".join(right)}
            # Grouped by its first line, so that the last document keeps its side when the files grow.
            yield numbers[0], document | {"group": left[0]}, sum(map(len, document.values()))


def read_unaligned(src: IO[str], trg: IO[str], names: tuple[str, str]) -> Iterator[Item]:
    """As one document, since only their alignment can show where to cut them."""
    sides = [stream.read(MAX_RECORD_BYTES + 1) for stream in (src, trg)]
    for name, text in zip(names, sides, strict=True):
        if len(text) > MAX_RECORD_BYTES:
            raise _too_large(name, "To realign it, cut both files into parts, and make a source of each.")
    if any(map(str.strip, sides)):
        yield 1, {"src": sides[0], "trg": sides[1], "group": names[0]}, sum(map(len, sides))


def limited_lines(stream: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise _too_large(f"{name}:{number}", "Break the line up.")
        yield line.removesuffix("\n")


def _too_large(where: str, remedy: str) -> SftError:
    return SftError(f"{where}: one text may have at most {MAX_RECORD_BYTES >> 20} MiB. {remedy}")
