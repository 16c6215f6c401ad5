"""The saved folder is the base's folder with new weights."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from sft_core import SftError
from sft_core.train.merge import write_adapter
from sft_core.train.model.build import make_trainable
from sft_core.train.model.export import Export
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.spec import ModelSpec
from sft_core.train.rounding import round_for_saving
from tests import llama_cpp
from tests.support import BYTES, SMOL, chat, chats
from tests.train.families import (
    SIZES,
    gemma3_as_published,
    layout_of,
    load_as_saved,
    loss_of,
    rewrite,
    save_family,
    save_model,
    weights,
)
from tests.train.hub import serving_models

METHODS = pytest.mark.parametrize("method", [{}, {"lora_rank": 2}], ids=["full", "lora"])
OF_THE_RUN = {"README.md", "training.json", "metrics.jsonl", "loss.png", "trained_rows.parquet", "checkpoints"}


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


def edit(folder, name="config.json", without=(), **values):
    known = read(folder, name) if Path(folder, name).exists() else {}
    Path(folder, name).write_text(json.dumps({key: known[key] for key in known if key not in without} | values))


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


@pytest.fixture
def base(tmp_path):
    return Path(save_family("llama", tmp_path / "base"))


@METHODS
@pytest.mark.parametrize("usual", [torch.bfloat16, torch.float16])
def test_each_tensor_keeps_its_type(tune, base, small, usual, method):
    rewrite(base, lambda all: {name: tensor if "norm" in name else tensor.to(usual) for name, tensor in all.items()})
    edit(base, dtype=str(usual).removeprefix("torch."))
    result = tune(model=base, **method)
    assert layout_of(result.out) == layout_of(base)
    assert read(result.out)["dtype"] == read(base)["dtype"]
    assert loss_of(load_as_saved(result.out, dtype="float32"), small.val) == pytest.approx(result.val_loss, rel=2e-3)


@METHODS
@pytest.mark.parametrize("usual", [torch.bfloat16, torch.float16])
def test_a_change_too_small_for_the_stored_type_is_kept_on_average(tune, base, tmp_path, usual, method):
    """The oracle is the same run from the same values, stored in fp32."""
    rewrite(base, lambda all: {name: tensor.to(usual).float() for name, tensor in all.items()})
    rate = torch.finfo(usual).eps / (400 if "lora_rank" in method else 2000)  # A tenth or so of a weight's last bit.
    settings = method | {"model": base, "learning_rate": rate, "max_steps": 2}
    before, exact = weights(base), weights(tune("exact", **settings).out)
    before = {name: tensor.clone() for name, tensor in before.items()}
    rewrite(base, lambda all: {name: tensor.to(usual) for name, tensor in all.items()})

    def share_kept(saved):
        changes = [(exact[name] - old, saved[name].float() - old) for name, old in before.items()]
        return sum((true * kept).sum() for true, kept in changes) / sum(true.square().sum() for true, _ in changes)

    assert share_kept({name: tensor.to(usual) for name, tensor in exact.items()}) < 0.5
    out = tune(**settings).out
    assert share_kept(weights(out)) == pytest.approx(1, abs=0.2)
    if "lora_rank" in method:
        (tmp_path / "merged").mkdir()
        write_adapter("adapter", Path(out, "adapter"), PretrainedModel(str(base)), tmp_path / "merged")
        assert share_kept(weights(tmp_path / "merged")) == pytest.approx(1, abs=0.2)


def test_computing_in_bf16_rounds_nothing_off_a_base_in_fp32(tune, base):
    out = tune(model=base, lora_rank=2, lora_targets="q_proj", precision="bf16", max_steps=1).out
    merged = peft.PeftModel.from_pretrained(load_as_saved(base), f"{out}/adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(weights(out), dict(merged), atol=1e-6, rtol=0)
    assert all(torch.equal(tensor, merged[name]) for name, tensor in weights(out).items() if "q_proj" not in name)


@METHODS
def test_tensors_that_the_class_does_not_load_stay_in_their_files(tune, tmp_path, method):
    base = Path(save_family("qwen3_moe", tmp_path / "base", 30_000))
    draft = {"mtp.fc.weight": torch.randn(4, 4).bfloat16(), "mtp.steps": torch.tensor(3)}
    save_file(draft, base / "model.safetensors-mtp.safetensors")
    index = "model.safetensors.index.json"
    places = read(base, index)["weight_map"] | dict.fromkeys(draft, "model.safetensors-mtp.safetensors")
    edit(base, index, weight_map=places)
    out = tune(model=base, max_steps=1, **method).out
    assert len(set(places.values())) > 3
    assert (layout_of(out), read(out, index)["weight_map"]) == (layout_of(base), places)
    assert read(out, index)["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights(base).values())
    torch.testing.assert_close({name: weights(out)[name] for name in draft}, draft, atol=0, rtol=0)


def test_a_draft_heads_embeddings_grow_with_the_vocabulary(tune, base, build):
    rewrite(base, lambda all: all | {"mtp.embed_tokens.weight": torch.randn(257, 32)})
    out = tune(url=build(chats(8), BYTES, template="chatml").url, model=base, max_steps=1).out
    grown = weights(out)["mtp.embed_tokens.weight"]
    assert len(grown) == read(out)["vocab_size"] == 259
    assert torch.equal(grown[:257], weights(base)["mtp.embed_tokens.weight"])


def gpt2_as_published(folder):
    config = tf.GPT2Config(vocab_size=257, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    save_model(lambda: tf.GPT2LMHeadModel(config), folder)
    rewrite(folder, lambda all: {name.removeprefix("transformer."): tensor for name, tensor in all.items()})
    rewrite(folder, lambda all: all | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()})


def tied_and_stored_twice(folder):
    save_family("qwen3", folder)
    rewrite(folder, lambda all: all | {"lm_head.weight": all["model.embed_tokens.weight"].clone()})


def tied_and_stored_as_the_head(folder):
    save_family("qwen3", folder)
    rewrite(folder, lambda all: {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in all.items()})


def experts_stored_fused(folder):
    fused = load_as_saved(save_family("qwen3_moe", folder, output_router_logits=False)).state_dict()
    rewrite(folder, lambda _: {name: tensor.clone() for name, tensor in fused.items()})


@pytest.mark.parametrize(
    "save",
    [gpt2_as_published, gemma3_as_published, tied_and_stored_twice, tied_and_stored_as_the_head, experts_stored_fused],
)
def test_tensors_keep_names_that_transformers_would_not_give_them(tune, small, tmp_path, save):
    save(base := tmp_path / "base")
    result = tune(model=base, max_steps=2)
    assert layout_of(result.out) == layout_of(base)
    model = getattr(tf, read(base)["architectures"][0]).from_pretrained(result.out)
    assert loss_of(model, small.val) == pytest.approx(result.val_loss, rel=1e-4)


@pytest.mark.parametrize("files", [1, 2])
def test_a_base_in_pickles_is_saved_in_safetensors_under_its_names(tune, small, tmp_path, files):
    base = Path(save_family("qwen3", tmp_path / "base"))
    state = load_as_saved(base).half().state_dict()
    (base / "model.safetensors").unlink()
    names = ["pytorch_model.bin"] if files == 1 else [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    places = {key: names[number % files] for number, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if places[key] == name}, base / name)
    if files > 1:
        edit(base, "pytorch_model.bin.index.json", metadata={}, weight_map=places)
    result = tune(model=base, max_steps=2)
    assert {key: tensor.dtype for key, tensor in weights(result.out).items()} == dict.fromkeys(state, torch.float16)
    assert not [name for name in names_in(result.out) if ".bin" in name]
    assert loss_of(load_as_saved(result.out), small.val) == pytest.approx(result.val_loss, rel=1e-3)


@pytest.mark.slow
def test_a_base_stored_in_4_bits_is_saved_whole(tune, small, tmp_path):
    whole = save_family("llama", tmp_path / "whole", hidden_size=64, intermediate_size=128, head_dim=32)
    quantization = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = save_model(lambda: load_as_saved(whole, quantization_config=quantization), tmp_path / "base")
    result = tune(model=base, lora_rank=2, max_steps=2)
    assert layout_of(result.out) == layout_of(whole)
    assert "quantization_config" in read(base).keys() - read(result.out).keys()
    assert loss_of(load_as_saved(result.out), small.val) == pytest.approx(result.val_loss, rel=0.02)


def test_damaged_weights_get_one_message(tune, base):
    (base / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(SftError, match="Cannot read the weights"):
        tune(model=base, lora_rank=2)


STILL_HOLD = ["LICENSE", "USE_POLICY.md", "tokenizer.model", "notes.txt", "helper.py"]
STALE = [
    *("pytorch_model.bin", "consolidated.safetensors", "params.json", "tf_model.h5", "q4.gguf", "model.sig", ".env"),
    *("onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth", "README.md", "scores.png"),
    *("optimizer.pt", "trainer_state.json", "all_results.json", "eval.json", "train.jsonl", "runs/events.out.1"),
]


def add_files(folder):
    for name in STILL_HOLD + STALE:
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text("of the base")


def test_files_that_still_hold_are_copied_and_no_others(tune, base):
    own = names_in(base)
    add_files(base)
    out = Path(tune(model=base, max_steps=1).out)
    assert names_in(out) == own | OF_THE_RUN | {*STILL_HOLD, "chat_template.jinja"}
    assert {path.name for path in out.glob("*") if path.is_file() and path.read_bytes() == b"of the base"} == {
        *STILL_HOLD
    }


def test_nothing_of_an_earlier_run_passes_from_its_model_to_the_next(tune):
    first = tune("first", lora_rank=2, max_steps=2).out
    out = tune(model=first, max_steps=1).out
    assert names_in(out) == names_in(first) - {"adapter"}
    assert (read(out, "training.json")["steps"], names_in(f"{out}/checkpoints")) == (1, {"step-00000001"})
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert Path(out, name).read_bytes() == Path(first, name).read_bytes()


def test_the_bases_licence_gives_way_to_the_users_own(tune, base, tmp_path):
    add_files(base)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/LICENSE").write_text("mine")
    tune(model=base, max_steps=1)
    assert (tmp_path / "out/LICENSE").read_text() == "mine"


@pytest.mark.parametrize("lists_files", [True, False])
def test_from_the_hub_only_what_is_saved_is_fetched(tune, base, tmp_path, monkeypatch, lists_files):
    add_files(base)
    with serving_models({"c" * 40: base}, tmp_path / "hub", monkeypatch) as hub:
        hub.branches["main"], hub.lists_files = "c" * 40, lists_files
        out = tune(model="a/b", max_steps=1).out
    assert names_in(out) >= {"config.json", "tokenizer.model", *(STILL_HOLD if lists_files else [])}
    assert not [path for path in hub.asked if path.endswith(tuple(STALE))]


def test_a_model_is_exported_with_no_run_and_no_dataset(base, tmp_path):
    pretrained, spec = PretrainedModel(str(base)), ModelSpec()
    (folder := tmp_path / "plain").mkdir()
    export = Export(make_trainable(pretrained.load(torch.float32), pretrained, spec), pretrained, spec, folder)
    export.write_base_files()
    export.write_weights()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        path.name: path.read_bytes() for path in base.iterdir()
    }


@pytest.fixture(scope="module")
def small_smol(tmp_path_factory):
    """The published files of SmolLM2, from transformers 4.42, around a tiny model."""
    folder = tmp_path_factory.mktemp("smol")
    names = ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config", "vocab")
    for name in [*(f"{name}.json" for name in names), "merges.txt"]:
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    edit(folder, **sizes, num_hidden_layers=1, initializer_range=0.5)
    torch.manual_seed(0)
    state = tf.LlamaForCausalLM(tf.AutoConfig.from_pretrained(folder)).bfloat16().state_dict()
    save_file({name: state[name] for name in state if name != "lm_head.weight"}, folder / "model.safetensors")
    return folder


@pytest.mark.slow
def test_smollm2_keeps_every_byte_of_its_settings_but_the_class_that_would_change_its_ids(tune, build, small_smol):
    out = Path(tune(url=build(chats(4), small_smol).url, model=small_smol, max_steps=1).out)
    assert names_in(out) == names_in(small_smol) | OF_THE_RUN | {"chat_template.jinja"}
    changed = {name for name in names_in(small_smol) if (out / name).read_bytes() != (small_smol / name).read_bytes()}
    assert changed == {"model.safetensors", "tokenizer_config.json"}
    old, new = read(small_smol, "tokenizer_config.json"), read(out, "tokenizer_config.json")
    assert [key for key in old if old[key] != new[key]] == ["tokenizer_class"]


IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers as tf
assert tf.__version__.startswith("4.57")
for folder, text in json.loads(sys.argv[1]):
    ids = tf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", add_special_tokens=False)["input_ids"]
    model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print(json.dumps([ids[0].tolist(), model(ids, labels=ids).loss.item()]))
"""
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.slow
def test_transformers_4_reads_the_trained_ids_and_rope(tune, build, small, small_smol, tmp_path):
    llama_cpp.require()

    def as_in_transformers_4(folder, **values):
        edit(folder, without=["rope_parameters"], rope_theta=500.0, **values)
        return folder

    llama = as_in_transformers_4(
        save_family("llama", tmp_path / "llama"), rope_scaling={"type": "linear", "factor": 2.0}
    )
    edit(llama, "tokenizer_config.json", extra_special_tokens=["<eos>"])
    gemma = save_model(lambda: tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**SIZES)), tmp_path / "gemma")
    as_in_transformers_4(gemma, rope_local_base_freq=50.0, layer_types=["sliding_attention", "full_attention"])
    smol = build([chat("x  1", "Steps:\n\n1. Go.")], small_smol)
    cases = [
        (small_smol, smol, {}),
        (small_smol, smol, {"rope_parameters": YARN, "rope_theta": 70.0}),
        (llama, build(chats(4), BYTES, template="chatml"), {"max_position_embeddings": 999}),
        (llama, small, {"rope_scaling": YARN}),
        (llama, small, {"rope_scaling": {"factor": 5.0}}),
        (gemma, small, {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 9.0}}}),
    ]
    asked, expected = [], []
    for number, (model, data, overrides) in enumerate(cases):
        out = tune(str(number), data.url, model=model, config_overrides=overrides, max_steps=1).out
        assert "rope_parameters" not in read(out)
        ids = torch.tensor([data.rows[0]["input_ids"]])
        trained = PretrainedModel(str(model), config_overrides=overrides).config
        trained.vocab_size = read(out)["vocab_size"]
        loss = tf.AutoModelForCausalLM.from_pretrained(out, config=trained, dtype=torch.float32)(ids, labels=ids).loss
        assert load_as_saved(out, dtype=torch.float32)(ids, labels=ids).loss == loss
        asked.append([out, data.texts[0]])
        expected.append([ids[0].tolist(), pytest.approx(loss.item(), rel=1e-5)])
    lines = llama_cpp.python_with_transformers_4("-c", IN_TRANSFORMERS_4, json.dumps(asked)).splitlines()
    assert list(map(json.loads, lines)) == expected


