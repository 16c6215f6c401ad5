"""Stochastic rounding, which keeps small changes to weights that are stored in 16 bits.

bf16 has 8 bits of precision, so a change under 0.2% of its weight is lost if the sum is rounded to the nearest value.
That is true of one update, and of much of a whole fine-tune. Stochastic rounding goes up with a probability equal to
the fraction that is cut off, and so is right on average (arXiv 2502.20566).
"""

import torch

_BITS_CUT = {torch.bfloat16: 16, torch.float16: 13}
"""Of the fraction of fp32."""
_CHUNK = 2**22


def round_stochastically(
    values: torch.Tensor, noise: torch.Tensor, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """From fp32. `noise` is uniform in the bits that are cut off, and carries into those that stay."""
    return (values.view(torch.int32) + noise).bitwise_and_(-(2 ** _BITS_CUT[dtype])).view(torch.float32).to(dtype)


def round_for_saving(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Weights in main memory, in the type of their file. Equal weights give equal files, and tied ones stay equal."""
    if weights.dtype != torch.float32 or dtype not in _BITS_CUT:
        return weights.to(dtype)
    rounded, generator = torch.empty(weights.shape, dtype=dtype), torch.Generator().manual_seed(0)
    for values, place in zip(weights.reshape(-1).split(_CHUNK), rounded.view(-1).split(_CHUNK), strict=True):
        noise = torch.randint(2 ** _BITS_CUT[dtype], values.shape, generator=generator, dtype=torch.int32)
        place.copy_(round_stochastically(values, noise, dtype))
    return rounded
