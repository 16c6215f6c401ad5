"""Tells a file's format from its first bytes. The extension only breaks ties."""

import re

import orjson

from sft_core.config.recipe import Format
from sft_core.errors import RecordError, SftError
from sft_core.stages.ingest.formats.headers import IsHeader, find_header, is_table
from sft_core.stages.ingest.formats.json_readers import FILLER
from sft_core.stages.ingest.schemas.messages import is_chat
from sft_core.stages.ingest.values import parse_line, structure_in

_UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    rb"(?s:.{257})ustar[ \0]": "a tar archive. Unpack it",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a document or a picture. Extract its text",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}
_BY_EXTENSION: dict[str, Format] = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "json"}
_STRUCTURED = ("yaml", "yml", "toml", "xml", "xlf", "xliff", "sgm", "po", "srt", "vtt", "conll", "conllu")
_SAMPLE_CHARACTERS = 4096
_NOT_TEXT = re.compile("[\x00-\x08\ue000-\uf8ff]")
"""Control and private-use characters, of which other bytes give many when they are read as UTF-8 or UTF-16."""


def binary_format(head: bytes) -> Format | None:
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
        or _table_format(head, extension, is_header)
        or _BY_EXTENSION.get(extension, "text")
    )


def doubt_about_text(head: str, name: str) -> str | None:
    """Why a file that fits no other format may still be no plain text."""
    lines = [line for line in re.split(r"\r\n|\r|\n", head, maxsplit=50)[:50] if line.strip()]
    tabs = [line.strip().count("\t") for line in lines[: max(2, len(lines) - 1)]]
    if tabs and tabs[0] and tabs.count(tabs[0]) > 0.8 * len(tabs):
        return (
            "it looks like a table. Set format: tsv if it has a header. If it has none, set header: false and "
            'columns: {src: "1", trg: "2"}, or {prompt: "1", completion: "2"}.'
        )
    if re.match(r"\s*<(\?xml|!doctype html|html)", head, re.IGNORECASE):
        return "it is XML or HTML, whose markup is trained too. Extract its text."
    if _extension(name) in _STRUCTURED:
        return "its name says that it has a structure, whose markup is trained too. Convert it to JSON Lines."
    if lines and all(isinstance(structure_in(line), dict | list) for line in lines[:2]):
        return "its lines look like records. Write them as JSON, or set format: jsonl."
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
        return "jsonl" if any(map(_is_object, lines)) or not _is_spread_out(lines) else "json"
    return "jsonl" if sum(map(_is_object, lines)) > len(lines) / 2 else None


def _is_spread_out(lines: list[str]) -> bool:
    return lines[0].strip() == "{" or (len(lines) > 1 and lines[-1].startswith((" ", "\t", "}", "]")))


def _table_format(head: str, extension: str, is_header: IsHeader) -> Format | None:
    header = find_header(head, None, is_header)
    if extension not in ("csv", "tsv") and not (header and is_table(head, header, is_header)):
        return None
    has_tabs = header.delimiter == "\t" if header and len(header.names) > 1 else extension == "tsv"
    return "tsv" if has_tabs else "csv"


def _has_several_objects(line: str) -> bool:
    try:
        return len(parse_line(line)) > 1
    except RecordError:
        return False


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(orjson.loads(line.rstrip(", ")), dict)
    except orjson.JSONDecodeError:
        return False
