"""The checks that look for a pattern in a text."""

import os
import re
from functools import cache
from typing import Any

import re2

from sft_core.data import secrets
from sft_core.data.records import Record

_AROUND, _MASKED_AROUND = 40, 5000
_TAGS = "p|br|div|span|a|b|i|u|em|strong|li|ul|ol|h[1-6]|td|tr|th|table|font|img|blockquote|sup|sub"
_ENTITIES = r"nbsp|amp|quot|lt|gt|[lr][sd]quo|[mn]dash|hellip|eacute|#\d{2,5}|#x[0-9A-Fa-f]{2,4}"
_HTML = rf"</(?:{_TAGS})>|<br ?/?>|&(?:{_ENTITIES});"
_MARKUP_IS_MEANT = re2.compile(
    rb"(?i:```|\b(?:x?html|xml|jsx|css|javascript|dom|markup|regex|inline style)\b|<(?:script|html|\?php))"
    rb"|\b(?:function|def|print) ?\w*\(|\b(?:const|var|let) \w+ ?=|\b(?:return|echo) [(<'\"]|=>"
)
_CONTINUATION = "\u0080-¿€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ"
_MOJIBAKE = f"[Â-ô][{_CONTINUATION}]|\ufffd"
"""UTF-8 that was read as Latin-1 or cp1252, or the mark of a byte that could not be read."""
_SORRY = r"(?:I(?:['’]m| am) (?:so |really |very )?sorry|I apologi[sz]e|Sorry|Unfortunately),? (?:but )?"
_CANNOT = r"I(?: cannot| can['’]?t| can not| won['’]t| will not|(?: am|['’]m) (?:not able|unable) to)"
_TASK = (
    r"(?:assist|help (?:you )?with|fulfill?|comply|provide|engage|generate|create|write|answer|do that|perform|share)"
)
_REFUSAL = (
    r"[Aa]s an? (?:AI|artificial intelligence|(?:large |AI )?language model)"
    r"(?: (?:language model|model|assistant|chatbot))?(?:,? I\b|, (?:it|my)\b| (?:developed|trained|created) by)"
    rf"|{_SORRY}{_CANNOT}|{_CANNOT} {_TASK}|I must (?:respectfully )?(?:decline|refuse)"
    r"|作为(?:一个|一名|一款)?(?:AI|人工智能|语言模型)(?:语言模型|助手|模型)?[，,]\s?我|(?:抱歉|对不起)[，,](?:但是?)?我(?:无法|不能)"
)
_LETTER = re.compile(r"\s*(?:Dear |Subject:|Hi [A-Z\[])")
_OPENS_WITHIN = 200
"""Further into an answer, "I cannot" is mostly a caveat or a character's line."""

HINTS = {
    "mojibake": _MOJIBAKE,
    "html": _HTML,
    "refusal": _REFUSAL,
    "secret": "|".join([secrets.PREFIXES, secrets.JWT, secrets.AWS_SECRET, secrets.KEY_HEADER]),
}
"""For RE2. Each matches every text in which its check can find anything."""


@cache
def compiled_hints() -> tuple[Any, dict[str, Any]]:
    """For UTF-8: one that matches where any does, and each by itself."""
    hints = {check: hint.encode() for check, hint in HINTS.items()}
    return re2.compile(b"|".join(hints.values())), {check: re2.compile(hint) for check, hint in hints.items()}


def find(check: str, record: Record, extras: str) -> str | None:
    """An excerpt, if the check flags the record."""
    texts = [message.content for message in record.messages]
    if check == "refusal":
        texts = [message.content for message in record.messages if message.train and record.kind == "chat"]
    elif check != "html":
        texts.append(extras)
    elif any(_MARKUP_IS_MEANT.search(text.encode()) for text in texts):
        return None  # In code, or in a chat about markup, it is meant.
    if check == "secret":  # With nothing around it, which may be a password or the other half of the key.
        secret = next(filter(None, map(secrets.find_secret, texts)), None)
        return secret and " ".join(secrets.masked(secret[0]).partition("…")[0][:_AROUND].split()) + "…"
    finder = {"mojibake": _mojibake, "html": _html, "refusal": _refusal}[check]
    return next((_excerpt(text, match) for text in texts if (match := finder(text))), None)


def _mojibake(text: str) -> re.Match[str] | None:
    for match in re.finditer(_MOJIBAKE, text):
        from ftfy.badness import is_bad

        if match[0] == "\ufffd" or is_bad(text[max(0, match.start() - 4) : match.end() + 4]):
            return match
    return None


def _html(text: str) -> re.Match[str] | None:
    match = re.search(_HTML, text)
    is_table_cell = match is not None and match[0].startswith("<br") and "|" in text  # Markdown has no other way.
    return None if is_table_cell else match


def _refusal(text: str) -> re.Match[str] | None:
    for match in re.finditer(_REFUSAL, text, re.ASCII):
        if match[0].startswith(("As a", "as a", "作为")):
            return match
        if match.start() < _OPENS_WITHIN and text.count('"', 0, match.start()) % 2 == 0 and not _LETTER.match(text):
            return match  # It is in the assistant's own voice.
    return None


def _excerpt(text: str, match: re.Match[str]) -> str:
    """Secrets are masked before the text is cut, which could hide one from the mask."""
    first, start = max(0, match.start() - _MASKED_AROUND), match.start()
    before, around = (_masked(text[first:end]) for end in (start, start + _MASKED_AROUND))
    place = len(os.path.commonprefix([before, around]))
    return " ".join(around[max(0, place - _AROUND) : place + 2 * _AROUND].split())


def _masked(text: str) -> str:
    """The hint rules out nearly all texts, many times as fast as masking does."""
    return secrets.masked(text) if compiled_hints()[1]["secret"].search(text.encode()) else text
