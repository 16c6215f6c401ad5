"""Tool use that a dataset spells out in one model's syntax, as the calls and results that any template lays out.

Hermes data has <tool_call> and <tool_response> in its text. Left there, they would be encoded as letters, and wrapped
in the template's own tags once more. OLMo data has `functions` and Python calls on its messages.
"""

import ast
import json
import re
from dataclasses import replace
from typing import Any

from sft_core.data.literals import read_literal
from sft_core.data.records import Message, Tools
from sft_core.errors import RecordError
from sft_core.stages.encode.templates.checks import has_all_words

_SPACE = re.compile(r"(?:\s|\\n)*+")
_SPACE_REVERSED = re.compile(r"(?:\s|n\\)*+")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def from_hermes(messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
    """For a template that has a syntax for calls."""
    converted: list[Message] = []
    for message in messages:
        follows_call = bool(converted) and (converted[-1].calls_tools or converted[-1].role == "tool")
        if message.role == "assistant":
            converted.append(_with_calls(message))
        elif (message.role == "tool" or follows_call) and (results := _blocks("tool_response", message.content)):
            converted += [Message("tool", result.strip("\n"), False, message.extra) for result in results]
        else:
            converted.append(message)
    return _with_tools_once(converted, tools)


def from_olmo(messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
    """For a template that does not print those fields itself."""
    converted = []
    for message in messages:
        extra = dict(message.extra or {})
        if "functions" in extra:
            written = extra.pop("functions")
            tools = tools or _olmo_tools(written)
        if "function_calls" in extra:
            extra["tool_calls"] = extra.get("tool_calls", []) + _python_calls(extra.pop("function_calls"))
        converted.append(replace(message, extra=extra or None))
    return converted, tools


def _with_calls(message: Message) -> Message:
    """Only well-formed calls that end an answer are calls. Elsewhere the tag is being talked about."""
    start = message.content.find("<tool_call>", message.content.rfind("</think>") + 1)
    if start < 0 or message.calls_tools:
        return message
    calls = [_literal(block) for block in _blocks("tool_call", message.content[start:])]
    if not calls or not all(map(_is_call, calls)):
        return message
    extra = (message.extra or {}) | {"tool_calls": [_call(call["name"], _arguments(call)) for call in calls]}
    return replace(message, content=message.content[:start].rstrip(), extra=extra)


def _with_tools_once(messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
    """A system prompt that lists the tools stands in for the template's list. If it only names them, it gets them."""
    system = messages[0].content if messages[0].role == "system" else ""
    start, end = _tool_list(system)
    listed = system[start:end]
    if not (tools and listed and has_all_words(listed, [tool["function"]["name"] for tool in tools])):
        return messages, tools
    if "{" not in listed:
        definitions = json.dumps(tools, ensure_ascii=False)
        messages[0] = replace(messages[0], content=system[:start] + definitions + system[end:])
    return messages, None


def _tool_list(system: str) -> tuple[int, int]:
    """Where the first <tools> block that holds text starts and ends. Hermes' prompt also mentions an empty one."""
    opening = re.search(r"<tools>\s*+[^<]", system)
    end = system.find("</tools>", opening.end()) if opening else -1
    return (opening.start() + len("<tools>"), end) if opening and end >= 0 else (0, 0)


def _blocks(tag: str, text: str) -> list[str]:
    """What the blocks hold, if the text is nothing but blocks."""
    *pieces, rest = text.split(f"</{tag}>")
    blocks = [piece.partition(f"<{tag}>") for piece in pieces]
    is_all_blocks = not rest.strip() and all(opener and not before.strip() for before, opener, _ in blocks)
    return [inside for _, _, inside in blocks] if is_all_blocks else []


def _literal(text: str) -> Any:
    """JSON, or the repr of it. Some files have a backslash and an n where a line should break."""
    text = _SPACE_REVERSED.sub("", _SPACE.sub("", text, 1)[::-1], 1)[::-1]
    return read_literal(text)


def _is_call(call: Any) -> bool:
    has_name = isinstance(call, dict) and isinstance(call.get("name"), str)
    return has_name and len(call) <= 2 and isinstance(_arguments(call), dict)


def _arguments(call: dict[str, Any]) -> Any:
    arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    return _literal(arguments) if isinstance(arguments, str) else arguments


def _call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _olmo_tools(text: str) -> Tools:
    tools = _literal(text)
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)] if type(tools) is list else []
    if tools is None or len(functions) != len(tools) or not all("name" in function for function in functions):
        raise RecordError("invalid_field", '"functions" must be a JSON list of objects that each have a name.')
    return [{"type": "function", "function": function} for function in functions] or None


def _python_calls(text: str) -> list[dict[str, Any]]:
    try:
        nodes = [line.value for line in ast.parse(text.strip()).body if isinstance(line, ast.Expr)]
        nodes = [call for node in nodes for call in (node.elts if isinstance(node, ast.List | ast.Tuple) else [node])]
        return [_python_call(node) for node in nodes] or [_python_call(None)]
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        detail = f"function_calls are no calls with named arguments: {text[:80]!r}. Use one of OLMo's templates."
        raise RecordError("unsupported_tool_calls", detail) from None


def _python_call(node: ast.expr | None) -> dict[str, Any]:
    if not isinstance(node, ast.Call) or node.args or any(keyword.arg is None for keyword in node.keywords):
        raise ValueError
    arguments = {keyword.arg: ast.literal_eval(_JsonWords().visit(keyword.value)) for keyword in node.keywords}
    return _call(ast.unparse(node.func), json.loads(json.dumps(arguments)))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
