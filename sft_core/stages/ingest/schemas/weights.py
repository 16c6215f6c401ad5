"""Weights in the loss: those of messages, and those of records."""

import re
from collections.abc import Iterator
from typing import Any

from sft_core.data.evidence import Evidence
from sft_core.data.records import LARGEST_WEIGHT, SMALLEST_WEIGHT
from sft_core.errors import RecordError
from sft_core.stages.ingest.values import plain_name

WEIGHT_NAMES = ("weight", "loss_weight")
"""A column of such a name may hold its record's weight."""
_UNNAMED = "weights in "
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?%?")
"""Also as a spreadsheet writes one."""
_MARKS_AS_BAD = ("0", "0.0", "-1")


def weight_of(value: Any) -> float | None:
    """A number or a flag, as JSON or a table writes it. None for any other value, and for one that is no weight."""
    if not isinstance(value, str | int | float):
        return None
    text = plain_name(value)
    try:
        weight = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
    if not 0 <= weight <= LARGEST_WEIGHT:
        return None
    return weight if weight >= SMALLEST_WEIGHT else 0.0


def stated_weight(what: str, value: Any) -> float:
    """Of a field that is known to be a weight."""
    if value is None or value == "":
        raise RecordError("missing_field", f"{what} is missing or null. Give each record a weight, such as 1.")
    if (weight := weight_of(value)) is None:
        detail = f"{what} is {value!r:.40}. It must be a number from 0 to {LARGEST_WEIGHT:.0e}."
        raise RecordError("invalid_field", detail)
    return weight


def note_unnamed(key: str, value: Any, evidence: Evidence) -> None:
    """Of a column that is called like a weight, and that no setting names."""
    text = plain_name(value) if isinstance(value, str | int | float) else ""
    if _NUMBER.fullmatch(text) and text not in _MARKS_AS_BAD and weight_of(text) != 1:
        evidence.counts[_UNNAMED + key] += 1


def unnamed_weights(evidence: Evidence) -> Iterator[tuple[str, int]]:
    """The columns that look like weights, each with how many of its values are neither 0 nor 1."""
    counts = sorted(evidence.counts.items())
    return ((name.removeprefix(_UNNAMED), count) for name, count in counts if name.startswith(_UNNAMED))
