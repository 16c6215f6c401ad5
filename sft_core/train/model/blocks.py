"""Compiles a model's blocks, and recomputes their activations.

Each block is compiled, and not the model: they share one graph, which is made once and takes rows of any length. Both
happen inside a block's `forward`, and so inside the hooks by which FSDP gathers its weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shapes
from torch.utils.checkpoint import checkpoint


def set_up_block(block: torch.nn.Module, compiled: bool, recomputed: bool) -> None:
    """Replaces what an earlier call set up. A microbatch with no gradient, as in validation, stays the model's own."""
    mixers = recurrent_mixers(block)
    for module in (block, *mixers):
        vars(module).pop("forward", None)
    for mixer in mixers if compiled else ():  # It has kernels of its own, or a loop that takes minutes to trace.
        mixer.forward = torch.compiler.disable(mixer.forward)
    if not (compiled or recomputed):
        return
    plain = block.forward
    trained = _compile(plain) if compiled else plain

    def forward(*arguments: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*arguments, **named)
        if recomputed:
            return checkpoint(trained, *arguments, use_reentrant=False, **named)
        return trained(*arguments, **named)

    block.forward = forward


def recurrent_mixers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers that carry a state along a row, as Mamba's do. Each starts with a convolution."""
    return [
        module for module in model.modules() if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    ]


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for microbatches of any size, so that the one that was probed is the one that trains."""
    compiled = torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})

    def call(*arguments: Any, **named: Any) -> Any:
        # Sizes that happen to be equal in the first microbatch need not stay so, and a block's floats are constants.
        tracing = torch._dynamo.config.patch(specialize_float=True, optimize_ddp=False)
        with tracing, shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(*arguments, **named)

    return call
