"""Decides whether a record is a copy of a similar one, or teaches something else.

Most of a record may be context that many records share: a document, an instruction, a list of tools. So being similar
as a whole proves little. A copy gives the same answer to the same question, at every turn:

- An answer that is good in one record and bad in the other is not the same.
- The same answer is an equal one, or a long one with slips that do not follow from a change in the prompt.
- The same question has only slips, in its body, or has changes that are small beside a long answer that is the same.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from sft_core.data.rows import Int64, offsets_of
from sft_core.data.words import ANSWER, ASKED, BAD, CALL, DIALOGUE, SYSTEM, Hashes, Words
from sft_core.stages.similar.shingles import SIZE, Shingles, exact_keys, is_in

_LABEL, _LONG_ANSWER, _UNMISTAKABLE_ANSWER = 3, 20, 60
"""In words. Many questions have the same label, and only few the same long answer."""
_ANSWER_WORDS_PER_CHANGE, _ANSWER_WORDS_PER_SYSTEM_WORD = 10, 2
_LONGEST_SLIP, _RECENT_PROMPTS = 4, 4
_PADDING = [-1] * (SIZE - 1)
_QUESTION_WORDS, _VERDICT_WORDS = 20, 3
"""A question stands at either end of a long prompt, and a verdict at either end of a long answer."""


@dataclass(frozen=True)
class Candidates:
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
    def of(cls, words: Words, boilerplate: Hashes) -> "Candidates":
        dialogue, prompts = words.of_kind(DIALOGUE), words.of_kind(SYSTEM)
        shingles, system = Shingles.of(dialogue, boilerplate), Shingles.of(prompts)
        is_own = ~is_in(system.values, boilerplate)
        return cls(dialogue, shingles, offsets_of(dialogue.turns), system, is_own, exact_keys(prompts))


@dataclass
class _Text:
    """An answer, or the turns that prompt it."""

    words: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)
    """Its words outside boilerplate."""
    symbols: int = 0
    kind: int = ASKED

    def equals(self, other: "_Text") -> bool:
        return self.words == other.words and not self.has_other_symbols(other)

    def has_other_symbols(self, other: "_Text") -> bool:
        """A copy may have lost them all with its punctuation."""
        return bool(self.symbols and other.symbols and self.symbols != other.symbols)

    @cached_property
    def numbers(self) -> list[int]:
        return [word for word in self.words if word & 1]

    @cached_property
    def shingles(self) -> list[int]:
        """In order, and padded so that each word lies in five."""
        padded = [*_PADDING, *self.words, *_PADDING]
        return list(map(hash, zip(*(padded[start:] for start in range(SIZE)), strict=False)))


class Compared:
    """One record of a batch. What only few comparisons need is made when first asked for."""

    def __init__(self, batch: Candidates, row: int) -> None:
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
        """Each answer, after all that came since the last one. Other turns at the end are trained, and count as one."""
        words, turns = self._batch.words, _span(self._batch.turn_edges, self._row)
        found, prompt, start = [], _Text(), int(words.edges[self._row])
        for turn in range(turns.start, turns.stop):
            span, kind = slice(start, start + int(words.sizes[turn])), int(words.kinds[turn])
            start = span.stop
            text = _Text(kind=kind) if kind & ANSWER else prompt
            text.words += words.hashes[span].tolist()
            text.own += words.hashes[span][self._batch.shingles.is_own[span]].tolist()
            text.symbols += int(words.symbols[turn])
            if kind & ANSWER:
                found.append((prompt, text))
                prompt = _Text()
        return [*found, (_Text(), prompt)] if prompt.words else found

    @cached_property
    def is_mostly_prompts(self) -> bool:
        prompts, answers = (sum(len(text.words) for text in side) for side in zip(*self.exchanges, strict=True))
        return prompts > 2 * answers

    @property
    def long_answer(self) -> int:
        """The words that make an answer long."""
        return _LONG_ANSWER if self.is_mostly_prompts else _LONG_ANSWER // 2

    def evidence(self, answer: _Text) -> int:
        """The words of an answer that speak for a copy. A stock reply has none, unless the whole record is stock."""
        is_substantial = not self.is_mostly_prompts or len(answer.words) >= _UNMISTAKABLE_ANSWER
        return len(answer.words if self.counts_whole and is_substantial else answer.own)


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
    other_prompts = []
    for (prompt, answer), (kept_prompt, kept_answer) in zip(record.exchanges, kept.exchanges, strict=False):
        if (answer.kind ^ kept_answer.kind) & BAD:
            return False
        is_same_prompt, evidence = prompt.equals(kept_prompt), record.evidence(answer)
        if not is_same_prompt and prompt.words and kept_prompt.words:
            other_prompts.append((prompt, kept_prompt))
        is_asked_otherwise = other_prompts or record.system_hash != kept.system_hash
        both_differ = is_asked_otherwise and answer.words != kept_answer.words
        if both_differ and (
            evidence < _UNMISTAKABLE_ANSWER or _follows_the_prompts(answer, kept_answer, other_prompts)
        ):
            return False
        if not (answer.equals(kept_answer) or _is_same_long_answer(answer, kept_answer, record.long_answer, threshold)):
            return False
        if not (is_same_prompt or _is_same_question(prompt, kept_prompt, evidence, record.long_answer)):
            return False
    return True


def _is_same_long_answer(answer: _Text, other: _Text, long_answer: int, threshold: float) -> bool:
    """The slips of a record may all lie in one answer, so its bar is lower than the record's."""
    if (answer.kind | other.kind) & CALL or min(len(answer.words), len(other.words)) < long_answer:
        return False
    if answer.kind & ASKED and _other_numbers(answer, other) > 1:
        return False  # A plain text can hold both a problem and its result.
    if len(answer.words) < 2 * _LONG_ANSWER and _other_numbers(answer, other):
        return False
    is_similar = _jaccard(set(answer.shingles), set(other.shingles)) >= threshold**2
    return is_similar or max(sum(_changes(answer, other)), sum(_changes(other, answer))) <= 1


