"""Public tool data under real templates and tokenizers."""

import datetime
import json

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support import read_jsonl, shared, trl_template

FILES = ["messages_tools_stock.jsonl", "messages_tools_retail.jsonl", "sharegpt_tools_glaive_en.json"]


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("file", FILES)
def test_real_tool_data_trains_calls_and_not_results(build, file, template):
    path = shared(f"data/{file}")
    built = build(sources=[path], template=trl_template(template), max_length=32768, dedup=False)
    assert not built.records.rejected
    if file.startswith("sharegpt"):
        calls = path.read_text("utf-8").count('"from": "function_call"')
    else:
        calls = sum(len(m.get("tool_calls", ())) for record in read_jsonl(path) for m in record["messages"])
    targets = [text for row in built.trained for text in row]
    assert sum(text.count("<tool_call>") for text in targets) == calls > 0
    assert all(
        text.endswith("<|im_end|>") and "<tool_response>" not in text and "<|im_start|>" not in text for text in targets
    )


def in_openais_form(path):
    """Each record's messages, up to its last answer, and its tools."""
    for record in json.loads(path.read_bytes()) if path.suffix == ".json" else read_jsonl(path):
        messages = record.get("messages") or list(map(from_sharegpt, record["conversations"]))
        messages = [message | {"content": message.get("content") or ""} for message in messages]
        while messages[-1]["role"] != "assistant":
            messages.pop()
        tools = json.loads(tools or "[]") if isinstance(tools := record.get("tools"), str) else tools or []
        yield messages, [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def from_sharegpt(turn):
    if turn["from"] == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(turn["value"])}]}
    return {
        "role": {"human": "user", "gpt": "assistant", "observation": "tool"}[turn["from"]],
        "content": turn["value"],
    }


def has_all_of(messages, text):
    """A call's name is also in its definition and may be in a result, so it must follow its own prompt."""
    position = 0
    for message in messages:
        names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        for piece in [message["content"].strip(), *(f'"name": "{name}", "arguments"' for name in names)]:
            position = text.find(piece, 0 if message["role"] == "system" else position)
            if position < 0:
                return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"])
def test_what_transformers_renders_whole_gives_its_ids_and_only_the_rest_is_in_the_ledger(build, model):
    paths, tokenizer = [shared(f"data/{file}") for file in FILES], PreTrainedTokenizerFast.from_pretrained(model)
    options = {"max_length": 65536, "dedup": False, "template_date": datetime.date.today()}
    built = build(sources=paths, tokenizer=model, **options)
    rows = {row["origin"]: row["input_ids"] for row in built.rows}
    listed = {reject["origin"] for reject in built.rejects if reject["reason"] != "trailing_messages"}
    for path in paths:
        for number, (messages, tools) in enumerate(in_openais_form(path), 1):
            text = tokenizer.apply_chat_template(messages, tools or None, tokenize=False)
            is_whole, origin = has_all_of(messages, text), f"{path}:{number}"
            assert (origin not in listed) == is_whole, origin
            assert not is_whole or rows[origin] == tokenizer.encode(text, add_special_tokens=False), origin
    assert rows
    assert listed


@pytest.mark.slow
def test_agent_chats_under_qwen3_take_a_row_each(build):
    options = {"sources": [shared("data/messages_tools_retail.jsonl")], "max_length": 32768}
    ours, twin = (build(**options, template=trl_template(name), read=False) for name in ("qwen3", "qwen3_training"))
    assert ours.splits["train"].rows == ours.records.kept
    assert ours.splits["train"].tokens <= twin.splits["train"].tokens
