"""A mixture's experts as grouped products, in the type that the model computes in.

transformers groups them too, but in the type of the weights, since autocast does not reach that operator. And peft adds
an adapter to a copy of all experts, which is then kept for the backward pass. Here an adapter is two more products.
"""

import functools
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.nn import functional
from transformers.integrations import moe

_ALIGNMENT = 8
"""The kernel wants each row of a matrix to start at a multiple of 16 bytes."""


def fused_experts(model: torch.nn.Module) -> list[Any]:
    """The modules that hold a layer's experts, each as the model calls it: with peft's wrappers, if it has any."""
    if hasattr(_unwrapped(model), "is_transposed") and hasattr(_unwrapped(model), "has_gate"):
        return [model]
    return [found for child in model.children() for found in fused_experts(child)]


def use_grouped_products(experts: Any, dtype: torch.dtype | None) -> None:
    """With no `dtype`, the module goes back to its own code."""
    vars(experts).pop("forward", None)
    if dtype:
        experts.forward = functools.partial(_forward, experts, dtype)


def _unwrapped(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def _forward(called: Any, dtype: torch.dtype, hidden: Tensor, chosen: Tensor, routing_weights: Tensor) -> Tensor:
    """From [tokens, hidden size], with [tokens, k] experts and their weights."""
    experts, (tokens, k) = _unwrapped(called), chosen.shape
    expert_of, order = chosen.flatten().sort()
    ends = torch.searchsorted(expert_of, torch.arange(experts.num_experts, device=hidden.device), right=True).int()

    def project(rows: Tensor, name: str) -> Tensor:
        output = _product(rows, getattr(experts, name), ends, experts.is_transposed)
        if adapter := _adapter_of(called, name):
            output = output + _low_rank_product(rows, adapter, ends, experts.is_transposed)
        return output + getattr(experts, f"{name}_bias")[expert_of].to(dtype) if experts.has_bias else output

    rows = hidden.to(dtype)[order // k]
    inner = experts._apply_gate(project(rows, "gate_up_proj")) if experts.has_gate else None
    rows = project((experts.act_fn(project(rows, "up_proj")) if inner is None else inner).to(dtype), "down_proj")
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, k, -1)
    return (by_token * routing_weights[..., None].to(dtype)).sum(1).to(hidden.dtype)


def _adapter_of(called: Any, name: str) -> Any:
    while isinstance(called, ParamWrapper):
        if called.parameter_name == name:
            return called
        called = called.base_layer
    return None


def _low_rank_product(rows: Tensor, adapter: Any, ends: Tensor, is_transposed: bool) -> Tensor:
    left, right, scale = adapter.get_delta_factors("default")
    padding = -left.shape[-1] % _ALIGNMENT
    left = functional.pad(left, (0, padding)).contiguous()
    right = functional.pad(right, (0, 0, 0, padding)).contiguous()
    first, second = (left, right) if is_transposed else (right, left)
    return _product(_product(rows, first, ends, is_transposed) * scale, second, ends, is_transposed)


def _product(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    """transformers' function loops over the experts where a device has no grouped kernel."""
    return moe._grouped_linear(rows, weights.to(rows.dtype), ends, is_transposed=is_transposed)
