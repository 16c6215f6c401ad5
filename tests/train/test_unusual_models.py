"""Models and settings that would give a wrong result in silence. Each gives the right one, or stops."""

import dataclasses
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from sft_core import SftError
from sft_core.train.distributed import Ranks
from sft_core.train.estimate import estimate
from sft_core.train.model.build import build_model
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.loss_module import FastPaths
from sft_core.train.model.spec import Lora, ModelSpec
from tests.support import BYTES, chat, chats, curve, messages_of
from tests.train.families import SIZES, TOWER, load_as_saved, loss_of, save_family, save_model

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def edit_config(folder, **values):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("change", "missing"),
    [
        (lambda name: f"module.{name}", r"lm_head\.weight, model\.embed_tokens\.weight.*and 18 more.*have module\."),
        (lambda name: name.replace("1.mlp.up_proj", "1.mlp.w3"), r"for model\.layers\.1\.mlp\.up_proj\.weight, so"),
        (lambda name: None if "lm_head" in name else name, r"no weights for lm_head\.weight, so"),
    ],
)
def test_weights_that_the_files_lack_stop_the_run_by_name(tune, family, tmp_path, change, missing):
    path = shutil.copytree(family("llama"), tmp_path / "base") / "model.safetensors"
    save_file({change(name): tensor for name, tensor in load_file(path).items() if change(name)}, path)
    with pytest.raises(SftError, match=missing):
        tune(model=path.parent)
    assert not (tmp_path / "out").exists()


BIDIRECTIONAL = {
    "paligemma": lambda: tf.PaliGemmaForConditionalGeneration(
        tf.PaliGemmaConfig(
            text_config=SIZES | {"model_type": "gemma"},
            vision_config=TOWER | {"num_hidden_layers": 1},
            projection_dim=32,
        )
    ),
    "bert": lambda: tf.BertLMHeadModel(tf.BertConfig(**SIZES)),
    "gemma3": lambda: tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**SIZES, use_bidirectional_attention=True)),
}


@pytest.mark.parametrize("name", BIDIRECTIONAL)
def test_a_model_that_sees_later_tokens_is_refused(tune, tmp_path, name):
    with pytest.raises(SftError, match="attends to later tokens"):
        tune(model=save_model(BIDIRECTIONAL[name], tmp_path / "base"))


@pytest.mark.parametrize(
    "overrides",
    [
        {"max_position_embeddings": 256},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "rope_theta": 500.0},
    ],
)
def test_rows_past_the_models_positions_stop_until_its_config_is_extended(tune, small, tmp_path, overrides):
    base = save_family("llama", tmp_path / "base", max_position_embeddings=64)
    with pytest.raises(SftError, match=r"takes 64 tokens.*max_length: 64.*config_overrides"):
        tune(model=base)
    result = tune(model=base, config_overrides=overrides)
    saved = load_as_saved(result.out)
    assert saved.config.rope_parameters["rope_theta"] == overrides.get("rope_theta", 10000)
    assert saved.config.rope_parameters.get("factor", 4) == 4
    assert loss_of(saved, small.val) == pytest.approx(result.val_loss, rel=1e-4)
    with pytest.raises(SftError, match="config_overrides was"):
        tune(model=base, config_overrides={"max_position_embeddings": 999})


def test_an_override_finds_the_text_model_and_a_mistake_is_named(tune, family):
    out = tune(model=family("gemma3"), config_overrides={"sliding_window": 9}, max_steps=1).out
    assert tf.AutoConfig.from_pretrained(out).text_config.sliding_window == 9
    mistakes = {
        'Did you mean "sliding_window"': {"text_config": {"sliding_windw": 9}},
        "full_attention": {"rope_theta": 5.0},
        "do not fit the model": {"hidden_size": "wide"},
    }
    for message, overrides in mistakes.items():
        with pytest.raises(SftError, match=message):
            tune("other", model=family("gemma3"), config_overrides=overrides)


@pytest.mark.parametrize(
    "options",
    [
        {
            "rope_parameters": {
                "rope_type": "longrope",
                "short_factor": [1.0] * 8,
                "long_factor": [7.0] * 8,
                "factor": 32.0,
                "original_max_position_embeddings": 64,
            }
        },
        {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 64},
    ],
    ids=["longrope", "dynamic"],
)
@pytest.mark.parametrize("attention", ["auto", "sdpa"])
def test_a_rope_that_depends_on_length_gives_each_row_its_loss_alone(tune, small, tmp_path, options, attention):
    base = save_family("llama", tmp_path / "base", **options)
    rows = sorted(small.train, key=lambda row: row["length"])  # Dynamic scaling remembers a longer row.
    assert rows[0]["length"] < 64 < rows[-1]["length"]
    out = tune(model=base, batch_size=999, max_steps=1, attention=attention).out
    assert curve(out) == pytest.approx([loss_of(load_as_saved(base), rows)], rel=1e-5)


