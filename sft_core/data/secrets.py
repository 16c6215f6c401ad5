"""Access tokens and private keys, by the forms that their issuers give them. No message or report shows one whole.

A record with a secret is rejected, so the stand-ins of manuals must pass. They have the form, but are not random.
"""

import base64
import re
from collections.abc import Iterator
from itertools import chain, pairwise

PREFIXES = (
    r"A[KS]IA[A-Z0-9]{16}\b|gh[pousr]_[A-Za-z0-9]{30}|github_pat_[A-Za-z0-9]{20}|glpat-[\w-]{20}"
    r"|hf_[A-Za-z0-9]{30}|sk-(?:proj|svcacct|admin|ant|lf)-[\w-]{20}|sk-(?:[A-Za-z0-9]{2,4}-){0,2}[A-Za-z0-9]{20}"
    r"|[sr]k_live_[A-Za-z0-9]{20}|xox[abprs]-[\w-]{20}|AIza[\w-]{35}|GOCSPX-[\w-]{28}|(?:gsk_|xai-)[A-Za-z0-9]{40}"
    r"|npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{20}|SG\.[\w-]{22}\.[\w-]{20}"
)
JWT = r"eyJ[\w-]{10,}\.(?P<claims>eyJ[\w-]{10,})\.[\w-]{20,}"
AWS_SECRET = r"""(?i:secret_?access_?key)[\\"' ]{0,8}[:=][\\"' ]{0,8}(?P<value>[A-Za-z0-9/+]{40,})"""
KEY_HEADER = r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"

_AFTER_AN_ESCAPE = r"(?<=\\[nrt])|(?<=\\u[0-9A-Fa-f]{4})|(?<=%[0-9A-Fa-f]{2})"
# A JWT never starts inside a run of its own characters. Or each such start would read on to the end of the run.
_TOKEN = re.compile(
    rf"(?:(?<![A-Za-z0-9])|{_AFTER_AN_ESCAPE})(?:{PREFIXES})[\w-]*|(?:(?<![\w-])|{_AFTER_AN_ESCAPE}){JWT}|{AWS_SECRET}",
    re.ASCII,
)
_KEY = re.compile(rf"{KEY_HEADER}(?P<body>(?:[^-]|-(?!----)){{0,16000}}+)")
"""Up to the closing line, whatever quotes, escapes or comment signs stand between the lines of the key."""
_KEY_LINE = re.compile(r"[A-Za-z0-9+/](?:[A-Za-z0-9+/=]|\\/){19,}+")
_KEY_STARTS_WITHIN, _SHORTEST_KEY, _SHORTENED_KEY = 400, 60, 200
_MARKED = re.compile(r"(?i:example|placeholder|redacted|changeme)|your|Your|YOUR|xxxxx|XXXXX")
_SAMPLE_CLAIMS = (b"John Doe", b'"1234567890"', b"example.com/is_root", b"supabase-demo", b"loggedInAs")
"""Those of the tokens that jwt.io, RFC 7519 and other manuals show."""
_FEWEST_SWITCHES, _JUDGED, _SHOWN = 3, 200, 8


def find_secret(text: str) -> re.Match[str] | None:
    keys, tokens = filter(_is_real_key, _KEY.finditer(text)), filter(_is_real_token, _TOKEN.finditer(text))
    return next(chain(keys, tokens), None)


def masked(text: str) -> str:
    """Hides a mere part of a key too, since the text may have been cut."""
    return _TOKEN.sub(_masked_token, _KEY.sub(_masked_key, text))


def _masked_token(token: re.Match[str]) -> str:
    if not _is_real_token(token):
        return token[0]
    return (token[0].removesuffix(token["value"]) if token["value"] else token[0][:_SHOWN]) + "…"


def _masked_key(key: re.Match[str]) -> str:
    if not (lines := list(_lines_of(key))):
        return key[0]
    is_closed = key.string.startswith("-----", key.end())
    after = "" if is_closed else key.string[lines[-1].end() : key.end()]
    return f"{key.string[key.start() : lines[0].start()]}…{after}"


def _lines_of(key: re.Match[str]) -> Iterator[re.Match[str]]:
    return _KEY_LINE.finditer(key.string, *key.span("body"))


def _is_real_key(key: re.Match[str]) -> bool:
    """A manual shows only the first line or two, which are public, and then three dots."""
    lines = [line for line in _lines_of(key) if _is_random_base64(line[0][:_JUDGED])]
    if not lines or lines[0].start() - key.start("body") > _KEY_STARTS_WITHIN:
        return False
    is_shortened = any(dots in key["body"][:_KEY_STARTS_WITHIN] for dots in ("...", "…"))
    return sum(len(line[0]) for line in lines) >= (_SHORTENED_KEY if is_shortened else _SHORTEST_KEY)


def _is_real_token(token: re.Match[str]) -> bool:
    if claims := token["claims"]:
        decoded = base64.urlsafe_b64decode(claims[: len(claims) // 4 * 4])
        return not any(sample in decoded for sample in _SAMPLE_CLAIMS) and _is_random(token[0].rpartition(".")[2])
    if token[0].startswith(("AKIA", "ASIA")):  # These have only capitals and a few digits, as ASIAPACIFICREGION has.
        return not _is_filler(token[0][4:]) and (token[0].startswith("AKIA") or not token[0].isalpha())
    return _is_random(token["value"] or token[0])


def _is_random_base64(text: str) -> bool:
    """Two in five of its characters are capitals. A path has the same alphabet, and far fewer."""
    return 6 * sum(map(str.isupper, text)) >= len(text) and _is_random(text)


def _is_random(text: str) -> bool:
    """Random text often switches to a capital, or between letters and digits. Words do not."""
    pairs = [(a, b) for a, b in pairwise(text[:_JUDGED]) if (a + b).isalnum()]
    switches = sum(a.isdigit() != b.isdigit() or (a.islower() and b.isupper()) for a, b in pairs)
    return switches >= _FEWEST_SWITCHES and not _is_filler(text[:_JUDGED])


def _is_filler(text: str) -> bool:
    """It says so, or half of it only counts or repeats, as 1234abcd0000 does."""
    steps = sum(ord(b) - ord(a) in (0, 1) for a, b in pairwise(text[:_JUDGED]))
    return _MARKED.search(text) is not None or 2 * steps >= len(text[:_JUDGED])
