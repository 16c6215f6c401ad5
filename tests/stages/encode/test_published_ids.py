"""The published tokenizer.json decides the ids.

`ALL_TEXT=1` compares all the public text in place of a sample, and `MORE_TOKENIZERS='NAME NAME'` adds tokenizers.
"""

import csv
import gzip
import json
import os
import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from sft_core import SftError, open_dataset
from sft_core.stages.encode.tokens.digits import CutAtDigits, load_fast
from sft_core.stages.encode.tokens.engine import Engine
from sft_core.stages.encode.tokens.pretrained import Pretrained, save_tokenizer
from tests.support import ROOT, SMOL, chat, shared, stored_rows, tokenizer_path
from tests.vocabularies import FROM_WHEELS

ALL_TEXT = bool(os.environ.get("ALL_TEXT"))
MODELS = [SMOL, "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct", "openai-community/gpt2"]
MORE_MODELS = os.environ.get("MORE_TOKENIZERS", "").split()
PIECES = [*" \n\t\r\x85\xa0\u3000'.109²٣½Ⅳ〇aé日", "  ", "\n\n", "'s", "'ll", "<|im_end|>"]
WITH_DIGITS = st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), max_size=4)
TEXT = "x  1, in 2023:\n\n1. HelloWorld's e\u0301te\u0301 \ufb01ne <mask> <unk> path/\n/to  <end>  after"


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def read_strings(path):
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode("utf-8-sig")
    if ".jsonl" in path.suffixes:
        return strings_in([json.loads(line) for line in text.split("\n") if line.strip()])
    if ".json" in path.suffixes:
        return strings_in(json.loads(text))
    return strings_in(list(csv.reader(text.splitlines(True))) if path.suffix == ".csv" else text.split("\n\n"))


