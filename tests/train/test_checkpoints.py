"""What a checkpoint holds, when it is written, and what a resumed run keeps."""

import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sft_core import SftError, progress
from sft_core.store.storage import Store
from sft_core.train import trainer
from sft_core.train.checkpoint import saving
from tests.support import curve, messages_of
from tests.train.families import load_as_saved, save_family
from tests.train.hub import serving_models

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
EXACT = {"rtol": 0, "atol": 0} if not torch.cuda.is_available() else {"rtol": 0.05, "atol": 0.02}


def broken_and_whole(tune, **values):
    """The weights of a run that was killed after step 3 and resumed, and of one that was not."""
    values = {"max_steps": 6, "checkpoint_every": 3} | values
    out = tune(**values).out
    whole = load_file(f"{out}/model.safetensors", "cpu")
    whole = {name: tensor.clone() for name, tensor in whole.items()}
    shutil.rmtree(f"{out}/checkpoints/step-00000006")
    assert tune(**values | {"master_weights": "auto"}).resumed_from == 3
    return load_file(f"{out}/model.safetensors"), whole


def test_bf16_masters_resume_exactly_and_are_kept_under_auto(tune, family):
    resumed, whole = broken_and_whole(tune, master_weights="bf16", precision="auto")
    for name, base in load_file(f"{family('llama')}/model.safetensors").items():
        trained = resumed[name] - (base - base.bfloat16().float())  # Saving gives back what loading rounded off.
        torch.testing.assert_close(trained, trained.bfloat16().float(), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(resumed, whole, **EXACT)
    with pytest.raises(SftError, match="master_weights was 'bf16' and is now 'fp32'"):
        tune(max_steps=9, master_weights="fp32")


def test_bf16_masters_take_8_bytes_a_parameter(ready, monkeypatch):
    run = ready(master_weights="bf16", precision="auto")
    parameters, optimizer, held = list(run.model.module.parameters()), run.trainer.optimizer, []

    def count(*_):
        state = [value for values in optimizer.state.values() for value in values.values() if torch.is_tensor(value)]
        held.append(sum(tensor.nbytes for tensor in [*parameters, *(p.grad for p in parameters), *state]))

    optimizer.register_step_post_hook(count)
    run.trainer.step(run.batch)
    assert held == [8 * sum(parameter.numel() for parameter in parameters)]


@pytest.mark.parametrize(
    "kind", [torch.optim.Adafactor, torch.optim.NAdam, lambda values: torch.optim.SGD(values, momentum=0.9)]
)
def test_a_checkpoint_holds_the_state_of_any_optimizer(tune, monkeypatch, kind):
    def make(parameters, _):
        optimizer = kind(parameters.values())
        optimizer.register_step_pre_hook(lambda *_: delattr(optimizer, "found_inf"))
        return optimizer

    monkeypatch.setattr(trainer, "make_optimizer", make)
    torch.testing.assert_close(*broken_and_whole(tune), **EXACT)


def test_steps_go_on_while_a_checkpoint_is_written_and_it_has_the_weights_of_its_step(tune, monkeypatch):
    write, later_step, values = Store.write, threading.Event(), {"schedule": "constant", "checkpoint_every": 2}

    def slowly(store, name, data):
        assert "step-00000002" not in name or later_step.wait(60)
        write(store, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", slowly)
        patch.setattr("sft_core.train.checkpoint.tensor_files.FILE_BYTES", 1000)
        with progress.listening(lambda event: (event.metrics or {}).get("step") == 3 and later_step.set()):
            out = tune(**values).out
    whole = curve(out)
    shutil.rmtree(f"{out}/checkpoints/step-00000004")
    assert tune(**values).resumed_from == 2
    assert curve(out) == pytest.approx(whole, rel=1e-5)


def test_with_no_room_for_a_copy_the_steps_wait_for_the_checkpoint(tune, monkeypatch):
    write, threads = Store.write, set()
    monkeypatch.setattr(saving, "free_memory", lambda _: 0)
    monkeypatch.setattr(Store, "write", lambda *a: (threads.add(threading.current_thread()), write(*a)))
    tune(checkpoint_every=1)
    assert threads == {threading.current_thread()}


def test_a_checkpoint_that_cannot_be_written_fails_the_run(tune, monkeypatch):
    write = Store.write

    def full(store, name, data):
        if "step-00000001" in store.url(name):
            raise SftError("The disk is full.")
        write(store, name, data)

    monkeypatch.setattr(Store, "write", full)
    with pytest.raises(SftError, match="disk is full"):
        tune(checkpoint_every=1)


@pytest.mark.parametrize("values", [{}, {"lora_rank": 2}])
def test_a_base_whose_weights_have_changed_stops_a_resumed_run(tune, family, tmp_path, values):
    base = shutil.copytree(family("llama"), tmp_path / "base")
    tune(model=base, **values)
    (base / "README.md").write_text("Other files may change.")
    assert tune(model=base, max_steps=5, **values).resumed_from == 4
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["model.norm.weight"][0] += 1
    save_file(weights, base / "model.safetensors")
    with pytest.raises(SftError, match=r"weights in \S+base are not those that the run in \S+ began with"):
        tune(model=base, max_steps=6, **values)


def test_a_branch_on_the_hub_resumes_on_the_commit_that_it_began_with(tune, family, tmp_path, monkeypatch):
    moved = save_family("llama", tmp_path / "moved", initializer_range=0.5)
    commits, values = {"a" * 40: family("llama"), "b" * 40: moved}, {"model": "a/b", "lora_rank": 2}
    with serving_models(commits, tmp_path / "hub", monkeypatch) as hub:
        hub.branches["main"] = "a" * 40
        tune(**values)
        hub.branches["main"] = "b" * 40
        resumed, new = tune(**values, max_steps=6), tune("new", **values)
    for result, folder in ((resumed, family("llama")), (new, moved)):
        frozen = [load_as_saved(path).lm_head.weight[:200] for path in (result.out, folder)]
        assert torch.equal(*frozen)
    assert "a" * 40 in Path(resumed.out, "adapter/adapter_config.json").read_text()


@pytest.mark.parametrize(("schedule", "jumps"), [("cosine", True), ("linear", True), ("constant", False)])
def test_a_run_that_is_made_longer_says_that_its_rate_jumps(tune, schedule, jumps):
    tune(schedule=schedule)
    with messages_of() as messages:
        rates = curve(tune(schedule=schedule, max_steps=9).out, "learning_rate")
    said = [line for line in messages if "learning rate" in line]
    expected = f"The schedule now spans 9 steps, so the learning rate jumps from {rates[3]:.2g} to {rates[4]:.2g}."
    assert said == [expected] * jumps
