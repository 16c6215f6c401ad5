"""Reads tool calls in a template's syntax, which it learns from one render of a known call.

Templates differ in their markers, which are learnt, and write the arguments in one of three ways: as JSON, as a Python
call, or as a tag for each.
"""

import difflib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sft_core.data.literals import read_literal
from sft_core.data.records import Message
from sft_core.errors import RecordError
from sft_core.stages.encode.templates.written_tools import from_olmo

NAME, KEY, VALUE = "zq_tool", "zq_key", "ZqValueZq"
"""The known call."""
TAG = re.compile(r"<[^<>]*+>|\[/?[A-Z_]++]")
_NAME = re.compile(r"\s*+([^\s<>\[\]{}\"]*+)")
_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]++):")
_PYTHON_CALL = re.compile(r"\[[\w.]++\((?:\w++=|\))")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_DECODER = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    name: str
    arguments: Any
    """Parsed. Text, if they are not well formed."""


@dataclass(frozen=True)
class CallSyntax:
    opener: str
    """What starts a turn's calls. Where nothing does, as in Llama's, they are all of the answer."""
    closer: str
    """Where nothing ends them, the answer does."""
    parse: Callable[[str], Iterator[Call]]
    """Takes the text from the opener on, and raises ValueError where that is not well formed."""

    @classmethod
    def learn(cls, calling: str, other_tags: set[str]) -> "CallSyntax":
        """From an answer that makes the known call, and the tags that answers without calls have too."""
        before, _, after = calling.rpartition(NAME)
        to_key, _, rest = after.partition(KEY)
        to_value, _, end = rest.partition(VALUE)
        opener = next((tag for tag in TAG.findall(before) if tag not in other_tags), "")
        closer = "".join(difflib.get_close_matches(opener, set(TAG.findall(end)) - other_tags, n=1))
        if to_key.startswith("("):
            return cls(opener, closer, partial(_python_calls, (opener, closer)))
        if "{" not in to_key:
            pairs = _TaggedArguments(_marker(before), _marker(to_key), to_value.strip(), "".join(TAG.findall(end)[:1]))
            return cls(opener or _marker(before), closer, pairs)
        if before.endswith('"'):
            return cls(opener, closer, _json_calls)
        quote = "".join(TAG.findall(to_value))
        return cls(opener or _marker(before), closer, partial(_named_json_calls, _marker(before), quote))

    def split(self, text: str) -> tuple[str, tuple[Call, ...]]:
        """The text around the calls, and the calls. One that is not well formed is a call too."""
        start = text.find(self.opener) if self.opener or _is_bare_call(text) else -1
        if start < 0:
            return text, ()
        end = text.rfind(self.closer)
        end = end + len(self.closer) if self.closer and end > text.rfind(self.opener) else len(text)
        calls: list[Call] = []
        try:
            calls.extend(self.parse(text[start:end]))
            is_well_formed = bool(calls)
        except (ValueError, RecursionError):
            is_well_formed = False
        return text[:start] + text[end:], tuple(calls if is_well_formed else [*calls, Call("", text[start:end])])


def _marker(before: str) -> str:
    """What a template writes just before a name or a key: a tag, the start of one, or a word."""
    before = before.rstrip()
    if before.rfind("<") > before.rfind(">"):
        return before[before.rfind("<") :]
    return "".join((TAG.split(before)[-1].split() or TAG.findall(before))[-1:])


def _is_bare_call(text: str) -> bool:
    """An answer in JSON may well have a name, but not arguments too."""
    text = TAG.sub("", text, 1).lstrip() if text.startswith("<") else text
    is_json_call = text.startswith(("{", "[")) and '"name"' in text[:40]
    return bool(_PYTHON_CALL.match(text)) or (is_json_call and any(f'"{key}":' in text for key in _ARGUMENT_KEYS))


def _json_objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with the markup before it."""
    end = 0
    while True:
        start = text.find("{", end)
        markup = text[end:start] if start >= 0 else text[end:]
        if "}" in markup:
            raise ValueError("a brace too many")
        if start < 0:
            return
        value, end = _DECODER.raw_decode(text, start)
        yield markup, value


def _json_calls(text: str) -> Iterator[Call]:
    """Each is an object with its name and its arguments, or with its name as its only key."""
    for _, value in _json_objects(text):
        call = value["function"] if isinstance(value.get("function"), dict) else value
        name = call.get("name", call.get("tool_name"))
        arguments: Any = next((call[key] for key in _ARGUMENT_KEYS if key in call), {} if len(call) == 1 else None)
        if name is None and len(call) == 1:
            ((name, arguments),) = call.items()
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("no name, or no arguments")
        yield Call(name, arguments)


def _named_json_calls(marker: str, quote: str, text: str) -> Iterator[Call]:
    """Each is a name after a marker, and then its arguments. Gemma has a token for a quote, and none around keys."""
    if quote:
        parts = enumerate(text.split(quote))
        text = "".join(json.dumps(part) if place % 2 else _with_quoted_keys(part) for place, part in parts)
    for markup, arguments in _json_objects(text):
        if markup.count(marker) != 1:
            raise ValueError("no name, or no arguments")
        yield Call(_name(markup.partition(marker)[2]), arguments)


def _with_quoted_keys(text: str) -> str:
    text = _BARE_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", text)
    return re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", text)


def _name(text: str) -> str:
    return _NAME.findall(text[:200])[0]  # type: ignore[no-any-return]


def _python_calls(tags: tuple[str, ...], text: str) -> Iterator[Call]:
    for tag in filter(None, tags):
        text = text.replace(tag, "\n")
    try:
        (message,), _ = from_olmo([Message("assistant", "", extra={"function_calls": text})], None)
    except RecordError as error:
        raise ValueError(error.detail) from None
    for call in (message.extra or {})["tool_calls"]:
        yield Call(**call["function"])


@dataclass(frozen=True)
class _TaggedArguments:
    before_name: str
    before_key: str
    before_value: str
    """Its attributes may vary, so only its first character and its count of tags are relied on."""
    after_value: str

    def __call__(self, text: str) -> Iterator[Call]:
        for call in text.split(self.before_name)[1:]:
            yield Call(_name(call), dict(map(self._argument, call.split(self.before_key)[1:])))

    def _argument(self, text: str) -> tuple[str, Any]:
        inside, closer, _ = text.rpartition(self.after_value)
        end = inside.index(self.before_value[:1]) if closer else 0
        pieces = inside[end:].split(">", self.before_value.count(">"))
        if not closer or len(pieces) <= self.before_value.count(">"):
            raise ValueError("an argument is not closed")
        return inside[:end].strip(), _typed(pieces[-1].strip())


def _typed(text: str) -> Any:
    """These templates write a text as it is, and any other value as JSON or as Python would. So "7" reads as 7."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        may_be_python = text in ("True", "False", "None") or text.startswith(("[", "{"))
        value = read_literal(text, text) if may_be_python else text
    return text if isinstance(value, str) else value


HERMES = CallSyntax("<tool_call>", "</tool_call>", _json_calls)
"""Under a template with no syntax of its own, this is how datasets spell calls out."""
