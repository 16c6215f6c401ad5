"""The words of many records, as flat arrays of hashes. Comparing these, no result depends on the tokenizer.

A word is a run of letters and digits in lower case, or one Chinese or Japanese character. The lowest bit of its hash
says whether it starts with a digit.
"""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh32_intdigest

from sft_core.data.hashing import keyed_hash
from sft_core.data.records import Message, Record
from sft_core.data.rows import Int64, offsets_of

Hashes = NDArray[np.uint32]
ASKED, ANSWER, CALL, RESULT, SYSTEM, BAD = 1, 2, 4, 8, 16, 32
"""The bits of a turn's kind. A plain text is asked and an answer. Reasoning and calls are answers of their own.
The turns of a rejected or undesirable answer are bad."""
DIALOGUE = ASKED | ANSWER | RESULT
_BASE = 0x01000193
_GRAM_BASE = np.uint64(0x9E3779B97F4A7C15)
_PLANES_WITH_CASE = 0x20000
_SYMBOL, _OPERATOR = 1, 2
"""A symbol always counts. An operator is also punctuation or Markdown, and counts only before a number."""
_CONTEXT_KINDS = {"user": ASKED, "system": SYSTEM}
_ONE_WORD_EACH = [(0x3005, 0x3008), (0x3040, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00), (0xFF66, 0xFFA0)]


@dataclass(frozen=True)
class Words:
    ids: Int64
    """[records]"""
    turns: Int64
    """[records]: how many each has."""
    sizes: Int64
    """[turns]: in words."""
    kinds: NDArray[np.uint8]
    """[turns]"""
    symbols: Hashes
    """[turns]: one hash of its operators, signs and emoji, which are no words and yet tell 2+2 from 2*2."""
    hashes: Hashes
    """[words]"""
    images: Hashes
    """[records]: one hash of its images, or 0."""

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Words":
        """Tool definitions are left out."""
        turns = [list(_turns(record)) for record in records]
        texts = [text for found in turns for text, _ in found]
        characters = np.frombuffer(" ".join(["", *texts, ""]).encode("utf-32-le", "surrogatepass"), np.uint32)
        text_edges = offsets_of([len(text) + 1 for text in texts])
        (hashes, sizes), symbols = _hash_words(characters, text_edges), _hash_symbols(characters, text_edges)
        kinds = np.array([kind for found in turns for _, kind in found], np.uint8)
        ids = np.array([record.number for record in records], np.int64)
        images = np.array(list(map(_hash_images, records)), np.uint32)
        return cls(ids, np.array(list(map(len, turns)), np.int64), sizes, kinds, symbols, hashes, images)

    @classmethod
    def from_table(cls, table: pa.Table, first_id: int) -> "Words":
        columns = [pc.list_flatten(table[name]).to_numpy() for name in ("sizes", "kinds", "symbols", "hashes")]
        columns.append(table["images"].to_numpy())
        turns = pc.list_value_length(table["sizes"]).to_numpy()
        return cls(table["id"].to_numpy() + first_id, turns, *columns)

    def to_table(self) -> pa.Table:
        turn_edges, lists = offsets_of(self.turns), pa.LargeListArray.from_arrays
        columns = {name: lists(turn_edges, getattr(self, name)) for name in ("sizes", "kinds", "symbols")}
        return pa.table({"id": self.ids, **columns, "hashes": lists(self.edges, self.hashes), "images": self.images})

    def bound_to_images(self) -> "Words":
        """With words that two records share only if they also have the same images."""
        if not self.images.any():
            return self
        return replace(self, hashes=self.hashes ^ np.repeat(self.images & ~np.uint32(1), np.diff(self.edges)))

    @cached_property
    def edges(self) -> Int64:
        """[records + 1]: where the words of each begin."""
        return offsets_of(self.sizes)[offsets_of(self.turns)]

    def is_of_kind(self, kind: int) -> NDArray[np.bool_]:
        """[words]"""
        return np.repeat(self.kinds & kind != 0, self.sizes)

    def of_records(self, chosen: NDArray[np.bool_]) -> "Words":
        if chosen.all():
            return self
        words = self._of_turns(self.turns[chosen], np.repeat(chosen, self.turns))
        return replace(words, ids=self.ids[chosen], images=self.images[chosen])

    def of_kind(self, kind: int) -> "Words":
        chosen = self.kinds & kind != 0
        if chosen.all():
            return self
        return self._of_turns(np.diff(offsets_of(chosen)[offsets_of(self.turns)]), chosen)

    def _of_turns(self, turns: Int64, chosen: NDArray[np.bool_]) -> "Words":
        hashes = self.hashes[np.repeat(chosen, self.sizes)]
        return Words(self.ids, turns, self.sizes[chosen], self.kinds[chosen], self.symbols[chosen], hashes, self.images)


def grams(hashes: Hashes, edges: Int64, size: int) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """[words]: the hash of the `size` words from each on, and whether they all lie before the next edge."""
    padded = np.zeros(len(hashes) + size, np.uint64)
    padded[: len(hashes)] = hashes
    found = padded[: len(hashes)] * _GRAM_BASE
    is_whole = np.ones(len(hashes), bool)
    for step in range(1, size):
        found += padded[step : step + len(hashes)]
        found *= _GRAM_BASE
        late = edges[1:] - step
        is_whole[late[late >= edges[:-1]]] = False
    return found, is_whole


def covered(starts: NDArray[np.bool_], size: int) -> NDArray[np.bool_]:
    """[words]: whether each lies in one of the grams that start at these words."""
    found = starts.copy()
    for step in range(1, size):
        found[step:] |= starts[:-step]
    return found


