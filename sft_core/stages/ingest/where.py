"""Evaluates `where` on a batch of objects."""

import math
import re
from collections.abc import Callable
from typing import Any

import polars as pl

from sft_core.config.condition import TYPES, Condition, Kind, as_time
from sft_core.errors import RecordError, first_line
from sft_core.stages.base import FILTERED
from sft_core.stages.ingest.paths import value_at
from sft_core.stages.ingest.schemas.labels import truth_of
from sft_core.stages.ingest.values import as_cell, structure_in

_SHOWN_CHARACTERS = 40


def apply_condition(
    condition: Condition, objects: list[dict[str, Any]], is_ignored: Callable[[str], bool]
) -> list[RecordError | None]:
    """For each object, why it is left out, or None. No value of an ignored column is quoted."""
    hidden = set(filter(is_ignored, condition.paths))
    values = {
        path: [item[path] if path in item else value_at(item, path) for item in objects] for path in condition.paths
    }
    columns = [
        pl.Series(name, _read(values[path], kind), TYPES[kind]) for name, (path, kind) in condition.inputs.items()
    ]
    try:
        passes = pl.DataFrame(columns).select(condition.expression).to_series().to_list()
    except pl.exceptions.PolarsError as error:  # Such as a CAST that one value fails.
        if len(objects) == 1:
            cause = "" if hidden else f": {first_line(error)}"
            return [RecordError("invalid_field", f"`where` fails on it{cause}. Use TRY_CAST.")]
        half = len(objects) // 2
        parts = objects[:half], objects[half:]
        return [found for part in parts for found in apply_condition(condition, part, is_ignored)]
    return [None if passed else _filtered(values, index, hidden) for index, passed in enumerate(passes)]


def _read(values: list[Any], kind: Kind) -> list[Any]:
    if kind == "text" and set(map(type, values)) == {str} and "".join(values).isascii():
        return values  # Most such columns end here.
    return list(map(_READERS[kind], values))


def _filtered(values: dict[str, list[Any]], index: int, hidden: set[str]) -> RecordError:
    shown = [f"{path} is {'not shown' if path in hidden else _shown(column[index])}" for path, column in values.items()]
    return RecordError(FILTERED, f"where: {', '.join(shown)}.")


def _shown(value: Any) -> str:
    text = _text(value)
    return "missing" if text is None else text[:_SHOWN_CHARACTERS] or "empty"


def _text(value: Any) -> str | None:
    return as_cell(value, needs_spelling=False)


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None if (flag := truth_of(value)) is None else float(flag)
    return None if math.isnan(number) else number


def _integer(value: Any) -> int | None:
    return int(value) if re.fullmatch(r"-?\d{1,38}", str(value).strip()) else None


def _list(value: Any) -> list[str | None] | None:
    value = structure_in(value)
    return list(map(_text, value)) if isinstance(value, list) else None


_READERS: dict[Kind, Callable[[Any], Any]] = {
    "text": _text,
    "number": _number,
    "integer": _integer,
    "time": as_time,
    "flag": truth_of,
    "list": _list,
    "text or null": lambda value: _text(value) or None,  # A table has no other way to write null.
}
