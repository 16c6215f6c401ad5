"""Compares renders, without cutting through a tag such as <think> or [INST]."""

import re
from os.path import commonprefix

TAG_OR_WORD = re.compile(r"<[^<>]*+>|\[[^][]*+]|[^\s<\[]+")
_OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*+\Z")
_OPEN_TAG_REVERSED = re.compile(r"[>\]][^\s<>\[\]]*+\Z")


def shared_start(first: str, second: str) -> str:
    """It never ends inside a tag, as that of <think> and </think> would."""
    start = commonprefix([first, second])
    return start if start in (first, second) else _OPEN_TAG.sub("", start)


def shared_end(first: str, second: str) -> str:
    """It never starts inside a tag."""
    end = commonprefix([first[::-1], second[::-1]])
    return (end if end[::-1] in (first, second) else _OPEN_TAG_REVERSED.sub("", end))[::-1]


def holds_words(text: str) -> bool:
    return any(piece[0] not in "<[" for piece in TAG_OR_WORD.findall(text))
