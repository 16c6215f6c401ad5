"""Attention over rows that lie end to end, told by their bounds. No mask is built.

On a GPU it is the variable-length flash kernel that ships with torch. A CPU has none, and takes the rows one by one
inside an operator of ours, so that a compiled block is the same for any rows.

In a tree, a row's queries are only its branch, and its keys are gathered from the places of all its tokens. A query
then sees the keys up to its own, counted from the end of both, and a window counts depth.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

VARLEN, _WATCHED = "sft_varlen", "sft_watched"
_NO_WINDOW = -1
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""torch 2.11 takes grouped heads without being told."""


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    cu_seq_lens_k: Tensor,
    key_places: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' interface: from [1, heads, tokens, size] each, to [1, tokens, heads, size]."""
    device, value_size = query.device.type, value.shape[-1]
    is_autocast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_autocast else value.dtype
    if value_size < query.shape[-1]:  # As in latent attention. The kernels want one size.
        value = functional.pad(value, (0, query.shape[-1] - value_size))
    query, key, value = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))
    if key_places is not None:  # Through fp32, in which the gradients of the copies are then summed.
        key, value = (tensor.float().index_select(0, key_places).to(dtype) for tensor in (key, value))
    behind = sliding_window - 1 if sliding_window else _NO_WINDOW
    output: Any
    if device == "cpu":
        output, _ = _attend_on_cpu(query, key, value, cu_seq_lens_q, cu_seq_lens_k, behind, scaling)
    else:
        bounds = cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_q
        output = varlen_attn(query, key, value, *bounds, scale=scaling, window_size=(behind, 0), **_GROUPED)
    return output[None, :, :, :value_size], None


transformers.AttentionInterface.register(VARLEN, attend)


def find_obstacle(model: Any, run: Callable[[], object]) -> str | None:
    """Why `attend` cannot stand in for a model's attention, from what the model asks of it while `run` calls it.

    A comparison of short rows would miss these, or show them only as a small difference.
    """
    text, calls = model.config.get_text_config(), []

    def watch(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **named: Any) -> Any:
        calls.append(named | {"attention_mask": attention_mask})
        # It depends on the inputs, as the model may expect.
        return value.mean(1, keepdim=True).expand(-1, query.shape[1], -1, -1).transpose(1, 2).contiguous(), None

    if getattr(text, "attention_chunk_size", None):
        return "it attends in chunks"
    transformers.AttentionInterface.register(_WATCHED, watch)
    with using_attention(model, _WATCHED):
        run()
    kinds = getattr(text, "layer_types", None)
    has_window = getattr(text, "sliding_window", None) and (not kinds or "sliding_attention" in kinds)
    obstacles = {
        "it has an attention of its own": not calls,
        "it does not pass on the bounds of rows": any("cu_seq_lens_q" not in call for call in calls),
        "it makes a mask of its own": any(call["attention_mask"] is not None for call in calls),
        "it has attention sinks": any(call.get("s_aux") is not None for call in calls),
        "it caps its attention softly": any(call.get("softcap") for call in calls),
        "its attention has dropout": any(call.get("dropout") for call in calls),
        "its window is only in its mask": has_window and not any(call.get("sliding_window") for call in calls),
    }
    return next((obstacle for obstacle, is_there in obstacles.items() if is_there), None)


@contextlib.contextmanager
def using_attention(model: Any, name: str) -> Iterator[None]:
    """For the text model. `name` is one that transformers has registered."""
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


@torch.library.custom_op("sft_core::varlen_attention", mutates_args=())
def _attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, key_bounds: Tensor, behind: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    """From [tokens, heads, size] each. Gives the queries' shape, and each softmax's log-sum."""
    output, log_sums = _outputs(query)
    for block in _blocks(bounds, key_bounds, behind):
        results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *_cut(block.queries, query), *_cut(block.keys, key, value), **block.options(scale)
        )
        found, log_sum = (tensor[0].transpose(0, 1) for tensor in results)
        if block.is_prefix:  # Two softmaxes make one, each by its part of the whole sum.
            part = torch.sigmoid(log_sum - log_sums[block.queries])[..., None]
            found, log_sum = output[block.queries].float().lerp(found, part), log_sum.logaddexp(log_sums[block.queries])
        output[block.queries], log_sums[block.queries] = found, log_sum
    return output, log_sums


@torch.library.custom_op("sft_core::varlen_attention_backward", mutates_args=())
def _gradients_on_cpu(
    gradient: Tensor, saved: list[Tensor], bounds: Tensor, key_bounds: Tensor, behind: int, scale: float | None
) -> list[Tensor]:
    """`saved` has the query, key, value, output and log-sums. Gives the gradients of the first three."""
    query, key, value, *results = saved
    gradients = [tensor.zero_() for tensor in _gradients(gradient, saved)]
    for block in _blocks(bounds, key_bounds, behind):
        inputs = *_cut(block.queries, gradient, query), *_cut(block.keys, key, value), *_cut(block.queries, *results)
        found = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, **block.options(scale))
        for whole, where, part in zip(gradients, (block.queries, block.keys, block.keys), found, strict=True):
            whole[where] += part[0].transpose(0, 1)
    return gradients


class _Block(NamedTuple):
    """One call of the CPU's kernel. It counts from the first query and key, so a shared prefix has a call apart."""

    queries: slice
    keys: slice
    is_prefix: bool
    behind: int

    def options(self, scale: float | None) -> dict[str, Any]:
        options: dict[str, Any] = {"dropout_p": 0.0, "is_causal": not self.is_prefix, "scale": scale}
        shape = self.queries.stop - self.queries.start, self.keys.stop - self.keys.start
        ahead = shape[1] * self.is_prefix  # How far the first query is from the first key.
        if _NO_WINDOW < self.behind < ahead + shape[0] - 1:
            options["attn_mask"] = torch.full(shape, -torch.inf).tril_(ahead - self.behind - 1)
        return options


def _blocks(bounds: Tensor, key_bounds: Tensor, behind: int) -> Iterator[_Block]:
    for (start, end), (first, last) in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        own, reach = last - (end - start), last - first if behind == _NO_WINDOW else behind
        yield _Block(slice(start, end), slice(own, last), False, behind)
        if first < own and reach:
            yield _Block(slice(start, min(end, start + reach)), slice(max(first, own - reach), own), True, behind)


def _cut(row: slice, *tensors: Tensor) -> list[Tensor]:
    """[1, heads, the row's tokens, …], in fp32."""
    return [tensor[row].float().contiguous().transpose(0, 1)[None] for tensor in tensors]


@_attend_on_cpu.register_fake
def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@_gradients_on_cpu.register_fake
def _gradients(gradient: Tensor, saved: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.options = inputs[5:]


def _backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, bounds, key_bounds = context.saved_tensors
    return *_gradients_on_cpu(gradient, saved, bounds, key_bounds, *context.options), None, None, None, None


_attend_on_cpu.register_autograd(_backward, setup_context=_save)
