"""What `sft eval` prints."""

from itertools import groupby, islice

from rich import box
from rich.console import Console
from rich.table import Table

from sft_core.config.metric_names import BUILT_IN
from sft_core.data.results import Comparison, Evaluation, Scores
from sft_core.report.spans import count_image_slots
from sft_core.report.terminal import plain, say

RANGES = {name: (0.0, 100.0 if name == "chrf" else 1.0) for name in BUILT_IN if name not in ("loss", "margin")}
_EXAMPLES = 2
_EXCERPT = 300
_COLOURS = {"better": "green", "worse": "red", "unclear": "yellow"}


def show_evaluation(console: Console, evaluation: Evaluation) -> None:
    _show_examples(console, evaluation)
    for source, scores in evaluation.sources.items():
        _show_source(console, source, scores, evaluation.against.sources[source] if evaluation.against else None)
    if evaluation.against and evaluation.comparison:
        say(console, f"{evaluation.model} against {evaluation.against.model}, over all sources", "── ", "bold")
        _show_comparison(console, evaluation.comparison)
    for note in evaluation.notes:
        say(console, note)


def _show_examples(console: Console, evaluation: Evaluation) -> None:
    for source, generations in groupby(evaluation.generations, key=lambda generation: generation.source):
        for each in islice(generations, _EXAMPLES):
            say(console, f"{source} · {each.origin}", "── ", "bold")
            say(console, count_image_slots(each.prompt)[-_EXCERPT:], "prompt ends: ", "dim")
            say(console, each.reference[:_EXCERPT], "reference:   ", "green")
            say(console, each.generated[:_EXCERPT] + ("" if each.stopped else " (cut off)"), "generated:   ", "cyan")
            console.print()


def _show_source(console: Console, source: str, scores: Scores, against: Scores | None) -> None:
    counts = f"{scores.rows:,} rows, {scores.generated:,} answers, {scores.cut_off:,} cut off"
    counts += f" ({against.cut_off:,} of the other model's)" if against else ""
    counts += f", {scores.left_out:,} rows left out" if scores.left_out else ""
    say(console, f"{source}: {counts}", "── ", "bold")
    sides = [scores, against] if against else [scores]
    table = _table("score", "95% interval", *(("against", "95% interval") if against else ()))
    for metric in dict.fromkeys(metric for side in sides for metric in side.by_metric()):
        table.add_row(plain(metric), *(cell for side in sides for cell in _score_cells(metric, side)))
    console.print(table, "")


def _score_cells(metric: str, scores: Scores) -> tuple[str, str]:
    score, bounds = scores.by_metric().get(metric), scores.intervals.get(metric, ())
    return "" if score is None else figure(metric, score), " to ".join(figure(metric, bound) for bound in bounds)


def _show_comparison(console: Console, comparison: dict[str, Comparison]) -> None:
    table = _table("difference", "95% interval", "detectable", "groups", "verdict")
    for metric, found in comparison.items():
        bounds = " to ".join(figure(metric, bound, "+") for bound in (found.low, found.high) if bound is not None)
        detectable = "" if found.detectable is None else figure(metric, found.detectable)
        verdict = plain(found.verdict, _COLOURS[found.verdict])
        table.add_row(
            plain(metric), figure(metric, found.difference, "+"), bounds, detectable, f"{found.groups:,}", verdict
        )
    console.print(table, "")


def _table(*columns: str) -> Table:
    table = Table("metric", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in columns:
        table.add_column(name, justify="right")
    return table


def figure(metric: str, value: float, sign: str = "") -> str:
    """With `sign` as "+", it is shown as a difference."""
    if metric == "chrf":
        return f"{value:{sign}.1f}"
    return f"{value:{sign}.1%}" if metric in RANGES else f"{value:{sign}.4g}"
