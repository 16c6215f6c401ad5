"""Greedy decoding with continuous batching: an answer that ends gives its place to the next prompt at once.

transformers' `generate` pads the prompts of a batch, runs every row until the last has stopped, and copies its whole
cache for each token. Here each answer has a slot in a cache that is made once. A prompt is read alone, with no
padding, and only from where it departs from one that is in the cache. The model itself keeps no cache: it is called
with an attention function of ours, which stores and reads the keys and values.
"""

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from sft_core.data.images import StoredImage
from sft_core.errors import first_line
from sft_core.train.batching import made_up
from sft_core.train.model.attention import using_attention

_SLOTTED = "sft_slotted"
_PROMPT_TOKENS = 2048
"""The most that are read in one pass, whose mask is that by the length of the prompt."""
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class GenerationRequest(NamedTuple):
    prompt: list[int]
    room: int
    """The most new tokens."""
    images: Sequence[StoredImage] = ()

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.room


class SlotCache:
    """The keys and values of every layer, each as [slots, heads, positions, size]."""

    def __init__(self, model: Any, slots: int, positions: int) -> None:
        self._model, self._size = model, (slots, positions)
        self._layers: list[list[Tensor]] = []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self._layers for tensor in layer)

    def logits(self, first_slot: int, tokens: list[list[int]], starts: list[int]) -> Tensor:
        """Add tokens to consecutive slots, each from its own position on. Gives [slots, vocabulary] for the next."""
        device, count = self._model.device, len(tokens[0])
        self._layer, self._end = 0, max(starts) + count
        self._slots = slice(first_slot, first_slot + len(tokens))
        self._positions = torch.tensor(starts, device=device)[:, None] + torch.arange(count, device=device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        inputs = {"input_ids": torch.tensor(tokens, device=device), "position_ids": self._positions}
        with using_attention(self._model, _SLOTTED):
            logits: Tensor = self._model(**inputs, use_cache=False, logits_to_keep=1, slot_cache=self).logits
        return logits[:, -1]

    def copy(self, slot: int, to: int, positions: int) -> None:
        for tensor in (tensor for layer in self._layers for tensor in layer):
            tensor[to, :, :positions] = tensor[slot, :, :positions]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """From [slots, heads, new tokens, size] each, to [slots, new tokens, heads, size]."""
        keys, values = self._store(key, value)
        slots, heads, count, size = query.shape
        # The heads that share a key become further queries of one head, so that no key is repeated or read twice.
        shared = heads // keys.shape[1]
        query = query.reshape(slots, -1, shared * count, size).to(keys.dtype)
        output = functional.scaled_dot_product_attention(query, keys, values, self._mask(window, shared), scale=scale)
        return output.reshape(slots, heads, count, -1).transpose(1, 2).contiguous()

    def _store(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Gives all that these slots hold for the next layer."""
        if self._layer == len(self._layers):
            slots, positions = self._size
            self._layers.append([value.new_zeros(slots, new.shape[1], positions, new.shape[3]) for new in (key, value)])
        layer = [tensor[self._slots] for tensor in self._layers[self._layer]]
        for stored, new in zip(layer, (key, value), strict=True):
            stored.scatter_(2, self._positions[:, None, :, None].expand_as(new), new.to(stored.dtype))
        self._layer += 1
        return [stored[:, :, : self._end] for stored in layer]

    def _mask(self, window: int | None, shared: int) -> Tensor:
        if (window, shared) not in self._masks:
            queries = self._positions.repeat(1, shared)[:, None, :, None]
            distance = queries - torch.arange(self._end, device=queries.device)
            self._masks[window, shared] = (distance >= 0) & (distance < (window or self._end))
        return self._masks[window, shared]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    slot_cache: SlotCache,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return slot_cache.attend(query, key, value, scaling, sliding_window), None


transformers.AttentionInterface.register(_SLOTTED, _attend)


@dataclass
class _Running:
    number: int
    request: GenerationRequest
    answer: list[int] = field(default_factory=list)

    @property
    def cached(self) -> int:
        """Its last token has not been through the model."""
        return len(self.request.prompt) + len(self.answer) - 1


def decode(
    model: Any, requests: Sequence[GenerationRequest], stops: Collection[int], slots: int
) -> Iterator[tuple[int, list[int]]]:
    """Gives the number of each request with its answer, as they end. An answer includes its stop token."""
    cache = SlotCache(model, min(slots, len(requests)), max(request.longest for request in requests))
    # Those with most room go first, so that few are left to run alone at the end.
    waiting = deque(sorted(enumerate(requests), key=lambda numbered: -numbered[1].room))
    running: list[_Running] = []
    while waiting or running:
        if waiting and len(running) < slots:
            running.append(_start(cache, running, *waiting.popleft()))
        else:
            logits = cache.logits(0, [each.answer[-1:] for each in running], [each.cached for each in running])
            for each, token in zip(running, logits.argmax(-1).tolist(), strict=True):
                each.answer.append(token)
        for slot, each in reversed(list(enumerate(running))):
            if each.answer[-1] in stops or len(each.answer) == each.request.room:
                yield each.number, each.answer
                last = running.pop()
                if last is not each:  # The slots in use stay consecutive.
                    cache.copy(len(running), slot, last.cached)
                    running[slot] = last


def _start(cache: SlotCache, running: list[_Running], number: int, request: GenerationRequest) -> _Running:
    """Read a prompt into the next free slot."""
    slot, prompt = len(running), request.prompt
    common = [len(os.path.commonprefix([prompt[:-1], each.request.prompt])) for each in running]
    known = max(common, default=0)
    if known:
        cache.copy(common.index(known), slot, known)
    for start in range(known, len(prompt), _PROMPT_TOKENS):
        logits = cache.logits(slot, [prompt[start : start + _PROMPT_TOKENS]], [start])
    return _Running(number, request, [int(logits.argmax())])


def bytes_for_a_token(model: Any) -> int:
    cache = SlotCache(model, 1, 1)
    cache.logits(0, [[0]], [0])
    return cache.nbytes


def find_problem(model: Any, dtype: torch.dtype) -> str | None:
    """Why the cache cannot stand in for this model's own: it must give the logits of each row alone."""
    ids = made_up([24], model.config.get_text_config().vocab_size).examples["input_ids"].tolist()
    rows, cache = [ids[:8], ids[8:]], SlotCache(model, 2, len(ids))
    expected = torch.cat([model(torch.tensor([row], device=model.device)).logits[:, -1] for row in rows]).float()
    try:
        for slot, row in enumerate(rows):
            cache.logits(slot, [row[:3]], [0])
            cache.logits(slot, [row[3:-1]], [3])
        found = cache.logits(0, [row[-1:] for row in rows], [len(row) - 1 for row in rows]).float()
    except Exception as error:  # From the model's own code.
        return f"it failed with {type(error).__name__}: {first_line(error)}"
    distance = float((found.log_softmax(-1) - expected.log_softmax(-1)).std() / expected.std())
    return None if distance <= _TOLERANCE[dtype] else f"its logits differ by {distance:.1%}"
