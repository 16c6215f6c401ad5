"""How much text each token stands for, in quarters of a character.

Tokens can hold part of a character, so their natural unit is the byte, but Python knows a text's size in bytes only by
encoding it. Here a continuation byte of UTF-8 weighs 1, and the byte that opens a character weighs the rest of 4. The
widths of a text's tokens then add up to `4 * len(text)`.
"""

import re

import numpy as np
import tokenizers

from sft_core.data.rows import Int32, offsets_of

CHARACTER = 4
_UNKNOWN = 1 << 30
"""Wider than any record, so that the widths of a row with such a token never add up."""
_BYTES = np.repeat(np.array([4, 1, 3, 2, 1], np.int32), [0x80, 0x40, 0x20, 0x10, 0x10])
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_SPELLINGS = "".join(chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256))
"""A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on."""


def token_widths(tokenizer: tokenizers.Tokenizer, byte_level: bool, adds_prefix_space: bool) -> Int32:
    vocabulary = tokenizer.get_vocab()
    tokens = list(vocabulary)
    widths = np.full(max(vocabulary.values()) + 1, _UNKNOWN, np.int32)
    widths[list(vocabulary.values())] = _byte_level(tokens) if byte_level else list(map(_sentencepiece, tokens))
    for number, token in tokenizer.get_added_tokens_decoder().items():
        irregular = token.lstrip or token.rstrip or (token.normalized and adds_prefix_space)
        widths[number] = _UNKNOWN if irregular else CHARACTER * len(token.content)
    if (unknown := getattr(tokenizer.model, "unk_token", None)) and unknown in vocabulary:
        widths[vocabulary[unknown]] = _UNKNOWN
    return widths


def _byte_level(tokens: list[str]) -> Int32:
    weights = np.r_[_BYTES, _BYTES[_UNPRINTABLE]]
    spelled = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    sums = offsets_of(weights.take(spelled, mode="clip"))  # Only added tokens hold other characters.
    return np.diff(sums[offsets_of(list(map(len, tokens)))]).astype(np.int32)


def _sentencepiece(token: str) -> int:
    return int(_BYTES[int(token[3:5], 16)]) if re.fullmatch("<0x[0-9A-F]{2}>", token) else CHARACTER * len(token)
