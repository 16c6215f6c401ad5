"""Many runs in one start of torchrun: `python -m tests.train.on_ranks RUNS.json`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

from sft_core import SftError, Training
from sft_core.train.distributed import joining_ranks, local_tensor
from sft_core.train.job import plan_job
from sft_core.train.model import attention
from sft_core.train.run import run_job
from sft_core.train.trainer import Trainer
from tests.servers import free_port, running
from tests.support import ROOT, messages_of
from tests.train.families import limit_memory

COMPILE = torch.compile
PROCESSES = min(2, torch.cuda.device_count() or 2)


def run_on_ranks(urls, runs, folder, troubles=None):
    """Gives what each rank saw of each run. `troubles` names, for some runs' `out`, what befalls them."""
    path = folder / "runs.json"
    path.write_text(json.dumps([urls, [settings.model_dump() for settings in runs], troubles or {}]))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={PROCESSES}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "tests.train.on_ranks", path]
    with running(command, folder / "ranks.log", {"GLOO_SOCKET_IFNAME": "lo"}, ROOT) as process:
        assert process.wait(900) == 0, (folder / "ranks.log").read_text()[-9000:]
    return [[SimpleNamespace(**seen) for seen in run] for run in json.loads(path.with_suffix(".seen").read_text())]


def watch(patch, seen):
    """The bytes of a rank's weights and state, and for the last step its reductions and where its gradients lay."""
    step, forward_backward, reduce = Trainer.step, Trainer.forward_backward, DefaultReduceScatter.__call__

    def watched_step(trainer, batch):
        seen["reductions"] = 0
        figures = step(trainer, batch)
        state = [tensor for values in trainer.optimizer.state.values() for tensor in values.values()]
        tensors = filter(torch.is_tensor, [*trainer._module.parameters(), *state])
        seen["bytes"] = sum(local_tensor(tensor).nbytes for tensor in tensors)
        seen["weights"] = sum(local_tensor(tensor).double().sum().item() for tensor in trainer.trained.values())
        return figures

    def watched_passes(trainer, *arguments):
        def count_buffers(*_):
            gradients = [local_tensor(p.grad) for p in trainer.trained.values() if p.grad is not None]
            seen["buffers"] = max(seen["buffers"], len({grad.untyped_storage().data_ptr() for grad in gradients}))

        with trainer._module.register_forward_pre_hook(count_buffers):
            return forward_backward(trainer, *arguments)

    def watched_reduce(*arguments, **named):
        seen["reductions"] += 1
        return reduce(*arguments, **named)

    seen |= {"buffers": 0, "reductions": 0, "error": None}
    patch.setattr(Trainer, "step", watched_step)
    patch.setattr(Trainer, "forward_backward", watched_passes)
    patch.setattr(DefaultReduceScatter, "__call__", watched_reduce)


def befall(patch, trouble, is_last_rank):
    if trouble == "little memory" and is_last_rank:
        limit_memory(patch, 200)
    elif trouble == "no memory at step 3":
        limit_memory(patch, 0, from_step=2)
    elif trouble == "no kernel" and is_last_rank:
        patch.setattr(attention, "_attend_on_cpu", None)
        patch.setattr(attention, "varlen_attn", None)
    elif trouble == "tracing only" and not torch.cuda.is_available():
        patch.setattr(
            torch, "compile", lambda function, dynamic, options: COMPILE(function, dynamic=True, backend="aot_eager")
        )
        patch.setattr("sft_core.train.objectives.head._compiled", lambda function: function)
    elif trouble == "no room to defer":
        patch.setattr("sft_core.train.memory.MemoryModel.fits", lambda _, plan, __: not plan.reduce_once)


def main(path):
    urls, runs, troubles = json.loads(path.read_text())
    results = []
    with joining_ranks() as ranks:
        for url, settings in zip(urls, runs, strict=True):
            print(settings, flush=True)
            with pytest.MonkeyPatch.context() as patch, messages_of() as messages:
                watch(patch, seen := {})
                befall(patch, trouble := troubles.get(Path(settings["out"]).name), ranks.index == ranks.count - 1)
                try:
                    run_job(plan_job(url, None, Training(**settings), ranks))
                except SftError as error:
                    seen["error"] = str(error)
            assert trouble or not seen["error"], seen["error"]
            results.append(ranks.gather(seen | {"said": " ".join(messages)}))
        if ranks.is_first:
            path.with_suffix(".seen").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
