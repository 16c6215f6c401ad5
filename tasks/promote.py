"""The steps around a deployment's training. `sft_core/promotion/` decides, and these tell of it."""

from prefect import get_run_logger

from sft_core import progress
from sft_core.config.training import Training
from sft_core.evaluation.metrics import check_metrics
from sft_core.promotion.decide import decide, left_unjudged
from sft_core.promotion.tags import tag_version, update_tags
from sft_core.store.current import read_current
from sft_core.store.storage import Store
from sft_core.tasks import artifacts, events
from sft_core.tasks.policy import step
from sft_core.train import launch


@step("catch-up")
def catch_up(dataset: str, version: str, training: Training) -> None:
    """Before training: stop on what would make the comparison fail, and finish what the last run left."""
    out = Store(training.out)
    launch.check_installed()
    check_metrics([training.promote_on])
    tag_version(out, version, [dataset])  # `promote` warns if it cannot.
    if (earlier := left_unjudged(out, dataset)) and earlier != version:
        _judge(dataset, earlier, training, artifact="earlier-promotion")
        _free_the_gpu()
    _announce(out)


@step("promote")
def promote(dataset: str, version: str, training: Training) -> None:
    _judge(dataset, version, training, artifact="promotion")
    _announce(Store(training.out))


@step("untag")
def untag(dataset: str, training: Training) -> None:
    update_tags(Store(training.out), dataset)


def _judge(dataset: str, version: str, training: Training, artifact: str) -> None:
    out, logger = Store(training.out), get_run_logger()
    tag_version(out, version, [dataset])

    def log(event: progress.Event) -> None:
        if event.message:
            logger.info("%s", event.message)

    with progress.listening(log):
        decision, current = decide(dataset, version, training), read_current(out)
    if decision:
        logger.info("%s %s. %s", "Promoted" if decision.promoted else "Did not promote", version, decision.reason)
    if current:
        warning = current.version and tag_version(out, current.version, [dataset, current.dataset])
        if warning:
            logger.warning("%s", warning)
        artifacts.show_decision(artifact, version, decision, current, [warning] if warning else [])


def _announce(out: Store) -> None:
    if not events.announce_decisions(out):
        get_run_logger().warning("Prefect did not take the event of a decision on a model. The next run sends it.")


def _free_the_gpu() -> None:
    """Training plans by the memory that is free, and may run in other processes."""
    import torch

    torch.cuda.empty_cache()
