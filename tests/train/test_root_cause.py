"""How a failed run under torchrun is explained, and whether it is worth another try."""

import json
from pathlib import Path
from signal import SIGABRT, SIGKILL, SIGSEGV, SIGTERM

import pytest

from sft_core.errors import DiskFullError, SftError, StoppedError, TransientError
from sft_core.train.root_cause import describe_exception, root_cause
from tests.train.families import save_family

PEER_GONE = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4000")
ASSERT = "CUDA error: device-side assert triggered"
WATCHDOG = "terminate called after throwing an instance of 'c10::DistBackendError'\n  what(): "


def explain(raised=(), exits=(), ended=(), output="", log="", status=1, was_stopped=False):
    """`ended` has the ranks that torchrun signalled. The real runs below hold this log's layout to torchrun's."""
    for rank in ended:
        log += f"Sending process {100 + rank} closing signal SIGTERM\n"
    for rank, code in dict(exits).items():
        log += f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {int(code)} (pid: {100 + rank})\n"
    errors = [describe_exception(rank, error) for rank, error in dict(raised).items()]
    return root_cause(errors, {1: output}, log, status, was_stopped)


ENDINGS = {
    "a bug that is reported after its effect": (
        {"raised": {0: PEER_GONE, 1: KeyError("x")}, "exits": {0: 1, 1: 1}},
        (SftError, "Rank 1 failed with KeyError: 'x'"),
    ),
    "the first of two bugs": ({"raised": {1: KeyError("x"), 0: KeyError("y")}}, (SftError, "Rank 1")),
    "a CUDA assert, whose peer hangs until torchrun kills it": (
        {"raised": {1: RuntimeError(ASSERT)}, "exits": {0: -SIGKILL, 1: 1}, "ended": [0]},
        (SftError, ASSERT),
    ),
    "a CUDA assert that NCCL's watchdog finds": (
        {"exits": {0: -SIGKILL, 1: -SIGABRT}, "ended": [0], "output": WATCHDOG + ASSERT},
        (SftError, ASSERT),
    ),
    "a segfault": ({"raised": {0: PEER_GONE}, "exits": {0: 1, 1: -SIGSEGV}}, (SftError, "Rank 1 crashed with SIGSEGV")),
    "a segfault deep in a model": (
        {"exits": {1: -SIGSEGV}, "output": 'Stack:\n  File "kernel.py"\n' + f'  File "{"outer/" * 20}"\n' * 99},
        (SftError, "kernel.py"),
    ),
    "a rank that cannot start": ({"exits": {1: 1}, "output": "ImportError: libcuda"}, (SftError, "libcuda")),
    "a torchrun that cannot start": ({"log": "ImportError: libcuda"}, (SftError, "libcuda")),
    "an error of ours": ({"raised": {0: PEER_GONE, 1: DiskFullError("Full.")}}, (DiskFullError, "Full.")),
    "an outage of the store": ({"raised": {0: TransientError("S3."), 1: PEER_GONE}}, (TransientError, "S3.")),
    "a killed rank, whose peer aborts as it exits": (
        {"raised": {0: PEER_GONE}, "exits": {0: -SIGABRT, 1: -SIGKILL}},
        (TransientError, "was killed"),
    ),
    "a killed torchrun": ({"status": -SIGKILL}, (TransientError, "was killed")),
    "a lost connection alone": (
        {"raised": {0: PEER_GONE}, "exits": {0: 1, 1: -SIGKILL}, "ended": [1]},
        (TransientError, "Connection closed"),
    ),
    "a collective that times out": (
        {"exits": {1: -SIGABRT}, "output": WATCHDOG + "Watchdog caught collective operation timeout"},
        (TransientError, "timeout"),
    ),
    "a bad GPU": (
        {"raised": {1: RuntimeError("CUDA error: uncorrectable ECC error encountered")}},
        (TransientError, "ECC"),
    ),
    "a port that was taken": ({"log": "torch.distributed.DistNetworkError: EADDRINUSE"}, (TransientError, "EADDR")),
    "a stop before the first step": (
        {"raised": {0: PEER_GONE}, "exits": {0: 1, 1: -SIGTERM}, "was_stopped": True},
        (StoppedError, "nothing more was saved"),
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_only_a_kill_or_a_failure_of_the_machine_is_transient(name):
    ending, (kind, words) = ENDINGS[name]
    error = explain(**ending)
    assert type(error) is kind
    assert words in str(error)


FAULTY = """
import ctypes, os, signal
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(go_wrong)

def go_wrong(*_):
    if os.environ["RANK"] == "1":
        {fault}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("{}['expert']", SftError, r"(?s)^Rank 1 failed with KeyError: 'expert'\n.*own\.py.* in go_wrong"),
        ("ctypes.string_at(0)", SftError, r"(?s)^Rank 1 crashed with SIGSEGV.*own\.py.* in go_wrong"),
        ("os.kill(os.getpid(), signal.SIGKILL)", TransientError, "^A training process was killed"),
    ],
    ids=["exception", "segfault", "kill"],
)
def test_a_fault_on_one_rank_is_the_error_of_the_run(tune, tmp_path, monkeypatch, fault, kind, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    base = Path(save_family("llama", tmp_path / "base"))
    (base / "own.py").write_text(FAULTY.format(fault=fault))
    config = json.loads((base / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(SftError, match=message) as caught:
        tune(model=base, trust_remote_code=True, nproc=2)
    assert caught.type is kind
    assert "by peer" not in str(caught.value)
