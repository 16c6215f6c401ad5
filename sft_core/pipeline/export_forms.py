"""The JSON in which `sft export` writes a record: OpenAI's messages, TRL's preference forms, a text or a row of ids."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from sft_core.data.examples import Kind
from sft_core.data.images import MARK, replace_placeholders
from sft_core.data.ledger import Ledger
from sft_core.data.records import LARGEST_WEIGHT, SMALLEST_WEIGHT, Message, Record
from sft_core.data.rows import as_lists
from sft_core.stages.encode import EncoderStage
from sft_core.stages.encode.overlong import exchange_starts
from sft_core.stages.encode.preferences import preference_table
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.templates.forms import EscapedMessage, link_calls

WEIGHT_COLUMN = "loss_weight"
"""Holds the weight of a record whose messages cannot. The ledger counts those under this name."""
Fields = dict[str, Any]


@dataclass(frozen=True)
class AsJson(EncoderStage):
    """A record gets one line, but a pair in a labelled dataset gets one for each answer."""

    name = "export"

    kind: Kind

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            for record in records:
                weighted = self._with_weight_in_messages(record)
                weight = {WEIGHT_COLUMN: weighted.loss_weight} if weighted.loss_weight != 1 else {}
                ledger.counts[WEIGHT_COLUMN] += len(weight)
                lines = [dumps((record.columns or {}) | fields | weight) for fields in self._lines(weighted)]
                record.as_json = "\n".join(lines).encode()
            yield records

    def _with_weight_in_messages(self, record: Record) -> Record:
        """There it needs no setting to be read. It stays apart where more than the answers is trained."""
        if record.loss_weight == 1 or record.kind != "chat" or self.train_on == "everything":
            return record
        weighted = [_times(message, record.loss_weight) for message in record.all_messages]
        if not all(SMALLEST_WEIGHT <= message.weight <= LARGEST_WEIGHT for message in weighted):
            return record
        count = len(record.messages)
        return replace(record, messages=weighted[:count], rejected=weighted[count:] or None, loss_weight=1)

    def _lines(self, record: Record) -> list[Fields]:
        if record.kind == "text":
            return [{"text": record.messages[0].content}]
        if record.kind == "tokens":
            return [as_lists(Rows.of(np.array(record.tokens, np.int32), [len(record.tokens)]).examples().row(0))]
        optional = {"tools": record.tools, "chat_template_kwargs": record.template_kwargs}
        lines = self._trl_forms(record) if record.is_preference else [self._openai_form(record)]
        return [line | {key: item for key, item in optional.items() if item} for line in lines]

    def _openai_form(self, record: Record) -> Fields:
        *earlier, last = record.messages
        earlier = [message.as_context() for message in earlier] if self.train_on == "last-turn" else earlier
        messages = _with_linked_ids(list(map(_message, [*earlier, last])))
        for message in messages:
            if "tool_calls" in message:
                message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        return {"messages": messages}

    def _trl_forms(self, record: Record) -> list[Fields]:
        """A call's arguments stay an object, since TRL hands them to a chat template as they are."""
        history = self._kept_history(record) if self.kind == "labelled" and record.rejected else record.history
        chats = [_with_linked_ids(list(map(_message, [*history, *answer]))) for answer in record.answers]
        prompt = [{key: item for key, item in said.items() if key != "weight"} for said in chats[0][: len(history)]]
        answers = [chat[len(history) :] for chat in chats]
        if self.kind == "pairs":
            return [{"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}]
        labels = [True, False] if record.rejected else [record.desirable]
        return [
            {"prompt": prompt, "completion": answer, "label": label}
            for answer, label in zip(answers, labels, strict=True)
        ]

    def _kept_history(self, pair: Record) -> list[Message]:
        """What the encoder keeps of it. On a line of its own, the shorter answer might be given more."""
        history, ledger = pair.history, Ledger()
        if not any(message.role == "assistant" for message in history):
            return history

        def lengths(kept: list[Message]) -> list[int]:
            record = replace(pair, messages=[*kept, *pair.answers[0]])
            return list(preference_table(self.encoder, "labelled", [record], ledger)["length"].to_pylist())

        wanted = lengths(history)
        if not ledger.losses:
            return history
        starts = reversed(exchange_starts(history))
        shorter = ([*(m for m in history[:start] if m.role == "system"), *history[start:]] for start in starts)
        return next((kept for kept in shorter if lengths(kept) == wanted), history)


def _times(message: Message, factor: float) -> Message:
    """The product as a shard holds it, in the fewest digits that give that float32."""
    product = np.float32(float(np.float32(message.weight)) * factor)
    return replace(message, weight=float(str(product))) if message.train else message


def _message(message: Message) -> Fields:
    written = {"role": "developer" if message.is_developer else message.role, "content": message.content}
    fields: Fields = written | (message.extra or {})
    if message.images:
        fields["content"] = list(_parts(message))
    if message.spans:
        ends = accumulate(len(piece) for piece, _ in message.spans)
        fields["train_detail"] = [
            {"begin_offset": end - len(piece), "end_offset": end - 1, "train": is_trained}
            for (piece, is_trained), end in zip(message.spans, ends, strict=True)
            if piece
        ]
    weight = message.weight if message.train else 0
    return fields | {"weight": weight} if message.role == "assistant" and weight != 1 else fields


def _parts(message: Message) -> Iterator[Fields]:
    """An image's URL is still its placeholder, so that the cache holds no copy of it."""
    first, *others = replace_placeholders(message.content, message.images, MARK).split(MARK)
    yield from [{"type": "text", "text": first}] if first else []
    for image, text in zip(message.images, others, strict=True):
        yield {"type": "image_url", "image_url": {"url": image.placeholder}}
        yield from [{"type": "text", "text": text}] if text else []


def _with_linked_ids(messages: list[Fields]) -> list[Fields]:
    """OpenAI and Mistral refuse a call with no id, and a result that names no call."""
    said = [
        EscapedMessage(message["role"], "", calls=message.get("tool_calls", []), other=message) for message in messages
    ]
    given = {call["id"] for each in said for call in each.calls if call.get("id")}
    for message, linked in zip(messages, link_calls(said, keep_ids=True), strict=True):
        if linked.calls:
            message["tool_calls"] = linked.calls
        elif "tool_call_id" in linked.other and message.get("tool_call_id") not in given:
            message["tool_call_id"] = linked.other["tool_call_id"]
    return messages


def _with_arguments_as_text(call: Fields) -> Fields:
    """As OpenAI takes them."""
    return call | {"function": call["function"] | {"arguments": dumps(call["function"]["arguments"])}}


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # orjson refuses the huge integers that tool calls can hold.
