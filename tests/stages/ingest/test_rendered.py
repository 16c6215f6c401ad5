"""Text that a chat template has rendered is read back into the turns that it was rendered from."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.stages.ingest.schemas.rendered import read_chat
from tests.support import chat, load_tokenizer, trl_template

FAMILIES = {
    "qwen2_5": ("", ""),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>"),
    "llama3_2": ("<|begin_of_text|>", "<|eot_id|>"),
    "gemma3": ("<bos>", "<eos>"),
    "phi3": ("<s>", "<|endoftext|>"),
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseekv3": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
}
texts = st.lists(
    st.sampled_from(["Tin", "x  1", "日本", "a\n\nb", "<b>", "User: hi", "### Notes", "[1]"]), min_size=1, max_size=4
)


@cache
def source_of(family):
    return trl_template(family).read_text("utf-8")


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(turns=st.lists(st.tuples(texts.map(" ".join), texts.map(" ".join)), min_size=1, max_size=3))
def test_what_transformers_renders_is_read_back(family, turns):
    messages = chat(*(text for turn in turns for text in turn), system=None if family == "gemma3" else "Be brief.")
    bos, eos = FAMILIES[family]
    text = load_tokenizer("smol").apply_chat_template(
        messages["messages"], chat_template=source_of(family), tokenize=False, bos_token=bos, eos_token=eos
    )
    found = [(turn.role, turn.content, turn.train) for turn in read_chat(text).turns]
    assert found == [(m["role"], m["content"], m["role"] == "assistant") for m in messages["messages"]]


ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
BY_HAND = {
    "llama 2": (
        "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nq [/INST] a </s><s>[INST] r [/INST] b </s>",
        ["S", "q", "a", "r", "b"],
    ),
    "mistral": ("<s>[INST] q [/INST]Was <s>9</s>", ["q", "Was <s>9</s>"]),
    "zephyr": ("<|system|>\n</s>\n<|user|>\nq</s>\n<|assistant|>\n  a\nb</s>\n", ["q", "  a\nb"]),
    "alpaca": (f"{ALPACA}### Instruction:\nq\n\n### Input:\ni\n\n### Response:\na", ["q\ni", "a"]),
    "a heading in the answer": ("### Instruction:\nq\n### Response:\na\n### Input:\nb", ["q", "a\n### Input:\nb"]),
    "guanaco": ("### Human: q### Assistant: a### Human: r", ["q", "a"]),
    "vicuna": ("A chat between a curious user and an assistant. USER: q ASSISTANT: a</s>", ["q", "a"]),
    "a marker in the answer": (
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\nWrite <|im_start|>user so.<|im_end|>",
        ["q", "Write <|im_start|>user so."],
    ),
    "lower case": ("question: q\nanswer: a", ["q", "a"]),
    "oig": ("<human>: q\n<bot>: a", ["q", "a"]),
    "plain labels": ("Question: q\nA: x\nB: y\nAnswer: A", ["q\nA: x\nB: y", "A"]),
    "context first": ("Context: c\nQuestion: q\nAnswer: a", ["c\nq", "a"]),
}


@pytest.mark.parametrize(("text", "turns"), BY_HAND.values(), ids=BY_HAND)
def test_layouts_of_older_models_are_read_back(read, text, turns):
    found = read(f"{json.dumps({'text': text})}\n" * 2, review=True)
    assert (found.texts, found.trained[0][-1]) == ([turns] * 2, turns[-1])


@pytest.mark.parametrize(
    "text",
    [
        "ChatML opens with <|im_start|>user\nq<|im_end|><|im_start|>assistant\na",
        "### Instruction:\nWash it.",
        "User: me",
    ],
)
def test_a_text_that_only_mentions_a_layout_stays_text(read, text):
    assert read(json.dumps({"text": text})).records[0].kind == "text"


def test_one_faq_among_documents_stays_text(read):
    records = [{"text": text} for text in ("Q: Why?\nA: So.", "A page.", "Another page.")]
    assert {record.kind for record in read("\n".join(map(json.dumps, records)), review=True).records} == {"text"}


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("<|im_start|>user\nA metal?<|im_end|>\n<|im_start|>assistant\n", "Tin.<|im_end|>\n"),
        ("<|im_start|>user\nA metal?<|im_end|>\n", "<|im_start|>assistant\nTin.<|im_end|>"),
        ("<s>[INST] A metal? [/INST]", " Tin.</s>"),
        (f"{ALPACA}### Instruction:\nA metal?\n\n### Response:", "Tin."),
    ],
)
def test_a_rendered_prompt_gives_the_row_of_its_chat(build, prompt, answer):
    rows = [
        build([record]).rows[0]["labels"]
        for record in ({"prompt": prompt, "completion": answer}, chat("A metal?", "Tin."))
    ]
    assert rows[0] == rows[1]


@pytest.mark.parametrize(
    "prompt", ["User: hi\nAssistant: hello", "Question: Why?\nAnswer:", "[INST] is a marker of Llama's"]
)
def test_a_prompt_that_is_no_open_chat_stays_as_it_is(read, prompt):
    assert read(json.dumps({"prompt": prompt, "completion": "a"})).texts == [[prompt, "a"]]


def test_pretemplated_says_that_a_text_is_not_to_be_read_back(read):
    record = json.dumps({"text": "[INST] q [/INST] a"})
    assert [read(record, pretemplated=flag).records[0].kind for flag in (True, False, None)] == ["text", "text", "chat"]


@pytest.mark.parametrize(
    ("text", "chats"),
    [
        ("Q: q\rA: a\rQ: r\rA: b", [["q", "a"], ["r", "b"]]),
        ("Q: q\nA: a\nQ: r\n\nmore\nA: b\n", [["q", "a"], ["r\n\nmore", "b"]]),
        ("<s>[INST] q [/INST] a</s>\r\n<s>[INST] r [/INST] b</s>\r\n", [["q", "a"], ["r", "b"]]),
        ("User: q\nBot: a\nUser: r\nBot: b\n\nUser: s\nBot: c", [["q", "a", "r", "b"], ["s", "c"]]),
        (f"{ALPACA}### Instruction:\nq\n### Response:\na\n\n" * 2, [["q", "a"]] * 2),
    ],
)
def test_a_text_file_of_exchanges_gives_a_chat_for_each(read, text, chats):
    assert read(text, "a.txt", review=True).texts == chats
