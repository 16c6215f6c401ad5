"""Cuts a batch into forward passes. Their losses are summed, so the cut does not change the result."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sft_core.data.packing import pack
from sft_core.data.rows import IGNORED
from sft_core.loader.collate import Batch

_PASS_TOKENS = {"cpu": 512, "cuda": 4096}
"""Enough to keep the device busy. More would only add to the attention mask, whose cost is the square."""


def trained_tokens(batch: Batch) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def real_tokens(batch: Batch) -> int:
    return sum(len(row) for row in _rows(batch))


def pass_tokens(config: Any, device: torch.device) -> int | None:
    """How many tokens to lay end to end, for a model that keeps rows apart. None: leave batches as they are."""
    text = config.get_text_config()
    if "flash" in (text._attn_implementation or ""):  # It takes the lengths of the rows, and needs no mask.
        return sys.maxsize
    if getattr(text, "output_router_logits", False):  # The balance of experts is over all rows of a pass.
        return None
    return min(_PASS_TOKENS[device.type], getattr(text, "max_position_embeddings", None) or sys.maxsize)


def cut(batch: Batch, size: int, tokens: int | None) -> Iterator[Batch]:
    """A pass is from at most `size` sequences. With `tokens`, it is one row, or rows that fit that many together."""
    width = batch["labels"].shape[1]
    for first in range(0, len(batch["labels"]), size):
        piece = sequences(batch, first, first + size)
        rows = _rows(piece)
        if tokens:
            for group in pack(np.array([len(row) for row in rows], np.int32), tokens):
                yield _end_to_end(piece, [rows[row] for row in group])
        elif rows:
            used = max(int(row[-1]) % width for row in rows) + 1
            yield {name: values[:, :used].contiguous() for name, values in piece.items()}


def sequences(batch: Batch, start: int, end: int) -> Batch:
    """Some sequences of a batch, without its settings for the model, such as `use_cache`."""
    return {name: values[start:end] for name, values in batch.items() if values.ndim}


def empty_pass() -> Batch:
    """For a rank that has nothing to do while the others need it to take part."""
    ids = torch.zeros(1, 2, dtype=torch.int64)
    return {"input_ids": ids, "labels": torch.full_like(ids, IGNORED)}


def _rows(batch: Batch) -> list[torch.Tensor]:
    """The places of each row's tokens in the flattened batch. Padding is what has nothing to train."""
    labels = batch["labels"].flatten()
    places = torch.arange(len(labels))
    if "attention_mask" in batch:
        mask = batch["attention_mask"].bool()
        rows = places[mask.flatten()].split(mask.sum(1).tolist())
    else:
        rows = places.tensor_split((batch["position_ids"].flatten() == 0).nonzero()[1:, 0])
    return [row for row in rows if (labels[row[1:]] != IGNORED).any()]


def _end_to_end(batch: Batch, rows: list[torch.Tensor]) -> Batch:
    places, positions = torch.cat(rows), torch.cat([torch.arange(len(row)) for row in rows])
    labels = batch["labels"].flatten()[places].masked_fill(positions == 0, IGNORED)
    return {
        "input_ids": batch["input_ids"].flatten()[places][None],
        "labels": labels[None],
        "position_ids": positions[None],
    }
