"""A published version to a model's scores of its rows, on a GPU worker."""

from typing import Any

from prefect import flow

from sft_core.config.scoring import Scoring
from sft_core.config.settings import Location, validate
from sft_core.data.results import ScoreResult
from sft_core.tasks.reporting import reporting
from sft_core.tasks.score import score


@flow(name="sft-score", persist_result=False)
def score_flow(
    dataset: Location,
    model: Location,
    top_k: int = 0,
    version: str | None = None,
    settings: dict[str, Any] | None = None,
) -> ScoreResult:
    """Store a model's scores of a dataset's rows. Those that are stored already are not computed again.

    Args:
        dataset: The dataset's URL.
        model: A name on the Hugging Face Hub, a folder or s3://…, of a model, an adapter or a checkpoint.
        top_k: Also store this many of the likeliest tokens for each trained one, as a teacher's.
        version: Default: the latest.
        settings: Other options of `sft score`, such as {"nproc": 8}.
    """
    checked = validate(Scoring, {"model": model, "top_k": top_k} | (settings or {}), "Bad settings")
    with reporting():
        return score(dataset, version, checked)
