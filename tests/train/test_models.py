"""Real architectures, each against its own loss."""

import json
import shutil
from itertools import product
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import is_flash_attn_2_available

from sft_core import SftError, open_dataset
from sft_core.train.model.loss_module import FastPaths
from sft_core.train.objectives import head
from tests.support import BYTES, chat, curve, messages_of
from tests.train.families import BUILDS_KERNELS, FAMILIES, layout_of, load_as_saved, save_family

pytestmark = pytest.mark.gpu
RECURRENT = ("falcon_h1", "qwen3_5", "bamba")
COMPILED = FAMILIES if BUILDS_KERNELS else ("llama", "gemma2", "gemma3", "qwen3_moe")
"""Tracing alone takes a CPU up to a minute for each."""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "compiled"), [*product(FAMILIES, [False]), *product(COMPILED, [True])])
def test_the_loss_and_gradients_are_the_models_own(name, compiled, family, small, ready, monkeypatch, compiler):
    monkeypatch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 37 * 257))
    run = ready(model=family(name), batch_size=8, compile=compiled, gradient_checkpointing=False)
    paths, device = run.model.module.paths, run.job.ranks.device
    assert paths.use_chunked_loss == (name != "bamba"), run.notes
    assert paths.supports_packing == (name not in RECURRENT) or name == "gpt_oss"  # Its rows mix in transformers 5.17.
    assert paths.varlen_attention == (device.type == "cpu" and name not in (*RECURRENT, "gemma2", "gpt_oss"))
    assert (paths.compiled, paths.grouped_experts) == (compiled, name in ("gpt_oss", "qwen3_moe")), run.notes
    batch = next(iter(open_dataset(small.url).loader("train", 8)))
    original = load_as_saved(family(name)).to(device).train()
    expected = original(**{key: values.to(device) for key, values in batch.items()}).loss
    expected.backward()
    count = int((batch["labels"][:, 1:] >= 0).sum())
    loss = run.trainer.forward_backward(run.batch.microbatches, 1 / count) / count
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = {key: tensor.grad for key, tensor in original.named_parameters() if tensor.grad is not None}
    torch.testing.assert_close({key: p.grad for key, p in run.trainer.trained.items()}, gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("with_token_rows")
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "phi", "qwen3_moe"])
def test_in_bf16_under_lora_every_path_is_on_and_the_gradients_are_those_of_peft(name, family, small, ready):
    values = {"lora_rank": 4, "config_overrides": {"pad_token_id": 256}, "share_prefixes": name != "qwen3_moe"}
    run = ready(model=family(name), batch_size=8, precision="bf16", **values)
    assert (run.model.notes, run.model.module.paths.varlen_attention) == ([], True)
    for parameter in run.trainer.trained.values():
        parameter.data += 0.03 * torch.randn_like(parameter)
    batch = {
        key: v.to(run.job.ranks.device) for key, v in next(iter(open_dataset(small.url).loader("train", 8))).items()
    }
    run.trainer.forward_backward(run.batch.microbatches, 1 / (batch["labels"] >= 0).sum().item())
    ours = torch.cat([parameter.grad.flatten() for parameter in run.trainer.trained.values()])
    run.model.module.use(FastPaths())
    adapted = run.model.trainable.adapter.float()
    theirs = torch.autograd.grad(adapted(**batch).loss, list(run.trainer.trained.values()))
    assert (ours - torch.cat([gradient.flatten() for gradient in theirs])).norm() < 0.15 * ours.norm()


