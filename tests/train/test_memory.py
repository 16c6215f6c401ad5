"""What `auto` chooses for a budget, and what a run does when it still runs out of memory."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

from benchmarks.train_gpu import SHAPES
from sft_core import SftError, Training
from sft_core.train import job, trainer
from sft_core.train.estimate import estimate
from sft_core.train.memory import MemoryModel
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.loss_module import FastPaths
from sft_core.train.model.size import ModelSize
from tests.support import curve, messages_of
from tests.train.families import limit_memory

CARD = 0.92 * 80e9


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    LlamaConfig(**SHAPES["8B"]).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def on_a_gpu(llama_8b):
    size = ModelSize.of(PretrainedModel(str(llama_8b)).skeleton(torch.bfloat16))
    paths = FastPaths(True, True, True, True, can_recompute=True)

    def make(master=torch.bfloat16, processes=1, longest_row=4096, **values):
        settings, device = Training(model="m", out="o", **values), torch.device("cuda")
        return MemoryModel(
            size, settings, device, processes, master, torch.bfloat16, paths, False, False, longest_row, 1, 64_000
        )

    return make


def test_a_full_tune_of_8b_fits_one_card_only_with_bf16_masters(on_a_gpu):
    lean, exact = on_a_gpu(), on_a_gpu(torch.float32)
    assert lean.size.trained == 8_030_261_248
    assert lean.size.flops(torch.tensor([1]).numpy(), 1) == pytest.approx(6 * 7.5e9, rel=0.01)
    assert lean.fits(lean.plan(0.92 * 80 * 2**30), 0.92 * 80 * 2**30)
    assert lean.fits(lean.plan(CARD), 80e9)
    assert not exact.fits(exact.plan(CARD), 80 * 2**30)


@given(st.integers(78, 400), st.sampled_from([512, 4096]))
def test_a_plan_recomputes_no_more_than_it_must_and_has_the_largest_pass_that_fits(on_a_gpu, gigabytes, longest_row):
    memory, budget = on_a_gpu(longest_row=longest_row), gigabytes * 1e9
    plan = memory.plan(budget)
    assert memory.fits(plan, budget)
    larger = dataclasses.replace(plan, microbatch_tokens=plan.microbatch_tokens + 1)
    assert plan.microbatch_tokens == 64_000 or not memory.fits(larger, budget)
    less = dataclasses.replace(plan, microbatch_tokens=2048, recomputed_blocks=plan.recomputed_blocks - 1)
    assert not plan.recomputed_blocks or not memory.fits(less, budget)


def test_what_the_user_set_holds(on_a_gpu):
    plan = on_a_gpu(microbatch_tokens=30_000, gradient_checkpointing=False).plan(CARD)
    assert (plan.microbatch_tokens, plan.recomputed_blocks) == (30_000, 0)
    assert on_a_gpu(gradient_checkpointing=True).plan(1e12).recomputed_blocks == 32


def test_fsdp_reduces_once_a_step_where_the_memory_allows(on_a_gpu):
    memory = on_a_gpu(torch.float32, 8, sharding="fsdp", longest_row=2048)
    plans = [memory.plan(gigabytes * 1e9) for gigabytes in (40, 85, 130)]
    assert [(plan.reduce_once, plan.keep_gathered) for plan in plans] == [(False, False), (True, False), (True, True)]


@pytest.mark.slow
def test_the_dry_run_shows_what_auto_chose(small, settings, llama_8b, monkeypatch):
    def chosen(budget):
        monkeypatch.setattr(job, "memory_budget", lambda *_: budget)
        found = estimate(small.url, None, settings(model=llama_8b, precision="bf16", lora_rank=None))
        assert f"master_weights: {found.chosen['master_weights']}" in found.notes[-1]
        return found.chosen

    assert (chosen(1e12)["master_weights"], chosen(1e12)["gradient_checkpointing"]) == ("fp32", False)
    assert (chosen(80e9)["master_weights"], chosen(1e9)["gradient_checkpointing"]) == ("bf16", True)


@pytest.mark.gpu
@pytest.mark.slow
def test_one_process_that_runs_out_of_memory_redoes_the_step_and_a_resumed_run_remembers(tune, monkeypatch):
    expected = tune("roomy", batch_size=8, max_steps=6, schedule="constant").out
    limit_memory(monkeypatch, 200)
    with messages_of() as messages:
        tune(batch_size=8, schedule="constant")
    assert 1 <= sum("ran out of memory" in line for line in messages) <= 4
    with messages_of() as messages:
        out = tune(batch_size=8, max_steps=6, schedule="constant").out
    (tokens,) = [int(line.split()[3].rstrip(",")) for line in messages if line.startswith("Runs with")]
    assert tokens < 250
    for name in ("loss", "grad_norm", "tokens"):
        assert curve(out, name) == pytest.approx(curve(expected, name), rel=1e-4)


def test_validation_that_runs_out_of_memory_is_redone_too(ready):
    run = ready()
    expected = run.trainer.validate()
    embeddings = run.model.module.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: torch.empty(2**50) if ids[0].numel() > 200 else None)
    assert run.trainer.validate() == pytest.approx(expected, rel=1e-5)
    assert run.trainer.choices.plan.microbatch_tokens < 400


def test_a_row_that_does_not_fit_alone_is_recomputed(tune, monkeypatch):
    forward_backward = trainer.Trainer.forward_backward

    def unless_recomputed(self, *arguments):
        return forward_backward(self, *arguments) if self.choices.plan.recomputed_blocks == 2 else torch.empty(2**50)

    monkeypatch.setattr(trainer.Trainer, "forward_backward", unless_recomputed)
    out = tune(max_steps=1, batch_size=1).out
    stored = json.loads(Path(out, "checkpoints/step-00000001/checkpoint.json").read_text())
    assert stored["choices"]["plan"]["recomputed_blocks"] == 2


@pytest.mark.slow
def test_a_run_that_cannot_fit_names_the_settings_that_are_left(tune, monkeypatch):
    limit_memory(monkeypatch, 0)
    with pytest.raises(SftError, match=r"ran out of memory. Try --sharding .* --load-in-4bit") as caught:
        tune(lora_rank=2)
    assert "--gradient-checkpointing" not in str(caught.value)
    with pytest.raises(SftError, match="Try --gradient-checkpointing, --master-weights bf16"):
        tune(gradient_checkpointing=False)
