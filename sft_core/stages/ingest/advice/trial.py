"""Tries settings on a sample of objects, before they are given as advice."""

from dataclasses import dataclass, replace
from typing import Any

from sft_core.data.ledger import Ledger
from sft_core.data.records import EQUAL_ANSWERS, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.labels import UNDESIRABLE
from sft_core.stages.ingest.schemas.mapper import Mapper
from sft_core.stages.ingest.schemas.options import MapOptions
from sft_core.stages.ingest.schemas.unused_content import needed_fields
from sft_core.stages.ingest.values import SpellingLostError, as_parsed

Sample = list[dict[str, Any]]
_ENOUGH = 0.75
"""Of a sample. Real files have some bad records."""


@dataclass(frozen=True)
class Trial:
    options: MapOptions
    sample: Sample

    def reads(self, settings: dict[str, Any]) -> bool:
        """Whether they make records of the sample, and leave out no field that those need."""
        ledger = self._read(settings)
        return ledger is not None and not any(needed_fields(ledger.evidence))

    def uses(self, path: str, settings: dict[str, Any]) -> bool:
        """Whether they read the sample with this field, and lose none of its text that is read now, but an answer."""
        before, after = self._read({}), self._read(settings)
        if after is None or path in after.unused_fields:
            return False
        lost = after.unused_fields.keys() - (before or after).unused_fields.keys()
        return len(lost) <= ("completion" in settings.get("columns", {}))

    def answers_last(self, settings: dict[str, Any]) -> bool:
        """Whether the first chat ends with an answer."""
        try:
            (record, *_) = Mapper(replace(self.options, **settings), Ledger())(as_parsed(self.sample[0]))
        except RecordError:
            return False
        return bool(record.messages) and record.messages[-1].role == "assistant"

    def _read(self, settings: dict[str, Any]) -> Ledger | None:
        ledger, good = Ledger(), 0
        try:
            mapper = Mapper(replace(self.options, **settings), ledger)
        except ValueError:  # A column's name that a prompt cannot hold.
            return None
        for value in self.sample:
            try:
                try:
                    records = mapper(value)
                except SpellingLostError:
                    records = mapper(as_parsed(value))
            except RecordError as error:
                good += error.reason in (UNDESIRABLE, EQUAL_ANSWERS)
            else:
                good += all(map(_teaches, records))
                ledger.evidence.count_records(records)
        return ledger if good >= _ENOUGH * len(self.sample) else None


def _teaches(record: Record) -> bool:
    """Whether it has an answer, and something that prompts it."""
    if record.kind in ("text", "tokens"):
        return bool(record.tokens or record.messages[0].content.strip())
    is_prompted = False
    for message in record.messages:
        if is_prompted and message.train and (message.content.strip() or message.calls_tools):
            return True
        is_prompted = is_prompted or (message.role == "user" and bool(message.content.strip()))
    return False
