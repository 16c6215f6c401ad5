"""The few embeddings that LoRA trains in full, applied without a copy of all the others.

peft merges them into a copy of the whole matrix in every microbatch, waits for the device to do so, and so needs
the gradient of every row.
"""

import functools
from typing import Any

import torch
from torch.nn import functional

from sft_core.train.objectives.head import OutputLayer


def output_layer(head: Any) -> OutputLayer:
    adapter = getattr(head, "token_adapter", None)
    if adapter is None:
        return OutputLayer(head.weight, getattr(head, "bias", None))
    layer = adapter.base_layer
    return OutputLayer(layer.weight, layer.bias, *_rows(adapter))


def look_up_rows_apart(embeddings: Any, is_on: bool) -> None:
    if adapter := getattr(embeddings, "token_adapter", None):
        vars(adapter).pop("forward", None)
        if is_on:
            adapter.forward = functools.partial(_embed, adapter)


def _embed(adapter: Any, input_ids: torch.Tensor) -> torch.Tensor:
    layer, numbers, (rows, ids) = adapter.base_layer, adapter.token_indices["default"], _rows(adapter)
    slots = torch.searchsorted(ids, input_ids).clamp_(max=len(ids) - 1)
    padding = numbers.index(layer.padding_idx) if layer.padding_idx in numbers else None
    trained = functional.embedding(slots, rows, padding).to(layer.weight.dtype)
    if (scale := adapter._get_embed_scale()) is not None:
        trained = trained * scale.to(trained.dtype)
    return torch.where((ids[slots] == input_ids)[..., None], trained, layer(input_ids))


def _rows(adapter: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Their values, and their ids."""
    rows = adapter.trainable_tokens_delta["default"]
    return rows, _on_device(tuple(adapter.token_indices["default"]), rows.device)


@functools.lru_cache(4)
def _on_device(ids: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(ids, device=device)
