"""Flags that mark a message or a record as one not to train on."""

from typing import Any

from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.unused import Keys
from sft_core.stages.ingest.values import plain_name

UNDESIRABLE = "undesirable"
_WEIGHTS = ("loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_TRAIN_IF_TRUE = (*_WEIGHTS, "loss", "train", "training", "trainable", "compute_loss", "label", "review_result")
_TRAIN_IF_FALSE = ("masked", "mask", "deleted")
RECORD_LABELS = ("label", "correct", "train", "kto_tag", "desirable", "is_correct", "weight", "loss_weight")
_NUMBERS_MEAN_MORE = ("label", "correct", "train")
"""On a record, 0 and 1 may be classes, options or folds here."""


def truth_of(value: Any) -> bool | None:
    """A flag as JSON, Excel or pandas write it. None for any other value."""
    words = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return words.get(plain_name(value)) if isinstance(value, str | int | float) else None


def record_label(key: str, value: Any) -> bool | None:
    """Whether a column of RECORD_LABELS says that the record is good. None if its value is no such label."""
    if plain_name(key) in _NUMBERS_MEAN_MORE and plain_name(value) not in ("true", "false"):
        return None
    return truth_of(value)


def take_flags(keys: Keys, is_answer: bool) -> bool:
    """Whether a message is trained. Only answers are, so a flag that asks to train another is left unused."""
    is_trained = is_answer
    if is_answer and "weight" in keys and truth_of(keys.peek("weight")) is None:
        raise RecordError("invalid_field", f"a message has the weight {keys.peek('weight')!r}. It must be 0 or 1.")
    for name in ("weight", *_TRAIN_IF_TRUE, *_TRAIN_IF_FALSE):
        flag = truth_of(keys.peek(name)) if name in keys else None
        if flag is None:
            continue
        says_train = flag != (name in _TRAIN_IF_FALSE)
        if is_answer or not says_train or name in ("weight", "deleted", "review_result"):
            keys.take(name)
            is_trained = is_trained and says_train
    return is_trained
