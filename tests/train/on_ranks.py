"""Many runs in one start of torchrun: `python -m tests.train.on_ranks RUNS.json`."""

import json
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from sft_core import Training
from sft_core.train import saving
from sft_core.train.loop import Run
from sft_core.train.plan import Plan
from sft_core.train.ranks import joining_ranks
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


class MeasuredRun(Run):
    def _save(self):
        state = [tensor for values in self.optimizer.state.values() for tensor in values.values()]
        tensors = [*self.network.tunable.model.parameters(), *state]
        self.size = sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)
        super()._save()


def main(path):
    urls, runs = json.loads(path.read_text())
    saving.FILE_BYTES["fsdp"] = 60_000
    sizes = []
    with joining_ranks() as ranks:
        for url, settings in zip(urls, runs, strict=True):
            print(settings, flush=True)
            run = MeasuredRun(Plan(url, None, Training(**settings), ranks))
            run()
            sizes.append(ranks.gather(run.size))
        if ranks.is_first:
            path.with_suffix(".sizes").write_text(json.dumps(sizes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
