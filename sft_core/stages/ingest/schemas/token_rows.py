"""Rows that are token ids already, with their labels or a mask."""

from typing import Any

from sft_core.data.rows import IGNORED
from sft_core.errors import RecordError
from sft_core.stages.ingest.values import structure_of


def marked_tokens(lists: dict[str, Any]) -> list[int]:
    """With `~id` where one is not trained, and without padding. `lists` are by field, and have `input_ids`."""
    lists = {name: structure_of(value, name, list) for name, value in lists.items()}
    ids = lists["input_ids"]
    for name, values in lists.items():
        if not all(isinstance(value, int) for value in values):
            raise RecordError("invalid_field", f'"{name}" must be one list of whole numbers. Write one row a record.')
        if len(values) != len(ids):
            lengths = f'"{name}" has {len(values)} items, and "input_ids" has {len(ids)}.'
            raise RecordError("invalid_field", f"{lengths} Give one for each token of the prompt and its answer.")
    if min(ids, default=0) < 0:
        raise RecordError("invalid_field", '"input_ids" has a negative id. Only labels can be -100.')
    labels, ones = lists.get("labels", ids), [1] * len(ids)
    if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        raise RecordError("invalid_field", "each label must be its token or -100. Do not shift them: training does.")
    columns = zip(ids, labels, lists.get("loss_mask", ones), lists.get("attention_mask", ones), strict=True)
    return [token if label == token and mask else ~token for token, label, mask, is_real in columns if is_real]
