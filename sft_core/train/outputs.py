"""What a run leaves beside the model: the metrics and their picture."""

import io

import orjson
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sft_core.store.storage import Store
from sft_core.train.out_folder import METRICS, PICTURE

Metrics = list[dict[str, float]]


def write_metrics(store: Store, metrics: Metrics) -> None:
    lines = (orjson.dumps(line | {"step": int(line["step"])}, option=orjson.OPT_APPEND_NEWLINE) for line in metrics)
    store.write(METRICS, b"".join(lines))
    store.write(PICTURE, _draw(metrics))


def _draw(metrics: Metrics) -> bytes:
    figure = Figure(figsize=(8, 4.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
        if points := [(line["step"], line[name]) for line in metrics if name in line]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.4)
    axes.set(xlabel="step", ylabel="loss per trained token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if metrics:
        axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
