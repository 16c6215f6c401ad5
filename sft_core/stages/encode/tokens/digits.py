"""Makes fastokens quick for a tokenizer that splits off each digit before GPT-2's pattern, as SmolLM2's does.

fastokens has a scanner of its own for GPT-2's pattern, which is three times as fast as any other pattern. If no token
joins a digit to anything, that pattern alone gives the same ids but in two places: it takes the last of several spaces
before a digit from the others, and it joins numerals such as ² to their neighbours. So texts are cut there.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import fastokens
import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import Digits

from sft_core.data.rows import Int64, offsets_of

_GPT2_WITH_DIGITS_APART = r" ?\p{L}+|'(?:[stmd]|re|ve|ll)| ?[^\s\p{L}\p{N}]+|\p{N}|\s+(?![^\s\p{N}])|\s+"
_OTHER, _SPACE, _NUMERAL, _UNSEEN = range(4)
"""The kinds of character."""


def load_fast(tokenizer_json: str) -> Any:
    """A fastokens tokenizer, or one with the same `encode_batch_flat`."""
    described = orjson.loads(tokenizer_json) if '"Digits"' in tokenizer_json else {}
    match (described.get("pre_tokenizer") or {}).get("pretokenizers"):
        case [{"type": "Digits", "individual_digits": True}, {"use_regex": True, "add_prefix_space": False} as last]:
            if _can_cut_at_digits(described):
                return CutAtDigits(_load(described | {"pre_tokenizer": last}))
            pattern = {"Regex": _GPT2_WITH_DIGITS_APART}  # One step is still three times as fast as two.
            split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            described["pre_tokenizer"]["pretokenizers"] = [split, last | {"use_regex": False}]
            return _load(described)
    return fastokens.Tokenizer.from_json_str(tokenizer_json)


def _load(described: dict[str, Any]) -> Any:
    return fastokens.Tokenizer.from_json_str(orjson.dumps(described).decode())


def _can_cut_at_digits(described: dict[str, Any]) -> bool:
    """Whether each digit is a token by itself, and no cut can change what a normalizer or an added token matches."""
    model, digits = described["model"], frozenset("0123456789")
    marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type") != "BPE" or marks_words or model.get("ignore_merges") or described.get("normalizer"):
        return False
    added = described.get("added_tokens", [])
    for token in added:
        is_one_word = token["content"].isascii() and token["content"].split() == [token["content"]]
        if not is_one_word or token["lstrip"] or token["rstrip"] or token["single_word"]:
            return False
    merged = "".join(map("".join, model["merges"]))
    return digits <= model["vocab"].keys() and not any(digit in merged for digit in digits)


class CutAtDigits:
    """Encodes texts in pieces, with a tokenizer that lacks the step for digits."""

    def __init__(self, fast: Any) -> None:
        self._fast = fast
        self._kinds = np.full(0x110000, _UNSEEN, np.uint8)  # By code point.

    def encode_batch_flat(self, texts: Sequence[str], split_special_tokens: bool) -> tuple[bytes, bytes]:
        """The ids of all texts as uint32, and the offsets of the texts as int64."""
        pieces, firsts = self._pieces(texts)
        ids, offsets = self._fast.encode_batch_flat(pieces, split_special_tokens=split_special_tokens)
        return ids, np.frombuffer(offsets, np.int64)[firsts].tobytes()

    def _pieces(self, texts: Sequence[str]) -> tuple[list[str], Int64]:
        """The pieces, and where those of each text start among them ([texts + 1])."""
        starts = offsets_of(list(map(len, texts)))
        cuts = np.setdiff1d(self._cuts("".join(texts)), starts)
        owners = np.searchsorted(starts, cuts, "right") - 1
        edges: dict[int, list[int]] = {}
        for owner, cut in zip(owners.tolist(), (cuts - starts[owners]).tolist(), strict=True):
            edges.setdefault(owner, [0]).append(cut)
        pieces: list[str] = []
        done = 0
        for owner, own in edges.items():
            text = texts[owner]
            pieces += texts[done:owner]
            pieces += [text[start:end] for start, end in pairwise([*own, len(text)])]
            done = owner + 1
        pieces += texts[done:]
        return pieces, np.arange(len(starts)) + np.searchsorted(cuts, starts)

    def _cuts(self, text: str) -> Int64:
        """Where to cut. A needless cut before a digit does no harm, so the spaces may be those of the text before."""
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        digits = np.flatnonzero((codes[2:] >= ord("0")) & (codes[2:] <= ord("9"))) + 2
        for back in (2, 1):
            digits = digits[self._kinds_of(codes[digits - back]) == _SPACE]
        not_ascii = np.flatnonzero(codes > 0x7F)
        numerals = not_ascii[self._kinds_of(codes[not_ascii]) == _NUMERAL]
        return np.concatenate([digits, numerals, numerals + 1])

    def _kinds_of(self, codes: NDArray[np.uint32]) -> NDArray[np.uint8]:
        kinds: NDArray[np.uint8] = self._kinds.take(codes)
        if kinds.max(initial=_OTHER) == _UNSEEN:
            unseen = np.unique(codes[kinds == _UNSEEN])
            self._kinds[unseen] = [_kind(chr(code)) for code in unseen.tolist()]
            kinds = self._kinds.take(codes)
        return kinds


def _kind(character: str) -> int:
    """`tokenizers` says what a numeral is, since it may know a later Unicode than Python does."""
    if len(Digits(individual_digits=True).pre_tokenize_str(f"a{character}")) > 1:
        return _NUMERAL
    return _SPACE if character.isspace() else _OTHER
