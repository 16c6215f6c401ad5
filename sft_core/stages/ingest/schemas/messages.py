"""Lists of messages in any form: with a role and content, with parts, or as pairs of a question and its answer."""

from collections.abc import Mapping
from typing import Any

from sft_core.config.fields import ALIASES, ALIASES_IN_MESSAGE
from sft_core.data.records import Message
from sft_core.errors import RecordError
from sft_core.stages.ingest.paths import rows_of_columns
from sft_core.stages.ingest.schemas.labels import take_flags, take_spans, take_weight
from sft_core.stages.ingest.schemas.parts import Content, as_json, has_parts, read_parts
from sft_core.stages.ingest.schemas.tools import read_calls, results_in_order
from sft_core.stages.ingest.schemas.unused import Keys, UnusedFields, is_bookkeeping
from sft_core.stages.ingest.values import ShapeError, json_of, plain_name, structure_in, structure_of, text_of

_CALL, _DEVELOPER, _REASONING = "function_call", "developer", "reasoning"
_PLAIN_ROLES = ("system", "user", "assistant", "tool")
ROLES = {
    "system": "system",
    _DEVELOPER: _DEVELOPER,
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "chatbot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "function_call_output"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
    _REASONING: _REASONING,
}
ROLE_KEYS = ALIASES_IN_MESSAGE["role"]
_CONTENT_KEYS, _ASKING_KEYS, _ANSWERING_KEYS = map(ALIASES_IN_MESSAGE.__getitem__, ("content", "prompt", "completion"))


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = {plain_name(key): item for key, item in value.items()}
    has_role = any(not isinstance(names[key], list) for key in ROLE_KEYS if key in names)
    return has_role and not names.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls", "observation"))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def is_json_answer(value: Any) -> bool:
    """Whether an object is an answer to be written as JSON, and no wrapper around the answer's text."""
    return isinstance(value, dict) and not (
        {"parts", "answer_start", "aliases", "spans"} & value.keys() or _is_text(value)
    )


def _is_text(value: dict[str, Any]) -> bool:
    content = [key for key in value if key not in ("type", "content_type") and not is_bookkeeping(key)]
    return len(content) == 1 and content[0] in _CONTENT_KEYS


