"""Finds the images of a record, and their places in its chat. A video or a sound rejects the record.

An image is given in a part of a message, or in a column. Those of a column go where the chat has marks for them: parts
of the type `image` with nothing in them, or else <image> in the text.
"""

import base64
import re
from collections.abc import Iterable
from typing import Any

from sft_core.config.fields import ALIASES
from sft_core.data.evidence import Evidence
from sft_core.data.images import IMAGE_FILES, INVALID_IMAGE, MARK, WITH_PATHS, Reference
from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.unused import may_be_called, words_of
from sft_core.stages.ingest.values import ImageBytes, Unread, plain_name, structure_in

TYPED_MARK = "<image>"
_MARKED, _UNMARKED = "chats that mark their images", "chats that do not mark their images"
_NAMES_IMAGE, _NAMES_OTHER = "names an image in ", "names no image in "
_OTHER_FILES = (".mp4", ".avi", ".wav", ".mp3", ".flac")
_PLACEHOLDER = re.compile("<(?:image|video|audio)>")
_ON_OWN_LINES = re.compile(f"\\A(?:{TYPED_MARK}\n?)+|(?:\n?{TYPED_MARK})+\\Z")
"""LLaVA's data has a line break between the mark and the question, which a served chat lacks."""
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_LONGEST_PATH = 4095
_IN_NO_PATH = re.compile("[\0-\x08\n\x0e-\x1f\ud800-\udfff]")
_NUMBERED = re.compile(r"(?:image|img)[ _-]?(\d+)")
_BYTES_KEYS, _PATH_KEYS = (
    ("bytes", "data", "base64"),
    ("path", "url", "image_url", "image", "source", "fileuri", "file_uri"),
)


def may_hold_media(key: str) -> bool:
    return may_be_called(key, "images", "media") or not {"file", "filename", "path"}.isdisjoint(words_of(key))


def holds_media(key: str, value: dict[str, Any]) -> bool:
    """A field of a known name does. Any other must hold such a file, and be called so or have a placeholder."""
    item = value[key].example if isinstance(value[key], Unread) else value[key]
    if plain_name(key) in (*ALIASES["images"], *ALIASES["media"]):
        return is_filled(item) and not isinstance(item, bool)
    is_file = names_image_file(item) or _name_of(item).endswith(_OTHER_FILES) or isinstance(_first(item), ImageBytes)
    return is_file and (may_be_called(key, "images", "media") or has_placeholder(value))


def is_filled(cell: Any) -> bool:
    return isinstance(cell, ImageBytes) or (bool(cell) and cell != "[]")


def is_imagefolder_column(key: str) -> bool:
    """`datasets` names each picture in `file_name` of a metadata file. A model that sees is shown it."""
    return key.removesuffix("s").endswith("file_name")


def names_image_file(item: Any) -> bool:
    name = _name_of(item)
    return name.endswith(IMAGE_FILES) or name.startswith("data:image/")


def is_video_or_sound(key: str, value: dict[str, Any]) -> bool:
    return plain_name(key) in ALIASES["media"] or _name_of(value[key]).endswith(_OTHER_FILES)


def note_column(key: str, holds_image: bool, evidence: Evidence) -> None:
    evidence.counts[(_NAMES_IMAGE if holds_image else _NAMES_OTHER) + key] += 1


def columns_of_images(evidence: Evidence) -> list[str]:
    """Those in which most values name an image. Their other values then do too, whatever they are called."""
    counts = evidence.counts
    mixed = [name.removeprefix(_NAMES_OTHER) for name in sorted(counts) if name.startswith(_NAMES_OTHER)]
    return [key for key in mixed if counts[_NAMES_IMAGE + key] >= counts[_NAMES_OTHER + key]]


def has_placeholder(value: dict[str, Any]) -> bool:
    return _PLACEHOLDER.search(str(value)) is not None


def _first(item: Any) -> Any:
    first = item[0] if isinstance(item, list) and item else item
    return first.get("bytes") or first.get("path") if isinstance(first, dict) else first


def _name_of(item: Any) -> str:
    """The first file that a cell names, in lower case, and without the query of a URL."""
    first = _first(item)
    name = first[:_LONGEST_PATH].strip().lower() if isinstance(first, str) else ""
    return name.partition("?")[0] if "://" in name else name


def image_keys(keys: list[str]) -> list[str]:
    """Of those that hold images: the best known, since a URL beside it names the same image. And any numbered ones."""
    known = [key for name in ALIASES["images"] for key in keys if plain_name(key) == name]
    numbered = sorted((int(found[1]), key) for key in keys if (found := _NUMBERED.fullmatch(plain_name(key))))
    return known[:1] + [key for _, key in numbered] or keys


