"""Wherever a model is named, S3, an adapter or a checkpoint will do."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

from sft_core import SftError, evaluate, train_model
from sft_core.store.current import Current, replace_current
from sft_core.store.storage import Store
from sft_core.train.model.local_copy import LocalCopy
from tests.support import BYTES, chats, curve, messages_of, sft
from tests.train.families import load_as_saved, loss_of
from tests.train.hub import serving_models

TWO_CHECKPOINTS = {"checkpoint_every": 2, "eval_every": 2}
EARLIER = "checkpoints/step-00000002"


def loss(url, model, **options):
    (scores,) = evaluate(url, model, generations=0, precision="fp32", **options).sources.values()
    return scores.loss


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_a_checkpoint_is_the_model_of_its_step_also_when_it_is_moved(small, tune, tmp_path, lora_rank):
    out = tune(lora_rank=lora_rank, **TWO_CHECKPOINTS).out
    expected = pytest.approx(curve(out, "val_loss")[1], rel=1e-5)
    assert loss(small.url, f"{out}/{EARLIER}/") == expected
    assert tune("next", model=shutil.move(f"{out}/{EARLIER}", tmp_path / "kept")).val_loss_before == expected


def test_an_adapter_is_scored_and_trained_on_with_its_added_tokens_and_its_runs_config(build, tune, tmp_path):
    url = build(chats(30), BYTES, template="chatml", val_fraction=0.2).url
    result = tune(url=url, lora_rank=4, config_overrides={"rope_parameters": {"rope_theta": 50.0}})
    assert loss(url, f"{result.out}/adapter") == pytest.approx(result.val_loss, rel=1e-5)
    second = tune("second", url=url, model=f"{result.out}/adapter", lora_rank=2)
    assert second.val_loss_before == pytest.approx(result.val_loss, rel=1e-5)
    assert loss(url, f"{second.out}/adapter") == pytest.approx(second.val_loss, rel=1e-5)
    assert load_as_saved(second.out).config.rope_parameters["rope_theta"] == 50


def foreign_adapter(base, folder, **options):
    """Made by peft alone. Gives the model that it stands for."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(load_as_saved(base), config)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_another_tools_adapter_has_the_loss_that_peft_gives(small, family, tmp_path, options):
    model = foreign_adapter(family("qwen3"), tmp_path, **options)
    assert loss(small.url, tmp_path) == pytest.approx(loss_of(model, small.val), rel=1e-5)


@pytest.mark.parametrize(
    ("base", "message"),
    [("./gone", "needs its base"), ("phi", "Cannot merge the adapter"), (None, "Cannot tell"), ("self", "own bases")],
)
def test_an_adapter_that_does_not_fit_its_base_is_refused(small, family, tmp_path, base, message):
    foreign_adapter(family("llama"), tmp_path)
    path, named = tmp_path / "adapter_config.json", {"phi": family("phi"), "self": str(tmp_path)}.get(base, base)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": named}))
    with pytest.raises(SftError, match=message):
        loss(small.url, tmp_path)


def test_a_checkpoint_or_adapter_whose_base_has_changed_is_refused_and_an_unfinished_run_names_its_last(
    small, tune, family, tmp_path
):
    base = shutil.copytree(family("llama"), tmp_path / "base")
    out = Path(tune(model=base, lora_rank=2).out)
    shutil.copy(out / "model.safetensors", base)
    (out / "config.json").unlink()
    with pytest.raises(SftError, match=r"name its checkpoint .*step-00000004"):
        loss(small.url, out)
    for part in ("checkpoints/step-00000004", "adapter"):
        with pytest.raises(SftError, match="are not those that"):
            loss(small.url, out / part)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("http://models.invalid/v1", "A server goes in --endpoint"),
        ("tuned.gguf", "GGUF is not read"),
        ("models/current.json", "it is a file"),
        ("./tunde", "there is no folder .*/tunde"),
        ("models", "the current one is s3://bucket/models/2fd0"),
    ],
)
def test_a_name_that_is_no_model_says_what_it_is(small, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    replace_current(Store("models"), None, Current(model="s3://bucket/models/2fd0", reason=""), check=lambda: None)
    with pytest.raises(SftError, match=message):
        loss(small.url, name)


def test_an_adapter_on_the_hub_is_merged_into_its_base(small, family, tmp_path, monkeypatch):
    model = foreign_adapter(family("llama"), tmp_path / "adapter")
    with serving_models({"a" * 40: tmp_path / "adapter"}, tmp_path / "cache", monkeypatch) as hub:
        hub.branches["v1"] = "a" * 40
        assert loss(small.url, "team/adapter", revision="v1") == pytest.approx(loss_of(model, small.val), rel=1e-5)


@pytest.mark.slow
def test_a_model_its_adapter_and_its_checkpoint_are_read_from_s3(small, settings, bucket, tmp_path):
    result = train_model(small.url, settings(lora_rank=2), out=f"{bucket}/tuned")
    with messages_of() as messages:
        for part in ("", "/", "/adapter", "/checkpoints/step-00000004"):
            assert loss(small.url, f"{bucket}/tuned{part}") == pytest.approx(result.val_loss, rel=1e-5)
    assert sum(message.startswith("Downloading") for message in messages) == 2
    flags = "--out", tmp_path / "next", "--max-steps", 1, "--lora-rank", 2, "--direct", "--json"
    printed = json.loads(sft("train", small.url, "--model", result.out, *flags).stdout)
    assert printed["val_loss_before"] == pytest.approx(result.val_loss, rel=1e-5)
    assert (
        json.loads((tmp_path / "next/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == result.out
    )

    longer = train_model(small.url, settings(lora_rank=2), out=result.out, max_steps=8)
    assert loss(small.url, result.out) == pytest.approx(longer.val_loss, rel=1e-5) != result.val_loss
    with pytest.raises(SftError, match="there is none in that folder"):
        loss(small.url, f"{bucket}/nothing")


def test_copies_that_no_process_uses_make_room_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SFT_CACHE_DIR", str(tmp_path))
    filled = []

    def copy(key):
        return LocalCopy(key, lambda folder: filled.append(key) or (folder / "file").write_text(key))

    held = copy("held")
    for key in "aabcd":
        copy(key)
    with pytest.raises(SftError, match="SFT_CACHE_DIR"):
        LocalCopy("failed", lambda folder: (folder / "no/such").write_text(""))
    assert filled == ["held", *"abcd"]
    assert {path.parent.name for path in tmp_path.glob("models/*/*")} == {held.path.name, "d"}
