"""Tells a file's format from its first bytes. The extension only breaks ties."""

import contextlib
import csv
import re
from typing import Literal

import orjson

from sft_core.config.recipe import Format
from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.records import LINE_END
from sft_core.errors import RecordError, SftError
from sft_core.stages.ingest.formats.headers import DELIMITERS, IsHeader, find_header, is_table
from sft_core.stages.ingest.formats.json_readers import FILLER
from sft_core.stages.ingest.formats.markup import MARKDOWN_RULE
from sft_core.stages.ingest.schemas.messages import is_chat
from sft_core.stages.ingest.schemas.rendered import read_chat
from sft_core.stages.ingest.values import EXACT, parse_line, structure_in

_UNSUPPORTED = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel or Word file. Save it as .xlsx with no password, CSV or text",
    rb"(?s:.{257})ustar[ \0]": "a tar archive. Unpack it",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a document or a picture. Extract its text",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}
_BY_EXTENSION: dict[str, Format] = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "json"}
_MARKUP: dict[str, Format] = {"yaml": "yaml", "yml": "yaml", "xml": "xml"}
_STRUCTURED = ("toml", "xlf", "xliff", "sgm", "po", "srt", "vtt", "conll", "conllu")
_SAMPLE_CHARACTERS = 4096
_NOT_TEXT = re.compile("[\x00-\x08\ue000-\uf8ff]")
"""Control and private-use characters, of which other bytes give many when they are read as UTF-8 or UTF-16."""


def binary_format(head: bytes) -> Literal["parquet", "arrow", "excel"] | None:
    if head.startswith(b"PK\x03\x04"):
        return "excel"
    if head.startswith(b"PAR1") and b"\0" in head:
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    return None


def check_is_supported(head: bytes, name: str) -> None:
    for magic, problem in _UNSUPPORTED.items():
        if re.match(magic, head):
            raise SftError(f"{name} is {problem}.")


def check_is_text(head: str, name: str) -> None:
    """Or any binary file would be trained as one long text."""
    sample = head[:_SAMPLE_CHARACTERS]
    if len(_NOT_TEXT.findall(sample)) > 8 + len(sample) / 64:
        raise SftError(f"{name} is not text, Parquet or Arrow. Check the path, or name its encoding with --encoding.")


def text_format(head: str, name: str, is_header: IsHeader) -> Format:
    extension = _extension(name)
    if re.match(r"\s*(<[?!][^>]*>\s*)*<tmx\b", head) or (extension == "tmx" and head.lstrip().startswith("<")):
        return "tmx"
    return (
        _json_format(head, extension)
        or _markup_format(head, extension)
        or ("exchanges" if extension not in ("csv", "tsv") and read_chat(LINE_END.sub("\n", head)) else None)
        or _table_format(head, extension, is_header)
        or _BY_EXTENSION.get(extension, "text")
    )


def check_is_prose(head: str, name: str) -> None:
    """Stop where a file that fits no other format has a structure, which would be trained as one plain text."""
    lines = _first_lines(head)
    if re.match(r"\s*<(\?xml|!doctype html|html)", head, re.IGNORECASE):
        problem = "is XML or HTML. Extract its text, or convert it to JSON Lines."
    elif _extension(name) in _STRUCTURED:
        problem = "has a structure, by its name. Convert it to JSON Lines."
    elif len(lines) > 1 and all(isinstance(structure_in(line), dict | list) for line in lines[:2]):
        problem = "has lines that look like records, and are no JSON objects. Write them as JSON Lines."
    else:
        return
    raise AmbiguousError(f"{name} {problem}", [Advice("To train it as it is", {"format": "text"}, is_guess=False)])


def _first_lines(head: str) -> list[str]:
    """Without one that the end of the head may have cut."""
    lines = [line for line in re.split(r"\r\n|\r|\n", head, maxsplit=50)[:50] if line.strip()]
    return lines[:-1] if len(head) > _SAMPLE_CHARACTERS and len(lines) > 2 else lines


def _markup_format(head: str, extension: str) -> Format | None:
    if extension in _MARKUP or (head.lstrip().startswith("<?xml") and extension not in (*_STRUCTURED, "html", "xhtml")):
        return _MARKUP.get(extension, "xml")
    lines = [line for line in _first_lines(head) if not line.startswith(("#", "```"))]
    rule = next((place for place, line in enumerate(lines[:5]) if "|" in line and MARKDOWN_RULE.fullmatch(line)), 0)
    return "markdown" if rule and all("|" in line for line in lines[rule - 1 :]) else None


def _regular_table(lines: list[str]) -> Format | None:
    """Of unknown columns. Prose has commas too, but not as many on each line, and with a space after them."""
    for delimiter in DELIMITERS:
        quote = None if delimiter == "\t" else '"'
        rows = list(csv.reader(map(str.strip, lines), delimiter=delimiter, quotechar=quote))
        widths = [len(row) for row in rows]
        if len(rows) < 2 or widths[0] < 2 or widths.count(widths[0]) <= 0.8 * len(widths):
            continue
        if delimiter == "\t":
            return "tsv"
        if delimiter == "|" or all(cell and not cell.startswith(" ") and not cell[0].isdigit() for cell in rows[0][1:]):
            return "csv"
    return None


def _extension(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name.lower()).rpartition(".")[2]


def _json_format(head: str, extension: str) -> Format | None:
    filler = FILLER.match(head)
    body = head[filler.end() :] if filler else head
    lines = list(filter(str.strip, body.replace("\r\n", "\n").replace("\r", "\n").split("\n", 50)[:50]))
    if re.match(r'(\[\s*){1,2}\{\s*["}]|\[\s*\]\s*$', body):
        return "jsonl" if is_chat(structure_in(lines[0])) and len(lines) > 1 else "json"
    if re.match(r'\{\s*["}]', body):
        if len(lines) == 1 and (extension == "json" or _has_several_objects(body)):
            return "json"  # So that its records are numbered, if it wraps any or has several.
        if extension == "json" and lines[0].rstrip().endswith(("{", "[")):
            return "json"  # A wrapper, perhaps with a record on each line.
        return "jsonl" if any(map(_is_object, lines)) or not _is_spread_out(body, lines) else "json"
    return "jsonl" if sum(map(_is_object, lines)) > len(lines) / 2 else None


def _is_spread_out(body: str, lines: list[str]) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        if "\n" in body[: EXACT.raw_decode(body)[1]]:  # As where its texts hold raw line breaks.
            return True
    return lines[0].strip() == "{" or (len(lines) > 1 and lines[-1].startswith((" ", "\t", "}", "]")))


def _table_format(head: str, extension: str, is_header: IsHeader) -> Format | None:
    header = find_header(head, None, is_header)
    if extension not in ("csv", "tsv") and not (header and is_table(head, header, is_header)):
        return _regular_table(_first_lines(head))
    has_tabs = header.delimiter == "\t" if header and len(header.names) > 1 else extension == "tsv"
    return "tsv" if has_tabs else "csv"


def _has_several_objects(line: str) -> bool:
    values = parse_line(line)
    return not isinstance(values, RecordError) and len(values) > 1


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(orjson.loads(line.rstrip(", ")), dict)
    except orjson.JSONDecodeError:
        return False
