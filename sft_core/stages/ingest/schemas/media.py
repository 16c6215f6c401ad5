"""Tells the records that depend on an image, a video or a sound."""

import re
from typing import Any

from sft_core.config.fields import ALIASES
from sft_core.stages.ingest.schemas.unused import may_be_called, words_of
from sft_core.stages.ingest.values import Unread, plain_name

_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".png",
    ".gif",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".mp4",
    ".avi",
    ".wav",
    ".mp3",
    ".flac",
)
_PLACEHOLDER = re.compile("<(?:image|video|audio)>")


def may_hold_media(key: str) -> bool:
    return may_be_called(key, "media") or not {"file", "filename", "path"}.isdisjoint(words_of(key))


def holds_media(key: str, value: dict[str, Any]) -> bool:
    """A field of a known name does. Any other must name such a file, and be called so or have a placeholder."""
    item = value[key].example if isinstance(value[key], Unread) else value[key]
    if plain_name(key) in ALIASES["media"]:
        return bool(item) and not isinstance(item, bool) and item != "[]"
    first = item[0] if isinstance(item, list) and item else item
    is_file = isinstance(first, str) and first[-5:].lower().endswith(_EXTENSIONS)
    return is_file and (may_be_called(key, "media") or has_placeholder(value))


def has_placeholder(value: dict[str, Any]) -> bool:
    return _PLACEHOLDER.search(str(value)) is not None
