"""Tells a file's compression, text encoding and format from its first bytes. The extension only breaks ties."""

import codecs
import re
from collections.abc import Callable, Iterable

import orjson

from sft_core.errors import SftError
from sft_core.ingest.json_readers import FILLER
from sft_core.ingest.tables import find_header, is_table
from sft_core.recipe import Format

HEAD_BYTES = 1 << 16
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    rb"BZh\d1AY": "compressed with bzip2. Unpack it, or use gzip or zstd",
    rb"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip or zstd",
    rb"(?s:.{257})ustar[ \0]": "a tar archive. Unpack it",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a document or a picture. Extract its text",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}


def compression_of(head: bytes) -> str | None:
    return "gzip" if head.startswith(b"\x1f\x8b") else "zstd" if head.startswith(b"\x28\xb5\x2f\xfd") else None


def binary_format(head: bytes, name: str) -> Format | None:
    if head.startswith(b"PAR1") and b"\0" in head:
        return "parquet"
    if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    for magic, problem in _UNSUPPORTED.items():
        if re.match(magic, head):
            raise SftError(f"{name} is {problem}.")
    return None


def encoding_of(head: bytes, name: str) -> str:
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 32 and min(even, odd) < max(even, odd) / 4 and even + odd > 3:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > max(8, len(head) / 500) and len(re.findall(rb"[\x01-\x08]", head)) > len(head) / 200:
        raise SftError(f"{name} is not text, Parquet or Arrow. Check the path, or name its encoding with --encoding.")
    return "utf-8"


def text_format(head: str, name: str, is_header: Callable[[Iterable[str]], bool]) -> Format:
    extension = re.sub(r"\.(gz|zstd?)$", "", name.lower()).rpartition(".")[2]
    filler = FILLER.match(head)
    body = head[filler.end() :] if filler else head
    if (first := re.match(r"[^\r\n]+", body)) and _is_object(first[0]):
        return "jsonl"
    lines = [line for line in re.split(r"\r\n|\r|\n", body)[:50] if line.strip()]
    objects = sum(map(_is_object, lines))
    if re.match(r"\[\s*(\{\s*[\"}]|\]\s*$)", body):
        return "json"
    if re.match(r'\{\s*["}]', body):
        spread_out = not objects and len(lines) > 1 and lines[-1].startswith((" ", "\t", "}", "]"))
        return "json" if spread_out or (not objects and lines[0].strip() == "{") else "jsonl"
    if objects > len(lines) / 2:
        return "jsonl"
    header = find_header(head, None, is_header)
    if extension in ("csv", "tsv") or (header and is_table(head, header, is_header)):
        return (
            "tsv" if (header.delimiter == "\t" if header and len(header.names) > 1 else extension == "tsv") else "csv"
        )
    return "jsonl" if extension in ("jsonl", "ndjson") else "json" if extension == "json" else "text"


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(orjson.loads(line.rstrip(", ")), dict)
    except orjson.JSONDecodeError:
        return False
