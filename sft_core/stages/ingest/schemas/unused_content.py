"""Whether the records of a source need a field that no schema used: as part of the prompt, or as the answer.

Its name may say so. Otherwise the data must: it alone tells two records apart, or it sorts short texts into classes.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from sft_core.data.evidence import Evidence, hashed
from sft_core.data.records import Record
from sft_core.stages.ingest.schemas.choices import answer_needs
from sft_core.stages.ingest.schemas.unused import (
    is_bookkeeping,
    is_metadata,
    is_row_number,
    leaves,
    may_be_called,
    may_be_content,
)

_NEVER_A_PROMPT = ("completion", "reasoning", "desirable", "rejected", "notes", "chosen", "summary")
_FREE_TEXT = re.compile(r"\w\W{0,3}\s+\W{0,3}\w|[\u0e00-\u0e7f\u3040-\u9fff]{4}")
"""Two words, or four characters of a script that has no spaces."""
_SHORT_TEXT, _LONG_DESCRIPTION, _START_OF_QUESTION = 1000, 60, 60
_TASKS, _OPTIONS = "tasks in ", "options in "
_NAMED, _FREE, _APART, _CLASS = "named as content ", "free text in ", "tells apart ", "classes in "
_HASHES = np.dtype([("prompt", "u8"), ("answer", "u4"), ("value", "u4"), ("is_content", "?")])


def is_evidence(path: str, value: Any, record: Record) -> bool:
    """Whether this value could show that its field is needed. No other record has a say, and so nor has their order."""
    test = _test_of_values(path, record.kind)
    return test is not None and test(value, record) and not is_row_number(path, value)


@lru_cache(maxsize=1024)
def possible_evidence(paths: tuple[str, ...], kind: str) -> tuple[str, ...]:
    """Those of these fields whose names do not rule it out, as that of an id does."""
    return tuple(path for path in paths if _test_of_values(path, kind))


def is_description(path: str, value: Any, record: Record) -> bool:
    """A short text under a name such as `source` says where a chat came from. A long one may be its content."""
    is_short = isinstance(value, str) and len(value) < _LONG_DESCRIPTION
    return is_short and _test_of_values(path, record.kind) is _is_free_text


def may_hold_evidence(path: str, kind: str, has_text: bool) -> bool:
    """For a column, of which only the name and the type are known. Without `has_text` it holds numbers or flags."""
    return _test_of_values(path, kind) is not None and (has_text or kind != "chat")


def is_named_as_content(path: str, kind: str) -> bool:
    """Whether the name alone may stop a build."""
    if kind == "chat":
        return _test_of_values(path, kind) is _is_no_number and may_be_called(path, "input")
    return _is_named_beside_text(path)


@lru_cache(maxsize=4096)
def _test_of_values(path: str, kind: str) -> Callable[[Any, Record], bool] | None:
    """What the name leaves to each value. It is quick, since it runs for every record. None: no value is evidence."""
    name = path.rpartition(".")[2]
    if kind == "parallel" or is_bookkeeping(name):
        return None
    if kind != "chat" and _is_named_beside_text(path):
        return _is_filled
    if kind != "chat":
        return None if kind == "tokens" or may_be_called(name, "split") else _is_no_object
    if may_be_called(path, *_NEVER_A_PROMPT):
        return None if is_metadata(name) else _holds_the_options
    if _names_a_task(name):
        return _is_text
    return _is_free_text if is_metadata(name) else _is_no_number


def _is_filled(value: Any, _: Record) -> bool:
    return value not in (None, "", [], {})


def _is_no_object(value: Any, record: Record) -> bool:
    return not isinstance(value, dict) and _is_filled(value, record)


def _is_no_number(value: Any, record: Record) -> bool:
    return not isinstance(value, int | float) and _is_filled(value, record)


def _is_text(value: Any, _: Record) -> bool:
    return isinstance(value, str) and value != ""


def _is_free_text(value: Any, _: Record) -> bool:
    return isinstance(value, str) and _FREE_TEXT.search(value) is not None


def _holds_the_options(value: Any, record: Record) -> bool:
    messages = record.messages
    return len(messages) > 1 and answer_needs(value, messages[-2].content, messages[-1].content)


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
    elif is_description(path, value, record):
        _note_hashes(path, text, record, evidence, is_free=is_free, is_content=False)
    elif _holds_the_options(value, record):
        evidence.counts[_OPTIONS + path] += 1
    elif may_be_content(text) and not may_be_called(path, *_NEVER_A_PROMPT):
        is_named = may_be_called(path, "input") or (may_be_called(path, "choices") and isinstance(value, list))
        if trusts_names and is_free and is_named and not _is_a_rendering(text, record):
            evidence.counts[_NAMED + path] += 1
        _note_hashes(path, text, record, evidence, is_free=is_free, is_content=True)


def _note_hashes(path: str, text: str, record: Record, evidence: Evidence, is_free: bool, is_content: bool) -> None:
    """One row of `_HASHES`."""
    evidence.counts[_FREE + path] += is_free
    first = next((index for index, message in enumerate(record.messages) if message.train), 0)
    prompt, answer = "\0".join([message.content for message in record.messages[:first]]), record.messages[first]
    hashes = hashed(prompt) + hashed(answer.content + str(answer.extra))[:8] + hashed(text)[:8]
    evidence.hashes.setdefault(_APART + path, []).append(hashes + ("01" if is_content else "00"))


def _is_a_rendering(text: str, record: Record) -> bool:
    question = next((m.content[:_START_OF_QUESTION] for m in record.messages if m.role == "user"), "")
    return " " in question and question.partition("\n")[0] in text


@lru_cache(maxsize=1024)
def _is_named_beside_text(path: str) -> bool:
    name = path.rpartition(".")[2]
    is_class = may_be_called(name, "class") and not is_metadata(name)
    is_side = may_be_called(name, "prompt", "completion") and not is_metadata(name)
    return (is_class or is_side) and not may_be_called(name, "notes", "rejected")


def needed_fields(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Each with the evidence for it."""
    counts, records = evidence.counts, evidence.records
    for name, count in counts.items():
        if name.startswith(_NAMED) and 2 * count >= records.total():
            yield name.removeprefix(_NAMED), f"its name says that it is content, which {count:,} record(s) have"
        if name.startswith(_OPTIONS) and 2 * count >= records["chat"]:
            yield name.removeprefix(_OPTIONS), f"it holds the options that {count:,} answer(s) name by a letter"
    for name, hashes in evidence.hashes.items():
        path = name.removeprefix(_APART)
        if pairs := _told_apart(hashes, counts[_FREE + path]):
            yield path, f"it alone tells apart {pairs:,} records that have the same prompt and different answers"
    for name, values in evidence.tallies.items():
        if name.startswith(_TASKS) and (values is None or len(values) > 1):
            yield name.removeprefix(_TASKS), "it names several tasks, and the records have no instruction"
    if evidence.text_characters <= _SHORT_TEXT * records["text"]:
        yield from _classes(evidence)


