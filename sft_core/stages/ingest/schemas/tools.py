"""Tool definitions and calls in any provider's form, as today's OpenAI form, which is what templates expect."""

import re
from itertools import groupby
from typing import Any

from sft_core.data.records import Message, Tools
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.unused import Keys, UnusedFields, is_bookkeeping
from sft_core.stages.ingest.values import parse_exactly, plain_data, structure_in, structure_of, text_of

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs", "tool_input", "action_input", "inputs")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
_FOR_THE_PROVIDER = ("cache_control", "cachePoint")
_JSON_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")
_DATA_IN_SCHEMA = ("default", "enum", "const", "example", "examples")
_GEMINI_LISTS = ("functionDeclarations", "function_declarations")


def read_tools(value: Any, name: str, unused: UnusedFields) -> Tools:
    value = structure_in(value)
    if isinstance(value, dict) and "name" not in value and "function" not in value:  # Bedrock's toolConfig.
        for key in value.keys() - {"tools"}:
            unused.note(f"{name}.{key}", value[key])
        value = value.get("tools", [])
    tools = []
    for tool in plain_data([value] if isinstance(value, dict) else structure_of(value, name, list)):
        if tool == "":  # LMFlow writes [""] for no tools.
            continue
        tool = plain_data(structure_in(tool))
        if isinstance(tool, dict):
            for key in tool.keys() & _FOR_THE_PROVIDER:
                unused.note(f"{name}.{key}", tool.pop(key))
            if not tool:
                continue
        grouped = [tool[key] for key in _GEMINI_LISTS if isinstance(tool, dict) and isinstance(tool.get(key), list)]
        tools += [_definition(each, name) for each in (grouped[0] if grouped else [tool])]
    return tools or None


def _definition(tool: Any, name: str) -> dict[str, Any]:
    if isinstance(tool, str) and (described := re.match(r"([\w.-]{1,100}): ", tool)):  # As ChatGLM3 lists them.
        tool = {"name": described[1], "description": tool[described.end() :].strip()}
    function = tool.get("function", tool.get("toolSpec", tool)) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError("invalid_field", f'each of "{name}" must be an object with a name. Add it.')
    if "function" in tool:
        return dict(tool)
    bare = {}
    for key, item in function.items():
        if key in _SCHEMA_KEYS and "parameters" not in function:
            bare["parameters"] = item["json"] if isinstance(item, dict) and item.keys() == {"json"} else item
        elif key != "type":
            bare[key] = item
    schemas = {key: _json_schema(bare[key]) for key in ("parameters", "response") if key in bare}
    return {"type": "function", "function": bare | schemas}


def _json_schema(schema: Any, are_names: bool = False) -> Any:
    """Gemini writes types in capitals. `are_names`: its keys are those of properties, which may be any word."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    plain = {}
    for key, item in schema.items():
        if key == "type" and item in _JSON_TYPES:
            plain[key] = item.lower()
        elif are_names or key not in _DATA_IN_SCHEMA:
            plain[key] = _json_schema(item, key == "properties" and not are_names)
        else:
            plain[key] = item
    return plain


def results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so a result belongs to the call in its place."""
    ordered, start = [], 0
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        results = list(run)
        if is_result and start and len(results) > 1:
            results = _by_call(results, (messages[start - 1].extra or {}).get("tool_calls", []))
        ordered += results
        start += len(results)
    return ordered


def _by_call(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """By id, or else by the function's name. Where neither tells the calls apart, the results stay as they are."""
    ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
    for key, of_calls in (("tool_call_id", ids), ("name", names)):
        place = {value: number for number, value in enumerate(of_calls) if value is not None}
        places = [place.get((result.extra or {}).get(key), -1) for result in results]
        if len(place) == len(calls) and -1 not in places:
            return [results[number] for number in sorted(range(len(results)), key=places.__getitem__)]
    return results


def read_calls(value: Any, path: str, unused: UnusedFields) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = structure_of(value, path, list if value.lstrip().startswith("[") else dict)
    return [_call(structure_in(call), path, unused) for call in (value if isinstance(value, list) else [value])]


def _call(call: Any, path: str, unused: UnusedFields) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise RecordError("invalid_field", "a tool call must be an object with a name and arguments.")
    outer = function = Keys(call)
    inner_path = path
    if isinstance(structure_in(outer.peek("function")), dict):
        function, inner_path = Keys(structure_in(outer.take("function"))), f"{path}.function"
    outer.take("type")
    identity = outer.take("call_id", "id", "tool_call_id", "tooluseid")
    name = text_of(function.take("name", "tool_name", "function", "tool"), "name")
    arguments = function.take(*_ARGUMENTS)
    if arguments is None:
        arguments = outer.take(*_ARGUMENTS)
    if arguments is None and (stray := [key for key in function.unused() if not is_bookkeeping(key)]):
        detail = f'the call to {name} has "{stray[0]}" and no arguments. Put its arguments under "arguments".'
        raise RecordError("invalid_field", detail)
    unused.note_all(function.unused(), inner_path)
    unused.note_all({} if function is outer else outer.unused(), path)
    if isinstance(arguments, str) and arguments.startswith('"'):  # JSON that was written as JSON once more.
        arguments = parse_exactly(arguments)
    named = {"name": name, "arguments": plain_data(structure_of(arguments or {}, "arguments", dict))}
    return ({} if identity is None else {"id": text_of(identity, "id")}) | {"type": "function", "function": named}
