"""Reads a rendered prompt back into messages, by a grammar that is learnt from the template's own output.

Probe chats have a sentinel in each slot: a message's text, a thought, a call's name, and so on. Their renders show what
the template writes between one kind of slot and the next:

    <user>ZqU0001qZ<end><bot>     start → "<user>" → user → "<end><bot>" → end

A prompt is read by following those separators. It may have several readings, and the caller renders each to test it.
"""

import heapq
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, groupby, product
from typing import Any, NamedTuple

from sft_core.data.literals import read_literal
from sft_core.data.records import Tools
from sft_core.stages.encode.templates.forms import EscapedMessage
from sft_core.stages.encode.templates.probe import tool
from sft_core.stages.encode.tokens.controls import Controls

_KINDS = {
    **{"S": "system", "D": "developer", "U": "user", "T": "thought", "A": "assistant", "R": "tool"},
    **{"N": "name", "I": "id", "O": "arguments", "K": "key", "V": "string", "7": "literal", "F": "definition"},
}
"""By the letter in a sentinel. Arguments are one object, or else keys whose values are strings or other literals."""
_SENTINEL = re.compile(r"Zq([A-Z])\d{4}qZ|(7)391\d{4}")
_RUN_OF_DIGITS = re.compile(r"\d+")
_ROLES = ("system", "user", "assistant")
_OF_A_CALL = ("name", "id", "arguments", "key", "string", "literal")
_PLAIN = ("U", "S U", "U A U A U", "S U A U A U")
_RARER = ("U TA U TA U", "U U", "U A A U", "U A S U", "U S", "S S U", "A U", "S A U", "D U", "U A R A U A R")
_CALLING = ("U C R A U C R C R", "U CC R R U", "U AC R U AC R AC R", "U TC R TA U TC R TC R", "U TAC R TAC R", "U C U")
"""Probe chats, with a word for each message, and C for a call."""
_ARGUMENTS = ("VV77V", "7", "")
"""The values of a probe's call, in the letters of their sentinels: each kind before each, and at either end."""
_TOOLS = [tool(f"ZqM000{number}qZ", "Zq.") for number in (1, 2)]


class Slot(NamedTuple):
    kind: str
    text: str


class Reading(NamedTuple):
    messages: list[EscapedMessage]
    tools: Tools


class _Step(NamedTuple):
    """A way to end a slot. The earliest is tried first, and of those the one that explains most text."""

    start: int
    shortness: int
    end: int
    next_kind: str


