"""Our side of `peer_train`: `python -m benchmarks.own_train URL SETTINGS_JSON [nearest]`. It prints the same figures.

With `nearest`, bf16 masters are rounded to the nearest value, as plain AdamW would.
"""

import json
import sys

import torch

from sft_core import Training, progress
from sft_core.train import optim
from sft_core.train.distributed import Ranks
from sft_core.train.job import plan_job
from sft_core.train.run import set_up

if __name__ == "__main__":
    url, settings, *rounding = sys.argv[1:]
    if rounding:
        optim.round_stochastically = lambda values, _: values.bfloat16()
    notes = []
    progress.listen(lambda event: notes.append(event.message))
    job = plan_job(url, None, Training(**json.loads(settings)), Ranks())
    _, trainer = set_up(job)
    lines, before = [], trainer.validate()
    list(trainer.train(lambda _, line: lines.append(line), lambda: trainer.steps_done == job.data.steps))
    state = [tensor for values in trainer.optimizer.state.values() for tensor in values.values()]
    held = sum(tensor.nbytes for tensor in [*trainer.trained.values()] * 2 + state if torch.is_tensor(tensor))
    seconds = sum(line["tokens"] / line["tokens_per_second"] for line in lines[1:])
    figures = {
        "rate": sum(line["tokens"] for line in lines[1:]) / seconds,
        "gpu_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
        "losses": [line["loss"] for line in lines],
        "least_norm": min(line["grad_norm"] for line in lines),
        "mfu": sum(line["mfu"] * line["tokens"] / line["tokens_per_second"] for line in lines[1:]) / seconds,
        "val_losses": [found["val_loss"] for found in (before, trainer.validate()) if found],
        "bytes_per_parameter": held / sum(parameter.numel() for parameter in trainer.trained.values()),
        "notes": notes,
    }
    print(json.dumps(figures))
