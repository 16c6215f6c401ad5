"""Picks the metrics that suit a source's references, and adds those that the user names."""

from collections.abc import Callable, Sequence
from typing import Any

from sft_core.config.metric_names import BUILT_IN
from sft_core.evaluation.answers import Answer
from sft_core.evaluation.metric import Metric
from sft_core.evaluation.metrics import labels, numbers, structured, text
from sft_core.evaluation.metrics.custom import load_metrics

Named = Sequence[str | Callable[..., Any]]
"""Names of built-in metrics, FILE.py:FUNCTION, module:FUNCTION, or functions."""


def choose_metrics(references: Sequence[Answer], named: Named = (), *, offers_tools: bool = False) -> list[Metric]:
    """The metrics of one source, from all its references. `offers_tools` says that its prompts have tools.

    One that is named and does not suit the references may leave out every answer.
    """
    texts = [reference.content for reference in references if reference.content and not reference.calls]
    suited = [text.STOP_RATE, text.EXACT_MATCH, text.CHRF]
    if found := labels.label_set(texts):
        suited += labels.label_metrics(found)
    if _most(texts, numbers.states_a_number):
        suited.append(numbers.number_metric(numbers.states_a_number))
    if _most(texts, structured.is_json):
        suited += structured.json_metrics(structured.is_json)
    if offers_tools or any(reference.calls for reference in references):
        suited.append(structured.TOOL_CALLS)

    missing = {name for name in named if isinstance(name, str)} - {metric.name for metric in suited}
    on_any_text = [*labels.label_metrics(texts), numbers.number_metric(bool), *structured.json_metrics(bool)]
    asked = [metric for metric in (*on_any_text, structured.TOOL_CALLS) if metric.name in missing]
    return suited + asked + _custom(named)


def check_metrics(named: Named) -> None:
    """Raise SftError unless every one can be used. Call it before any work."""
    _custom(named)


def _custom(named: Named) -> list[Metric]:
    return load_metrics([metric for metric in named if metric not in BUILT_IN])


def _most(texts: list[str], suits: Callable[[str], bool]) -> bool:
    return bool(texts) and 2 * sum(map(suits, texts)) >= len(texts)
