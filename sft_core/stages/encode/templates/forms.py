"""The forms in which servers pass a chat to a template. Each template takes some of them."""

import hashlib
import json
import re
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any

from sft_core.data.images import MARK, replace_placeholders
from sft_core.data.records import Message, Tools
from sft_core.stages.encode.templates.jinja import Chat
from sft_core.stages.encode.tokens.controls import Controls

THOUGHT_KEYS = ("reasoning_content thinking", "reasoning_content", "reasoning", "thought", "tool_plan")
"""The keys of a message that can hold its reasoning. transformers passes the first two together."""


@dataclass(frozen=True)
class EscapedMessage:
    """A message with its pieces apart, and with stand-ins for the control tokens that were typed in it."""

    role: str
    text: str
    train: bool = False
    thought: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    as_typed: str | None = None
    """Its thought and text, if they came as one text with a <think> block."""
    other: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0

    @classmethod
    def of(cls, message: Message, typed: Controls) -> "EscapedMessage":
        other = typed.escape(message.extra or {})
        thought, calls = other.pop("reasoning_content", None), other.pop("tool_calls", [])
        role = "developer" if message.is_developer else message.role
        if message.images:  # No answer has any.
            text = typed.escape(replace_placeholders(message.content, message.images, MARK))
            return cls(role, text, other=other)
        space, _, rest = message.content.partition("<think>")
        inside, closer, text = rest.partition("</think>")
        if role != "assistant" or thought or space.strip() or not closer:
            return cls(role, typed.escape(message.content), message.train, thought, calls, None, other, message.weight)
        thought, text = typed.escape(inside), typed.escape(text)
        as_typed = f"{space}<think>{thought}</think>{text}"
        return cls(role, text.lstrip("\n"), message.train, thought.strip("\n"), calls, as_typed, other, message.weight)

    def without_thought(self) -> "EscapedMessage":
        return replace(self, thought=None, as_typed=None)


@dataclass(frozen=True)
class Form:
    in_parts: frozenset[str] = frozenset()
    """The roles whose content is [{"type": "text", "text": …}] in place of a string."""
    thought: str | None = THOUGHT_KEYS[0]
    """One of THOUGHT_KEYS; "parts"; "inline", as a <think> block; "as typed", only where it came as one; or None."""
    needs_thought: bool = False
    """Whether an answer with no reasoning is passed with an empty one."""
    arguments_as_text: bool = False
    omits_empty_text: bool = False
    """Whether a message that only calls has no content, which is what transformers makes of None."""
    keeps_call_text: bool = True
    bare_calls: bool = False
    bare_tools: bool = False
    """With `bare_calls`: whether each is the function itself, and not {"type": "function", "function": …}."""
    no_tools_is_empty: bool = False
    linked: bool = False
    """Whether calls get ids of nine letters and digits, and results get their call's id and name."""
    result_role: str = "tool"
    developer_role: str = "system"

    def chat(self, messages: list[EscapedMessage]) -> Chat:
        return [self.message(said) for said in (link_calls(messages) if self.linked else messages)]

    def tools(self, tools: Tools) -> Tools:
        if not tools:
            return [] if self.no_tools_is_empty else None
        return [tool["function"] for tool in tools] if self.bare_tools else tools

    def message(self, said: EscapedMessage) -> dict[str, Any]:
        role = {"tool": self.result_role, "developer": self.developer_role}.get(said.role, said.role)
        text = "" if said.calls and not self.keeps_call_text else said.text
        message = {"role": role, "content": self._content(said, text)} | said.other
        if self.needs_thought and said.role == "assistant":
            message |= dict.fromkeys(THOUGHT_KEYS[0].split(), "")
        if said.thought is not None and self.thought in THOUGHT_KEYS:
            message |= dict.fromkeys(str(self.thought).split(), said.thought)
        if said.calls:
            message["tool_calls"] = [self._call(call) for call in said.calls]
            if self.omits_empty_text and not message["content"]:
                del message["content"]
        return message

    def _content(self, said: EscapedMessage, text: str) -> Any:
        if MARK in text:
            pieces = filter(None, re.split(f"({MARK})", text))
            return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]
        if said.thought and self.thought == "parts":
            return [{"type": "thinking", "thinking": said.thought}, {"type": "text", "text": text}]
        if said.as_typed and self.thought in ("inline", "as typed"):
            text = said.as_typed
        elif said.thought and self.thought == "inline":
            text = f"<think>\n{said.thought}\n</think>\n\n{text}"
        if said.role.replace("developer", "system") in self.in_parts:
            return [{"type": "text", "text": text}]
        return text

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if self.bare_calls:
            return function | ({"id": call["id"]} if "id" in call else {})
        return call | {"function": function}


def link_calls(messages: list[EscapedMessage], keep_ids: bool = False) -> list[EscapedMessage]:
    """Gives each call an id, and each result its call's id and name. One that names no waiting call answers the first.

    Mistral's templates insist on nine letters and digits, so any other id is replaced, unless `keep_ids`.
    """
    kept = {call["id"] for said in messages for call in said.calls if call.get("id")} if keep_ids else set()
    linked, count = [], 0
    waiting: OrderedDict[int, dict[str, Any]] = OrderedDict()
    numbers: defaultdict[str | None, deque[int]] = defaultdict(deque)  # Of the waiting calls, by the id they came with.
    for said in messages:
        if said.calls:
            waiting, numbers = OrderedDict(), defaultdict(deque)
            for number, call in enumerate(said.calls):
                waiting[number] = _with_id(call, count + number, kept)
                numbers[call.get("id")].append(number)
            count += len(waiting)
            said = replace(said, calls=list(waiting.values()))
        elif said.role == "tool" and waiting:
            named = numbers[said.other.get("tool_call_id")]
            while named and named[0] not in waiting:
                named.popleft()
            call = waiting.pop(named[0] if named else next(iter(waiting)))
            said = replace(said, other={"name": call["function"]["name"]} | said.other | {"tool_call_id": call["id"]})
        linked.append(said)
    return linked


def _with_id(call: dict[str, Any], number: int, kept: set[str]) -> dict[str, Any]:
    if call.get("id") in kept or re.fullmatch(r"[A-Za-z0-9]{9}", call.get("id", "")):
        return call
    made = f"call{number:05}"
    while made in kept:
        made = hashlib.sha256(made.encode()).hexdigest()[:9]
    return call | {"id": made}
