"""Every secret here is drawn at random or joined from parts, so that no scanner takes this file for a leak."""

import base64
import json
import random
import string
import textwrap

import pytest

from sft_core import Source
from sft_core.data.records import Message, Record
from sft_core.data.secrets import find_secret, masked
from sft_core.stages.check import _findings
from tests.stages.ingest.conftest import Read
from tests.support import shared
from tests.test_patterns import cpu_limit

ALNUM, HEX = string.ascii_letters + string.digits, "0123456789abcdef"
URL_SAFE = ALNUM + "-_"
BEGIN, END = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))


def jwt(claims):
    parts = (json.dumps(part, separators=(",", ":")).encode() for part in ({"alg": "HS256", "typ": "JWT"}, claims))
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


def drawn(alphabet, size, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=size))


def findings(text):
    return _findings([Record("chat", [Message("user", "q"), Message("assistant", text, True)])]).get(0, {})


TOKENS = [
    ("AKIA", string.ascii_uppercase + "234567", 16),
    ("aws_secret_access_key = ", ALNUM + "/+", 40),
    ("ghp_", ALNUM, 36),
    ("github_pat_", ALNUM, 82),
    ("glpat-", URL_SAFE, 20),
    ("hf_", string.ascii_letters, 34),
    ("sk-", ALNUM, 48),
    ("sk-", HEX, 32),
    ("sk-or-v1-", HEX, 64),
    ("sk-proj-", URL_SAFE, 156),
    ("sk-ant-api03-", URL_SAFE, 95),
    ("xoxb-123456789012-1234567890123-", ALNUM, 24),
    ("AIza", URL_SAFE, 35),
    (jwt({"sub": "u-71", "exp": 1900000000}), URL_SAFE, 43),
]


@pytest.mark.parametrize(("prefix", "alphabet", "size"), TOKENS, ids=[token[0][:12] for token in TOKENS])
def test_a_random_token_is_found_and_masked_whatever_stands_around_it(prefix, alphabet, size):
    assert sum(find_secret(prefix + drawn(alphabet, size, seed)) is None for seed in range(500)) <= 2
    body = drawn(alphabet, size)
    for form in ("{}", "KEY={}.", "密钥是{}。", r"a\n{}", r"a\t{}\"", r"\u0022{}", "Bearer%20{}", "https://me:{}@host"):
        text = form.format(prefix + body)
        assert "secret" in findings(text)
        assert body[8:] not in masked(text) + findings(text)["secret"]


LINES = textwrap.wrap(base64.b64encode(random.Random(0).randbytes(400)).decode(), 64)
PEM = "\n".join([BEGIN, *LINES, END])
KEYS = {
    "plain": PEM,
    "JSON": json.dumps({"private_key": PEM}),
    "JSON in JSON": json.dumps(json.dumps(PEM)),
    "escaped slashes": json.dumps(PEM).replace("/", r"\/"),
    "one line": PEM.replace("\n", " "),
    "joined strings": PEM.replace("\n", '\\n" +\n    "'),
    "a comment": PEM.replace("\n", "\r\n# "),
    "HTML": PEM.replace("\n", "<br>"),
    "encrypted": PEM.replace("\n", f"\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,{drawn(HEX, 32).upper()}\n\n", 1),
    "never closed": "\n".join([BEGIN, *LINES[:3]]),
    "Ed25519": "\n".join([BEGIN, LINES[0], END]),
}


@pytest.mark.parametrize("form", KEYS)
def test_a_private_key_is_found_and_masked_however_its_lines_are_joined(form):
    found = findings(KEYS[form])
    shown = " ".join([masked(KEYS[form]), masked(KEYS[form][:150]), *found.values()])
    assert "secret" in found
    assert [line for line in LINES if line[2:22] in shown] == []


@pytest.mark.parametrize(
    "text",
    [
        "AKIA" + "IOSFODNN7EXAMPLE",
        "aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY",
        "AKIA" + "1234567890ABCDEF",
        "ASIAPACIFICMARKETING",
        "MKV AKIAGLLEKAVELGAKIVSLDEKTNAERLL",
        "ghp_" + "x" * 36,
        "ghp_" + "YourPersonalAccessTokenGoesHere12345",
        "ghp_" + string.ascii_lowercase + string.digits,
        "sk-" + "1234567890abcdef" * 2,
        "sk-proj-" + "a1B2" + "X" * 30 + "c3D4",
        "sk-ant-api03-" + "insert-the-key-from-the-console",
        "xoxb-" + "0000000000-0000000000-abcdefghij",
        "hf_" + "hub_download_with_progress_and_retries",
        '<div class="sk-fading-circle sk-circle12-Bounce-Delay-2s sk-toggleable__label-arrow-1">',
        "sk-ecdsa-sha2-nistp256-cert-v01@openssh.com",
        "https://news.test/sk-hynix-unveils-HBM3E-memory-5f3a9c1b2d4e",
        "a risk-" + drawn(HEX, 32),
        jwt({"sub": "1234567890", "name": "John Doe", "iat": 1516239022}) + drawn(URL_SAFE, 43),
        jwt({"iss": "joe", "exp": 1300819380, "http://example.com/is_root": True}) + drawn(URL_SAFE, 43),
        jwt({"sub": "u-71"}) + "the-signature-goes-right-here",
        f"{BEGIN}\n{LINES[0]}\n...\n{END}",
        f"{BEGIN}\n{'X' * 64}\n{'X' * 64}\n{END}",
        f"It starts with {BEGIN} and lies in /home/deploy/secrets/production/webServer01/privateKeyBackup2.",
        f'if line.startswith("{BEGIN}"):',
    ],
)
def test_a_stand_in_or_an_ordinary_name_is_no_secret(text):
    assert find_secret(text) is None


def test_a_stand_in_hides_no_secret_after_it():
    assert find_secret(f"{BEGIN}\n...\n{END} sk-{'x' * 40} and\n{PEM}")
    assert find_secret(f"{BEGIN} is wrong, use ghp_{drawn(ALNUM, 36)}")


def test_none_of_the_real_files_holds_a_secret():
    for path in sorted(shared("data").iterdir()):
        if path.suffix != ".md":
            assert [f for f in _findings(Read(Source(path=path)).records).values() if "secret" in f] == []


@pytest.mark.parametrize(
    ("opening", "part"),
    [
        (BEGIN, "\nlevel: info status: failed"),
        ("", BEGIN),
        ("", BEGIN + "a" * 30),
        (jwt({"sub": "1234567890"}) + "a" * 20, " -eyJ-eyJ"),
        (" " * 200_000, "I cannot help with that. "),
        ("", "sk-" + "x" * 20 + " "),
    ],
    ids=range(6),
)
def test_a_long_text_full_of_near_misses_is_checked_without_hanging(opening, part):
    text = opening + part * (500_000 // len(part))
    with cpu_limit(10):
        assert "secret" not in findings(text)
        assert masked(text + "\ud800").endswith(("\ud800", "…"))