def test_a_validation_loss_that_rises_fails_the_run_and_keeps_its_checkpoints(tune, tmp_path):
    wild = {"learning_rate": 30.0, "max_grad_norm": 0}
    for _ in range(2):
        with pytest.raises(SftError, match=r"rose from \d\.\d+ to \d+.*max_loss_increase"):
            tune(**wild)
        assert not [*tmp_path.glob("out/*.safetensors"), *tmp_path.glob("out/training.json")]
    assert tune(**wild, max_loss_increase=10**6).resumed_from == 4


@pytest.mark.usefixtures("with_token_rows")
@pytest.mark.parametrize("adds_token", [False, True])
def test_a_head_of_its_own_stays_so_where_the_config_says_tied(tune, small, build, family, tmp_path, adds_token):
    base = shutil.copytree(family("llama"), tmp_path / "base")
    edit_config(base, tie_word_embeddings=True)
    data = build(chats(30), BYTES, template="chatml", val_fraction=0.2) if adds_token else small
    result, original, ids = (
        tune(url=data.url, model=base, lora_rank=2),
        load_as_saved(base),
        torch.tensor([[5, 9, 256]]),
    )
    merged = load_as_saved(result.out)
    assert torch.allclose(merged.lm_head.weight[:257], original.lm_head.weight, atol=0.05)
    assert loss_of(merged, data.val) == pytest.approx(result.val_loss, rel=1e-4)
    if not adds_token:
        assert result.val_loss_before == pytest.approx(loss_of(original, data.val), rel=1e-5)
        adapted = peft.PeftModel.from_pretrained(original, f"{result.out}/adapter", torch_device="cpu")
        torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}


def test_4_bits_train_with_tied_embeddings(tune, small, tmp_path):
    result = tune(model=save_family("qwen3", tmp_path / "base", **WIDE), lora_rank=4, load_in_4bit=True)
    assert result.val_loss < result.val_loss_before
    assert loss_of(load_as_saved(result.out), small.val) == pytest.approx(result.val_loss, rel=0.1)


def test_4_bits_keep_their_gradients_after_validation_on_a_cpu_with_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    base, ranks = PretrainedModel(str(save_family("qwen3", tmp_path / "base", **WIDE))), Ranks()
    model = build_model(
        base, ModelSpec(lora=Lora(rank=2), load_in_4bit=True), ranks, wanted=FastPaths()
    ).trainable.model
    ids = torch.arange(1, 17, device=ranks.device)[None]

    def gradients():
        loss = model.train()(input_ids=ids, labels=ids).loss
        return torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])

    before = gradients()
    with torch.no_grad():
        model.eval()(input_ids=ids)
    torch.testing.assert_close(gradients(), before)


def test_the_estimate_and_the_advice_know_that_experts_stay_whole_in_4_bits(ready, small, settings, tmp_path):
    base = save_family("qwen3_moe", tmp_path / "base", **WIDE, moe_intermediate_size=256, num_experts=8)
    values = {"model": base, "lora_rank": 2, "lora_targets": "q_proj"}
    run = ready(**values, load_in_4bit=True)
    held = sum(parameter.nbytes for parameter in run.model.module.parameters())
    expected = estimate(small.url, None, settings(**values, load_in_4bit=True))
    assert expected.memory_parts["weights"] == pytest.approx(held, rel=0.01)
    assert "Only 3% of the weights are in 4 bits" in run.notes
    assert "4bit" not in ready(**values).job.memory.advice()
    assert "--load-in-4bit" in ready(lora_rank=2).job.memory.advice()


