"""Decides whether a record is a copy of a similar one, or teaches something else.

Most of a record may be context that many records share: a document, an instruction, a list of tools. So being similar
as a whole proves little. A copy gives the same answer to the same question, at every turn:

- The same answer is an equal one, or a long one with slips that do not follow from a change in the prompt.
- The same question has only slips, in its body, or has changes that are small beside a long answer that is the same.
"""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sft_core.data.rows import Int64, offsets_of
from sft_core.data.words import ANSWER, ASKED, CALL, DIALOGUE, SYSTEM, Hashes, Words
from sft_core.stages.similar.shingles import SIZE, Shingles, exact_keys, is_in

_LABEL, _LONG_ANSWER, _UNMISTAKABLE_ANSWER = 3, 20, 60
"""In words. Many questions have the same label, and only few the same long answer."""
_ANSWER_WORDS_PER_CHANGE, _ANSWER_WORDS_PER_SYSTEM_WORD = 10, 2
_LONGEST_SLIP = 4
_QUESTION_WORDS, _VERDICT_WORDS = 20, 3
"""A question stands at either end of a long prompt, and a verdict at either end of a long answer."""


@dataclass(frozen=True)
class Batch:
    """What a worker prepares of the records that have candidates."""

    words: Words
    """Without system prompts."""
    shingles: Shingles
    turn_edges: Int64
    system: Shingles
    is_own_system: NDArray[np.bool_]
    """[shingles of system prompts]: whether each is no boilerplate."""
    system_hashes: NDArray[np.uint64]

    @classmethod
    def of(cls, words: Words, boilerplate: Hashes) -> "Batch":
        dialogue, prompts = words.of_kind(DIALOGUE), words.of_kind(SYSTEM)
        shingles, system = Shingles.of(dialogue, boilerplate), Shingles.of(prompts)
        is_own = ~is_in(system.values, boilerplate)
        return cls(dialogue, shingles, offsets_of(dialogue.turns), system, is_own, exact_keys(prompts))


class _Text(NamedTuple):
    words: list[int]
    own: list[int]
    """Its words outside boilerplate."""
    symbols: int
    kind: int

    def equals(self, other: "_Text") -> bool:
        return self.symbols == other.symbols and self.words == other.words


class Compared:
    """One record of a batch. What only few comparisons need is made when first asked for."""

    def __init__(self, batch: Batch, row: int) -> None:
        self._batch, self._row = batch, row
        values, counts = batch.shingles.of_record(row), batch.shingles.counts[_span(batch.shingles.edges, row)]
        self.shingles: set[int] = set(values.tolist())
        self.counts_whole = bool(counts.all())
        self.counted: set[int] = self.shingles if self.counts_whole else set(values[counts].tolist())
        self.system_hash = int(batch.system_hashes[row])

    @cached_property
    def own_system(self) -> set[int]:
        system = self._batch.system
        return set(system.of_record(self._row)[self._batch.is_own_system[_span(system.edges, self._row)]].tolist())

    @cached_property
    def exchanges(self) -> list[tuple[_Text, _Text]]:
        """Each answer, after all that came since the last one."""
        found, prompt = [], _Text([], [], 0, ASKED)
        for turn in self._turns():
            if turn.kind & ANSWER:
                found.append((prompt, turn))
                prompt = _Text([], [], 0, ASKED)
            else:
                prompt.words.extend(turn.words)
                prompt.own.extend(turn.own)
                prompt = prompt._replace(symbols=prompt.symbols + turn.symbols)
        return found

    @cached_property
    def long_answer(self) -> int:
        """The words that make an answer long. Half will do where the answers are a fair part of the record."""
        prompts, answers = (sum(len(text.words) for text in side) for side in zip(*self.exchanges, strict=True))
        return _LONG_ANSWER if prompts > 2 * answers else _LONG_ANSWER // 2

    def _turns(self) -> Iterator[_Text]:
        words, turns = self._batch.words, _span(self._batch.turn_edges, self._row)
        start = int(words.edges[self._row])
        for size, symbols, kind in zip(
            *(a[turns].tolist() for a in (words.sizes, words.symbols, words.kinds)), strict=True
        ):
            hashes = words.hashes[start : start + size]
            yield _Text(
                hashes.tolist(), hashes[self._batch.shingles.is_own[start : start + size]].tolist(), symbols, kind
            )
            start += size


def similarity(record: Compared, kept: Compared, threshold: float) -> float:
    """The lower of the Jaccard with boilerplate and without, if the record is a copy of the kept one. Else 0."""
    found = _jaccard(record.shingles, kept.shingles)
    if found < threshold or not _has_same_system(record, kept):
        return 0
    if not (record.counts_whole and kept.counts_whole):
        found = min(found, _jaccard(record.counted, kept.counted))
    return found if found >= threshold and _teaches_the_same(record, kept, threshold) else 0