def _classes(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """One column of few values, whatever its name. Of several, those that say where a text came from do not count."""
    tallies = {name.removeprefix(_CLASS): v for name, v in evidence.tallies.items() if name.startswith(_CLASS) and v}
    filled = {path: values for path, values in tallies.items() if 2 * values.total() >= evidence.records["text"]}
    few = {path: values for path, values in filled.items() if 2 <= len(values) <= 0.75 * values.total()}
    for path, values in few.items():
        if len(few) == 1 or not is_provenance(path):
            yield path, f"it sorts {values.total():,} short texts into {len(values)} classes"


def is_provenance(path: str) -> bool:
    """Such as license, author or score."""
    name = path.rpartition(".")[2]
    return (is_metadata(name) or name.lower() == "score") and not may_be_called(name, "class")


def _told_apart(hashes: list[str], free_texts: int) -> int:
    """How many records share a prompt that has several answers, and several values that are not all descriptions."""
    rows = np.frombuffer(bytes.fromhex("".join(hashes)), _HASHES)
    # Single words are a category, unless most records have one of their own.
    if 2 * free_texts < len(rows) and len(np.unique(rows["value"])) < max(5, len(rows) / 2):
        return 0
    rows = rows[np.argsort(rows["prompt"], kind="stable")]
    _, starts, sizes = np.unique(rows["prompt"], return_index=True, return_counts=True)
    varies = [np.minimum.reduceat(rows[n], starts) < np.maximum.reduceat(rows[n], starts) for n in ("answer", "value")]
    has_content = np.logical_or.reduceat(rows["is_content"], starts)
    return int(sizes[varies[0] & varies[1] & has_content].sum())
