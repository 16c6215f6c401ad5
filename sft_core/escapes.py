"""Control characters in users' text are spelled out, so that none can move a terminal's cursor or reorder a line."""

import re

_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escaped_json(text: str) -> str:
    """The same JSON, with escapes for the control characters that JSON allows unescaped."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
