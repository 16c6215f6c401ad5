"""Two texts side by side, for the report."""

import difflib
import operator
import re
from itertools import takewhile

from sft_core.data.secrets import masked
from sft_core.store.manifest import Excerpt

_PIECE = re.compile(r"[\u3040-\u9fff]\s*|[^\s\u3040-\u9fff]+\s*")
_LONG_RUN, _MOST_CHARACTERS = 40, 2000
_MOST_PIECES = 1000
"""Compared, from the first difference on. difflib can take cubic time."""


def compare(first: tuple[str, str], second: tuple[str, str]) -> tuple[Excerpt, Excerpt]:
    """Each is an origin and a text. Long runs, and the end of a long text, are left out."""
    left, right = (_PIECE.findall(masked(text)) for _, text in (first, second))
    bare_left, bare_right = ([re.sub(r"\W", "", piece.lower()) for piece in pieces] for pieces in (left, right))
    same = sum(1 for _ in takewhile(bool, map(operator.eq, bare_left, bare_right)))
    rest = slice(same, same + _MOST_PIECES)
    later = difflib.SequenceMatcher(None, bare_left[rest], bare_right[rest]).get_opcodes()
    steps = [
        ("equal", 0, same, 0, same),
        *((kind, a + same, b + same, c + same, d + same) for kind, a, b, c, d in later),
    ]
    return (
        _excerpt(first[0], [(left[start:end], kind != "equal") for kind, start, end, _, _ in steps]),
        _excerpt(second[0], [(right[start:end], kind != "equal") for kind, _, _, start, end in steps]),
    )


def _excerpt(origin: str, runs: list[tuple[list[str], bool]]) -> Excerpt:
    parts, size = [], 0
    for pieces, differs in runs:
        if size > _MOST_CHARACTERS:
            parts.append(("…", False))
            break
        half = _LONG_RUN // 2
        text = "".join(pieces if len(pieces) <= _LONG_RUN else [*pieces[:half], "… ", *pieces[-half:]])
        parts += [(text[:_MOST_CHARACTERS], differs)] if text else []
        size += len(text)
    return Excerpt(origin=origin, parts=parts)
