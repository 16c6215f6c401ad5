"""`training.json`: where a model came from. It is written last, so a model that has one is whole."""

import contextlib

import orjson

from sft_core.config.training import Training
from sft_core.data.results import TrainResult
from sft_core.store.storage import Store

RECORD, RECORD_FORMAT = "training.json", 1
TRAINED_ROWS, REFERENCE_SCORES = "trained_rows.parquet", "reference_scores.parquet"


def write_record(result: TrainResult, settings: Training) -> None:
    record = {"format": RECORD_FORMAT, **result.model_dump(), "settings": settings.model_dump()}
    Store(settings.out).write(RECORD, orjson.dumps(record, option=orjson.OPT_INDENT_2))


def finished_run(settings: Training, version: str) -> TrainResult | None:
    """The result of this very run, if it has been done, at whatever speed."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = orjson.loads(Store(settings.out).read_if_present(RECORD) or b"")
        if record["dataset_version"] == version and _what_is_trained(Training(**record["settings"])) == (
            _what_is_trained(settings)
        ):
            return TrainResult(**{"saved_step": record["steps"]} | record | {"resumed_from": record["steps"]})
    return None


def _what_is_trained(settings: Training) -> dict[str, object]:
    others = {"batch_size", "microbatch_tokens", "gradient_checkpointing", "compile", "share_prefixes", "promote_on"}
    return settings.model_dump(exclude=others) | {"global_batch_size": settings.rows_per_step(settings.nproc)}
