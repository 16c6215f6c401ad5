"""The metrics of JSON answers and of tool calls. Both compare values, and not how they are spelled."""

import json
from collections.abc import Callable
from typing import NoReturn

from sft_core.evaluation.answers import Answer
from sft_core.evaluation.metric import Case, Metric, Tally
from sft_core.evaluation.metrics.text import right_or_wrong

_FENCE = "```"


def is_json(text: str) -> bool:
    """Whether it is one object or array, bare or as one fenced block."""
    return _canonical(text) is not None


def json_metrics(applies_to: Callable[[str], bool]) -> list[Metric]:
    def valid(case: Case) -> Tally | None:
        if case.reference.calls or not applies_to(case.reference.content):
            return None
        return right_or_wrong(case, is_json(case.generated.content))

    def match(case: Case) -> Tally | None:
        if case.reference.calls or (wanted := _canonical(case.reference.content)) is None:
            return None
        return right_or_wrong(case, _canonical(case.generated.content) == wanted)

    return [Metric("json_valid", valid), Metric("json_match", match)]


def _canonical(text: str) -> str | None:
    """One spelling for each value. Python's own equality would take true for 1."""
    if text.startswith(_FENCE) and text.endswith(_FENCE):
        text = text[len(_FENCE) : -len(_FENCE)].removeprefix("json").removeprefix("JSON")
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.dumps(json.loads(text, parse_float=_number, parse_constant=_refuse), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _calls(answer: Answer) -> list[str]:
    """Sorted, since the calls of one turn run side by side."""
    return sorted(_canonical(text) or text for text in map(json.dumps, answer.calls))


TOOL_CALLS = Metric("tool_calls", lambda case: right_or_wrong(case, _calls(case.generated) == _calls(case.reference)))