def kept_for_backward(run):
    """The floating tensors that a pass keeps, other than the weights."""
    weights, kept = {p.untyped_storage().data_ptr() for p in run.model.module.parameters()}, []

    def keep(tensor):
        kept.extend([tensor] if tensor.untyped_storage().data_ptr() not in weights else [])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run.trainer.forward_backward(run.batch.microbatches, 1)
    return kept


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_lora_keeps_no_copy_of_the_experts_and_has_the_gradients_of_peft(ready, family, name):
    run = ready(model=family(name), lora_rank=3, config_overrides={"output_router_logits": False})
    shapes = {tuple(sorted(p.shape)) for key, p in run.model.module.named_parameters() if key.endswith("_proj")}
    for parameter in run.trainer.trained.values():
        torch.nn.init.normal_(parameter, std=0.1)
    assert shapes
    assert not shapes & {tuple(sorted(tensor.shape)) for tensor in kept_for_backward(run)}
    ours = {key: parameter.grad for key, parameter in run.trainer.trained.items()}
    run.model.module.zero_grad()
    run.model.module.use(dataclasses.replace(run.model.module.paths, grouped_experts=False))
    assert shapes <= {tuple(sorted(tensor.shape)) for tensor in kept_for_backward(run)}
    theirs = {key: parameter.grad for key, parameter in run.trainer.trained.items()}
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_experts_that_are_tuned_in_full_are_multiplied_in_bf16(ready, family, monkeypatch):
    run = ready(model=family("qwen3_moe"), precision="bf16", master_weights="fp32")
    grouped_mm, types = torch.nn.functional.grouped_mm, []

    def watch(rows, weights, **options):
        types.append((rows.dtype, weights.dtype))
        return grouped_mm(rows, weights, **options)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", watch)
    run.trainer.step(run.batch)
    assert types == [(torch.bfloat16, torch.bfloat16)] * 4
    assert {parameter.dtype for parameter in run.trainer.trained.values()} == {torch.float32}


@pytest.fixture
def with_extra_token(tmp_path):
    """Saves a model whose own tokenizer has a token with the id 257."""

    def save(make):
        folder = save_model(make, tmp_path / "base")
        tokenizer = tf.AutoTokenizer.from_pretrained(BYTES)
        tokenizer.add_tokens(["<image>"])
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.mark.parametrize("is_used", [False, True])
def test_a_token_past_the_embeddings_makes_them_grow_only_if_it_is_used(tune, build, with_extra_token, is_used):
    base = with_extra_token(lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES)))
    data = build([*chats(7), chat("Draw.", "<image>" if is_used else "No.")], base, template="plain")
    out = tune(url=data.url, model=base, lora_rank=2).out
    assert load_as_saved(out).config.vocab_size == 257 + is_used
    if not is_used:
        adapted = peft.PeftModel.from_pretrained(load_as_saved(base), f"{out}/adapter", torch_device="cpu")
        assert loss_of(adapted, data.rows) == pytest.approx(loss_of(load_as_saved(out), data.rows), rel=1e-4)


@pytest.mark.parametrize("values", [{}, {"lora_rank": 2}])
def test_llama_vision_trains_though_its_head_is_shorter_than_its_embeddings(tune, build, with_extra_token, values):
    text = SIZES | {"num_hidden_layers": 3, "cross_attention_layers": [1], "pad_token_id": 0, "bos_token_id": 1}
    tower = TOWER | {"num_hidden_layers": 1, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = tf.MllamaConfig(text_config=text, vision_config=tower | {"vision_output_dim": 16}, image_token_index=257)
    base = with_extra_token(lambda: tf.MllamaForConditionalGeneration(config))
    data = build(chats(30), base, template="plain", val_fraction=0.2)
    result = tune(url=data.url, model=base, **values)
    saved = load_as_saved(result.out)
    assert (len(saved.get_input_embeddings().weight), len(saved.lm_head.weight)) == (265, 257)
    assert result.val_loss_before == pytest.approx(loss_of(load_as_saved(base), data.val), rel=1e-5)
    assert result.val_loss_before > result.val_loss == pytest.approx(loss_of(saved, data.val), rel=1e-4)


def test_a_recurrent_model_trains_packed_rows_apart_and_its_decay_rates_do_not_decay(tune, small, tmp_path):
    config = tf.MambaConfig(vocab_size=257, hidden_size=8, num_hidden_layers=1)
    base = save_model(lambda: tf.MambaForCausalLM(config), tmp_path / "base")
    values = {"model": base, "batching": "packing", "batch_size": 999, "max_steps": 1, "max_loss_increase": 99}
    with messages_of() as messages:
        free, decayed = (tune(str(decay), weight_decay=decay, **values).out for decay in (0, 50))
    assert any("run padded" in line for line in messages)
    assert curve(free) == pytest.approx([loss_of(load_as_saved(base), small.train)], rel=1e-5)
    first, second = (load_file(f"{out}/model.safetensors") for out in (free, decayed))
    same = {name.rpartition("mixer.")[2] for name in first if torch.allclose(first[name], second[name])}
    assert {"A_log", "D"} <= same
    assert "in_proj.weight" not in same
