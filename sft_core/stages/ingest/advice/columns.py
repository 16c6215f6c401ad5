"""Describes the columns of a sample of objects: where each lies, what it is called, and what it holds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sft_core.config.fields import ALIASES
from sft_core.stages.ingest.languages import language_name
from sft_core.stages.ingest.paths import value_at
from sft_core.stages.ingest.schemas.choices import options_in
from sft_core.stages.ingest.schemas.messages import is_chat, is_json_answer
from sft_core.stages.ingest.schemas.unused import (
    is_bookkeeping,
    is_metadata,
    is_row_number,
    may_be_called,
    may_be_content,
    words_of,
)
from sft_core.stages.ingest.values import as_cell, as_parsed, structure_in

_DEEPEST, _WIDEST, _MOST_COLUMNS = 4, 12, 200
_SHORT = 40
_NUMBER = re.compile(r"\s*+-?[\d.]++\s*+")


@dataclass(frozen=True)
class Column:
    path: str
    values: list[Any]
    """Those of the sample that are not empty."""

    @property
    def name(self) -> str:
        return next(step for step in reversed(["", *self.path.split(".")]) if not step.isdecimal())

    def may_be(self, *fields: str) -> bool:
        """By its own name or, where that is only `text`, by the name of what holds it."""
        is_generic = self.name in ("text", "value", "content") and "." in self.path
        return may_be_called(self.path.rpartition(f".{self.name}")[0] if is_generic else self.name, *fields)

    @cached_property
    def texts(self) -> list[str]:
        return [as_cell(value, needs_spelling=False) or "" for value in self.values]

    @property
    def is_scalar(self) -> bool:
        return not any(isinstance(structure_in(value), dict | list) for value in self.values)

    @property
    def is_short(self) -> bool:
        return self.is_scalar and sum(map(len, self.texts)) <= _SHORT * len(self.texts)

    @property
    def is_constant(self) -> bool:
        return len(self.texts) > 2 and len(set(self.texts)) == 1

    @property
    def has_few_values(self) -> bool:
        return self.is_short and len(set(self.texts)) <= 0.75 * len(self.texts)

    @property
    def is_class(self) -> bool:
        return self.has_few_values and len(set(self.texts)) > 1

    @cached_property
    def is_bookkeeping(self) -> bool:
        is_machine_text = self.is_scalar and not may_be_content(self.values) and not self.is_class
        return is_bookkeeping(self.name) or is_row_number(self.path, self.values[0]) or is_machine_text

    @cached_property
    def is_text(self) -> bool:
        """Words, and no id, number or description of the record."""
        if self.is_bookkeeping or all(isinstance(value, bool) for value in self.values):
            return False
        is_description = is_metadata(self.name) and self.is_short and not self.may_be("prompt")
        return not is_description and not all(map(_NUMBER.fullmatch, self.texts))

    @property
    def is_choices(self) -> bool:
        return _is_choices(self.name, self.values[0])

    @property
    def language(self) -> str | None:
        return _language_of(self.path)


def columns_of(sample: list[dict[str, Any]]) -> list[Column]:
    """In the file's order."""
    paths = list(dict.fromkeys(path for value in sample[:16] for path, _ in _fields(value, "", 0)))[:_MOST_COLUMNS]
    found = {path: [value_at(value, path) for value in sample] for path in paths}
    filled = {path: [item for item in items if item not in (None, "", [], {})] for path, items in found.items()}
    return [Column(path, values) for path, values in filled.items() if values]


def field_paths(value: dict[str, Any]) -> list[str]:
    return [*value, *(path for path, _ in _fields(value, "", 0))]


def _fields(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The paths to all values. They enter a list only where it holds answers, or the lines of a translation."""
    value, name = structure_in(value), path.rpartition(".")[2]
    if path and (_is_choices(name, value) or _is_one_value(name, value)):
        yield path, value
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}" if path else key, depth + 1)
    elif not isinstance(value, list) or not value or is_chat(value):
        yield path, value
    elif may_be_called(name, "completion") or (name == "text" and may_be_called(path, "completion")):
        is_data = isinstance(value[0], dict) and not any(may_be_called(key, "text", "completion") for key in value[0])
        yield from [(path, value)] if is_data else _fields(value[0], f"{path}.0", depth + 1)
    elif (
        isinstance(value[0], dict) and (sides := [f for f in _fields(value[0], path, depth) if _language_of(f[0])])[1:]
    ):
        yield from sides
    else:
        yield path, value


def _is_choices(name: str, value: Any) -> bool:
    return may_be_called(name, "choices") and options_in(as_parsed(value)) is not None


def _is_one_value(name: str, value: Any) -> bool:
    """An object that is data, such as a call's arguments or a table, and no group of columns."""
    is_data = name in ("args", "arguments", "parameters", "entities", "label", "labels", "target")
    is_data = is_data or may_be_called(name, "input")
    if name in ("entities", "triples", "slots") and isinstance(value, list):
        return True
    return is_data and is_json_answer(value) and value.keys().isdisjoint((*ALIASES["prompt"], *ALIASES["completion"]))


def _language_of(path: str) -> str | None:
    """For a name such as fr, French, ja_sentence or text_de."""
    name = path.rpartition(".")[2]
    words = words_of(name)
    codes = [word for word in (words[:1] + words[-1:]) if len(word) != 3 and word not in ("id", "no", "is", "to")]
    return next(filter(None, map(language_name, [name, *codes])), None) if words else None


def shape_of(value: Any, depth: int = 0) -> str:
    """Such as {id, data: [{question, answers: […]}]}."""
    if isinstance(value, list):
        return f"[{shape_of(value[0], depth + 1) or '…' if value and depth < _DEEPEST else '…'}]"
    if not isinstance(value, dict):
        return ""
    if depth >= _DEEPEST:
        return "{…}"
    inner = [(key[:30], shape_of(item, depth + 1)) for key, item in list(value.items())[:_WIDEST]]
    names = [f"{key}: {shape}" if shape else key for key, shape in inner]
    text = ", ".join(names if len(value) <= _WIDEST else [*names, "…"])
    return f"{{{text if len(text) < 240 else text[:240] + '…'}}}"