class Grammar:
    def __init__(self, render: Callable[[Reading], str], controls: Controls) -> None:
        """`render` gives the prompt of a chat, or no text if the template refuses it."""
        self._controls = controls
        self._separators: dict[str, dict[tuple[str, str], re.Pattern[str]]] = defaultdict(dict)
        plain = [render(_Probe(shape).reading(None)) for shape in _PLAIN]
        with_tools = render(_Probe("U").reading(_TOOLS))
        asked, calling, result = _Probe("U C R", "V").reading(None).messages
        with_call = _with_object_sentinels(render(Reading([asked, calling, replace(result, text='Zq"')], _TOOLS)))
        tool_choices = [None] if with_tools == plain[0] else [None, _TOOLS]
        probes = [_Probe(shape).reading(tools) for shape, tools in product(_PLAIN + _RARER, tool_choices)]
        if "ZqN" in with_call:
            arguments = ["V"] if "ZqO" in with_call else _ARGUMENTS
            probes += [_Probe(*choice).reading(_TOOLS) for choice in product(_CALLING, arguments, (True, False))]
        texts = [_with_object_sentinels(render(probe)) for probe in probes]
        for text in filter(None, texts):
            self._learn(text)

        self._quotes_results = r"Zq\"" in with_call
        self._turn_tokens = Controls(controls.pattern.findall("\0".join(plain))).pattern
        self._written_tokens = Controls(controls.pattern.findall("\0".join(texts))).pattern
        lines = [line for line in _SENTINEL.sub("\n", with_tools).splitlines() if "Zq" not in line]
        self._tools_heading = max((line for line in lines if line not in plain[0] + plain[1]), key=len, default="")

    def lists_tools(self, text: str) -> bool:
        return bool(self._tools_heading) and self._tools_heading in text

    def readings(self, text: str) -> Iterator[Reading]:
        """Control tokens that were typed must be stand-ins in `text`. They are text again in the readings."""
        dead_ends: set[tuple[str, int]] = set()
        path: list[Slot] = []
        stack, found = [("start", 0, self._steps(text, "start", 0), 0)], 0
        while stack:
            kind, position, steps, found_before = stack[-1]
            del path[len(stack) - 1 :]
            if (step := next(steps, None)) is None:
                stack.pop()
                if found == found_before:
                    dead_ends.add((kind, position))
                continue
            path.append(Slot(kind, text[position : step.start]))
            if step.next_kind == "end":
                found += 1
                yield _assembled(list(map(self._as_given, path)))
            elif (step.next_kind, step.end) not in dead_ends:
                stack.append((step.next_kind, step.end, self._steps(text, step.next_kind, step.end), found))

    def _as_given(self, slot: Slot) -> Slot:
        text = "".join(piece for _, piece, _ in self._controls.pieces(slot.text))
        is_quoted = slot.kind == "tool" and self._quotes_results  # As Llama 3.1 does, with `tojson`.
        return Slot(slot.kind, str(_value_of(f'"{text}"')) if is_quoted else text)

    def _learn(self, text: str) -> None:
        kind, position, seen = "start", 0, set()
        for match in _SENTINEL.finditer(text):
            following = _KINDS.get(match[1] or match[2], "mention of a tool")
            following = f"repeated {following}" if match[0] in seen else following  # As a call's name, in its result.
            separator = text[position : match.start()]
            is_merged = not separator or (separator.isspace() and following in (kind, "system") and kind in _ROLES)
            if kind == "start" or not is_merged:  # Merged messages read as one, or each paragraph would be a message.
                self._add(kind, separator, following)
            if following == "assistant":  # A trained prompt can end as a chat goes on, and not as it is served.
                self._add(kind, separator, "end")
            seen.add(match[0])
            kind, position = following, match.end()
        self._add(kind, text[position:], "end")

    def _add(self, kind: str, separator: str, following: str) -> None:
        """Numbers may count the turns. White space at the end may have become part of the answer's first token."""
        if (separator, following) in self._separators[kind]:
            return
        fixed = separator.rstrip() if following == "end" else separator
        texts, tokens = self._controls.pattern.split(fixed), self._controls.pattern.findall(fixed)
        texts = [r"\d{1,9}".join(map(re.escape, _RUN_OF_DIGITS.split(text))) for text in texts]
        source = "".join(text + re.escape(token) for text, token in zip(texts, [*tokens, ""], strict=True))
        ending = rf"\s{{0,{len(separator) - len(fixed)}}}\Z" if following == "end" else ""
        self._separators[kind][separator, following] = re.compile(source + ending)

    def _steps(self, text: str, kind: str, position: int) -> Iterator[_Step]:
        first, last = self._where_it_may_end(text, kind, position)

        def steps(separator: str, following: str, pattern: re.Pattern[str]) -> Iterator[_Step]:
            start, reach = first, len(text) if following == "end" else last + 2 * len(separator) + 1
            while start <= last and (match := pattern.search(text, start, reach)) and match.start() <= last:
                if kind != "literal" or _value_of(text[position : match.start()]) is not _NO_VALUE:
                    yield _Step(match.start(), match.start() - match.end(), match.end(), following)
                start = match.start() + 1

        ways = (steps(*way, pattern) for way, pattern in self._separators[kind].items())
        return heapq.merge(*ways, key=lambda step: step[:2])

    def _where_it_may_end(self, text: str, kind: str, position: int) -> tuple[int, int]:
        """No slot holds the template's tokens, or whole turns could pass as one text. But a system prompt may hold
        those of tools, for the templates that write definitions in a syntax of their own."""
        if kind == "start":
            return position, position
        if kind in ("arguments", "definition"):
            end = _object_at(text, position)[1]
            return (end, end) if end > position else (position, -1)
        token = (self._turn_tokens if kind == "system" else self._written_tokens).search(text, position)
        return position, token.start() if token else len(text)


class _Probe:
    def __init__(self, shape: str, arguments: str = "", has_ids: bool = False) -> None:
        self._shape, self._arguments, self._has_ids = shape, arguments, has_ids
        self._numbers = count()
        self._waiting: list[dict[str, Any]] = []

    def reading(self, tools: Tools) -> Reading:
        return Reading([self._message(word) for word in self._shape.split()], tools)

    def _sentinel(self, letter: str) -> Any:
        """Nine letters and digits, as Mistral's templates want of an id."""
        return 73910000 + next(self._numbers) if letter == "7" else f"Zq{letter}{next(self._numbers):04}qZ"

    def _message(self, word: str) -> EscapedMessage:
        if word == "R" and self._waiting:
            return EscapedMessage("tool", self._sentinel("R"), other=_link_to(self._waiting.pop(0)))
        if word in "SDUR":
            return EscapedMessage(_KINDS[word], self._sentinel(word))
        self._waiting = [self._call() for _ in range(word.count("C"))]
        thought, text = (self._sentinel(letter) if letter in word else "" for letter in "TA")
        return EscapedMessage("assistant", text, thought=thought or None, calls=list(self._waiting))

    def _call(self) -> dict[str, Any]:
        arguments = {self._sentinel("K"): self._sentinel(letter) for letter in self._arguments}
        call = {"type": "function", "function": {"name": self._sentinel("N"), "arguments": arguments}}
        return call | ({"id": self._sentinel("I")} if self._has_ids else {})


