"""The `loss_weights` of rows: each trained token weighs as its message does, times its record."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sft_core.data.examples import Examples
from sft_core.data.records import Record
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.templates.layout import Layout


def with_message_weights(rows: Rows, drafts: Sequence[Any], records: Sequence[Record], layout: Layout[Any]) -> Rows:
    """Each row has a draft and a record. The tokens of one weight are found as the trained ones are, as a mask."""
    weighted = [row for row, record in enumerate(records) if record.has_weighted_messages]
    masks = [(row, weight, draft) for row in weighted for weight, draft in layout.by_weight(drafts[row]).items()]
    if not masks:
        return rows
    marked, weights = layout.tokenize([draft for *_, draft in masks]), np.ones(len(rows.tokens), np.float32)
    for index, (row, weight, _) in enumerate(masks):
        own = weights[rows.offsets[row] : rows.offsets[row + 1]]
        own[marked[index][: len(own)] >= 0] = weight  # The row may be truncated.
    return replace(rows, weights=weights)


def with_weights(rows: Rows, records: Sequence[Record]) -> Examples:
    """The rows as examples, which have the column only if they need it."""
    examples, of_records = rows.examples(), [record.loss_weight for record in records]
    if rows.weights is None and of_records.count(1) == len(of_records):
        return examples
    weights = np.repeat(of_records, rows.lengths) * (1 if rows.weights is None else rows.weights)
    # The default where nothing is trained, so that a row is the same in a dataset with weights and in one without.
    weights = np.where(rows.tokens >= 0, weights, 1).astype(np.float32)
    return examples.with_columns(loss_weights=weights) if (weights != 1).any() else examples
