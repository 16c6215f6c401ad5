"""A published version to a tuned model, on a GPU worker. In a deployment, the model is then judged."""

from prefect import flow, get_run_logger

from sft_core.config.settings import Location
from sft_core.config.training import Training
from sft_core.data.results import TrainResult
from sft_core.loader.dataset import open_dataset
from sft_core.promotion.decide import check_replaceable
from sft_core.store.lease import sole_lease
from sft_core.store.storage import Store
from sft_core.tasks import promote as promotion
from sft_core.tasks.reporting import reporting
from sft_core.tasks.train import train
from sft_core.train.record import finished_run


@flow(name="sft-train", persist_result=False)
def train_flow(
    dataset: Location, training: Training, version: str | None = None, folder_per_version: bool = False
) -> TrainResult:
    """Fine-tune a model on a dataset. With a checkpoint in the output, go on from there.

    Args:
        dataset: The dataset's URL.
        training: The model, the output and the hyperparameters.
        version: Default: that of the checkpoint, else the latest.
        folder_per_version: Write to `<out>/<version>`, so that each version gets a model of its own, and
            point `<out>/current.json` at it if it is no worse than the current one. Such runs take turns, and one for
            a version that is done trains nothing.
    """
    if not folder_per_version:
        with reporting():
            return train(dataset, version, training)
    out, version = Store(training.out), open_dataset(dataset, version).version
    own = training.model_copy(update={"out": f"{training.out.rstrip('/')}/{version}"})
    # Not a concurrency limit of Prefect's, whose server cancels the run if it has been restarted.
    with sole_lease(out, "train", version, lambda: get_run_logger().info("Waiting for another run.")), reporting():
        promotion.catch_up(dataset, version, training)
        if not (result := finished_run(own, version)):
            check_replaceable(out, version)
            result = train(dataset, version, own)
        promotion.promote(dataset, version, training)
    promotion.untag(dataset, training)
    return result
