"""Glaive's tool use, which is spelt out in the text of a chat and of its system prompt."""

import re
from dataclasses import replace
from typing import Any

from sft_core.data.records import Message
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.tools import read_calls
from sft_core.stages.ingest.schemas.unused import UnusedFields
from sft_core.stages.ingest.values import parse_line

_CALL = "<functioncall>"
_QUOTED_ARGUMENTS = re.compile(r"""("arguments": ?)'""")
_TOOLS_FOLLOW = " with access to the following functions. Use them if required -"


def with_calls(message: Message, unused: UnusedFields) -> Message:
    text, tag, call = message.content.partition(_CALL)
    if message.role != "assistant" or not tag:
        return message
    if quoted := _QUOTED_ARGUMENTS.search(call):  # They are JSON in single quotes, with nothing escaped.
        arguments, _, rest = call[quoted.end() :].rpartition("'")
        call = call[: quoted.end(1)] + arguments.replace("\\'", "'") + rest
    return replace(message, content=text.strip(), extra={"tool_calls": read_calls(call, _CALL, unused)})


def system_and_tools(text: str) -> tuple[str, list[Any]]:
    """The sentence that introduces the tools goes with them, since the template lists them in its own way."""
    system, _, listed = text.strip().removeprefix("SYSTEM:").strip().partition(_TOOLS_FOLLOW)
    if not listed.strip():
        return system, []
    if isinstance(tools := parse_line(listed), RecordError):
        raise RecordError("invalid_field", "the functions in its system prompt are not valid JSON. Fix them.")
    return f"{system}.", tools