def references_in(cells: Iterable[Any]) -> list[Reference]:
    """A cell has one image or a list of them."""
    found: list[Reference | None] = []
    for cell in filter(is_filled, map(structure_in, cells)):
        found += map(reference_of, cell if isinstance(cell, list) else [cell])
    if None in found:
        raise RecordError(INVALID_IMAGE, "one of its images is null. Give a path, a data URL or the bytes.")
    return [reference for reference in found if reference is not None]


def reference_of(value: Any) -> Reference | None:
    """From a path, a data URL, bytes, or any provider's object around those. None if it holds nothing."""
    if isinstance(value, dict):
        named = {plain_name(key): item for key, item in value.items() if item is not None}
        if key := next((key for key in _BYTES_KEYS if isinstance(named.get(key), str)), None):
            return _bytes_of(named[key])
        return next((reference_of(named[key]) for key in _PATH_KEYS if key in named), None)
    if value is None:
        return None
    if not isinstance(value, str):
        raise RecordError(INVALID_IMAGE, f"an image is given as {type(value).__name__}. Give its path, or its bytes.")
    if prefix := _DATA_URL.match(value):
        return _bytes_of(value[prefix.end() :])
    is_path = type(value) is str and len(value) <= _LONGEST_PATH and not _IN_NO_PATH.search(value.strip())
    return value if is_path else _bytes_of(value)


def _bytes_of(text: str) -> bytes:
    """JSON has them in base64, and a table's come as text where they are no image. Decoding them will tell."""
    if isinstance(text, ImageBytes):
        return text.data
    try:
        return base64.b64decode(text)
    except ValueError:
        return text.encode(errors="replace")


def place_images(record: Record, given: list[Reference], come_first: bool, evidence: Evidence) -> None:
    """Gives the record a reference for each mark. With `come_first`, images need no mark to open the first question."""
    turns = [message for message in record.messages if message.role != "assistant"]
    if given and not any(None in message.references for message in turns):
        for message in turns:
            _mark_typed(message)
    marks = sum(message.references.count(None) for message in turns)
    questions = [message for message in turns if message.role == "user"]
    if given and not marks and (in_parts := [own for message in turns for own in message.references]):
        if in_parts != given:
            raise RecordError(
                INVALID_IMAGE,
                f"it has images in its messages, and others with no mark in a column. Write {TYPED_MARK} where each of "
                "those goes, or if they are the same pictures, list the column in ignore.",
            )
        given = []
    if given and not marks and questions and 1 in (len(given), len(questions)):
        evidence.counts[_UNMARKED] += 1
        if come_first:
            questions[0].content = MARK * len(given) + questions[0].content
            questions[0].references, marks = [*[None] * len(given), *questions[0].references], len(given)
    elif given:
        evidence.counts[_MARKED] += bool(marks)
    if marks != len(given):
        remedy = (
            f"Write {TYPED_MARK} where each goes." if given else "If a column has them, set columns: {images: NAME}."
        )
        raise RecordError(INVALID_IMAGE, f"it has {len(given)} image(s), and marks for {marks}. {remedy}")
    remaining = iter(given)
    record.references = [next(remaining) if own is None else own for message in turns for own in message.references]
    asked = record.history if record.is_preference else turns
    if not len(record.references) == _marks_in(asked) == _marks_in(record.all_messages):
        raise RecordError(
            INVALID_IMAGE, "it has an image in an answer, which a model cannot write. Move it to a prompt."
        )
    evidence.counts[WITH_PATHS] += any(isinstance(reference, str) for reference in record.references)


def never_marks_images(evidence: Evidence) -> bool:
    """As in TRL's chats of plain strings. Where other chats have marks, one without has lost its own."""
    return evidence.counts[_UNMARKED] > 1 and not evidence.counts[_MARKED]


def _mark_typed(message: Message) -> None:
    if TYPED_MARK in message.content:
        own = iter(message.references)
        text = _ON_OWN_LINES.sub(lambda marks: marks[0].replace("\n", ""), message.content)
        message.references = [
            next(own, None) if mark == MARK else None for mark in re.findall(f"{MARK}|{TYPED_MARK}", text)
        ]
        message.content = text.replace(TYPED_MARK, MARK)


def _marks_in(messages: list[Message]) -> int:
    return sum(message.content.count(MARK) for message in messages)
