"""Checks that a row has all of its chat, in the right places. Each check raises RecordError, or notes what is missing.

A row's own text shows what a template does with this content. But a short or repeated piece can seem to be there when
it is not. So `trace` also renders the chat with a sentinel for each piece, which shows what it does with this shape.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from sft_core.data.records import Notes, Tools
from sft_core.errors import RecordError
from sft_core.stages.encode.templates import probe
from sft_core.stages.encode.templates.forms import EscapedMessage
from sft_core.stages.encode.templates.turns import TurnFinder

ANOTHER = "Use a template that has it, with --template."
_TOOLS_DROPPED = f"the template has no place for tool definitions. {ANOTHER}"
_CALLS_DROPPED = "the template drops some of a message's tool calls, or of their arguments. Use another."
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\[bfnrt]")
_SENTINEL = re.compile(r"Zq[A-Za-z]{4,7}\d{1,9}(?:x\d{1,9})?Zq")
_FEW = 64


class Outline(NamedTuple):
    """A message without its content."""

    role: str
    is_in_target: bool
    has_text: bool
    has_thought: bool
    calls: tuple[str, ...]
    """Their names."""
    other: tuple[str, ...]

    @classmethod
    def of(cls, said: EscapedMessage, is_in_target: bool) -> "Outline":
        calls = tuple(call["function"]["name"] for call in said.calls)
        other = tuple(key for key in said.other if key in ("functions", "function_calls"))
        return cls(said.role, is_in_target, bool(said.text.strip()), bool(said.thought), calls, other)


def check_answer(said: EscapedMessage, target: str, notes: Notes) -> None:
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in said.calls]
    if not has_all_words(target, [*leaves(calls), said.other.get("function_calls", "")]):
        raise RecordError("unsupported_tool_calls", _CALLS_DROPPED)
    if not _has_text(target, said.text):
        _text_is_missing(said, notes)
    if not _has_text(target, said.thought or ""):
        notes["reasoning_dropped"] = "the template drops this reasoning, so only the answer is trained."


def check_context(
    messages: list[EscapedMessage], tools: Tools, text: str, flags: re.Pattern[str], notes: Notes
) -> None:
    """A template may act on one of its `flags`, such as /no_think, and take it out."""
    context = [(number, said) for number, said in enumerate(messages, 1) if said.role != "assistant"]
    pieces = [(piece, number, said) for number, said in context for piece in flags.split(said.text)]
    if (missing := _first_missing(text, [piece for piece, _, _ in pieces])) is not None:
        raise _context_is_missing(*pieces[missing][1:])
    if tools and not has_all_words(text, [tool["function"]["name"] for tool in tools]):
        notes["tools_dropped"] = _TOOLS_DROPPED


def trace(like: TurnFinder, outlines: tuple[Outline, ...], has_tools: bool) -> Notes:
    """Checks the row of a chat's last answer, with sentinels for all of its content."""
    messages = [_sentinels(number, outline) for number, outline in enumerate(outlines)]
    names = dict.fromkeys([*(name for outline in outlines for name in outline.calls), "zq_tool"])
    tools = [probe.tool(name, f"ZqTool{number}Zq") for number, name in enumerate(names)] if has_tools else None
    try:
        turn = replace(like, form=replace(like.form, linked=True), messages=messages, tools=tools)[len(messages) - 1]
    except RecordError:  # It wants something of the content, so the row's own text is all there is to check.
        return {}
    notes: Notes = {}
    texts = turn.text[: turn.start], turn.target, turn.text
    in_prompt, in_target, in_row = (Counter(_SENTINEL.findall(text)) for text in texts)
    if tools and not all(tool["function"]["description"] in in_prompt for tool in tools):
        notes["tools_dropped"] = _TOOLS_DROPPED
    for number, (said, outline) in enumerate(zip(messages, outlines, strict=True), 1):
        is_last = number == len(messages)
        if outline.is_in_target:
            _check_once(said, in_target if is_last else in_row, notes)
        elif said.role != "assistant" and said.text and said.text not in in_row:
            raise _context_is_missing(number, said)
        if not is_last and said.text in in_target:
            raise RecordError("template_error", f"the template puts message {number} ({said.role}) inside an answer.")
    return notes


def _sentinels(number: int, outline: Outline) -> EscapedMessage:
    calls = [probe.call(name, f"ZqCall{number}x{index}Zq") for index, name in enumerate(outline.calls)]
    text, thought = f"ZqText{number}Zq" if outline.has_text else "", f"ZqThought{number}Zq"
    other = dict.fromkeys(outline.other, "zq()")
    return EscapedMessage(outline.role, text, False, thought if outline.has_thought else None, calls, None, other)


def _check_once(said: EscapedMessage, target: Counter[str], notes: Notes) -> None:
    """`target` counts the sentinels in it."""
    counts = [target[call["function"]["arguments"]["x"]] for call in said.calls]
    if 0 in counts:
        raise RecordError("unsupported_tool_calls", _CALLS_DROPPED)
    if said.text and said.text not in target:
        _text_is_missing(said, notes)
    if max([*counts, target[said.text]]) > 1:
        raise RecordError("template_error", "the template writes a part of an answer twice. Use another.")


def _text_is_missing(said: EscapedMessage, notes: Notes) -> None:
    if not said.calls:
        raise RecordError("text_dropped", "the template drops or alters the text of an answer. Use another.")
    notes["call_text_dropped"] = "the template drops the text of a message that also calls a tool."


def _context_is_missing(number: int, said: EscapedMessage) -> RecordError:
    return RecordError("text_dropped", f"the template drops or alters message {number} ({said.role}). Use another.")


def leaves(value: Any) -> Iterator[str]:
    """The texts and numbers in arguments. Templates spell true, false and null in many ways."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _has_text(text: str, content: str) -> bool:
    """As it is, as a JSON string, or with other white space."""
    content = content.strip()
    return (
        content in text
        or json.dumps(content, ensure_ascii=False)[1:-1] in text
        or "".join(content.split()) in "".join(text.split())
    )


def has_all_words(text: str, contents: list[str]) -> bool:
    return _first_missing(text, contents) is None


def _first_missing(text: str, contents: list[str]) -> int | None:
    """A search for each of many contents would take quadratic time, so there a set of the text's words comes first."""
    words = set(_WORD.findall(f"{text} {_ESCAPE.sub(' ', text)}")) if len(contents) > _FEW else None
    for index, content in enumerate(contents):
        if not ((words and words.issuperset(_WORD.findall(content))) or _has_words(text, content)):
            return index
    return None


def _has_words(text: str, content: str) -> bool:
    """In their order, however the template escapes what lies between them. It may write them in ASCII, as JSON."""
    if content.strip() in text:
        return True
    words = _WORD.findall(content)
    return _in_order(text, words) or _in_order(text, [json.dumps(word)[1:-1] for word in words])


def _in_order(text: str, words: list[str]) -> bool:
    position = 0
    for word in words:
        position = text.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return True
