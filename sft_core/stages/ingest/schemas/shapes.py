"""Schemas: which fields make which records.

To add one, write a function from `Fields` to records and list it in `SCHEMAS`. New column names go in `config.fields`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.labels import truth_of
from sft_core.stages.ingest.schemas.messages import MessageReader, is_chat, is_message
from sft_core.stages.ingest.schemas.unused import UnusedFields
from sft_core.stages.ingest.values import MAX_DEPTH, lines_of, structure_in, structure_of, too_deep

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


@dataclass(slots=True)
class Fields:
    """The fields of one object. Those that a schema does not take are unused."""

    values: dict[str, Any]
    names: dict[str, str]
    """The file's own name for each. All objects with the same keys share this."""
    mapped: set[str]
    """Those that the user named."""
    read_messages: MessageReader
    unused: UnusedFields
    warn: Callable[[str], None]

    def text(self, field: str) -> str:
        """A list is one item a line, but an answer that is a list may as well be several to choose from."""
        value, name = self.values.pop(field), self.names[field]
        is_ambiguous = field in ("completion", "chosen", "summary", "text", "src", "trg") and field not in self.mapped
        if is_ambiguous and isinstance(value, list):
            remedy = f"Choose one with columns: {{{field}: {name}.0}}, or all, one a line, with {{{field}: {name}}}."
            raise RecordError("invalid_field", f'"{name}" is a list, and must be text. {remedy}')
        return lines_of(value, name)

    def messages(self, field: str) -> list[Message]:
        value = self.values.pop(field)
        return self.read_messages([value] if type(value) is dict and is_message(value) else value, self.names[field])

    def holds_messages(self, field: str) -> bool:
        """As a list, or as a cell that spells one. An answer that spells a whole chat is meant as text."""
        value = self.values.get(field)
        if not isinstance(value, str):
            return is_message(value) or (isinstance(value, list) and all(isinstance(item, dict) for item in value))
        written = structure_in(value)
        if written is value and _OPENS_MESSAGES.match(value):
            self.warn(f'some "{self.names[field]}" looks like a list of messages, but is no valid one, so it is text.')
        if field == "completion":
            return is_chat(written) and all(message.get("role") in ("assistant", "tool") for message in written)
        return is_chat(written)


def _messages(fields: Fields) -> list[Record]:
    messages = _listed_messages(fields)
    if "completion" in fields.values and messages and messages[-1].role != "assistant":
        messages += _answer(fields, "completion")
    return [Record("chat", messages)]


def _gemini(fields: Fields) -> list[Record]:
    return [Record("chat", fields.messages("contents"))]


def _instruction(fields: Fields) -> list[Record]:
    only_last_is_answer = fields.holds_messages("prompt")
    context = _context(fields)
    if only_last_is_answer:
        context = [message.as_context() for message in context]
    return [Record("chat", context + _answer(fields, "completion"))]


def _preference(fields: Fields) -> list[Record]:
    """`chosen` is an answer to the prompt, or a whole chat."""
    chat = _transcript(fields, "chosen") or _answer(fields, "chosen")
    if not any(message.role == "user" for message in chat):
        chat = (_transcript(fields, "prompt")[:-1] or _context(fields)) + chat
    return [Record("chat", [message.as_context() for message in chat[:-1]] + chat[-1:])]


def _openai_preference(fields: Fields) -> list[Record]:
    request, name = dict(structure_of(fields.values.pop("input"), "input", dict)), fields.names["input"]
    for field in ("messages", "tools"):
        if request.get(field) is not None:
            fields.values[field] = request.pop(field)
            fields.names = fields.names | {field: f"{name}.{field}"}
    for key, value in request.items():
        fields.unused.note(f"{name}.{key}", value, None)
    context = [message.as_context() for message in _context(fields)]
    return [Record("chat", context + _answer(fields, "preferred_output"))]


def _summary(fields: Fields) -> list[Record]:
    texts = [fields.text("prompt") if "prompt" in fields.values else "Summarize this dialogue:"]
    if "dialogue" in fields.values:
        texts.append(fields.text("dialogue"))
    return [Record("chat", [Message("user", "\n".join(filter(None, texts))), *_answer(fields, "summary")])]


def _parallel(fields: Fields) -> list[Record]:
    return [Record("parallel", [Message("user", fields.text("src")), Message("assistant", fields.text("trg"), True)])]


def _text(fields: Fields) -> list[Record]:
    return [Record("text", [Message("assistant", fields.text("text"), True)])]