def test_a_setting_that_is_derived_from_an_overridden_one_is_saved_as_it_was_trained(tune, small, tmp_path):
    base = save_family("qwen3", tmp_path / "base", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    edit(base, without=["layer_types"])
    result = tune(model=base, config_overrides={"max_window_layers": 0}, max_steps=1)
    assert loss_of(load_as_saved(result.out), small.val) == pytest.approx(result.val_loss, rel=1e-5)


def test_a_new_template_and_new_tokens_are_in_every_file_that_a_server_may_read(tune, build, base):
    edit(base, "tokenizer_config.json", chat_template="old")
    edit(base, "special_tokens_map.json", eos_token={"content": "<eos>"})
    edit(base, "added_tokens.json")
    for name in ("chat_template.json", "processor_config.json"):
        edit(base, name, chat_template="old")
    (base / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "tokenizer.model"):
        (base / name).write_text("old")
    (base / "tokenizer.model.v3").write_text("old")
    data = build(chats(4), BYTES, template="chatml")
    out = Path(tune(url=data.url, model=base, max_steps=1).out)
    configs = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
    templates = {read(out, name)["chat_template"] for name in configs} | {p.read_text() for p in out.rglob("*.jinja")}
    tokenizer = tf.AutoTokenizer.from_pretrained(out)
    assert templates == {tokenizer.chat_template} == {data.tokenizer.chat_template}
    assert tokenizer.eos_token == read(out, "special_tokens_map.json")["eos_token"] == "<|im_end|>"
    assert tokenizer(data.texts)["input_ids"] == [row["input_ids"] for row in data.rows]
    added = {
        token["content"]: int(n) for n, token in read(out, "tokenizer_config.json")["added_tokens_decoder"].items()
    }
    for token in ("<|im_start|>", "<|im_end|>"):
        assert added[token] == read(out, "added_tokens.json")[token] == data.tokenizer.convert_tokens_to_ids(token)
    assert {"tokenizer.model", "tokenizer.model.v3"} & names_in(out) == {"tokenizer.model"}


@pytest.mark.parametrize(
    "values",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"additional_special_tokens": ["<more>"]},
        {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<eos>", "add_bos_token": True},
    ],
    ids=str,
)
def test_no_setting_of_the_bases_tokenizer_changes_the_trained_ids(tune, base, small, values):
    edit(base, "tokenizer_config.json", **values)
    tokenizer = tf.AutoTokenizer.from_pretrained(tune(model=base, max_steps=1).out)
    assert tokenizer(small.texts)["input_ids"] == [row["input_ids"] for row in small.rows]
    assert tokenizer.get_vocab() == small.tokenizer.get_vocab()


def test_pefts_name_for_all_linear_layers_is_the_default(tune, base):
    settings = {"model": base, "lora_rank": 2, "max_steps": 1}
    named, default = tune("named", lora_targets="all-linear", **settings), tune(**settings)
    torch.testing.assert_close(weights(named.out), weights(default.out), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_for_saving_is_unbiased_and_leaves_what_fits(dtype):
    stored = (0.02 * torch.randn(5_000_000, generator=torch.Generator().manual_seed(1))).to(dtype)
    assert torch.equal(round_for_saving(stored.float(), dtype), stored)
    for change in (torch.finfo(dtype).eps / 1000, -torch.finfo(dtype).eps / 1000):
        kept = round_for_saving(stored.float() + change, dtype).double() - stored.double()
        assert kept.mean().item() == pytest.approx(change, rel=0.02)
