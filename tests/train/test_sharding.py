"""Two ranks, sharded or not, against one."""

import shutil
from pathlib import Path

import pytest
import torch

from sft_core.train.launch import train
from tests.support import BYTES, chats, curve
from tests.train.families import load_as_saved
from tests.train.on_ranks import PROCESSES, run_on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
NAMES = ("llama", "qwen3", "gemma2", "gemma3", "granite", "mistral3", "qwen3_moe")
METHODS = {"full": {}, "lora": {"lora_rank": 2}}


def test_every_family_trains_on_two_ranks_as_on_one_and_loads_back(small, build, family, settings, tmp_path):
    one_row = build(chats(1), BYTES, template="plain").url
    cases = [(name, method, "fsdp", {}) for name in NAMES for method in METHODS]
    cases += [(name, method, "none", {}) for name in ("gemma3", "qwen3_moe") for method in METHODS]
    cases += [("llama", "full", "fsdp", {"gradient_checkpointing": True, "batching": "packing"})]
    cases += [("gpt_oss", "lora", "fsdp", {}), ("qwen3_5", "full", "fsdp", {}), ("bamba", "full", "fsdp", {})]
    # With one row, one rank has none.
    cases += [("qwen3_moe", "lora", "none", {"url": one_row}), ("llama", "full", "fsdp", {"url": one_row})]
    urls = [more.pop("url", small.url) for *_, more in cases]
    sizes = {"max_steps": 2, "batch_size": 4, "global_batch_size": 8, "learning_rate": 1e-3}
    runs = [
        settings(str(number), model=family(name), sharding=sharding, **sizes | METHODS[method] | more)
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
        assert Path(run.out, "model.safetensors.index.json").exists() == (run.sharding == "fsdp")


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
    sizes = run_on_ranks([small.url] * len(runs), runs, tmp_path)
    for method, (_, sharded, whole) in zip(METHODS, (sizes[:3], sizes[3:6]), strict=True):
        assert sharded == pytest.approx([size / PROCESSES for size in whole], rel=0.02)
        assert train(small.url, None, broken(f"from-{method}", method)).resumed_from == 3
        for way in ("to", "from"):
            assert curve(tmp_path / f"{way}-{method}") == pytest.approx(expected[method], abs=1e-3)
            assert len(list((tmp_path / f"{way}-{method}").glob("model.safetensors*"))) == 1
        assert curve(tmp_path / f"bf16-{method}") == pytest.approx(expected[method], rel=0.03)
