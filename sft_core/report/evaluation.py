"""The HTML report of an evaluation."""

from sft_core.data.results import Evaluation
from sft_core.report.html import claim_page, render_page, write_page

_KIND = "Evaluation"


def claim_evaluation_report(url: str) -> None:
    """Raise SftError if the file is there and is no such report. Call it before any work."""
    claim_page(url, _KIND)


def write_evaluation_report(evaluation: Evaluation, url: str) -> None:
    write_page(url, render_page("evaluation.html", _KIND, evaluation.model, evaluation=evaluation))
