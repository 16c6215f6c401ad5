"""Whether the records of a source need a field that no schema used: as part of the prompt, or as the answer.

Its name may say so. Otherwise the data must: it alone tells two records apart, or it sorts short texts into classes.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from sft_core.data.evidence import Evidence, hashed
from sft_core.data.records import Record
from sft_core.stages.ingest.schemas.choices import answer_needs, options_in
from sft_core.stages.ingest.schemas.unused import is_bookkeeping, is_metadata, leaves, may_be_called, may_be_content
from sft_core.stages.ingest.values import as_parsed

_NEVER_A_PROMPT = ("completion", "reasoning", "desirable", "rejected", "notes", "chosen", "summary")
_FREE_TEXT = re.compile(r"\w\W{0,3}\s+\W{0,3}\w|[\u0e00-\u0e7f\u3040-\u9fff]{4}")
"""Two words, or four characters of a script that has no spaces."""
_SHORT_TEXT, _LONG_DESCRIPTION, _START_OF_QUESTION = 1000, 60, 60
_CHATS, _TEXTS, _CHARACTERS = "chats", "texts", "characters of texts"
_TASKS, _OPTIONS = "tasks in ", "options in "
_NAMED, _FREE, _APART, _CLASS = "named as content ", "free text in ", "tells apart ", "classes in "


def count_records(records: list[Record], evidence: Evidence) -> None:
    texts = [len(record.messages[0].content) for record in records if record.kind == "text"]
    evidence.counts.update({_CHATS: len(records) - len(texts), _TEXTS: len(texts), _CHARACTERS: sum(texts)})


def may_be_needed(path: str, value: Any, kind: str) -> bool:
    """By its name, and by its first value. Other fields cost no time after that."""
    name = path.rpartition(".")[2]
    if kind == "tokens":
        return _is_named_beside_text(path)
    if kind == "text":
        return not (
            is_bookkeeping(name)
            or may_be_called(name, "split")
            or (isinstance(value, dict) and not _is_named_beside_text(path))
        )
    if kind == "chat" and options_in(as_parsed(value)) and not is_metadata(name):
        return True
    if kind != "chat" or is_bookkeeping(name) or may_be_called(path, *_NEVER_A_PROMPT):
        return False
    if _names_a_task(name):
        return isinstance(value, str)
    if is_metadata(name):  # Such as `source` or `task`, which can also be a whole text.
        return isinstance(value, str) and len(value) >= _LONG_DESCRIPTION and _FREE_TEXT.search(value) is not None
    return not isinstance(value, int | float)


def _names_a_task(name: str) -> bool:
    return name.lower() in ("task", "prefix", "direction")


def note_task(path: str, value: Any, evidence: Evidence) -> None:
    """Of a record that has an input and no instruction."""
    if _names_a_task(path):
        evidence.tally(_TASKS + path, hashed(str(value)))


def note_field(path: str, value: Any, record: Record, trusts_names: bool, evidence: Evidence) -> None:
    """`trusts_names`: whether the user's settings leave open what the record's columns are."""
    text = value.strip() if isinstance(value, str) else "\n".join(map(str, leaves(value)))
    if not text:
        return
    is_free = _FREE_TEXT.search(text) is not None
    if record.kind == "tokens":
        evidence.counts[_NAMED + path] += 1
    elif record.kind == "text":
        if trusts_names:
            evidence.counts[_NAMED + path] += _is_named_beside_text(path)
            evidence.tally(_CLASS + path, hashed(text))
    elif len(record.messages) > 1 and answer_needs(value, *(message.content for message in record.messages[-2:])):
        evidence.counts[_OPTIONS + path] += 1
    elif may_be_content(text) and not may_be_called(path, *_NEVER_A_PROMPT):
        is_named = may_be_called(path, "input") or (may_be_called(path, "choices") and isinstance(value, list))
        question = next((m.content[:_START_OF_QUESTION] for m in record.messages if m.role == "user"), "")
        is_a_rendering = " " in question and question.partition("\n")[0] in text
        evidence.counts[_NAMED + path] += trusts_names and is_free and is_named and not is_a_rendering
        evidence.counts[_FREE + path] += is_free
        first = next((index for index, message in enumerate(record.messages) if message.train), 0)
        prompt, answer = "\0".join([message.content for message in record.messages[:first]]), record.messages[first]
        hashes = hashed(prompt) + hashed(answer.content + str(answer.extra))[:8] + hashed(text)[:8]
        evidence.hashes.setdefault(_APART + path, []).append(hashes)


@lru_cache(maxsize=1024)
def _is_named_beside_text(path: str) -> bool:
    name = path.rpartition(".")[2]
    is_class = may_be_called(name, "class") and not is_metadata(name)
    is_side = may_be_called(name, "prompt", "completion") and not is_metadata(name)
    return (is_class or is_side) and not may_be_called(name, "notes", "rejected")


def needed_fields(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Each with the evidence for it."""
    counts = evidence.counts
    for name, count in counts.items():
        if name.startswith(_NAMED) and 2 * count >= counts[_CHATS] + counts[_TEXTS]:
            yield name.removeprefix(_NAMED), f"its name says that it is content, which {count:,} record(s) have"
        if name.startswith(_OPTIONS) and 2 * count >= counts[_CHATS]:
            yield name.removeprefix(_OPTIONS), f"it holds the options that {count:,} answer(s) name by a letter"
    for name, hashes in evidence.hashes.items():
        path = name.removeprefix(_APART)
        if pairs := _told_apart(hashes, counts[_FREE + path]):
            yield path, f"it alone tells apart {pairs:,} records that have the same prompt and different answers"
    for name, values in evidence.tallies.items():
        if name.startswith(_TASKS) and (values is None or len(values) > 1):
            yield name.removeprefix(_TASKS), "it names several tasks, and the records have no instruction"
    if counts[_CHARACTERS] <= _SHORT_TEXT * counts[_TEXTS]:
        yield from _classes(evidence)


def _classes(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """One column of few values, whatever its name. Of several, those that say where a text came from do not count."""
    tallies = {name.removeprefix(_CLASS): v for name, v in evidence.tallies.items() if name.startswith(_CLASS) and v}
    filled = {path: values for path, values in tallies.items() if 2 * values.total() >= evidence.counts[_TEXTS]}
    few = {path: values for path, values in filled.items() if 2 <= len(values) <= 0.75 * values.total()}
    for path, values in few.items():
        if len(few) == 1 or not is_provenance(path):
            yield path, f"it sorts {values.total():,} short texts into {len(values)} classes"


def is_provenance(path: str) -> bool:
    """Such as license, author or score."""
    name = path.rpartition(".")[2]
    return (is_metadata(name) or name.lower() == "score") and not may_be_called(name, "class")


def _told_apart(hashes: list[str], free_texts: int) -> int:
    """How many records share a prompt that has several answers, and several values of the field."""
    rows = np.frombuffer(bytes.fromhex("".join(hashes)), [("prompt", "u8"), ("answer", "u4"), ("value", "u4")])
    # Single words are a category, unless most records have one of their own.
    if 2 * free_texts < len(rows) and len(np.unique(rows["value"])) < max(5, len(rows) / 2):
        return 0
    rows = rows[np.argsort(rows["prompt"], kind="stable")]
    _, starts, sizes = np.unique(rows["prompt"], return_index=True, return_counts=True)
    varies = [np.minimum.reduceat(rows[n], starts) < np.maximum.reduceat(rows[n], starts) for n in ("answer", "value")]
    return int(sizes[varies[0] & varies[1]].sum())