def hash_of_each(hashes: Hashes, edges: Int64) -> NDArray[np.uint64]:
    """[edges - 1]: one hash for all the words between two edges."""
    places = np.arange(len(hashes)) - np.repeat(edges[:-1], np.diff(edges))
    sums = np.zeros(len(hashes) + 1, np.uint64)
    np.cumsum(keyed_hash(places << 32 | hashes, "words"), out=sums[1:])
    return np.diff(sums[edges])


def _hash_images(record: Record) -> int:
    images = record.images
    return xxh32_intdigest("".join(image.hash for image in images).encode()) if images else 0


def _turns(record: Record) -> Iterator[tuple[str, int]]:
    if not record.is_preference:
        yield from _turns_of(record.messages, record)
        return
    yield from _turns_of(record.history, record)
    for answer, is_good in zip(record.answers, (record.desirable is not False, False), strict=False):
        yield from ((text, kind if is_good else kind | BAD) for text, kind in _turns_of(answer, record))


def _turns_of(messages: list[Message], record: Record) -> Iterator[tuple[str, int]]:
    for message in messages:
        if message.role != "assistant":
            yield message.content, _CONTEXT_KINDS.get(message.role, RESULT)
        elif extra := message.extra:
            calls = [call["function"] for call in extra.get("tool_calls", ())]
            written = [f"{call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}" for call in calls]
            turns = [(extra.get("reasoning_content"), ANSWER), (message.content, ANSWER)]
            turns += [(text, ANSWER | CALL) for text in (*written, extra.get("function_calls"))]
            yield from ((text, kind) for text, kind in turns if text)
        else:
            yield message.content, ASKED | ANSWER if record.kind == "text" else ANSWER


def _hash_words(characters: Hashes, text_edges: Int64) -> tuple[Hashes, Int64]:
    """All words, and how many each text has. A word's hash is a polynomial, found from prefix sums."""
    values = _character_values().take(characters, mode="clip")
    is_letter, is_alone = values != 0, (values & 1).astype(bool)
    goes_on = is_letter & ~is_alone
    goes_on = goes_on[:-1] & goes_on[1:]  # [characters - 1]: whether the next character is of the same word.
    before_starts, lasts = np.flatnonzero(is_letter[1:] & ~goes_on), np.flatnonzero(is_letter[:-1] & ~goes_on)
    powers, inverses = _powers(max(22, len(values).bit_length()))  # Enough for any ordinary batch.
    values *= powers[: len(values)]
    sums = np.cumsum(values, dtype=np.uint32, out=values)
    hashes = (sums[lasts] - sums[before_starts]) * inverses[before_starts]
    hashes = hashes & ~np.uint32(1) | _is_digit(characters[before_starts + 1])
    return hashes, np.diff(np.searchsorted(before_starts, text_edges))


def _hash_symbols(characters: Hashes, text_edges: Int64) -> Hashes:
    classes = _symbol_classes().take(characters, mode="clip")
    places = np.flatnonzero(classes)
    before, after, next_after = (characters.take(places + step, mode="clip") for step in (-1, 1, 2))
    is_spaced = (before == ord(" ")) & (after == ord(" "))
    is_arithmetic = (_is_digit(after) & (before != characters[places])) | (is_spaced & _is_digit(next_after))
    places = places[(classes[places] == _SYMBOL) | is_arithmetic]
    return hash_of_each(characters[places], np.searchsorted(places, text_edges)).astype(np.uint32)


def _is_digit(characters: Hashes) -> NDArray[np.bool_]:
    """ASCII or full-width. Below a range, the difference wraps around."""
    return np.asarray((characters - np.uint32(0x30) < 10) | (characters - np.uint32(0xFF10) < 10))


@cache
def _symbol_classes() -> NDArray[np.uint8]:
    categories = map(unicodedata.category, map(chr, range(_PLANES_WITH_CASE)))
    classes = np.array([category in ("Sm", "So", "Sc") for category in categories], np.uint8) * np.uint8(_SYMBOL)
    classes[list(b"-*/^")] = _OPERATOR
    return classes


@cache
def _character_values() -> Hashes:
    """0 for what is no letter or digit, and odd for a word of one character. The last stands for all later ones."""
    characters = list(map(chr, range(_PLANES_WITH_CASE)))
    codes = np.array([ord(character.lower()[0]) if _is_letter(character) else 0 for character in characters])
    codes[0xFF10:0xFF5B] = codes[0x30:0x7B]  # Full-width letters and digits.
    codes = np.r_[codes, _PLANES_WITH_CASE:0x32400, 0]  # Rare Chinese characters.
    values = keyed_hash(codes, "characters").astype(np.uint32) & ~np.uint32(1) | np.uint32(2)
    for first, last in (*_ONE_WORD_EACH, (_PLANES_WITH_CASE, 0x32400)):
        values[first:last] |= 1
    return np.where(codes == 0, np.uint32(0), values)


def _is_letter(character: str) -> bool:
    """Vowel signs and accents are parts of their words. An emoji's variation selector is none."""
    return character.isalnum() or (
        unicodedata.category(character) in ("Mn", "Mc") and not "\ufe00" <= character <= "\ufe0f"
    )


@lru_cache(maxsize=1)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    bases = _BASE, pow(_BASE, -1, 2**32)
    powers, inverses = (np.cumprod(np.full(1 << bits, base, np.uint32), dtype=np.uint32) for base in bases)
    return powers, inverses
