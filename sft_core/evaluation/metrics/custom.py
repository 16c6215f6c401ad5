"""A user's own metric: a function of the generated text, the reference and the row, which gives a number."""

import contextlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from sft_core.config.functions import name_of
from sft_core.config.metric_names import BUILT_IN, check_metric, result_name
from sft_core.config.user_code import UserCode, describe_failure
from sft_core.data.results import Scores
from sft_core.errors import SftError
from sft_core.evaluation.metric import Case, Metric, Tally
from sft_core.evaluation.metrics.text import scored_text

_load = lru_cache(maxsize=16)(UserCode.load)
"""Once for all sources, since a metric's file may load a model."""


def load_metrics(named: Sequence[str | Callable[..., Any]]) -> list[Metric]:
    metrics: dict[str, Metric] = {}
    for place, given in enumerate(named):
        if given in named[:place]:
            continue
        function = given if callable(given) else _function_named(given)
        name = result_name(name_of(given)).rpartition(".")[2]
        if name in metrics or name in BUILT_IN or name in Scores.model_fields or hasattr(Scores, name):
            raise SftError(f'The name "{name}" of the metric {name_of(given)} is taken. Rename the function.')
        _check_parameters(name, function)
        metrics[name] = _metric(name, function)
    return list(metrics.values())


def _function_named(name: str) -> Callable[..., Any]:
    try:
        check_metric(name)
    except ValueError as error:
        raise SftError(f"Cannot use the metric {name}: {error}.") from None
    return _load(UserCode.read("metric", name, os.getcwd()))


def _check_parameters(name: str, function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind("", "", {})
    except TypeError:
        raise SftError(f"The metric {name} must take three arguments: generated, reference and row.") from None
    except ValueError:  # A compiled function may have no signature.
        return


def _metric(name: str, function: Callable[..., Any]) -> Metric:
    def tally(case: Case) -> Tally:
        origin = case.row.get("origin", "an answer")
        try:
            with contextlib.redirect_stdout(sys.stderr):  # What it prints must stay out of --json.
                result = function(scored_text(case.generated), scored_text(case.reference), dict(case.row))
        except (Exception, SystemExit) as error:
            raise SftError(f"{origin}: the metric {name} failed with {describe_failure(error, function)}") from None
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(result):
                return {"total": float(result), "count": 1}
        raise SftError(f"{origin}: the metric {name} gave {result!r:.60}. Return a finite number for every answer.")

    return Metric(name, tally)