@pytest.mark.slow
@pytest.mark.usefixtures("with_token_rows")
@pytest.mark.parametrize("name", FAMILIES)
def test_lora_trains_and_the_merged_model_is_the_base_with_its_adapter(name, family, small, tune):
    with messages_of() as messages:
        result = tune(model=family(name), lora_rank=2, lora_alpha=3)
    assert result.val_loss < result.val_loss_before
    assert any("whole logits" in line for line in messages) == (name == "bamba")
    base, merged = load_as_saved(family(name)), load_as_saved(result.out)
    assert type(merged) is type(base)
    assert layout_of(result.out) == layout_of(family(name))
    moved = [key for key, tensor in merged.named_parameters() if not torch.equal(tensor, base.get_parameter(key))]
    assert not [key for key in moved if "vis" in key or "projector" in key]
    has_experts, has_tower = name in ("gpt_oss", "qwen3_moe"), hasattr(base.config, "vision_config")
    assert any(key.endswith("experts.gate_up_proj") for key in moved) == has_experts
    adapted, untouched = next(line for line in messages if line.startswith("Trains")).split("Untouched")
    assert ("experts" in adapted, "towers" in untouched) == (has_experts, has_tower)
    assert Path(result.out, "preprocessor_config.json").exists() == has_tower
    ids = torch.tensor([small.rows[0]["input_ids"]])
    with_adapter = peft.PeftModel.from_pretrained(base, f"{result.out}/adapter", torch_device="cpu")
    torch.testing.assert_close(with_adapter(input_ids=ids).logits, merged(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["padding", "packing"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention", "flash_attention_2"])
def test_rows_are_kept_apart_under_each_attention(attention, batching, family, small, tune):
    is_flash = attention.startswith("flash")
    values = {"attention": attention, "batching": batching, "precision": "bf16" if is_flash else "fp32", "max_steps": 1}
    if not (is_flash_attn_2_available() if is_flash else attention != "flex_attention" or torch.cuda.is_available()):
        with pytest.raises(SftError, match="--attention"):
            tune(**values)
        return
    (batch,) = open_dataset(small.url).loader("val", 99)
    expected = load_as_saved(family("llama"))(**batch).loss.item()
    assert tune(**values).val_loss_before == pytest.approx(expected, rel=0.01 if is_flash else 1e-5)


def test_a_padded_batch_costs_only_its_real_tokens(small, tune):
    mask = next(iter(open_dataset(small.url).loader("train", 16)))["attention_mask"]
    out = tune(batch_size=16, max_steps=1, share_prefixes=False).out
    assert curve(out, "computed_tokens") == curve(out, "tokens") == [mask.sum()] < [0.7 * mask.numel()]
    assert 0 < curve(out, "mfu")[0] < 1


@pytest.mark.slow
@pytest.mark.parametrize("values", [{}, {"lora_rank": 2}, {"gradient_checkpointing": True}])
def test_bf16_follows_fp32(tune, values):
    exact, rough = tune("a", **values), tune("b", precision="bf16", **values)
    assert curve(exact.out) != curve(rough.out) == pytest.approx(curve(exact.out), rel=0.03)
    assert max(curve(rough.out, "mfu")) < 1


@pytest.mark.slow
def test_a_4_bit_run_lowers_the_loss_resumes_and_saves_an_adapter_that_loads(tune, small, tmp_path):
    base = save_family("llama", tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=32)
    values = {"model": base, "lora_rank": 4, "load_in_4bit": True, "precision": "auto"}
    tune(**values)
    result = tune(**values, max_steps=12)
    assert result.resumed_from == 4
    assert result.val_loss < 0.8 * result.val_loss_before
    assert result.val_loss_before != tune("plain", model=base, max_steps=1).val_loss_before
    (batch,) = open_dataset(small.url).loader("val", 99)
    adapted = peft.PeftModel.from_pretrained(load_as_saved(base), f"{result.out}/adapter", torch_device="cpu")
    for model in (adapted, load_as_saved(result.out)):
        assert model(**batch).loss.item() == pytest.approx(result.val_loss, rel=0.1)


def test_lora_settings_reach_the_adapter_and_mistakes_name_the_layers(tune, family):
    out = tune(lora_rank=2, lora_alpha=5, lora_dropout=0.1, lora_targets="q_proj, mlp.up_proj").out
    config = peft.LoraConfig.from_pretrained(f"{out}/adapter")
    assert (config.lora_alpha, config.lora_dropout) == (5, 0.1)
    assert {name.rpartition(".")[2] for name in config.target_modules} == {"q_proj", "up_proj"}
    with pytest.raises(SftError, match=r"lora_alpha was 5\.0 and is now None"):
        tune(lora_rank=2, lora_dropout=0.1, lora_targets="q_proj,mlp.up_proj")
    with pytest.raises(SftError, match=r'no layer "lm_head".*down_proj, gate_proj'):
        tune("a", lora_rank=2, lora_targets=["lm_head"])
    with pytest.raises(SftError, match="no dropout for the fused experts"):
        tune("b", model=family("gpt_oss"), lora_rank=2, lora_dropout=0.1)


def test_lora_learns_to_write_a_token_that_the_user_added(tune, build, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(BYTES)
    tokenizer.add_tokens(["[DIM]"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    data = build([chat(f"Lamp {n}", "[DIM]") for n in range(8)], tmp_path / "tokenizer", template="plain")
    model = load_as_saved(tune(url=data.url, lora_rank=2, max_steps=30, learning_rate=0.03).out)
    *prompt, dim, stop = data.rows[0]["input_ids"]
    assert model.generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :].tolist() == [dim, stop]


def test_the_saved_configs_agree_on_the_stops_and_keep_what_the_base_had(tune, family, small, tmp_path):
    base = shutil.copytree(family("gemma3"), tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 3}))
    out = tune(model=base, max_steps=1).out
    config, generation = AutoConfig.from_pretrained(out), GenerationConfig.from_pretrained(out)
    stops = [small.tokenizer.eos_token_id, 3]
    assert config.eos_token_id == config.text_config.eos_token_id == generation.eos_token_id == stops
    assert generation.temperature == 0.6


def test_mxfp4_weights_get_one_message(tune, family, tmp_path):
    base = shutil.copytree(family("gpt_oss"), tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(SftError, match=r"quantized by mxfp4.*bf16"):
        tune(model=base, lora_rank=2)
