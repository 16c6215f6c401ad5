"""Tokenizers as models ship them, and text that they cannot write as it was meant."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from sft_core import SftError
from tests.stages.encode.templates.audit_chats import CHATS
from tests.support import ROOT, SMOL, chat, load_tokenizer, sft, tokenizer_path, write_jsonl
from tests.vocabularies import FROM_WHEELS

LAMP = "<|lamp_on|>"
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
PLAIN += "{{ 'assistant: ' if add_generation_prompt }}"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tokenizer_path("smol"), tmp_path / "model")


def change(folder, action):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    action(tokenizer)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.slow
def test_named_templates_serve_plain_chats_and_tools_and_can_be_chosen(build, folder):
    loop = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    named = {"default": PLAIN, "tool_use": loop + "Tools." + PLAIN, "rag": "Sources." + PLAIN}
    change(folder, lambda tokenizer: setattr(tokenizer, "chat_template", named))
    built = build([CHATS["plain"], CHATS["tools that are not called"]], folder)
    assert (["Def0x" in text for text in built.texts], built.losses) == ([False, True], [])
    assert build([chat("a", "b")], folder, template="rag").texts[0].startswith("Sources.")


def test_a_template_in_chat_template_json_is_read(build, folder):
    change(folder, lambda tokenizer: setattr(tokenizer, "chat_template", None))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))
    built = build([chat("a", "b")], folder)
    assert (built.texts, built.tokenizer.chat_template) == (["user: a<|im_end|>assistant: b<|im_end|>"], PLAIN)


@pytest.mark.slow
def test_mistrals_tekken_is_read_also_beside_mistral_common(tmp_path):
    """That package wants an older numpy, so it is installed apart, and only other processes see it."""
    packages, model, text = tmp_path / "packages", tmp_path / "model", "Héllo,  1234 world"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
    subprocess.run([*install, FROM_WHEELS["sentencepiece"][0], "pycountry"], check=True)
    model.mkdir()
    shutil.copy(packages / "mistral_common/data/tekken_240911.json", model / "tekken.json")
    (model / "config.json").write_text('{"model_type": "mistral"}')
    environment = {"PYTHONPATH": os.pathsep.join([str(packages), str(ROOT)])}
    code = "import sys, transformers as t; k = t.AutoTokenizer.from_pretrained(sys.argv[1]); "
    code += "print(type(k).__name__, [*k.encode(sys.argv[2]), k.eos_token_id])"
    theirs = subprocess.check_output([sys.executable, "-c", code, model, text], env=os.environ | environment, text=True)
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
    (row,) = json.loads(sft("preview", source, "--tokenizer", model, "--json", env=environment).stdout)["rows"]
    assert f"MistralCommonBackend {row['input_ids']}" == theirs.strip()


def test_custom_code_runs_only_when_trusted_and_the_dataset_needs_none(build, folder, monkeypatch, tmp_path):
    code = "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast):\n    pass\n"
    (folder / "own.py").write_text(code)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(SftError, match="set trust_remote_code"):
        build([chat("a", "b")], folder)
    built = build([chat("a", "b")], folder, trust_remote_code=True)
    assert built.trained == [["b<|im_end|>"]]
    assert built.rows[0]["input_ids"] == build([chat("a", "b")]).rows[0]["input_ids"]


@pytest.mark.slow
def test_a_revision_reaches_the_hub(build):
    assert build([chat("a", "b")], SMOL, revision="main").trained == [["b<|im_end|>"]]
    with pytest.raises(SftError, match='revision "no-such-branch"'):
        build([chat("a", "b")], SMOL, revision="no-such-branch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "template"),
    [(chat("Light?", f"{LAMP} Done."), name) for name in ("auto", "chatml")] + [({"text": f"So {LAMP} it is"}, "auto")],
)
def test_the_users_own_token_is_one_id_once_control_tokens_names_it(build, folder, record, template):
    lamp = change(folder, lambda tokenizer: tokenizer.add_tokens([LAMP], special_tokens=True)).vocab[LAMP]
    spelled = build([record], folder, template=template)
    assert lamp not in spelled.rows[0]["labels"]
    assert f'control_tokens: ["{LAMP}"]' in spelled.summary.warnings[-1]
    real = build([record, chat("a", "<|im_start|> b")], folder, template=template, control_tokens=[LAMP])
    assert (real.rows[0]["labels"].count(lamp), real.summary.warnings) == (1, [])
    assert real.tokenizer.vocab["<|im_start|>"] not in real.rows[1]["labels"]


def test_a_special_token_in_many_answers_stops_the_build_until_the_recipe_says_what_it_is(build, folder):
    lamp = change(folder, lambda tokenizer: tokenizer.add_tokens([LAMP], special_tokens=True)).vocab[LAMP]
    records = [chat(f"Light {n}?", f"{LAMP} Done.") for n in range(10)]
    with pytest.raises(SftError, match=r"10 records.*control_tokens: .*text_tokens: "):
        build(records, folder)
    spelled = build(records, folder, text_tokens=[LAMP])
    assert (lamp in spelled.rows[0]["labels"], spelled.summary.warnings) == (False, [])


@pytest.mark.parametrize(("token", "message"), [("<|im_strat|>", "Did you mean"), ("<|im_end|>", "ends a turn")])
def test_a_control_token_that_cannot_be_one_is_refused(build, token, message):
    with pytest.raises(SftError, match=message):
        build([chat("a", "b")], control_tokens=[token])


@pytest.mark.slow
@pytest.mark.parametrize("template", ["auto", "chatml"])
def test_characters_that_the_tokenizer_cannot_write_are_counted(build, template):
    records = [chat("a\x04", "b\x04c\x06 é 日本 \ufffd"), {"text": "d\x04e f"}]
    built = build(records, template=template)
    (warning,) = built.summary.warnings
    assert "cannot write 4 character(s)" in warning
    assert "U+0004 (3), U+0006 (1)" in warning
    if template == "auto":
        assert (
            built.rows[0]["input_ids"]
            == load_tokenizer("smol").apply_chat_template(records[0]["messages"])["input_ids"]
        )
    assert build(records[1:], "gpt2").summary.warnings == []


def test_a_record_is_rejected_if_its_trained_text_would_lose_a_visible_character(build, tmp_path):
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(["<unk>", *"abc"])}, [], unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>").save_pretrained(tmp_path)
    records = [chat("a", "b"), chat("a", "bé"), chat("aé", "c"), {"text": "ab日"}]
    built = build(records, tmp_path, template="plain")
    assert built.losses == [(2, "text_dropped"), (4, "text_dropped")]
    assert "é (U+00E9)" in built.rejects[0]["detail"]
    assert "cannot write 1 character(s)" in built.summary.warnings[-1]
    assert build(records[:3:2], tmp_path, template="plain", train_on="everything").losses == [(2, "text_dropped")]
