"""A run's figures: how they leave the device, their share of its peak, and their files."""

import functools
import io
import time
from collections.abc import Callable
from dataclasses import dataclass

import orjson
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sft_core.store.storage import Store
from sft_core.train.model.precision import quick_products
from sft_core.train.out_folder import METRICS, PICTURE

Metrics = list[dict[str, float]]
_BF16_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}
"""Dense, from the makers' data sheets. The first whose name is in the device's counts."""


class Moment:
    """When the device reached this point of its queue. Making one does not wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """This waits until the device has got here."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


@dataclass(frozen=True)
class StepFigures:
    """What a step has to log. Its results are on their way from the device, and are there once it has `ended`."""

    step: int
    results: torch.Tensor
    """The loss, the gradient's norm, and the objective's tallies."""
    ended: Moment
    learning_rate: float
    tokens: int
    computed_tokens: int
    flops: float
    of_tallies: Callable[[list[float]], dict[str, float]]

    def read(self, started: Moment, peak_flops: float) -> dict[str, float]:
        seconds = self.ended.seconds_since(started)
        loss, norm, *tallies = self.results.tolist()
        return {
            "loss": loss,
            **self.of_tallies(tallies),
            "learning_rate": self.learning_rate,
            "grad_norm": norm,
            "tokens": self.tokens,
            "computed_tokens": self.computed_tokens,
            "tokens_per_second": self.tokens / seconds,
            "mfu": self.flops / seconds / peak_flops,
        }


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A device's operations a second: from its data sheet, or else the best of a few large products."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device)
        if known := [rate for model, rate in _BF16_TERAFLOPS.items() if model in name]:
            return known[0] * 1e12
    size = 8192 if device.type == "cuda" else 768
    matrix, times = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(5):
        started = Moment(device)
        with quick_products(dtype, device):
            torch.mm(matrix, matrix)
        times.append(Moment(device).seconds_since(started))
    return 2 * size**3 / min(times)


def write_metrics(store: Store, metrics: Metrics) -> None:
    lines = (orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in metrics)
    store.write(METRICS, b"".join(lines))
    store.write(PICTURE, _draw(metrics))


def _draw(metrics: Metrics) -> bytes:
    figure = Figure(figsize=(8, 4.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        if points := [(line["step"], line[name]) for line in metrics if name in line]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.4)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if metrics:
        axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
