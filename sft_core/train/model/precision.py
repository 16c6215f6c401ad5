"""The type that a model computes in."""

import contextlib
import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sft_core.config.training import Precision

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default)


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision == "auto" and device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.bfloat16 if precision == "bf16" else torch.float32


def autocast(dtype: torch.dtype, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For a forward pass. Each weight is used once in it, so a cache of their copies would only hold memory."""
    if dtype == torch.float32 or not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)


def quick_products(dtype: torch.dtype, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For forward and backward passes. A CPU with no bf16 of its own multiplies it 10 to 100 times slower than fp32."""
    is_emulated = device.type == "cpu" and dtype == torch.bfloat16 and not _cpu_has_bf16()
    return _ProductsThroughFp32() if is_emulated else contextlib.nullcontext()  # type: ignore[no-untyped-call]


@functools.cache
def _cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _ProductsThroughFp32(TorchDispatchMode):
    """Gives what hardware does: the exact products, summed in fp32, and rounded once."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function in _PRODUCTS and all(tensor.dtype == torch.bfloat16 for tensor in arguments):
            return function(*(tensor.float() for tensor in arguments), **named or {}).bfloat16()
        return function(*arguments, **named or {})
