"""Removes the strings in `strip`."""

import re
from collections.abc import Sequence

from sft_core.data.ledger import Ledger

_STRUCK = re.compile(r"<s>|</s>")


def stripped(text: str, unwanted: Sequence[str], ledger: Ledger) -> str:
    for string in unwanted:
        if string in text:
            break
    else:
        return text
    has_markup = "<s>" in text and "</s>" in unwanted and "<s>" not in unwanted
    pieces = _around_markup(text) if has_markup else [text]
    ledger.stripped.update({string: n for string in unwanted if (n := sum(piece.count(string) for piece in pieces))})
    return "</s>".join(strip_all(piece, unwanted) for piece in pieces)


def _around_markup(text: str) -> list[str]:
    """Split at each </s> that closes HTML's strikethrough. As markers, the two would enclose a whole text or line."""
    pieces, position, opening = [], 0, None
    for tag in _STRUCK.finditer(text):
        if tag[0] == "<s>":
            opening = tag.start()
        elif opening is not None:
            before, after = text[max(0, opening - 8) : opening], text[tag.end() : tag.end() + 8]
            opens_a_line = before.rstrip(" ").endswith(("\n", "</s>")) or not before.strip()
            ends_a_line = after.lstrip(" ").startswith(("\n", "\r", "<s>")) or not after.strip()
            if not (opens_a_line and ends_a_line):
                pieces.append(text[position : tag.start()])
                position = tag.end()
            opening = None
    return [*pieces, text[position:]]


def strip_all(text: str, unwanted: Sequence[str]) -> str:
    """Remove strings until none is left, even those that a removal forms, in linear time."""
    for string in unwanted:
        text = text.replace(string, "")
    if not any(string in text for string in unwanted):
        return text
    kept: list[str] = []
    targets = [list(string) for string in unwanted]
    for character in text:
        kept.append(character)
        for target in targets:
            if character == target[-1] and kept[-len(target) :] == target:
                del kept[-len(target) :]
                break
    return "".join(kept)
