"""Many runs in one start of torchrun: `python -m tests.train.on_ranks RUNS.json`."""

import json
import sys
from pathlib import Path

import torch

from sft_core import Training
from sft_core.train import run
from sft_core.train.distributed import joining_ranks, local_tensor
from sft_core.train.job import plan_job
from sft_core.train.model import export
from sft_core.train.trainer import Trainer
from tests.servers import free_port, running
from tests.support import ROOT

PROCESSES = min(2, torch.cuda.device_count() or 2)


def run_on_ranks(urls, runs, folder):
    """Gives, for each run and rank, the bytes of its weights and optimizer state."""
    path = folder / "runs.json"
    path.write_text(json.dumps([urls, [settings.model_dump() for settings in runs]]))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={PROCESSES}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "tests.train.on_ranks", path]
    with running(command, folder / "ranks.log", {"GLOO_SOCKET_IFNAME": "lo"}, ROOT) as process:
        assert process.wait(900) == 0, (folder / "ranks.log").read_text()[-9000:]
    return json.loads(path.with_suffix(".sizes").read_text())


class MeasuredTrainer(Trainer):
    def step(self, batch):
        figures = super().step(batch)
        state = [tensor for values in self.optimizer.state.values() for tensor in values.values()]
        tensors = filter(torch.is_tensor, [*self._module.parameters(), *state])
        MeasuredTrainer.size = sum(local_tensor(tensor).nbytes for tensor in tensors)
        return figures


def main(path):
    urls, runs = json.loads(path.read_text())
    export.FILE_BYTES["fsdp"], run.Trainer = 60_000, MeasuredTrainer
    sizes = []
    with joining_ranks() as ranks:
        for url, settings in zip(urls, runs, strict=True):
            print(settings, flush=True)
            run.run_job(plan_job(url, None, Training(**settings), ranks))
            sizes.append(ranks.gather(MeasuredTrainer.size))
        if ranks.is_first:
            path.with_suffix(".sizes").write_text(json.dumps(sizes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
