"""A fast path that fails or differs is turned off, with a note, and the run is the plain one."""

import pytest
import torch
import transformers

from sft_core.train.model import attention, blocks, experts
from sft_core.train.objectives import head
from tests.support import curve, messages_of
from tests.train.families import save_family

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def fail(*_, **__):
    raise RuntimeError("no kernel image is available")


def wrong_gradient(tensor):
    """The same values, with half the gradient."""
    return (tensor + tensor.detach()) / 2


def break_attention(monkeypatch, how):
    def attend(module, query, key, value, *more, **named):
        if how == "fails":
            fail()
        if how == "leaks":
            named |= {name: named[name][[0, -1]] for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
            named |= {"max_length_q": query.shape[2]}
        return attention.attend(
            module, query, key, wrong_gradient(value) if how == "differs" else value, *more, **named
        )

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, attention.VARLEN, attend)


def break_head(monkeypatch, _):
    monkeypatch.setattr(head.LogitTransform, "slope", lambda *_: 0.5)


def break_experts(monkeypatch, _):
    product = experts._product
    monkeypatch.setattr(experts, "_product", lambda *arguments: wrong_gradient(product(*arguments)))


def break_compiler(monkeypatch, how):
    def differs(function):
        return lambda *arguments, **named: wrong_gradient(function(*arguments, **named))

    monkeypatch.setattr(head, "_compiled", lambda function: function)
    monkeypatch.setattr(blocks, "_compile", differs if how == "differs" else lambda _: fail)


@pytest.mark.parametrize(
    ("damage", "how", "note"),
    [
        (break_attention, "fails", "Variable-length attention is off: it failed with RuntimeError: no kernel image"),
        (break_attention, "leaks", "Variable-length attention is off: a row sees the one before it"),
        (break_attention, "differs", "Variable-length attention is off: its loss or gradients differ"),
        (break_head, "differs", "whole logits take more memory: its loss or gradients differ"),
        (break_experts, "differs", "The experts run by the model's own code"),
        (break_compiler, "fails", "Nothing is compiled: it failed"),
        (break_compiler, "differs", "Nothing is compiled: its loss or gradients differ"),
    ],
)
def test_a_broken_fast_path_is_turned_off_and_training_goes_on(tune, family, monkeypatch, damage, how, note):
    values = {"max_steps": 2, "precision": "auto", "compile": False}
    values["model"] = family("qwen3_moe" if damage is break_experts else "llama")
    expected = tune("sound", **values).out
    damage(monkeypatch, how)
    with messages_of() as messages:
        found = tune(**values | {"compile": damage is break_compiler}).out
    assert [line for line in messages if note in line], messages
    for name in ("loss", "grad_norm"):
        assert curve(found, name) == pytest.approx(
            curve(expected, name), rel=0.05 if torch.cuda.is_available() else 1e-4
        )


def test_in_bf16_sound_paths_pass_and_a_broken_one_still_shows(ready, family, monkeypatch):
    for name in ("llama", "qwen3", "gemma3", "qwen3_moe"):
        assert ready(model=family(name), precision="bf16", share_prefixes=name != "qwen3_moe").model.notes == []
    break_attention(monkeypatch, "differs")
    assert not ready(precision="bf16").model.module.paths.varlen_attention


@pytest.mark.parametrize(
    ("name", "options", "obstacle"),
    [
        ("llama", {"attention_dropout": 0.1}, "has dropout"),
        ("gemma2", {}, "caps its attention softly"),
        ("gpt_oss", {}, "has attention sinks"),
        ("llama", {"sliding_window": 100}, "window is only in its mask"),
    ],
)
def test_what_short_rows_would_not_show_keeps_flash_attention_off(ready, tmp_path, name, options, obstacle):
    run = ready(model=save_family(name, tmp_path / "base", **options), precision="auto")
    assert obstacle in run.model.notes[0]
    assert not run.model.module.paths.varlen_attention