def _link_to(call: dict[str, Any]) -> dict[str, Any]:
    return {"tool_call_id": call["id"], "name": call["function"]["name"]} if "id" in call else {}


def _with_object_sentinels(text: str) -> str:
    """Where a probe's definitions or arguments are written as one object, that is one slot."""
    numbers, position = count(), 0
    while (position := text.find("{", position)) >= 0:
        found, end = _object_at(text, position)
        function = found.get("function", found)
        if found and all(str(key).startswith("ZqK") for key in found):
            text = f"{text[:position]}ZqO{next(numbers):04}qZ{text[end:]}"
        elif isinstance(function, dict) and str(function.get("name")).startswith("ZqM"):
            text = f"{text[:position]}ZqF{next(numbers):04}qZ{text[end:]}"
        position += 1
    return text


_NO_VALUE = object()


def _value_of(text: str) -> Any:
    return read_literal(text, _NO_VALUE)


def _object_at(text: str, position: int) -> tuple[dict[str, Any], int]:
    """The object that starts there, and its end, which is `position` if there is none."""
    end = position
    while text.startswith("{'", position) and (end := text.find("}", end) + 1):
        if isinstance(found := _value_of(text[position:end]), dict):
            return found, end
    try:
        found, end = json.JSONDecoder(strict=False).raw_decode(text, position)
    except (ValueError, RecursionError):
        return {}, position
    return (found, end) if isinstance(found, dict) else ({}, position)


def _assembled(slots: list[Slot]) -> Reading:
    """A system prompt that a template moves, to the last question, say, stays where it is written."""
    messages: list[EscapedMessage] = []
    definitions, previous = [], "start"
    for is_call, run in _runs(slots):
        kind, text = "call" if is_call else run[0].kind, run[0].text
        if kind == "definition":
            definitions.append(_value_of(text))
        elif kind == "call":
            if previous not in ("thought", "assistant"):
                messages.append(EscapedMessage("assistant", ""))
            messages[-1] = replace(messages[-1], calls=_calls(run))
        elif kind == "assistant" and previous == "thought":
            messages[-1] = replace(messages[-1], text=text)
        elif kind == "thought":
            messages.append(EscapedMessage("assistant", "", thought=text or None))
        else:
            messages.append(EscapedMessage(kind, text))
        previous = kind
    tools = [each if "function" in each else {"type": "function", "function": each} for each in definitions]
    return Reading(_with_links(messages), tools or None)


def _runs(slots: list[Slot]) -> Iterator[tuple[bool, list[Slot]]]:
    """The slots of one message's calls together, and each other slot alone."""
    meant = (slot for slot in slots if slot.kind in _KINDS.values())
    for is_call, run in groupby(meant, key=lambda slot: slot.kind in _OF_A_CALL):
        together = list(run)
        yield from [(True, together)] if is_call else [(False, [slot]) for slot in together]


def _calls(slots: list[Slot]) -> list[dict[str, Any]]:
    """Each call starts with the kind of slot that the first does."""
    calls: list[dict[str, Any]] = []
    key = ""
    for kind, text in slots:
        if kind == slots[0].kind:
            calls.append({"type": "function", "function": {"name": "", "arguments": {}}})
        function = calls[-1]["function"]
        if kind == "id":
            calls[-1]["id"] = text
        elif kind == "key":
            key = text
        elif kind in ("name", "arguments"):
            function[kind] = text if kind == "name" else _value_of(text)
        else:
            function["arguments"][key] = text if kind == "string" else _value_of(text)
    return calls


def _with_links(messages: list[EscapedMessage]) -> list[EscapedMessage]:
    """Results are stored in the order of their calls."""
    linked: list[EscapedMessage] = []
    waiting: list[dict[str, Any]] = []
    for said in messages:
        waiting = list(said.calls) or waiting
        linked.append(replace(said, other=_link_to(waiting.pop(0))) if said.role == "tool" and waiting else said)
    return linked
