"""The tokenizer beside a tuned model gives the ids that it was trained on."""

import shutil

from transformers import AutoTokenizer, Qwen2Config, Qwen2ForCausalLM

from sft_core.config.training import Training
from sft_core.train.launch import train
from tests.support import ROOT, chat, stored_rows

STORED = ROOT / "tests" / "stored" / "90538a5"


def assert_serves_the_trained_ids(url, model, out):
    train(str(url), None, Training(model=str(model), out=out, max_steps=1, batch_size=1))
    tokenizer, rows = AutoTokenizer.from_pretrained(out), [row["input_ids"] for row in stored_rows(url, "train")]
    assert tokenizer(tokenizer.batch_decode(rows))["input_ids"] == rows


def test_a_stored_dataset_trains_with_its_own_tokenizer_though_the_model_has_another_step(tmp_path):
    dataset = shutil.copytree(STORED / "dataset", tmp_path / "dataset")
    assert_serves_the_trained_ids(dataset, STORED / "model", tmp_path / "out")


def test_the_published_steps_survive_beside_a_model_whose_type_picks_the_class(build, tmp_path):
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    Qwen2ForCausalLM(Qwen2Config(vocab_size=512, **sizes, **heads)).save_pretrained(model)
    built = build([chat("1 +  1?", "It is  2, e\u0301.")], model, template="plain")
    assert_serves_the_trained_ids(built.url, model, tmp_path / "out")
