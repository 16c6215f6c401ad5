"""The fields that a record of any schema may have: its split, group, languages, tools, system prompt and reasoning."""

import re
from typing import Any

from sft_core.data.records import Message, Parallel, Record
from sft_core.errors import RecordError
from sft_core.stages.ingest import languages
from sft_core.stages.ingest.files.marked_splits import pin_of
from sft_core.stages.ingest.schemas.fields import Fields
from sft_core.stages.ingest.schemas.parts import read_parts
from sft_core.stages.ingest.schemas.tools import read_tools
from sft_core.stages.ingest.schemas.unused import Keys
from sft_core.stages.ingest.values import lines_of, plain_data, structure_in, structure_of

_SWITCH = re.compile(r"[A-Za-z_-]{0,12}")
"""A `reasoning` column can also say on, off or high."""


def add_common_fields(records: list[Record], fields: Fields, metadata: list[Any]) -> None:
    if pin := pin_of(fields.values.get("split")):
        del fields.values["split"]
    for inner in metadata:
        pin = pin or pin_of(inner.get("split") if isinstance(inner, dict) else None)
    group = fields.text("group") if "group" in fields.values else None
    for record in records:
        record.pin, record.group = pin, group or record.group
    if records[0].kind == "parallel" and not records[0].parallel.languages:
        _add_languages(records[0], fields)
    elif records[0].kind == "chat":
        _add_to_chats(records, fields)


def _add_languages(record: Record, fields: Fields) -> None:
    """A record's own come before the settings."""
    options = fields.options
    own = [fields.text(side).strip() if side in fields.values else "" for side in ("src_lang", "trg_lang")]
    src, trg = (languages.language_name(code) or code for code in own)
    src, trg = src or options.src_lang or "", trg or options.trg_lang or ""
    if any(own) and src and trg:
        record.parallel = Parallel((src, trg))
    elif languages.defaults_in_prompt(options):
        columns = None if "src" in fields.mapped else (fields.names["src"], fields.names["trg"])
        languages.note_document(record.messages[0].content, record.messages[1].content, columns, fields.ledger.evidence)


def _add_to_chats(records: list[Record], fields: Fields) -> None:
    tools = variables = None
    if "tools" in fields.values:
        tools = read_tools(fields.values.pop("tools"), fields.names["tools"], fields.unused)
    if written := fields.values.pop("chat_template_kwargs", None):
        variables = plain_data(structure_of(written, "chat_template_kwargs", dict))
    _add_system_prompt(records, fields)
    if records[0].rejected is None or "reasoning" in fields.mapped:  # Beside a pair, it may be its judge's.
        _add_reasoning(records[0], fields)
    for record in records:
        record.tools, record.template_kwargs = tools, variables


def _add_system_prompt(records: list[Record], fields: Fields) -> None:
    if not records[0].messages or records[0].messages[0].role == "system":
        return
    system = fields.options.system
    if "system" in fields.values:
        system = _system_text(fields.values.pop("system"), fields.names["system"], fields) or system  # Blank is none.
    for record in records if system is not None else ():
        record.messages.insert(0, Message("system", str(system)))


def _system_text(value: Any, name: str, fields: Fields) -> str:
    if _is_in_parts(spelled := structure_in(value)):
        value = spelled
    if isinstance(value, dict):  # Gemini's is a message.
        keys = Keys(value)
        keys.take("role")
        value = keys.take("parts", "text", "content") or ""
        fields.unused.note_all(keys.unused(), name)
    if not _has_objects(value):
        return lines_of(value, name)
    content = read_parts(value, name, fields.unused)
    if content.references:
        raise RecordError("unsupported_content", f'"{name}" has an image. Move it to a message.')
    return content.text


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _is_in_parts(value: Any) -> bool:
    """Any other JSON in a cell is the system prompt itself."""
    parts = value.get("parts", []) if isinstance(value, dict) else value
    return _has_objects(parts) and all(isinstance(part, dict) and "text" in part for part in parts)


def _add_reasoning(record: Record, fields: Fields) -> None:
    if "reasoning" not in fields.values or not record.messages:
        return
    answer, written = record.messages[-1], fields.values["reasoning"]
    has_its_own = "reasoning_content" in (answer.extra or {}) or answer.content.lstrip().startswith("<think>")
    is_thought = "reasoning" in fields.mapped or (isinstance(written, str) and not _SWITCH.fullmatch(written))
    if answer.role == "assistant" and is_thought and not has_its_own and (text := fields.text("reasoning")):
        answer.extra = (answer.extra or {}) | {"reasoning_content": text}