def _has_same_system(record: Compared, kept: Compared) -> bool:
    """Or one that makes no difference: it is boilerplate, or short beside answers that are the record's own."""
    if record.system_hash == kept.system_hash:
        return True
    evidence = sum(len(answer.own) for _, answer in record.exchanges)
    if record.system_hash and kept.system_hash and evidence <= _LABEL:
        return False  # Each may ask its own question.
    changed = max(len(record.own_system - kept.own_system), len(kept.own_system - record.own_system))
    return evidence >= min(_ANSWER_WORDS_PER_SYSTEM_WORD * changed, _UNMISTAKABLE_ANSWER)


def _teaches_the_same(record: Compared, kept: Compared, threshold: float) -> bool:
    if len(record.exchanges) > len(kept.exchanges):
        return False
    is_asked_otherwise, new_words = record.system_hash != kept.system_hash, set[int]()
    for (prompt, answer), (kept_prompt, kept_answer) in zip(record.exchanges, kept.exchanges, strict=False):
        is_same_prompt = prompt.equals(kept_prompt)
        if not is_same_prompt and prompt.words and kept_prompt.words:
            is_asked_otherwise = True
            new_words |= _added(prompt.words, kept_prompt.words)
        if not answer.equals(kept_answer):
            if not _is_same_long_answer(answer, kept_answer, record.long_answer, threshold):
                return False
            if is_asked_otherwise and _follows_the_prompt(answer, kept_answer, new_words):
                return False
        evidence = len(answer.words if record.counts_whole else answer.own)
        if not is_same_prompt and not _is_same_question(prompt, kept_prompt, evidence, record.long_answer):
            return False
    return True


def _is_same_long_answer(answer: _Text, other: _Text, long_answer: int, threshold: float) -> bool:
    """The slips of a record may all lie in one answer, so its bar is lower than the record's."""
    if (answer.kind | other.kind) & CALL or min(len(answer.words), len(other.words)) < long_answer:
        return False
    if answer.kind & ASKED and _other_numbers(answer.words, other.words) > 1:
        return False  # A plain text can hold both a problem and its result.
    if _jaccard(set(_shingles(answer.words)), set(_shingles(other.words))) >= threshold**2:
        return True
    changes = _changes(answer.words, other.words), _changes(other.words, answer.words)
    return max(map(sum, changes)) <= 1 and not _other_numbers(answer.words, other.words)


def _follows_the_prompt(answer: _Text, other: _Text, new_words: set[int]) -> bool:
    """Whether it has other symbols, another verdict, another number, or a word that is new in the prompt too."""
    first, second = answer.words, other.words
    if first == second or not _has_same_ends(first, second, _VERDICT_WORDS):
        return True
    return bool(_other_numbers(first, second) or new_words & _added(first, second))


def _is_same_question(prompt: _Text, other: _Text, evidence: int, long_answer: int) -> bool:
    """`evidence` is the length of the answer that both have."""
    changes = _changes(prompt.words, other.words), _changes(other.words, prompt.words)
    if evidence >= max(long_answer, _ANSWER_WORDS_PER_CHANGE * min(map(sum, changes))):
        return True
    if prompt.symbols != other.symbols or _other_numbers(prompt.words, other.words):
        return False
    if _differs_by_an_added_word(prompt.words, other.words):  # Such as a "please".
        return True
    has_same_ends = all(
        _has_same_ends(*pair, _QUESTION_WORDS) for pair in ((prompt.words, other.words), (prompt.own, other.own))
    )
    return has_same_ends and max(chain(*changes), default=0) <= _LONGEST_SLIP


def _differs_by_an_added_word(first: list[int], second: list[int]) -> bool:
    shorter, longer = sorted((first, second), key=len)
    place = next((n for n, word in enumerate(shorter) if word != longer[n]), len(shorter))
    return len(longer) == len(shorter) + 1 and shorter[place:] == longer[place + 1 :]


def _has_same_ends(first: list[int], second: list[int], size: int) -> bool:
    return first[:size] == second[:size] and first[-size:] == second[-size:]


def _changes(words: list[int], others: list[int]) -> list[int]:
    """About how many words each passage has that the others lack. A diff would take quadratic time."""
    padding = [-1] * (SIZE - 1)
    known = set(_shingles([*padding, *others, *padding]))
    runs = groupby(_shingles([*padding, *words, *padding]), known.__contains__)
    return [max(0, len(list(run)) - len(padding)) for is_known, run in runs if not is_known]


def _other_numbers(first: list[int], second: list[int]) -> int:
    """How many numbers were replaced by others. One that was only added or lost is a slip."""
    ours, theirs = ([word for word in words if word & 1] for words in (first, second))
    if len(ours) == len(theirs):
        return sum(a != b for a, b in zip(ours, theirs, strict=True))
    return min(len(_added(ours, theirs)), len(_added(theirs, ours)))


def _added(words: list[int], others: list[int]) -> set[int]:
    return set(Counter(words) - Counter(others))


def _shingles(words: list[int]) -> Iterator[tuple[int, ...]]:
    return zip(*(words[start:] for start in range(SIZE)), strict=False)


def _jaccard(first: Set[object], second: Set[object]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)


def _span(edges: Int64, row: int) -> slice:
    return slice(edges[row], edges[row + 1])
