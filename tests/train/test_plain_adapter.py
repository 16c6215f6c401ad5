"""LoRA trains embeddings only where it must, since servers load no adapter that has them."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from sft_core.train.estimate import estimate
from sft_core.train.model import vocabulary
from sft_core.train.model.load import PretrainedModel
from tests.support import BYTES, SMOL, chats, messages_of
from tests.train.families import save_family

START, END = 257, 258
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IN_PIECES = CHATML.replace("<|im_start|>", "{{ '<|im_' + 'start|>' }}")


@pytest.fixture
def save_base(tmp_path):
    """A model whose tokenizer has the tokens of ChatML, and one more."""

    def save(template=CHATML, stop=END, end_row=None):
        folder = save_family("llama", tmp_path / "base", vocab_size=260, eos_token_id=stop)
        tokenizer = AutoTokenizer.from_pretrained(BYTES, chat_template=template)
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|spare|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
        if end_row:
            weights = load_file(f"{folder}/model.safetensors")
            weights["lm_head.weight"][END] = end_row(weights["lm_head.weight"])
            save_file(weights, f"{folder}/model.safetensors")
        return folder

    return save


CASES = {
    "its own template": ({}, {}, False, None),
    "a template that writes tokens in pieces": ({"template": IN_PIECES}, {}, False, None),
    "another template with its tokens": ({}, {"template": "chatml"}, False, "cannot carry the dataset's chat template"),
    "no template": ({"template": None}, {"template": "chatml"}, True, "embeddings"),
    "its twin's template, on which it does not stop": ({"stop": 0}, {"template": "chatml"}, True, "embeddings"),
    "a control token that it never writes": ({}, {"control_tokens": ["<|spare|>"]}, True, "embeddings"),
    "tokens that it lacks": ({}, {"template": "intern"}, True, "embeddings"),
    "a stop token of zeros": ({"end_row": lambda head: 0}, {}, True, "embeddings"),
    "a stop token like an unused one": ({"end_row": lambda head: 1.01 * head[259]}, {}, True, "embeddings"),
}


@pytest.mark.parametrize("case", CASES)
def test_embeddings_are_trained_only_for_tokens_that_the_base_has_not_learnt(tune, build, save_base, case):
    of_the_base, recipe, trains_rows, reason = CASES[case]
    base = save_base(**of_the_base)
    with messages_of() as messages:
        out = Path(tune(url=build(chats(4), base, **recipe).url, model=base, lora_rank=2, max_steps=1).out)
    others = [name for name in load_file(out / "adapter/adapter_model.safetensors") if ".lora_" not in name]
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert bool(others) == bool(config["trainable_token_indices"]) == trains_rows
    advice = [message for message in messages if "serve the merged model" in message]
    assert [reason in line and line in (out / "README.md").read_text() for line in advice] == [True] * bool(reason)


def test_a_dry_run_reads_no_weights_and_gives_the_same_advice(build, save_base, settings):
    for template, advice in ((CHATML, 0), (None, 1)):
        base = save_base(template)
        Path(base, "model.safetensors").unlink()
        url = build(chats(4), base, template="auto" if template else "chatml").url
        notes = estimate(url, None, settings(model=base, lora_rank=2)).notes
        assert sum("serve the merged model" in note for note in notes) == advice


def test_a_resumed_run_keeps_the_tokens_that_it_began_with(tune, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sft_core.train.job.rows_for_lora", lambda *_, **__: [5])
        tune(lora_rank=2, max_steps=1)
    result = tune(lora_rank=2, max_steps=2)
    config = json.loads(Path(result.out, "adapter/adapter_config.json").read_text())
    assert (result.resumed_from, *config["trainable_token_indices"].values()) == (1, [5], [5])


@pytest.mark.slow
def test_the_weights_of_smollm2_show_which_twin_has_learnt_to_end_a_turn(build):
    data = build(chats(2))
    for name, rows in ((SMOL, []), (SMOL.removesuffix("-Instruct"), [1, 2])):
        base = PretrainedModel(name)
        tokens = vocabulary.compare_tokens(base, base.skeleton(torch.float32), data.manifest, data.tokenizer)
        assert vocabulary.rows_for_lora(tokens, base, grows=False, read_weights=False) == rows
        by_weights_alone = dataclasses.replace(tokens, new_ids=[])
        assert vocabulary.rows_for_lora(by_weights_alone, base, grows=False, read_weights=True) == rows
