"""The fields of one object, and the readers that make a prompt and an answer of them. The schemas use these."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from sft_core.data.ledger import Ledger
from sft_core.data.records import Message
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas import rendered
from sft_core.stages.ingest.schemas.messages import MessageReader, is_chat, is_json_answer, is_message
from sft_core.stages.ingest.schemas.options import MapOptions
from sft_core.stages.ingest.schemas.unused import UnusedFields
from sft_core.stages.ingest.values import (
    ShapeError,
    holds_objects,
    json_of,
    lines_of,
    lines_or_json,
    structure_in,
    structure_of,
)

PROMPT_FIELDS = ("prompt", "question", "input", "context")
"""The parts of a user turn, in their order."""
_ONE_TEXT = ("completion", "chosen", "rejected", "summary", "text", "src", "trg")
_ITEMS_OF_A_RESPONSE = ("function_call", "reasoning", "message")
_CLOSES_MESSAGES = re.compile(r"\}\s{0,20}\]\s{0,20}\w")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


@dataclass(slots=True)
class Fields:
    """The fields of one object. Those that a schema does not take are unused."""

    values: dict[str, Any]
    names: dict[str, str]
    """The file's own name for each. All objects with the same keys share this."""
    mapped: set[str]
    """Those that the user named."""
    whole: dict[str, Any]
    """The object."""
    read_messages: MessageReader
    unused: UnusedFields
    ledger: Ledger
    options: MapOptions
    taken: Sequence[str] = ()
    """Keys of the object that are no field, and were used."""
    form: str | None = None
    """For reports, where the values show more than the schema's name does."""
    answer_messages: int = 0
    """How many the answer has, if it came apart from its prompt."""
    rendered_prompt: str | None = None
    """The prompt as it was written, if a template had rendered it."""
    is_transcript: bool = False
    """Whether the chosen side was a whole chat in one text."""

    def text(self, field: str) -> str:
        """A list is one item a line, but an answer that is a list may as well be several to choose from."""
        value, name = self.values.pop(field), self.names[field]
        is_ambiguous = field in _ONE_TEXT and field not in self.mapped
        if is_ambiguous and isinstance(value, list):
            raise ShapeError("invalid_field", f'"{name}" is a list, and must be text.')
        is_data = field in ("input", "context") or (field in ("prompt", "completion") and field in self.mapped)
        return lines_or_json(value, name) if is_data else lines_of(value, name)

    def messages(self, field: str) -> list[Message]:
        value = self.values.pop(field)
        return self.read_messages([value] if type(value) is dict and is_message(value) else value, self.names[field])

    def holds_messages(self, field: str) -> bool:
        """As a list, or as a cell that spells one. An answer that spells a whole chat is meant as text."""
        value = self.values.get(field)
        if not isinstance(value, str):
            if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
                return is_message(value)
            may_be_data = field in ("completion", "input")  # Which is written as JSON.
            return not may_be_data or any(is_message(i) or i.get("type") in _ITEMS_OF_A_RESPONSE for i in value)
        written = structure_in(value)
        if written is value and self.options.pretemplated is not False and _is_broken_chat(value):
            problem = f'"{self.names[field]}" opens like a list of messages, but is no valid one.'
            raise RecordError("invalid_field", f"{problem} Fix it, or if it is text, set pretemplated: false.")
        if field == "completion":
            return is_chat(written) and all(message.get("role") in ("assistant", "tool") for message in written)
        return is_chat(written)


def _is_broken_chat(text: str) -> bool:
    """A whole list with more after it is a text about that list."""
    return _OPENS_MESSAGES.match(text) is not None and not _CLOSES_MESSAGES.search(text)


def listed_messages(fields: Fields) -> list[Message]:
    """The messages of a chat. Bare texts, as in UltraChat, are questions and answers in turn."""
    value = fields.values["messages"] = structure_in(fields.values["messages"])
    first = value[0] if type(value) is list and value else None
    if type(first) is str and type(structure_in(first)) is str and (len(value) % 2 == 0 or "messages" in fields.mapped):
        turns = zip(cycle(("user", "assistant")), value, strict=False)
        fields.values["messages"] = [{"role": role, "content": text} for role, text in turns]
    elif type(first) is list and all(type(pair) is list and len(pair) == 2 for pair in value):
        fields.values["messages"] = [{"human": question, "assistant": answer} for question, answer in value]
    return fields.messages("messages")


def read_context(fields: Fields) -> list[Message]:
    """All that comes before an answer."""
    if "messages" in fields.values and not {"prompt", "input"} & fields.mapped:
        return listed_messages(fields)
    if fields.holds_messages("prompt"):
        return fields.messages("prompt")
    if fields.values.keys().isdisjoint(PROMPT_FIELDS) and isinstance(structure_in(fields.values.get("contents")), list):
        return fields.messages("contents")
    if "prompt" not in fields.values and fields.holds_messages("input"):
        return [message.as_context() for message in fields.messages("input")]
    texts: list[str] = []
    for field in PROMPT_FIELDS:
        text = fields.text(field) if field in fields.values else ""
        if text and not (field in ("question", "context") and any(text.strip() in other for other in texts)):
            texts.append(text)
    return [*_history(fields), Message("user", "\n".join(texts))]


def _history(fields: Fields) -> list[Message]:
    if "history" not in fields.values:
        return []
    history = structure_of(fields.values["history"], fields.names["history"], list)
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [{"human": question, "assistant": answer} for question, answer in history]
    fields.values["history"] = history
    return fields.messages("history")


def read_answer(fields: Fields, field: str) -> list[Message]:
    if fields.holds_messages(field):
        written, messages = fields.values[field], fields.messages(field)
        is_whole = any(message.role == "user" for message in messages) and not _continues(written, messages, fields)
        fields.answer_messages = 0 if is_whole else len(messages)
        return messages
    value, fields.answer_messages = fields.values[field], 1
    if type(value) is not str and (_is_data(value, fields.names[field]) or _is_mapped_whole(value, field, fields)):
        return [Message("assistant", json_of(fields.values.pop(field)), True)]
    return [Message("assistant", fields.text(field), True)]


def _is_mapped_whole(answer: Any, field: str, fields: Fields) -> bool:
    return field in fields.mapped and holds_objects(answer)


def _continues(written: Any, messages: list[Message], fields: Fields) -> bool:
    """TRL's explicit prompt is a list of messages. What answers it may have further turns of the user."""
    prompt = fields.whole.get(fields.names.get("prompt", ""))
    if fields.options.kind == "sft" or not (isinstance(prompt, list) and isinstance(written, list)):
        return False
    return messages[0].role == "assistant" and written[:1] != prompt[:1]


def _is_data(answer: Any, name: str) -> bool:
    """An answer that is to be written as JSON, and is no choice among several texts."""
    if isinstance(answer, list):
        return holds_objects(answer) and all(map(is_json_answer, answer)) if answer else "." not in name
    return is_json_answer(answer)


def rendered_chat(fields: Fields, field: str) -> list[Message] | None:
    """A whole chat in one string, as in Anthropic's HH data."""
    value = fields.values[field]
    found = rendered.read_chat(value) if fields.options.pretemplated is not False and isinstance(value, str) else None
    return None if found is None or (found.may_be_prose and "prompt" in fields.values) else found.turns
