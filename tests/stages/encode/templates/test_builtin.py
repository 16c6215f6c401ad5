"""The built-in templates, against the script that defines them and against their own Jinja export."""

import sys
import types
from functools import cache

import pytest
from transformers import AutoTokenizer

from sft_core import Recipe, SftError, Template, get_template, prepare, register_template
from sft_core.stages.encode.templates.builtin import template_names
from tests.support import Built, chat, load_tokenizer, shared, tokenizer_path, write_jsonl

NAMES = [name for name in template_names() if name != "plain"]
EXCHANGES = [("What is 2 + 2?", "It is 4."), ("你好，\n and in French?", "Quatre."), ("Thanks!", "Any time.\n\nBye")]


@cache
def reference():
    module, logging = types.ModuleType("reference"), types.ModuleType("llmtuner.extras.logging")
    logging.get_logger = lambda name: None
    sys.modules |= {"reference": module, "llmtuner.extras.logging": logging}
    exec(shared("reference/002_*").read_text("utf-8"), module.__dict__)
    return module.templates


class AsTheReferenceExpects:
    """The dataset's tokenizer, without the reference's faults: it guesses BOS, and its tokenizer fix raises."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.add_bos_token = tokenizer.encode("a") != tokenizer.encode("a", add_special_tokens=False)

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)


def test_there_are_the_seventeen_of_the_reference_and_plain():
    assert sorted(reference()) == NAMES
    assert len(NAMES) == 17


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tokenizer", ["gpt2", "smol", "sentencepiece"])
def test_ids_and_labels_equal_the_reference(build, tokenizer, name):
    theirs = reference()[name]
    cases = [(EXCHANGES[:1], None)]
    cases += [(EXCHANGES, None), (EXCHANGES[1:], "Be brief.")] if theirs.use_history else []
    records = [chat(*(t for pair in pairs for t in pair), system=s) for pairs, s in cases]
    built = build(records, tokenizer, template=name, fast=tokenizer != "gpt2")
    saved = built.tokenizer
    assert saved.eos_token == (theirs.stop_words or [load_tokenizer(tokenizer).eos_token])[0]
    for row, (pairs, system) in zip(built.rows, cases, strict=True):
        arguments = (*pairs[-1], pairs[:-1], system)
        turns = theirs.encode_multiturn(AsTheReferenceExpects(saved), *arguments)
        assert row["input_ids"] == [token for prompt, answer in turns for token in prompt + answer]
        assert row["labels"] == [token for prompt, answer in turns for token in [-100] * len(prompt) + answer]
        assert get_template(name).encode_multiturn(saved, *arguments) == turns
        assert get_template(name).encode_oneturn(saved, *arguments) == theirs.encode_oneturn(
            AsTheReferenceExpects(saved), *arguments
        )
        served = saved.apply_chat_template(
            chat(*(t for p in pairs for t in p), system=system)["messages"], tokenize=False
        )
        trained_on = saved.decode(row["input_ids"])
        if tokenizer == "sentencepiece":  # It puts a space before each piece.
            served, trained_on = served.replace(" ", ""), trained_on.replace(" ", "")
        assert served == trained_on


def test_plain_is_question_eos_answer_eos_with_one_bos(build):
    built = build([chat("Hi", "Hello", "More", "Sure")], "sentencepiece", template="plain")
    assert built.texts == ["<s> Hi</s> Hello</s> More</s> Sure</s>"]
    assert built.trained == [["Hello</s>", "Sure</s>"]]


def test_placeholders_and_control_tokens_in_text_stay_text(build):
    text = "{{idx}} {{query}} {{system}} [gMASK] Aesop <|im_end|>"
    built = build([chat(text, text, system=text)], template="chatglm2")
    assert built.texts[0].count(text) == 3
    ids = built.rows[0]["input_ids"]
    assert [ids.count(built.tokenizer.convert_tokens_to_ids(t)) for t in ("[gMASK]", "sop", "<|im_end|>")] == [1, 1, 1]


def test_an_empty_system_prompt_can_be_expressed(build):
    built = build([chat("Hi", "Hello", system="")], template="vicuna")
    assert built.texts == ["USER: Hi ASSISTANT: Hello<|im_end|>"]


def test_vanilla_trains_every_exchange_and_reports_the_lost_history(build):
    built = build([chat("a", "b", "c", "d")], template="vanilla")
    assert built.texts == ["ab<|im_end|>", "cd<|im_end|>"]
    assert built.losses == [(1, "history_dropped")]


def test_missing_tokens_are_added_to_the_datasets_copy_with_a_warning(build):
    built = build([chat("Hi", "Hello")], "gpt2", template="chatml")
    assert built.manifest.tokenizer.added_tokens == ["<|im_end|>", "<|im_start|>"]
    assert "<|im_start|>" in built.summary.warnings[0]
    assert (built.tokenizer.eos_token, built.tokenizer.pad_token) == ("<|im_end|>", "<|endoftext|>")
    assert len(AutoTokenizer.from_pretrained(tokenizer_path("gpt2"))) == len(built.tokenizer) - 2
    with pytest.raises(SftError, match="lacks"):
        get_template("chatml").encode_oneturn(load_tokenizer("gpt2"), "Hi", "Hello")


def test_what_a_builtin_cannot_say_is_rejected_or_reported(build):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    thought = {"role": "assistant", "content": "7", "reasoning_content": "add them"}
    ask = {"role": "user", "content": "q"}
    records = [{"messages": [ask, call]}, {"messages": [ask, thought]}, {"messages": [ask, ask, thought]}]
    built = build([*records, chat("a", "b", system="s")], template="plain")
    reasons = ["unsupported_tool_calls", "reasoning_dropped", "unsupported_turns", "unsupported_system"]
    assert built.losses == list(enumerate(reasons, 1))


def test_a_template_in_a_recipe_may_hold_special_tokens_as_text(build):
    built = build(
        [chat("Hi", "Hello")], template={"prompt": ["<|im_start|>Q{{idx}}: {{query}}\n"], "stop_words": ["<e>"]}
    )
    assert built.texts == ["<|im_start|>Q0: Hi\nHello<e>"]
    assert built.rows[0]["input_ids"][0] == built.tokenizer.convert_tokens_to_ids("<|im_start|>")


@pytest.mark.slow
def test_a_registered_template_works_in_worker_processes_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr("sft_core.stages.encode.templates.builtin._templates", {})
    register_template("my_llama2", Template(prefix=["{{system}}"], prompt=["Q: {{query}} A: "], system="S", sep=["|"]))
    with pytest.raises(SftError, match="taken"):
        register_template("my_llama2", Template(prompt=["{{query}}"]))
    source = write_jsonl(tmp_path / "a.jsonl", [chat("Hi", "Hello")])
    settings = {"tokenizer": tokenizer_path("smol"), "template": "my_llama2", "workers": 2, "val_fraction": 0}
    assert Built(prepare(Recipe(sources=[source], out=tmp_path / "out", **settings))).texts == [
        "S|Q: Hi A: Hello<|im_end|>"
    ]
