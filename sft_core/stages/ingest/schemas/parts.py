"""Content that is a list of parts: OpenAI's, Anthropic's, Gemini's and Bedrock's, and the typed parts of trainers."""

import json
from dataclasses import dataclass, field
from typing import Any

from sft_core.data.images import MARK, Reference
from sft_core.data.records import Message
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.labels import take_flags
from sft_core.stages.ingest.schemas.media import reference_of
from sft_core.stages.ingest.schemas.tools import read_calls
from sft_core.stages.ingest.schemas.unused import Keys, UnusedFields
from sft_core.stages.ingest.values import plain_data, plain_name, text_of

_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "reasoning_content", "thinking", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call", "tooluse", "functioncall"), "call"),
    **dict.fromkeys(("tool_result", "tool_response", "toolresult", "functionresponse", "function_response"), "result"),
    **dict.fromkeys(
        ("image", "image_url", "input_image", "inlinedata", "inline_data", "filedata", "file_data"), "image"
    ),
    **dict.fromkeys(("redacted_thinking", "cachepoint"), "nothing"),
}
"""By a part's `type` or, where it has none, by its key."""
_BEDROCK_BLOCKS = {"text", "json", "image", "document", "video"}
_TEXT_KEYS = ("text", "value", "content", "refusal")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    spans: list[tuple[str, bool]] = field(default_factory=list)
    """Its text by part, each with whether a flag of its own lets it be trained."""
    references: list[Reference | None] = field(default_factory=list)

    def add_image(self, reference: Reference | None) -> None:
        self.text += MARK
        self.references.append(reference)

    def add_text(self, text: str, is_trained: bool = True) -> None:
        text = _gap(self.text, text) + text
        self.text += text
        self.spans.append((text, is_trained))


def _gap(before: str, after: str) -> str:
    """Parts are paragraphs, unless their own spaces or punctuation join them, as around a citation."""
    is_joined = not before or not after or before[-1].isspace() or after[0].isspace() or after[0] in ".,;:!?)"
    return "" if is_joined or before[-1] == MARK else "\n"


def read_parts(parts: list[Any], path: str, unused: UnusedFields) -> Content:
    content = Content()
    for part in parts:
        if not isinstance(part, dict):
            content.add_text(text_of(part, path))
            continue
        keys = Keys(part)
        written, kind = _kind_of(keys)
        keys.take("type")
        if kind == "text":
            is_thought = keys.peek("thought") in (True, False) and keys.take("thought")
            text = text_of(keys.take(*_TEXT_KEYS), "text")
            if is_thought:
                content.reasoning += _gap(content.reasoning, text) + text
            else:
                content.add_text(text, take_flags(keys, is_answer=True))
        elif kind == "reasoning":
            text = _thought(keys.take(written, *_TEXT_KEYS), f"{path}.{written}", unused)
            content.reasoning += _gap(content.reasoning, text) + text
        elif kind == "image":
            content.add_image(_image(keys, written))
        elif kind == "call":
            content.calls += read_calls(_payload(keys, written, *_TEXT_KEYS), path, unused)
        elif kind == "result":
            content.results.append(_result(_payload(keys, written, "value"), path, unused))
        unused.note_all(keys.unused(), path)
    return content


def has_parts(value: Any) -> bool:
    """A tool's result can be any JSON, so only a list of texts, images or results counts as parts there."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        kinds = [_KINDS.get(plain_name(name)) for name in (item.get("type"), *item)]
        return (
            item.get("type") == "text" or "result" in kinds or (kinds[0] == "image" and reference_of(item) is not None)
        )

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def as_json(value: Any) -> str:
    return (
        json.dumps(plain_data(value), ensure_ascii=False)
        if isinstance(value, dict | list)
        else text_of(value, "result")
    )


def _kind_of(keys: Keys) -> tuple[str, str]:
    if "type" in keys:
        written = plain_name(keys.peek("type"))
    else:
        written = next((name for name in _KINDS if name in keys), next(iter(keys.unused()), "text"))
    if written not in _KINDS:
        raise _unsupported(written)
    return written, _KINDS[written]


def _image(keys: Keys, written: str) -> Reference | None:
    """How finely a provider is to look at it, and its other fields, say nothing to a processor."""
    part, keys.left = keys.unused(), {}
    inner = next((item for key, item in part.items() if plain_name(key) == written and item is not None), part)
    stated = [item for key, item in inner.items() if "mime" in plain_name(key)] if isinstance(inner, dict) else []
    if stated and not str(stated[0]).startswith("image/"):
        raise _unsupported(str(stated[0]))
    return reference_of(inner)


def _unsupported(kind: str) -> RecordError:
    problem = f'a message has a part of type "{kind}".'
    return RecordError(
        "unsupported_content", f"{problem} Only text and images are supported: remove it in a transform."
    )


def _payload(keys: Keys, *names: str) -> Any:
    """A call or result lies under one key of its part, or is the part itself."""
    if "name" not in keys and (inner := keys.take(*names)) is not None:
        return inner
    whole, keys.left = keys.unused(), {}
    return whole


def _thought(value: Any, path: str, unused: UnusedFields) -> str:
    if isinstance(value, list):
        return read_parts(value, path, unused).text
    if not isinstance(value, dict):
        return text_of(value, "reasoning")
    keys = Keys(value)  # Bedrock's is {reasoningText: {text, signature}}.
    thought = _thought(keys.take("reasoningtext", "text") or "", path, unused)
    unused.note_all(keys.unused(), path)
    return thought


def _result(value: Any, path: str, unused: UnusedFields) -> Message:
    if not isinstance(value, dict):
        return Message("tool", as_json(value))
    keys = Keys(value)
    names = {"name": keys.take("name"), "tool_call_id": keys.take("tool_use_id", "tooluseid", "tool_call_id", "id")}
    result = keys.take("content", "response", "output", "result", "value", "text")
    if isinstance(result, list) and all(isinstance(block, dict) and _is_block(block) for block in result):
        blocks = [as_json(block["json"]) if block.keys() == {"json"} else block for block in result]
        content = read_parts(blocks, f"{path}.content", unused)
    else:
        content = Content("" if result is None else as_json(result))
    for flag in ("is_error", "status"):  # The text says what went wrong.
        if flag in keys:
            unused.note(f"{path}.{flag}", keys.take(flag))
    unused.note_all(keys.unused(), path)
    extra = {key: text_of(item, key) for key, item in names.items() if item}
    return Message("tool", content.text, False, extra or None, references=content.references)


def _is_block(block: dict[str, Any]) -> bool:
    return block.get("type") in ("text", "image", "document") or (len(block) == 1 and block.keys() <= _BEDROCK_BLOCKS)
