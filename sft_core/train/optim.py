"""AdamW and its schedule.

With master weights in bf16, every update is rounded stochastically. A weight, its gradient and its two moments then
take 8 bytes, against 16 in fp32.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from sft_core.config.training import Schedule
from sft_core.errors import first_line
from sft_core.train.distributed import Ranks, local_tensor
from sft_core.train.rounding import round_stochastically

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_NOISE_SIZE = 2**20
_CHUNK = {"cpu": 2**17, "cuda": 2**24}
"""The numbers that pass through fp32 at once. On a CPU they stay in its cache."""


def make_optimizer(parameters: Mapping[str, torch.nn.Parameter], weight_decay: float) -> torch.optim.Optimizer:
    """Either kind leaves all as it is while its `found_inf`, a number on the device, is 1."""
    decaying = {name for name, parameter in parameters.items() if _decays(name, parameter)}
    groups = [
        {"params": [p for name, p in parameters.items() if name in decaying], "weight_decay": weight_decay},
        {"params": [p for name, p in parameters.items() if name not in decaying], "weight_decay": 0.0},
    ]
    if next(iter(parameters.values())).dtype == torch.bfloat16:
        return StochasticAdamW(groups)
    return torch.optim.AdamW(groups, betas=_BETAS, eps=_EPSILON, fused=True)


def _decays(name: str, parameter: torch.Tensor) -> bool:
    """Decay pulls towards 0, which means nothing for a norm, a bias, or the log of a state's decay rate."""
    return parameter.ndim > 1 and not name.endswith(("A_log", "bias", "norm.weight"))


def rate_factor(step: int, steps: int, schedule: Schedule, warmup_fraction: float) -> float:
    """The share of the peak learning rate for the update that follows `step` others."""
    warmup = int(warmup_fraction * steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = (step - warmup) / max(1, steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


class StochasticAdamW(torch.optim.Optimizer):
    """AdamW for weights and moments in bf16.

    Its random bits depend only on the step and the parameter, so replicas stay equal and a resumed run is exact.
    Each step makes one table of them, which every tensor reads from an offset of its own.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self._device = self.param_groups[0]["params"][0].device
        self._chunk = _CHUNK["cpu" if self._device.type == "cpu" else "cuda"]
        self._update: Callable[..., None] = _update
        self.found_inf = torch.zeros((), device=self._device)

    def compile(self, ranks: Ranks) -> str | None:
        """Fuse the update into one kernel, on all ranks or on none. If not, say why."""
        compiled, problem = torch.compile(_update, dynamic=True), None
        try:
            if (
                self._trial(_update) == self._trial(compiled)
            ).float().mean() < 0.99:  # A fused multiply-add tips a few.
                problem = "its weights differ"
        except Exception as error:  # The compiler raises many kinds.
            problem = f"it failed with {type(error).__name__}: {first_line(error)}"
        problem = next(filter(None, ranks.gather(problem)), None)
        self._update = _update if problem else compiled
        return problem

    @torch.no_grad()
    def _trial(self, update: Callable[..., None]) -> torch.Tensor:
        noise = [_noise(number, self._chunk, self._device) for number in range(7)]
        tensors = [(bits / 2**16 + 0.5).bfloat16() for bits in noise[:4]]
        update(*tensors, *noise[4:], self._scalars({"lr": 0.1, "weight_decay": 0.5}, 9))
        return torch.cat(tensors)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        tables: dict[int, torch.Tensor] = {}
        number = 0
        for group in self.param_groups:
            scalars: dict[int, torch.Tensor] = {}
            for parameter in group["params"]:
                number += 1
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                state["step"] = step = state["step"] + 1
                if step not in tables:
                    tables[step] = _noise(step, _NOISE_SIZE + self._chunk, self._device)
                if step not in scalars:
                    scalars[step] = self._scalars(group, step)
                tensors = parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]
                for index, chunks in enumerate(self._chunks(tensors)):
                    offsets = (_offset(step, number, index, use) for use in range(3))
                    self._update(
                        *chunks, *(tables[step][at : at + len(chunks[0])].detach() for at in offsets), scalars[step]
                    )

    def _chunks(self, tensors: tuple[torch.Tensor, ...]) -> Iterator[list[torch.Tensor]]:
        flat = [local_tensor(tensor).view(-1) for tensor in tensors]
        for start in range(0, len(flat[0]), self._chunk):
            yield [tensor[start : start + self._chunk].detach() for tensor in flat]

    def _scalars(self, group: Mapping[str, Any], step: int) -> torch.Tensor:
        """As a tensor that is filled on the device: a copy would wait for it, and a float would compile anew."""
        first, second = (1 - beta**step for beta in _BETAS)
        values = 1 - group["lr"] * group["weight_decay"], group["lr"] / first, second**-0.5
        return torch.stack([*(torch.full((), value, device=self._device) for value in values), self.found_inf])


def _update(*tensors: torch.Tensor) -> None:
    """One step of AdamW on flat bf16 tensors, computed in fp32."""
    weight, gradient, mean, square, *noise, scalars = tensors
    decay, rate, correction, found_inf = scalars.unbind()
    gradient = gradient.float()
    new_mean = mean.float().lerp_(gradient, 1 - _BETAS[0])
    new_square = square.float().lerp_(gradient.square_(), 1 - _BETAS[1])
    change = (new_mean * rate).div_(new_square.sqrt().mul_(correction).add_(_EPSILON))
    new_weight = weight.float().mul_(decay).sub_(change)
    for old, new, bits in zip((weight, mean, square), (new_weight, new_mean, new_square), noise, strict=True):
        old.copy_(torch.where(found_inf > 0, old, round_stochastically(new, bits)))


def _noise(step: int, size: int, device: torch.device) -> torch.Tensor:
    """[size] integers under 2**16. They are a hash of their place, and so the same on every kind of device."""
    bits = torch.arange(size, device=device) + _offset(step) * 2**11
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        bits = ((bits ^ bits >> 16) * multiplier) & (2**32 - 1)
    return ((bits ^ bits >> 15) & (2**16 - 1)).int()


def _offset(*key: int) -> int:
    """A multiple of 16, since compiled kernels expect aligned tensors."""
    return xxhash.xxh3_64_intdigest(repr(key).encode()) % _NOISE_SIZE // 16 * 16
