"""Flags that mark a record, a message or a span of an answer as one not to train on."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from sft_core.data.evidence import Evidence, hashed
from sft_core.errors import RecordError
from sft_core.stages.ingest.schemas.unused import Keys
from sft_core.stages.ingest.schemas.weights import stated_weight, weight_of
from sft_core.stages.ingest.values import plain_name, structure_of

UNDESIRABLE = "undesirable"
_WEIGHTS = ("loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_TRAIN_IF_TRUE = (*_WEIGHTS, "loss", "train", "training", "trainable", "compute_loss", "label", "review_result")
_TRAIN_IF_FALSE = ("masked", "mask", "deleted")
_MAY_BE_A_CLASS = ("label", "correct", "is_correct")
_VERDICTS = {
    **dict.fromkeys(("yes", "good", "correct", "desirable", "chosen", "accepted"), True),
    **dict.fromkeys(("no", "bad", "incorrect", "wrong", "undesirable", "rejected", "-1"), False),
}
_YES_OR_NO = re.compile(r"(?i)\s{0,3}(yes|no|true|false)\b")
_FEW_ANSWERS, _ALL_BUT_SLIPS = 20, 0.95
_VALUES, _ANSWERS = "values of the label ", "answers by the label "


def truth_of(value: Any) -> bool | None:
    """A flag as JSON, Excel or pandas write it. None for any other value."""
    words = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return words.get(plain_name(value)) if isinstance(value, str | int | float) else None


def verdict_of(value: Any) -> bool | None:
    """A flag, or a word such as good or no."""
    return _VERDICTS.get(plain_name(value), truth_of(value)) if isinstance(value, str | int | float) else None


def record_label(key: str, value: Any) -> bool | None:
    """Whether a column that is known as `desirable` says that the record is good. None if its value is no verdict."""
    if plain_name(key) == "train" and plain_name(value) not in ("true", "false"):
        return None  # A number is a fold.
    return verdict_of(value)


def stated_label(key: str, value: Any) -> bool:
    """Of the column that the user calls `desirable`."""
    if (verdict := verdict_of(value)) is None:
        raise RecordError("invalid_field", f'"{key}" must be true or false, or 1 or 0. Filter by others with `where`.')
    return verdict


def note_label(key: str, value: Any, answer: str, evidence: Evidence) -> None:
    """Answers that open with yes or no count as that word."""
    if plain_name(key) in _MAY_BE_A_CLASS and isinstance(value, str | int | float) and value != "":
        verdict, opening = record_label(key, value), _YES_OR_NO.match(answer)
        evidence.tally(_VALUES + key, "-1" if plain_name(value) == "-1" else str(verdict))
        evidence.tally(_ANSWERS + key, f"{hashed((opening[1] if opening else answer.strip()).lower())} {verdict}")


def labels_that_are_classes(evidence: Evidence) -> list[str]:
    """Those that have more values than a verdict has, or where a few answers recur, each with a label of its own."""
    found = []
    for name, values in evidence.tallies.items():
        if name.startswith(_VALUES) and values and values.keys() & {"False", "-1"}:
            key, usual_label = name.removeprefix(_VALUES), Counter[str]()
            for pair, count in (evidence.tallies[_ANSWERS + key] or {}).items():
                usual_label |= Counter({pair.split()[0]: count})
            few_recur = len(usual_label) <= min(_FEW_ANSWERS, values.total() / 2)
            follows_answer = usual_label.total() >= _ALL_BUT_SLIPS * values.total()
            has_other_values = (
                values["None"] > (1 - _ALL_BUT_SLIPS) * values.total() or {"False", "-1"} <= values.keys()
            )
            if has_other_values or (few_recur and follows_answer):
                found.append(key)
    return sorted(found)


def take_weight(keys: Keys, is_ignored: Callable[[str], bool]) -> float:
    """An answer's weight. It has several names, of which only `weight` is sure to be one."""
    weight = stated_weight("a message's weight", keys.take("weight")) if "weight" in keys else 1.0
    for name in ("loss_weight", "loss_scale"):
        if name in keys and (other := weight_of(keys.peek(name))) is not None and not is_ignored(name):
            keys.take(name)
            weight = other if weight == 1 else weight * bool(other)
    return weight


def take_flags(keys: Keys, is_answer: bool) -> bool:
    """Whether a message is trained. Only answers are, so a flag that asks to train another is left unused."""
    is_trained = is_answer
    for name in ("weight", *_TRAIN_IF_TRUE, *_TRAIN_IF_FALSE):
        flag = truth_of(keys.peek(name)) if name in keys else None
        if flag is None:
            continue
        says_train = flag != (name in _TRAIN_IF_FALSE)
        if is_answer or not says_train or name in ("weight", "deleted", "review_result"):
            keys.take(name)
            is_trained = is_trained and says_train
    return is_trained


def take_spans(keys: Keys, text: str) -> list[tuple[str, bool]] | None:
    """From axolotl's `train_detail`, whose offsets count characters and include the end. The rest is context."""
    details = keys.take("train_detail", "train_details")
    if not details:
        return None
    spans, position = [], 0
    for start, end, is_trained in sorted(map(_span, structure_of(details, "train_detail", list))):
        if not position <= start <= min(end, len(text)):
            detail = f"a span of train_detail, {start} to {end}, overlaps another or lies outside the answer."
            raise RecordError("invalid_field", f"{detail} Count characters from 0, with the end included.")
        spans += [(text[position:start], False), (text[start : end + 1], is_trained)]
        position = end + 1
    return [span for span in [*spans, (text[position:], False)] if span[0]]


def _span(detail: Any) -> tuple[int, int, bool]:
    match detail:
        case {"begin_offset": int(start), "end_offset": int(end), "train": flag} if truth_of(flag) is not None:
            return start, end, bool(truth_of(flag))
    raise RecordError("invalid_field", "each item of train_detail needs begin_offset, end_offset and train. Add them.")
