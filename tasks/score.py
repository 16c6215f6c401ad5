"""The scoring step. A retry computes only what is still missing."""

from prefect import get_run_logger

from sft_core import progress
from sft_core.config.scoring import Scoring
from sft_core.data.results import ScoreResult
from sft_core.scoring import launch
from sft_core.tasks import artifacts
from sft_core.tasks.policy import step


@step("score")
def score(dataset: str, version: str | None, settings: Scoring) -> ScoreResult:
    logger = get_run_logger()

    def log(event: progress.Event) -> None:
        if event.message:
            logger.info("%s", event.message)

    with progress.listening(log), artifacts.showing_progress({"score": 100}):
        result = launch.score(dataset, version, settings)
    artifacts.show_result("Scoring", result)
    return result
