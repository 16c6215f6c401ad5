"""Streams TMX translation memories: a parallel record for each unit."""

from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

from sft_core.errors import RecordError, SftError
from sft_core.stages.ingest.formats.markup import tag_of
from sft_core.stages.ingest.languages import language_name
from sft_core.stages.ingest.values import Item, Translation

_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_FORMATTING = ("bpt", "ept", "ph", "it", "ut")
"""These hold the markup of the document that was translated, and no text."""


def read_tmx(stream: IO[Any], name: str, src_lang: str | None, trg_lang: str | None) -> Iterator[Item]:
    number, file_language, body = 0, "", None
    try:
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start":
                file_language = element.get("srclang", "") if tag_of(element) == "header" else file_language
                body = element if tag_of(element) == "body" else body
            elif tag_of(element) == "tu":
                number += 1
                yield number, *_unit(element, element.get("srclang", file_language), src_lang, trg_lang)
                (element if body is None else body).clear()
    except (ElementTree.ParseError, ValueError) as error:
        raise SftError(f"{name} is not valid TMX: {error}. Fix it or export it again, in UTF-8.") from None


def _unit(unit: ElementTree.Element, source: str, src_lang: str | None, trg_lang: str | None) -> tuple[Any, int]:
    variants = [variant for variant in unit if tag_of(variant) == "tuv"]
    texts = {variant.get(_LANG, variant.get("lang", "")): _segment(variant) for variant in variants}
    try:
        src, trg = _direction(list(texts), source, src_lang, trg_lang)
    except RecordError as error:
        return error, 0
    notes = {tag_of(note): note.text for note in unit if tag_of(note) in ("note", "prop")}
    metadata = notes | dict(unit.attrib) | {code: text for code, text in texts.items() if code not in (src, trg)}
    fields = {"src": texts[src], "trg": texts[trg]} | ({"metadata": metadata} if metadata else {})
    return Translation(fields, (language_name(src) or src, language_name(trg) or trg)), len(texts[src] + texts[trg])


def _direction(codes: list[str], source: str, src_lang: str | None, trg_lang: str | None) -> tuple[str, str]:
    """The settings choose, by name or by code. Without them the file's `srclang` does, or else the order."""
    if len(codes) < 2:
        raise RecordError(
            "missing_field", f"the unit has only {', '.join(codes) or 'no text'}. It needs two languages."
        )
    trg = _chosen(codes, trg_lang)
    sources = [code for code in codes if code != trg]
    src = _chosen(sources, src_lang) or next((code for code in sources if code.lower() == source.lower()), sources[0])
    targets = [code for code in codes if code != src]
    if trg is None and len(targets) > 1:
        raise RecordError("invalid_field", f"the unit has {', '.join(codes)}. Choose the target with trg_lang.")
    return src, trg or targets[0]


def _chosen(codes: list[str], wanted: str | None) -> str | None:
    if wanted is None:
        return None
    exact = [code for code in codes if code.lower() == wanted.lower()]
    named = [code for code in codes if language_name(code) in (wanted.title(), language_name(wanted) or wanted)]
    if not (exact or named):
        detail = f"the unit has {', '.join(codes)} and no {wanted}. Set src_lang and trg_lang to two of those."
        raise RecordError("missing_field", detail)
    return (exact or named)[0]


def _segment(variant: ElementTree.Element) -> str:
    """On one line, since the sides of a parallel record must have as many."""
    text = "".join(_text(child) for child in variant if tag_of(child) == "seg")
    return " ".join(line.strip() for line in text.split("\n")).strip()


def _text(element: ElementTree.Element) -> str:
    inner = [
        ("" if tag_of(child) in _FORMATTING else "".join(child.itertext())) + (child.tail or "") for child in element
    ]
    return (element.text or "") + "".join(inner)
