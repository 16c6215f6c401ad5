"""Two ranks, sharded or not, against one."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from sft_core import Training
from sft_core.train.launch import train
from tests.support import BYTES, chats, curve
from tests.train.families import gemma3_as_published, layout_of, load_as_saved, save_family
from tests.train.on_ranks import PROCESSES, run_on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SHARDED = {"full": ("qwen3", "gemma2", "gemma3", "qwen3_moe"), "lora": ("qwen3", "granite", "mistral3", "qwen3_moe")}
METHODS = {"full": {}, "lora": {"lora_rank": 2}}


def test_every_family_trains_on_two_ranks_as_on_one_and_loads_back(small, build, family, settings, tmp_path):
    one_row = build(chats(1), BYTES, template="plain").url
    cases = [(name, method, "fsdp", {}) for method, names in SHARDED.items() for name in names]
    cases += [("gemma3", "lora", "none", {}), ("qwen3_moe", "full", "none", {})]
    cases += [("llama", "full", "fsdp", {"gradient_checkpointing": True, "batching": "packing"})]
    cases += [("gpt_oss", "lora", "fsdp", {}), ("qwen3_5", "full", "fsdp", {}), ("bamba", "full", "fsdp", {})]
    # With one row, one rank has none.
    cases += [("qwen3_moe", "lora", "none", {"url": one_row}), ("llama", "full", "fsdp", {"url": one_row})]
    urls = [more.pop("url", small.url) for *_, more in cases]
    sizes = {"max_steps": 2, "batch_size": 4, "global_batch_size": 8, "learning_rate": 1e-3}
    bases = {name: family(name) for name, *_ in cases}
    bases["gemma3"] = gemma3_as_published(tmp_path / "gemma3")
    bases["qwen3_moe"] = save_family("qwen3_moe", tmp_path / "qwen3_moe", max_shard_size=30_000)
    for name in ("qwen3", "granite"):  # Nothing says that they know the stop token, so LoRA trains its row too.
        bases[name] = save_family(name, tmp_path / name)
        for path in Path(bases[name]).glob("tokenizer*"):
            path.unlink()
    runs = [
        settings(str(number), model=bases[name], sharding=sharding, **sizes | METHODS[method] | more)
        for number, (name, method, sharding, more) in enumerate(cases)
    ]
    run_on_ranks(urls, runs, tmp_path)
    ids = torch.tensor([small.rows[0]["input_ids"]])
    for case, url, run in zip(cases, urls, runs, strict=True):
        alone = train(url, None, run.model_copy(update={"sharding": "none", "out": f"{run.out}-alone"}))
        for metric in ("loss", "val_loss", "grad_norm"):
            assert curve(run.out, metric) == pytest.approx(curve(alone.out, metric), rel=1e-3), case
        models = [load_as_saved(folder) for folder in (run.out, alone.out, run.model)]
        assert len({type(model) for model in models}) == 1
        torch.testing.assert_close(*(model(input_ids=ids).logits for model in models[:2]), atol=5e-3, rtol=0)
        assert layout_of(run.out) == layout_of(alone.out) == layout_of(run.model), case
        if run.lora_rank:
            has_rows = any("trainable_tokens" in name for name in layout_of(f"{run.out}/adapter"))
            assert has_rows == (case[0] in ("qwen3", "granite"))


def test_a_checkpoint_resumes_on_any_ranks_and_each_holds_its_share(small, settings, tmp_path):
    def broken(out, method):
        """A run that has ended, as a kill after step 3 would have left it."""
        shutil.rmtree(tmp_path / out / "checkpoints" / "step-00000006")
        return make(out, method)

    def make(out, method, **more):
        return settings(out, max_steps=6, checkpoint_every=3, global_batch_size=4, **METHODS[method] | more)

    runs, expected = [], {}
    for method in METHODS:
        expected[method] = curve(train(small.url, None, make(f"to-{method}", method)).out)
        runs += [broken(f"to-{method}", method).model_copy(update={"sharding": "fsdp"})]
        runs += [make(f"from-{method}", method, sharding="fsdp"), make(f"whole-{method}", method)]
    runs += [make(f"bf16-{method}", method, sharding="fsdp", precision="bf16") for method in METHODS]
    sizes = [[rank.bytes for rank in seen] for seen in run_on_ranks([small.url] * len(runs), runs, tmp_path)]
    for method, (_, sharded, whole) in zip(METHODS, (sizes[:3], sizes[3:6]), strict=True):
        assert sharded == pytest.approx([size / PROCESSES for size in whole], rel=0.02)
        assert train(small.url, None, broken(f"from-{method}", method)).resumed_from == 3
        for way in ("to", "from"):
            assert curve(tmp_path / f"{way}-{method}") == pytest.approx(expected[method], abs=1e-3)
            assert len(list((tmp_path / f"{way}-{method}").glob("model.safetensors*"))) == 1
        assert curve(tmp_path / f"bf16-{method}") == pytest.approx(expected[method], rel=0.03)


@pytest.fixture(scope="module")
def troubled(small, family, tmp_path_factory):
    """Runs of two passes a rank or more, by name: what each rank saw, and the settings. `alone` had one process."""
    folder = tmp_path_factory.mktemp("troubled")
    same = {"model": family("llama"), "max_steps": 3, "global_batch_size": 16, "learning_rate": 1e-3}
    same |= {"precision": "fp32", "microbatch_tokens": 400, "checkpoint_every": 2}
    lean, fsdp = {"master_weights": "bf16", "precision": "bf16"}, {"sharding": "fsdp"}
    cases = {
        "ddp": ({}, "little memory"),
        "fsdp": (fsdp, "little memory"),
        "deferred": (fsdp, None),
        "each pass": (fsdp, "no room to defer"),
        "lean ddp": (lean, None),
        "lean fsdp": (lean | fsdp, None),
        "no kernel": (fsdp | {"precision": "auto"}, "no kernel"),
        "compiled ddp": ({"compile": True}, "tracing only"),
        "compiled fsdp": (fsdp | {"compile": True, "gradient_checkpointing": True}, "tracing only"),
        "failed": ({}, "no memory at step 3"),
    }
    runs = {name: Training(out=folder / name, **same | more) for name, (more, _) in cases.items()}
    troubles = {name: trouble for name, (_, trouble) in cases.items()}
    seen = run_on_ranks([small.url] * len(runs), runs.values(), folder, troubles)
    alone = train(small.url, None, Training(out=folder / "alone", **same)).out

    def check(name, tolerance=1e-4):
        """What each rank saw of a run, whose curves must be those of one process."""
        for metric in ("loss", "grad_norm") if tolerance else ():
            assert curve(folder / name, metric) == pytest.approx(curve(alone, metric), rel=tolerance)
        return dict(zip(runs, seen, strict=True))[name]

    check.runs = runs
    return check


several_ranks = pytest.mark.skipif(PROCESSES < 2, reason="needs two GPUs, or none")


@several_ranks
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_ranks_agree_before_step_1_on_a_pass_that_fits_the_smallest(troubled, name):
    said = troubled(name)[0].said
    assert "ran out of memory" in said
    assert int(re.search(r"microbatch_tokens: (\d+)", said)[1]) <= 200


@several_ranks
def test_ddp_holds_its_gradients_once_while_it_accumulates(troubled):
    assert [rank.buffers for rank in troubled("ddp")] == [1, 1], "all are views of DDP's one bucket"


@several_ranks
def test_fsdp_reduces_once_a_step_unless_the_memory_forbids(troubled):
    once, often = troubled("deferred")[0].reductions, troubled("each pass")[0].reductions
    assert once == 3, "two blocks, and the rest"
    assert often >= 2 * once


def test_bf16_masters_follow_fp32_on_any_ranks_and_replicas_stay_equal(troubled):
    troubled("lean fsdp", 0.03)
    assert len({rank.weights for rank in troubled("lean ddp", 0.03)}) == 1


@pytest.mark.parametrize("name", ["compiled ddp", "compiled fsdp"])
def test_compiled_blocks_train_on_any_ranks(troubled, name):
    assert "compile: true" in troubled(name)[0].said


def test_a_fast_path_that_fails_on_one_sharded_rank_is_turned_off_on_all(troubled):
    assert "Variable-length attention is off: it failed" in troubled("no kernel", 0.03)[0].said


@several_ranks
def test_ranks_that_run_out_of_memory_later_leave_a_run_that_resumes(troubled, small):
    assert "out of memory. Run it again with --microbatch-tokens 200" in troubled("failed", None)[0].error
    assert train(small.url, None, troubled.runs["failed"]).resumed_from == 2
    troubled("failed")