class MessageReader:
    def __init__(self, roles: Mapping[str, str], unused: UnusedFields) -> None:
        self._roles = ROLES | {plain_name(role): meaning for role, meaning in roles.items()}
        self._plain_roles = {name: role for name, role in self._roles.items() if role in _PLAIN_ROLES}
        self._unused = unused
        self.has_seen_images = False
        """Whether some part has been an image, so that chats are worth searching for them."""

    def __call__(self, value: Any, path: str) -> list[Message]:
        messages: list[Message] = []
        is_plain = True
        for item in value if type(value) is list else _as_list(value, path):
            if type(item) is dict and len(item) == 2:  # Nearly all messages end here.
                written, content = item.get("role") or item.get("from"), item.get("content") or item.get("value")
                if type(content) is str and type(written) is str and (role := self._plain_roles.get(written)):
                    messages.append(Message(role, content, role == "assistant"))
                    continue
            messages += self._read(item, path)
            is_plain = False
        return messages if is_plain else results_in_order(_join_turns(messages))

    def _read(self, item: Any, path: str) -> list[Message]:
        item = structure_in(item)
        if not isinstance(item, dict):
            raise ShapeError("invalid_field", f'"{path}" must be a list of objects with a role and content.')
        keys = Keys(item)
        is_pair = any(name in keys for name in (*_ASKING_KEYS, "assistant")) and keys.peek(*ROLE_KEYS, "type") is None
        messages = self._pair(keys, path) if is_pair else self._message(keys, path)
        self._unused.note_all(keys.unused(), path)
        self.has_seen_images = self.has_seen_images or any(message.references for message in messages)
        return messages

    def _pair(self, keys: Keys, path: str) -> list[Message]:
        messages = [Message("system", text_of(system, "system"))] if (system := keys.take("system")) else []
        question = text_of(keys.take(*_ASKING_KEYS), "human")
        more = [text_of(keys.take(name), name) for name in ALIASES["input"] if name in keys]
        messages.append(Message("user", "\n".join(filter(None, [question, *more]))))
        if (answer := keys.take(*_ANSWERING_KEYS)) is not None:
            messages.append(self._answer(keys, self._content(answer, f"{path}.assistant"), path))
        return messages

    def _message(self, keys: Keys, path: str) -> list[Message]:
        role = self._role(keys, path)
        if role == _CALL:
            return [self._answer(keys, Content(calls=self._calls_as_message(keys, path)), path)]
        if role == _REASONING:
            thought = self._content(keys.take(*_CONTENT_KEYS, "summary") or "", f"{path}.content")
            return [self._answer(keys, Content(reasoning=thought.text), path)]
        if role == "tool" and "parameters" in keys and "observation" in keys:  # ChatGLM3 has both in one turn.
            call = {"name": keys.peek("name"), "arguments": keys.take("parameters")}
            calls, result = read_calls(call, path, self._unused), as_json(keys.take("observation"))
            names = _names(keys)
            return [self._answer(keys, Content(calls=calls), path), Message("tool", result, False, names)]
        name = next((name for name in _CONTENT_KEYS if name in keys), "content")
        written = keys.take(*_CONTENT_KEYS, *(["output"] if role == "tool" else []))
        if role == "assistant":
            written = json_of(written) if is_json_answer(written) else written
            return [self._answer(keys, self._content("" if written is None else written, f"{path}.{name}"), path)]
        if role == "tool" and written is not None and not has_parts(written):
            written = as_json(written)
        return self._context(keys, role, self._content(written, f"{path}.{name}"))

    def _role(self, keys: Keys, path: str) -> str:
        """An item of OpenAI's Responses API has a `type` in its place, and Gemini takes no role for the user's."""
        if keys.peek("type") == "message":
            keys.take("type")
        written = keys.take(*ROLE_KEYS) or keys.take("type") or ("user" if "parts" in keys else None)
        if written is None:
            raise ShapeError("missing_field", f'a message in "{path}" has no role. Its keys: {", ".join(keys.left)}.')
        written = text_of(written, "role")
        if plain_name(written) not in self._roles:
            raise ShapeError("unknown_role", f'unknown role "{written}".')
        return self._roles[plain_name(written)]

    def _content(self, value: Any, path: str) -> Content:
        if isinstance(value, dict) and ("text" in value or "parts" in value):
            keys = Keys(value)
            value = keys.take("parts", "text")
            self._unused.note_all(keys.unused(), path)
        if isinstance(value, list):
            return read_parts(value, path, self._unused)
        return Content(text_of(value, path))

    def _calls_as_message(self, keys: Keys, path: str) -> list[dict[str, Any]]:
        written = keys.take(*_CONTENT_KEYS)
        if written is None and "name" in keys:
            written, keys.left = keys.unused(), {}
        return read_calls(written or [], f"{path}.content", self._unused)

    def _answer(self, keys: Keys, content: Content, path: str) -> Message:
        extra = _names(keys)
        if reasoning := (content.reasoning or keys.take("reasoning_content", "thinking", "reasoning")):
            extra["reasoning_content"] = text_of(reasoning, "reasoning")
        calls = content.calls
        for name in ("tool_calls", _CALL, "function_calls"):
            written = keys.take(name)
            if name == "function_calls" and written and isinstance(structure_in(written), str):
                extra[name] = written  # OLMo's calls are Python, which its templates print as it is.
            elif written:
                calls = calls + read_calls(written, f"{path}.{name}", self._unused)
        if calls:
            extra["tool_calls"] = calls
        if content.results:
            raise RecordError("unsupported_content", "an answer holds a tool's result. Give that a message of its own.")
        weight = take_weight(keys, lambda name: self._unused.is_ignored(f"{path}.{name}"))
        answer = Message("assistant", content.text, take_flags(keys, is_answer=True) and weight > 0, extra or None)
        spans = take_spans(keys, content.text) or content.spans
        if answer.train and not all(is_trained for _, is_trained in spans):
            answer.train = any(is_trained for _, is_trained in spans)
            answer.spans = spans if answer.train else None
        answer.weight, answer.references = weight if answer.train else 1.0, content.references
        return answer

    def _context(self, keys: Keys, role: str, content: Content) -> list[Message]:
        """Anthropic, Gemini and Bedrock send the results of tools inside a user message."""
        if content.calls or content.reasoning:
            raise RecordError("unsupported_content", f"a {role} message holds a call or reasoning. Only answers can.")
        take_flags(keys, is_answer=False)
        keys.take("train_detail")
        if content.results and not content.text:
            return content.results
        extra = _names(keys)
        if functions := keys.take("functions"):
            extra["functions"] = functions if isinstance(functions, str) else as_json(functions)
        is_developer = role == _DEVELOPER
        message = Message("system" if is_developer else role, content.text, False, extra or None, is_developer)
        message.references = content.references
        return [*content.results, message]


def _names(keys: Keys) -> dict[str, Any]:
    names = {"name": keys.take("name"), "tool_call_id": keys.take("tool_call_id", "call_id")}
    return {key: text_of(value, key) for key, value in names.items() if value is not None}


def _as_list(value: Any, path: str) -> list[Any]:
    """`datasets` stores a list of objects as an object of lists."""
    value = structure_in(value)
    if isinstance(value, dict) and (rows := rows_of_columns(value)) is not None:
        return rows
    return list(structure_of(value, path, list))


def _join_turns(messages: list[Message]) -> list[Message]:
    """A model writes its reasoning, its text and all its calls, and only then stops. Some formats list them apart."""
    joined = messages[:1]
    for message in messages[1:]:
        last = joined[-1]
        if not (last.role == message.role == "assistant" and last.train == message.train and _goes_on(last, message)):
            joined.append(message)
            continue
        before, after = last.extra or {}, message.extra or {}
        calls = before.get("tool_calls", []) + after.get("tool_calls", [])
        extra = before | after | ({"tool_calls": calls} if calls else {})
        spans = last.spans or message.spans  # Only one of them has text.
        joined[-1] = Message("assistant", last.content + message.content, last.train, extra or None, spans=spans)
        joined[-1].weight = message.weight if last.weight == 1 else last.weight
    return joined


def _goes_on(first: Message, second: Message) -> bool:
    before, after = first.extra or {}, second.extra or {}
    if "reasoning_content" in after or "function_calls" in before:
        return False
    is_only_thought = "reasoning_content" in before and not first.content and not first.calls_tools
    return is_only_thought or (not second.content and "tool_calls" in after)
