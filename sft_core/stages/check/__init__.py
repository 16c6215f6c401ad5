"""The check stage: counts the records that look wrong. It leaves out secrets, and what `reject_on` names."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.base import FILTERED, RecordStage
from sft_core.stages.check import patterns
from sft_core.stages.check.repetition import find_echo, find_loop

SECRET = "secret"
_FAULTS_OF_ANSWERS = ("loop", "echo", "refusal", "html")
"""A rejected or undesirable answer is there to show such faults."""


@dataclass(frozen=True)
class Check(RecordStage):
    name = "check"
    expected_reasons = (FILTERED,)

    reject_on: Sequence[str]
    keep_secrets: bool | None

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            rejected = set()
            for index, found in _findings(records).items():
                for check, excerpt in found.items():
                    ledger.flag(records[index], check, excerpt)
                if error := self._reject(found):
                    ledger.reject(records[index], error)
                    rejected.add(index)
            yield [record for index, record in enumerate(records) if index not in rejected] if rejected else records

    def _reject(self, found: dict[str, str]) -> RecordError | None:
        if check := next((check for check in self.reject_on if check in found), ""):
            return RecordError(FILTERED, f"{check}: {found[check]}")
        if SECRET in found and not self.keep_secrets:
            remedy = "Revoke and remove it, or if it is harmless, set keep_secrets: true."
            return RecordError(SECRET, f"it holds a key or token: {found[SECRET]} {remedy}")
        return None


def _findings(records: list[Record]) -> dict[int, dict[str, str]]:
    """For each record that has any, by its index: an excerpt for each check. One walk serves all checks."""
    found: dict[int, dict[str, str]] = defaultdict(dict)
    encoded = []
    for index, record in enumerate(records):
        prompt, has_extras, texts = (
            "",
            bool(record.tools or record.columns or record.template_kwargs or record.rejected),
            [],
        )
        for message in record.messages:
            text = message.content
            texts.append(text.encode())
            has_extras = has_extras or message.extra is not None
            if not message.train:
                prompt = text if message.role == "user" else ""
                continue
            if excerpt := find_loop(text, prompt) or (message.extra and find_loop(_reasoning(message), prompt)):
                found[index].setdefault("loop", excerpt)
            if excerpt := find_echo(prompt, text):
                found[index].setdefault("echo", excerpt)
        if has_extras:
            texts.append(_extras(record).encode())
        encoded.append(b"\0".join(texts))
    for index, check, excerpt in _patterns(records, encoded):
        found[index].setdefault(check, excerpt)
    for index, checks in found.items():
        for check in _FAULTS_OF_ANSWERS if records[index].desirable is False else ():
            checks.pop(check, None)
        if SECRET in checks:  # Text beside a key may be its password, or the other half of it.
            checks.update(dict.fromkeys(checks.keys() - {SECRET}, "not shown, since it holds a secret"))
    return dict(sorted(found.items()))


def _reasoning(message: Message) -> str:
    return str((message.extra or {}).get("reasoning_content", ""))


def _patterns(records: list[Record], encoded: list[bytes]) -> Iterator[tuple[int, str, str]]:
    """RE2 rules out nearly all records, in a small part of the time that Python's own patterns would take."""
    any_hint, hints = patterns.compiled_hints()
    whole, starts = b"\0".join(encoded), [0, *accumulate(len(text) + 1 for text in encoded)]
    index = -1
    while match := any_hint.search(whole, starts[index + 1]):
        index = bisect_right(starts, match.start()) - 1
        for check, hint in hints.items():
            record = records[index]
            if hint.search(encoded[index]) and (excerpt := patterns.find(check, record, _extras(record))):
                yield index, check, excerpt


def _extras(record: Record) -> str:
    """Its reasoning, calls, tools, variables, further columns and rejected answer, as one text."""
    items = [item for message in record.all_messages for item in (message.extra or {}).values()] + (record.tools or [])
    items += [message.content for message in record.rejected or ()]
    items += [*(record.template_kwargs or {}).values(), *filter(None, (record.columns or {}).values())]
    return "\n".join(item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in items)