def _tree(fields: Fields) -> list[Record]:
    """Open Assistant's: a chat for each path from the root. Paths share a group, and train each answer once."""
    root = structure_in(fields.values.pop("prompt"))
    paths = list(_paths(root, [], fields))
    group = paths[0][0].content
    records, trained = [], set[int]()
    for path in paths:
        messages = [message.as_context() if id(message) in trained else message for message in path]
        trained.update(map(id, path))
        if any(message.train for message in messages):
            records.append(Record("chat", messages, group=group))
        elif len(paths) > 1:
            fields.unused.note(f"{fields.names['prompt']}.replies (with no answer to train)", path[-1].content, None)
    return records or [Record("chat", paths[0], group=group)]


def _paths(node: dict[str, Any], before: list[Message], fields: Fields) -> Iterator[list[Message]]:
    if len(before) > MAX_DEPTH:
        raise too_deep()
    message = {key: value for key, value in node.items() if key != "replies"}
    path = before + fields.read_messages([message], fields.names["prompt"])
    is_withdrawn = truth_of(node.get("deleted")) or truth_of(node.get("review_result")) is False
    replies = [] if is_withdrawn else structure_of(node.get("replies") or [], "replies", list)
    if not replies:
        yield path
    for reply in replies:
        yield from _paths(structure_of(reply, "replies", dict), path, fields)


def _listed_messages(fields: Fields) -> list[Message]:
    """Bare texts, as in UltraChat, are questions and answers in turn."""
    value = fields.values["messages"] = structure_in(fields.values["messages"])
    first = value[0] if type(value) is list and value else None
    if type(first) is str and len(value) % 2 == 0 and type(structure_in(first)) is str:
        pairs = zip(value[::2], value[1::2], strict=True)
        fields.values["messages"] = [{"human": question, "assistant": answer} for question, answer in pairs]
    return fields.messages("messages")


def _context(fields: Fields) -> list[Message]:
    """All that comes before an answer."""
    if "messages" in fields.values and not {"prompt", "input"} & fields.mapped:
        return _listed_messages(fields)
    if fields.holds_messages("prompt"):
        return fields.messages("prompt")
    if "prompt" not in fields.values and fields.holds_messages("input"):
        return [message.as_context() for message in fields.messages("input")]
    texts = [fields.text(field) for field in ("prompt", "input") if field in fields.values]
    return [*_history(fields), Message("user", "\n".join(filter(None, texts)))]


def _history(fields: Fields) -> list[Message]:
    if "history" not in fields.values:
        return []
    history = structure_of(fields.values["history"], fields.names["history"], list)
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [{"human": question, "assistant": answer} for question, answer in history]
    fields.values["history"] = history
    return fields.messages("history")


def _answer(fields: Fields, field: str) -> list[Message]:
    if fields.holds_messages(field):
        return fields.messages(field)
    return [Message("assistant", fields.text(field), True)]


def _transcript(fields: Fields, field: str) -> list[Message]:
    """A chat in one string, as in Anthropic's HH data. Empty if the field holds none."""
    value = fields.values.get(field)
    parts = _SPEAKER.split(value) if isinstance(value, str) else []
    speakers, texts = parts[1::2], parts[2::2]
    if not speakers or parts[0] or (speakers[0], speakers[-1]) != ("Human", "Assistant"):
        return []
    if field == "prompt" and texts[-1].strip():
        return []
    del fields.values[field]
    roles = ["user" if speaker == "Human" else "assistant" for speaker in speakers]
    return [Message(role, text.strip(), role == "assistant") for role, text in zip(roles, texts, strict=True)]


class Schema(NamedTuple):
    name: str
    """For reports. A {field} stands for the key that holds it."""
    needs: set[str]
    read: Callable[[Fields], list[Record]]
    takes_prompt: bool = False
    """Whether the `prompt` setting writes its user turn."""
    accepts: Callable[[dict[str, Any]], bool] | None = None
    """For a schema whose keys do not say enough: whether the values, by field, are its own."""


def _is_tree(values: dict[str, Any]) -> bool:
    root = structure_in(values["prompt"])
    return is_message(root) and ("replies" in root or root.get("role") == "prompter")


SCHEMAS = [
    Schema("preference", {"chosen"}, _preference, True),
    Schema("{messages}", {"messages"}, _messages),
    Schema("{prompt}/{completion}", {"prompt", "completion"}, _instruction, True),
    Schema("{input}/{completion}", {"input", "completion"}, _instruction, True),
    Schema("dialogue/summary", {"dialogue", "summary"}, _summary, True),
    Schema("parallel", {"src", "trg"}, _parallel),
    Schema("preference", {"input", "preferred_output"}, _openai_preference),
    Schema("text", {"text"}, _text),
    Schema("gemini", {"contents"}, _gemini, accepts=lambda values: isinstance(structure_in(values["contents"]), list)),
    Schema("tree", {"prompt"}, _tree, accepts=_is_tree),
]
"""The first whose fields are all there is used."""