def _follows_the_prompts(answer: _Text, other: _Text, prompts: list[tuple[_Text, _Text]]) -> bool:
    """Whether it has another verdict, another number, or a word that is new in a prompt too."""
    if not _has_same_ends(answer.words, other.words, _VERDICT_WORDS) or _other_numbers(answer, other):
        return True
    new = _added(answer.words, other.words)
    return any(new & _added(prompt.words, kept.words) for prompt, kept in prompts[-_RECENT_PROMPTS:])


def _is_same_question(prompt: _Text, other: _Text, evidence: int, long_answer: int) -> bool:
    if evidence >= long_answer:
        replaced = min(sum(_changes(prompt, other)), sum(_changes(other, prompt)))
        if evidence >= _ANSWER_WORDS_PER_CHANGE * replaced:
            return True
    if prompt.has_other_symbols(other) or _other_numbers(prompt, other):
        return False
    if _differs_by_an_added_word(prompt.words, other.words):  # Such as a "please".
        return True
    return (
        _has_same_ends(prompt.words, other.words, _QUESTION_WORDS)
        and _has_same_ends(prompt.own, other.own, _QUESTION_WORDS)
        and max([0, *_changes(prompt, other), *_changes(other, prompt)]) <= _LONGEST_SLIP
    )


def _differs_by_an_added_word(first: list[int], second: list[int]) -> bool:
    shorter, longer = sorted((first, second), key=len)
    if len(longer) != len(shorter) + 1:
        return False
    place = next((n for n, word in enumerate(shorter) if word != longer[n]), len(shorter))
    return shorter[place:] == longer[place + 1 :]


def _has_same_ends(first: list[int], second: list[int], size: int) -> bool:
    return first[:size] == second[:size] and first[-size:] == second[-size:]


def _changes(text: _Text, other: _Text) -> list[int]:
    """About how many words each passage has that the other text lacks. A diff would take quadratic time."""
    runs = groupby(text.shingles, set(other.shingles).__contains__)
    return [max(0, len(list(run)) - len(_PADDING)) for is_known, run in runs if not is_known]


def _other_numbers(text: _Text, other: _Text) -> int:
    """How many numbers were replaced by others. One that was only added or lost is a slip."""
    ours, theirs = text.numbers, other.numbers
    if len(ours) == len(theirs):
        return sum(a != b for a, b in zip(ours, theirs, strict=True))
    return min(len(_added(ours, theirs)), len(_added(theirs, ours)))


def _added(words: list[int], others: list[int]) -> set[int]:
    return set(Counter(words) - Counter(others))


def _jaccard(first: Set[object], second: Set[object]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)


def _span(edges: Int64, row: int) -> slice:
    return slice(edges[row], edges[row + 1])
