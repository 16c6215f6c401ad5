"""Tool definitions and calls in any provider's form, as today's OpenAI form, which is what templates expect."""

from typing import Any

from sft_core.data.records import Tools
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.unused import Keys, UnusedFields, is_metadata
from sft_core.stages.ingest.values import plain_data, structure_in, structure_of, text_of

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs", "tool_input", "action_input", "inputs")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
_GEMINI_LISTS = ("functionDeclarations", "function_declarations")


def read_tools(value: Any, name: str, unused: UnusedFields) -> Tools:
    value = structure_in(value)
    if isinstance(value, dict) and "name" not in value and "function" not in value:  # Bedrock's toolConfig.
        for key in value.keys() - {"tools"}:
            unused.note(f"{name}.{key}", value[key], None)
        value = value.get("tools", [])
    tools = []
    for tool in plain_data([value] if isinstance(value, dict) else structure_of(value, name, list)):
        if tool == "":  # LMFlow writes [""] for no tools.
            continue
        tool = plain_data(structure_in(tool))
        grouped = [tool[key] for key in _GEMINI_LISTS if isinstance(tool, dict) and isinstance(tool.get(key), list)]
        tools += [_definition(each, name) for each in (grouped[0] if grouped else [tool])]
    return tools or None


def _definition(tool: Any, name: str) -> dict[str, Any]:
    function = tool.get("function", tool.get("toolSpec", tool)) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError("invalid_field", f'each of "{name}" must be an object with a name.')
    if "function" in tool:
        return dict(tool)
    bare = {}
    for key, item in function.items():
        if key in _SCHEMA_KEYS and "parameters" not in function:
            bare["parameters"] = item["json"] if isinstance(item, dict) and item.keys() == {"json"} else item
        elif key != "type":
            bare[key] = item
    return {"type": "function", "function": bare}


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
    if arguments is None and (stray := [key for key in function.unused() if not is_metadata(key, False)]):
        detail = f'the call to {name} has "{stray[0]}" and no arguments. Put its arguments under "arguments".'
        raise RecordError("invalid_field", detail)
    unused.note_all(function.unused(), inner_path)
    unused.note_all({} if function is outer else outer.unused(), path)
    named = {"name": name, "arguments": plain_data(structure_of(arguments or {}, "arguments", dict))}
    return ({} if identity is None else {"id": text_of(identity, "id")}) | {"type": "function", "function": named}
