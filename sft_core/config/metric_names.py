"""How a setting names a metric."""

from typing import Annotated

from pydantic import AfterValidator

from sft_core.config.functions import check_function

OF_LIKELIHOODS = ("loss", "chosen_wins", "reward_accuracy", "margin")
"""These need no generated answer."""
BUILT_IN = (
    *OF_LIKELIHOODS,
    *("stop_rate", "exact_match", "chrf"),
    *("label", "label_f1", "number", "json_valid", "json_match", "tool_calls"),
)


def check_metric(name: str) -> str:
    if name not in BUILT_IN and ":" not in name:
        raise ValueError(f'there is no metric "{name}". Use FILE.py:FUNCTION, or one of: {", ".join(BUILT_IN)}')
    return name if name in BUILT_IN else str(check_function(name))


def result_name(metric: str) -> str:
    """Its key in the scores. A user's metric goes by the name of its function."""
    return metric.rpartition(":")[2]


MetricName = Annotated[str, AfterValidator(check_metric)]