@cache
def public_text():
    files = [list(dict.fromkeys(read_strings(path))) for path in sorted(shared("data").iterdir())]
    return [text for texts in files for text in (texts if ALL_TEXT else texts[:: 1 + len(texts) // 15]) if text]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS, *FROM_WHEELS, *MORE_MODELS])
def test_public_text_gets_the_ids_of_the_published_file(tmp_path, name):
    model, texts = tokenizer_path(name) if name in FROM_WHEELS else name, [TEXT, *public_text()]
    file = f"{model}/tokenizer.json" if os.path.isdir(model) else hf_hub_download(model, "tokenizer.json")
    published = Tokenizer.from_file(file)
    published.no_truncation()
    published.no_padding()
    save_tokenizer(Pretrained(model).tokenizer(), tmp_path)
    ours = Engine((tmp_path / "tokenizer.json").read_text("utf-8")).ids(texts)
    theirs = published.encode_batch_fast(texts, add_special_tokens=False)
    assert [text[:80] for row, text in enumerate(texts) if ours[row].tolist() != theirs[row].ids] == []


def fast_ids(fast, texts):
    ids, offsets = fast.encode_batch_flat(texts, split_special_tokens=False)
    return [
        np.frombuffer(ids, np.int32)[start:end].tolist() for start, end in pairwise(np.frombuffer(offsets, np.int64))
    ]


@cache
def fast_and_published():
    text = Path(tokenizer_path("smol"), "tokenizer.json").read_text("utf-8")
    return Engine(text), Tokenizer.from_str(text)


@settings(max_examples=500)
@given(WITH_DIGITS)
def test_the_fast_engine_splits_digits_as_the_published_file_does(texts):
    engine, published = fast_and_published()
    assert isinstance(engine._fast, CutAtDigits)
    assert fast_ids(engine._fast, texts) == [published.encode(text).ids for text in texts]


@cache
def with_digit_step(trained_with_it, added):
    """Its merges join spaces to each other and to the bytes of numerals. Without the step, also digits."""
    core = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    core.pre_tokenizer = pre_tokenizers.Sequence(steps if trained_with_it else steps[1:])
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator(["a  1 11\n\n1 \t1 ° ±± ²² ½ ٣ ت \u3000\u30001 it's"], trainer)
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    core.add_special_tokens([added])
    return load_fast(core.to_str()), core


@pytest.mark.parametrize(
    ("trained_with_it", "added", "is_cut"),
    [(True, "<|im_end|>", True), (True, "a1", True), (False, "<|im_end|>", False), (True, "a²", False)],
)
@settings(max_examples=150, derandomize=True)
@given(texts=WITH_DIGITS)
def test_texts_are_cut_at_digits_only_where_the_vocabulary_allows(trained_with_it, added, is_cut, texts):
    fast, published = with_digit_step(trained_with_it, added)
    assert isinstance(fast, CutAtDigits) == is_cut
    assert fast_ids(fast, texts) == [published.encode(text).ids for text in texts]


def test_smollm2_keeps_its_digits_step_in_a_build_and_in_the_saved_tokenizer(build):
    built = build([chat("x  1", "Steps:\n\n1. Go.\n\n2. Stop.")])
    expected = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")).encode(built.texts[0]).ids
    (folder,) = Path(built.url).glob("tokenizers/*")
    assert built.rows[0]["input_ids"] == expected == AutoTokenizer.from_pretrained(folder).encode(built.texts[0])


def small_tokenizer(first_step=None, normalizer=None, strips=False):
    """Its merges cross the places where the steps below cut, so that a lost step shows."""
    core = Tokenizer(models.BPE())
    core.decoder, core.pre_tokenizer = decoders.ByteLevel(), pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([TEXT], trainer)
    core.pre_tokenizer = pre_tokenizers.Sequence([*([first_step] if first_step else []), core.pre_tokenizer])
    core.normalizer = normalizer
    core.add_special_tokens([AddedToken("<end>", lstrip=strips, rstrip=strips, normalized=False)])
    return core


def publish(folder, core, model_type=None, **config):
    folder.mkdir()
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"} | config))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, "transformers_version": "4.50.0"}))
    return str(folder)


STEPS = {
    "a regex": {"first_step": pre_tokenizers.Split(Regex(r"\p{N}{1,3}|\n+"), "isolated")},
    "a normalizer": {"normalizer": normalizers.NFKC()},
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_the_class_that_a_config_names_loses_no_step_and_adds_no_token(tmp_path, name, step):
    core = small_tokenizer(**STEPS[step], strips=True)
    ours = Pretrained(publish(tmp_path / "model", core, tokenizer_class=name)).tokenizer()
    assert (ours.encode(TEXT), ours.get_vocab()) == (core.encode(TEXT).ids, core.get_vocab())
    assert ours.decode(ours.encode(TEXT)) == core.decode(core.encode(TEXT).ids, skip_special_tokens=False)


def test_the_files_flags_of_an_added_token_win_over_the_configs(tmp_path):
    core = small_tokenizer(strips=True)
    stale = {core.token_to_id("<end>"): {"content": "<end>", "special": True, "lstrip": False, "rstrip": False}}
    ours = Pretrained(publish(tmp_path / "model", core, added_tokens_decoder=stale)).tokenizer()
    assert ours.encode(TEXT) == core.encode(TEXT).ids


def test_dropout_is_turned_off(tmp_path):
    core = small_tokenizer()
    expected, core.model.dropout = core.encode(TEXT).ids, 0.9
    assert Pretrained(publish(tmp_path / "model", core)).tokenizer().encode(TEXT) == expected


@pytest.mark.parametrize("model_type", ["qwen2", "llama", "mistral", "gemma3_text", "gpt2", "phi3", "qwen3"])
def test_the_saved_tokenizer_gives_the_same_ids_beside_any_model(tmp_path, model_type):
    core = small_tokenizer(**STEPS["a regex"])
    model = publish(tmp_path / "model", core, model_type, tokenizer_class="GPT2Tokenizer", image_token="<end>")
    (tuned := tmp_path / "tuned").mkdir()
    shutil.copy(f"{model}/config.json", tuned)
    save_tokenizer(Pretrained(model).tokenizer(), tuned)
    loaded = AutoTokenizer.from_pretrained(tuned)
    assert (loaded.encode(TEXT), loaded.get_vocab()) == (core.encode(TEXT).ids, core.get_vocab())
    assert loaded.image_token == "<end>"


def test_saving_stops_where_the_models_type_would_change_the_ids(tmp_path):
    model = publish(tmp_path / "model", small_tokenizer(strips=True), "qwen2", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(SftError, match="<end> takes the white space"):
        save_tokenizer(Pretrained(model).tokenizer(), Path(model))


@pytest.mark.slow
@pytest.mark.parametrize("is_mistrals", [True, False])
def test_the_wrong_regex_is_corrected_for_mistrals_vocabulary_alone(tmp_path, is_mistrals):
    """transformers suspects any vocabulary of over 100,000 tokens beside a Mistral model of its version 4."""
    described = json.loads(small_tokenizer(**STEPS["a regex"]).to_str())
    described["model"]["vocab"] |= {f"unused{number}": number for number in range(400, 101_000)}
    core = Tokenizer.from_str(json.dumps(described))
    core.add_special_tokens(["[INST]"] * is_mistrals)
    model = publish(tmp_path / "model", core, "mistral", tokenizer_class="LlamaTokenizerFast")
    corrected = AutoTokenizer.from_pretrained(model, fix_mistral_regex=True).encode(TEXT)
    assert corrected != core.encode(TEXT).ids
    save_tokenizer(Pretrained(model).tokenizer(), tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.encode(TEXT) == (corrected if is_mistrals else core.encode(TEXT).ids)


def test_a_stored_dataset_keeps_its_tokenizer_though_its_model_has_another_step():
    stored = ROOT / "tests" / "stored" / "90538a5"
    tokenizer, rows = open_dataset(stored / "dataset").tokenizer(), stored_rows(stored / "dataset", "train")
    texts = [tokenizer.decode(row["input_ids"]) for row in rows]
    assert tokenizer(texts)["input_ids"] == [row["input_ids"] for row in rows]
    assert Pretrained(str(stored / "model")).tokenizer()(texts)["input_ids"] != [row["input_ids"] for row in rows]
