"""Rows to batches of tensors. Padding is found by length, never by id, so the pad token may be any token."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sft_core.data.rows import IGNORED, Int32, Int64, offsets_of
from sft_core.errors import SftError, require_extra

require_extra("train", "torch")
import torch  # noqa: E402

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Collator:
    """A `collate_fn` for rows with `input_ids` and `labels`, from any loader."""

    pad_token_id: int
    _: KW_ONLY
    pad_to_length: int | None = None
    """Default: the longest row of the batch."""
    pad_to_multiple_of: int | None = None
    padding_side: Literal["right", "left"] = "right"

    def __post_init__(self) -> None:
        if self.padding_side not in ("right", "left"):
            raise SftError(f'padding_side is "{self.padding_side}". Use "right" or "left".')
        if min(self.pad_to_length or 1, self.pad_to_multiple_of or 1) < 1:
            raise SftError("pad_to_length and pad_to_multiple_of must be positive, or None.")

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        ids, labels = (np.concatenate([np.asarray(row[name]) for row in rows]) for name in ("input_ids", "labels"))
        return padded(self, ids, labels, np.array([len(row["input_ids"]) for row in rows]))


def padded(style: Collator, ids: Int32, labels: Int32, lengths: NDArray[Any]) -> Batch:
    """From rows laid end to end."""
    width = _width(style, lengths)
    grids = np.empty((3, len(lengths), width), np.int64)  # As three, their pages would be mapped anew for each batch.
    grids[0], grids[1], grids[2] = style.pad_token_id, IGNORED, 0
    real = np.empty((3, len(ids)), np.int64)
    real[0], real[1], real[2] = ids, labels, 1
    start = 0
    for row, length in enumerate(lengths.tolist()):
        first = 0 if style.padding_side == "right" else width - length
        grids[:, row, first : first + length] = real[:, start : start + length]
        start += length
    batch = dict(zip(("input_ids", "labels", "attention_mask"), map(torch.from_numpy, grids), strict=True))
    if style.padding_side == "left":
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        batch["labels"][batch["position_ids"] == 0] = IGNORED  # Or a pad would learn to predict a row's first token.
    return batch


def packed(style: Collator, ids: Int32, labels: Int32, lengths: Int32, rows_per_sequence: Sequence[int]) -> Batch:
    """Positions restart at each row, and the padding counts as further rows.

    transformers finds the rows from that, but only with no attention mask and no cache. So the batch turns the cache
    off, with a tensor, which can be moved to a device like the rest.
    """
    offsets = offsets_of(lengths)
    labels[offsets[:-1]] = IGNORED  # Or the last token of one row would learn to predict the first of the next.
    filled: Int64 = np.diff(offsets[offsets_of(rows_per_sequence)])
    width = _width(style, filled)
    columns = np.arange(width)
    real = columns < filled[:, None] if style.padding_side == "right" else columns >= width - filled[:, None]
    # Padding never counts higher than a real row, since a model with learned positions may have no more.
    positions = (columns - filled[:, None] * (style.padding_side == "right")) % lengths.max(initial=1)
    positions[real] = np.arange(len(ids)) - np.repeat(offsets[:-1], lengths)
    return {
        "input_ids": _place(ids, real, style.pad_token_id),
        "labels": _place(labels, real, IGNORED),
        "position_ids": torch.from_numpy(positions),
        "use_cache": torch.tensor(False),
    }


def with_zero_loss(batch: Batch) -> Batch:
    """For a batch with no trained token. A model's mean loss, and its experts' balance, would each be 0 / 0."""
    return batch | {"num_items_in_batch": torch.tensor(1), "output_router_logits": torch.tensor(False)}


def _width(style: Collator, lengths: NDArray[Any]) -> int:
    longest, multiple = int(lengths.max()), style.pad_to_multiple_of or 1
    if style.pad_to_length and longest > style.pad_to_length:
        raise SftError(f"A row has {longest} tokens, and pad_to_length is {style.pad_to_length}. Raise it.")
    return -(-(style.pad_to_length or max(longest, 1)) // multiple) * multiple


def _place(values: Int32, real: NDArray[np.bool_], fill: int) -> torch.Tensor:
    grid = np.full(real.shape, fill, np.int64)
    grid[real] = values
    return torch.from_numpy(grid)
