"""The ending of `sft export`: the kept records go to train.jsonl and val.jsonl, as OpenAI messages or as text."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from sft_core.config.recipe import Recipe, TrainOn
from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.data.rows import as_lists
from sft_core.pipeline import accounts
from sft_core.pipeline.as_text import KeptRecord, kept_as_text
from sft_core.stages.base import RecordStage
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.templates.forms import Said, link_calls
from sft_core.store.manifest import RecordCounts
from sft_core.store.storage import Store

REJECTS = "export.rejects"
_FILES = {"train": "train.jsonl", "val": "val.jsonl"}


@dataclass(frozen=True)
class ExportSummary:
    lines: dict[str, int]
    """Of each side."""
    records: RecordCounts
    warnings: list[str]


@dataclass(frozen=True)
class _AsOpenAi(RecordStage):
    name = "export"

    train_on: TrainOn

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            for record in records:
                record.as_json = _dumps((record.columns or {}) | self._fields(record)).encode()
            yield records

    def _fields(self, record: Record) -> dict[str, Any]:
        if record.kind == "text":
            return {"text": record.messages[0].content}
        if record.kind == "tokens":
            return as_lists(Rows.of(np.array(record.tokens, np.int32), [len(record.tokens)]).examples().row(0))
        *earlier, last = record.messages
        earlier = [message.as_context() for message in earlier] if self.train_on == "last-turn" else earlier
        messages = _with_linked_ids(list(map(_message, [*earlier, last])))
        optional = {"tools": record.tools, "chat_template_kwargs": record.template_kwargs}
        return {"messages": messages} | {key: item for key, item in optional.items() if item}


def export(recipe: Recipe, force: bool = False) -> ExportSummary:
    lines = dict.fromkeys(_FILES, 0)
    with kept_as_text(recipe, _AsOpenAi, Store(recipe.out), [*_FILES.values(), REJECTS], force) as kept:
        accounts.check_rejects(kept.plan.setup, kept.selection, kept.ledger)
        for side, name in _FILES.items():
            with kept.files[name].open("wb") as file:
                for record in kept.records(val=side == "val"):
                    file.write(_with_context(record) + b"\n")
                    lines[side] += 1
    warnings = accounts.warnings(kept.plan.setup, kept.selection, kept.ledger)
    return ExportSummary(lines, accounts.record_counts(kept.selection, kept.ledger), warnings)


def _with_context(record: KeptRecord) -> bytes:
    """Answers that training has get the weight 0, as in the shards."""
    if not record.shared_answers:
        return record.json
    fields = json.loads(record.json)
    answers = [m for m in fields.get("messages", [])[:-1] if m["role"] == "assistant" and m.get("weight") != 0]
    for answer in answers[: record.shared_answers]:
        answer["weight"] = 0
    return _dumps(fields).encode()


def _message(message: Message) -> dict[str, Any]:
    written = {"role": "developer" if message.is_developer else message.role, "content": message.content}
    fields: dict[str, Any] = written | (message.extra or {})
    if message.spans:
        ends = accumulate(len(piece) for piece, _ in message.spans)
        fields["train_detail"] = [
            {"begin_offset": end - len(piece), "end_offset": end - 1, "train": is_trained}
            for (piece, is_trained), end in zip(message.spans, ends, strict=True)
            if piece
        ]
    if "tool_calls" in fields:
        fields["tool_calls"] = list(map(_call, fields["tool_calls"]))
    return fields | {"weight": 0} if message.role == "assistant" and not message.train else fields


def _with_linked_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenAI and Mistral refuse a call with no id, and a result that names no call."""
    said = [Said(message["role"], "", calls=message.get("tool_calls", []), other=message) for message in messages]
    given = {call["id"] for each in said for call in each.calls if call.get("id")}
    for message, linked in zip(messages, link_calls(said, keep_ids=True), strict=True):
        if linked.calls:
            message["tool_calls"] = linked.calls
        elif "tool_call_id" in linked.other and message.get("tool_call_id") not in given:
            message["tool_call_id"] = linked.other["tool_call_id"]
    return messages


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI takes the arguments as a string."""
    return call | {"function": call["function"] | {"arguments": _dumps(call["function"]["arguments"])}}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # orjson refuses the huge integers that tool calls can hold.
