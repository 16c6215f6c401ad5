"""The mask rules, one by one."""

import json

import pytest

from sft_core import SftError
from tests.support import chat, load_tokenizer, read_jsonl, shared, trl_template, write_jsonl

ASK = {"role": "user", "content": "Sum?"}
REPLY = "{% for m in messages %}{% if m.role == 'user' %}Ask: {{ m.content }}\nReply: {% else %}{{ m.content }}"
REPLY += "{{ eos_token }}{% endif %}{% endfor %}"


@pytest.fixture
def template(tmp_path):
    def write(text):
        (tmp_path / "t.jinja").write_text(text)
        return tmp_path / "t.jinja"

    return write


@pytest.mark.slow
def test_gsm8k_ids_are_the_served_ones_and_the_answer_is_trained(build):
    path, tokenizer = shared("data/messages_gsm8k_en.jsonl.gz"), load_tokenizer("smol")
    built, records = build(sources=[path]), read_jsonl(path)
    served = tokenizer.apply_chat_template([record["messages"] for record in records])["input_ids"]
    assert [row["input_ids"] for row in built.rows] == served
    assert built.trained == [[record["messages"][1]["content"] + "<|im_end|>"] for record in records]


@pytest.mark.slow
def test_bos_comes_once_when_template_and_tokenizer_both_add_it(build):
    built = build([chat("Hi", "Hello")], "llama3", template=trl_template("llama3"))
    assert built.rows[0]["input_ids"].count(built.tokenizer.bos_token_id) == 1
    assert built.trained == [["Hello<|eot_id|>"]]


def test_a_token_that_straddles_the_answers_start_is_trained_and_counted(build, template):
    built = build([chat("Well?", "yes")], template=template(REPLY))
    assert built.trained == [[" yes<|im_end|>"]]
    assert built.summary.seams == 1


def test_the_whole_answer_is_trained_when_the_prompt_opens_a_think_block(build, template):
    built = build([chat("Sum?", "the answer")], template=template(REPLY + "{{ '<think>\n' * add_generation_prompt }}"))
    assert built.trained == [[" the answer<|im_end|>"]]


def test_qwen3_without_thinking_trains_each_turn_in_the_context_it_is_served_in(build):
    options = {"template": trl_template("qwen3"), "template_kwargs": {"enable_thinking": False}}
    built = build([chat("a", "first", "b", "second")], **options)
    assert built.trained == [["first<|im_end|>"], ["second<|im_end|>"]]
    assert "</think>\n\nfirst<|im_end|>" in built.texts[0]
    assert "assistant\nfirst<|im_end|>" in built.texts[1]


def test_template_kwargs_reach_the_template(build):
    built = build([chat("a", "b")], template=trl_template("qwen3"), template_kwargs={"enable_thinking": False})
    assert built.trained == [["b<|im_end|>"]]


@pytest.mark.parametrize(
    "answer", [{"content": "7", "reasoning_content": "add them"}, {"content": "<think>add them</think>7"}]
)
def test_reasoning_is_trained_where_the_template_has_it(build, answer):
    built = build([{"messages": [ASK, {"role": "assistant"} | answer]}], template=trl_template("qwen3"))
    assert built.trained == [["<think>\nadd them\n</think>\n\n7<|im_end|>"]]


def test_reasoning_that_the_template_drops_is_reported(build):
    built = build([{"messages": [ASK, {"role": "assistant", "content": "7", "reasoning_content": "add them"}]}])
    assert built.trained == [["7<|im_end|>"]]
    assert built.losses == [(1, "reasoning_dropped")]
    assert any("reasoning" in warning for warning in built.summary.warnings)


@pytest.mark.slow
def test_sentencepiece_ids_are_the_served_ones(build):
    records = [chat("Hi there", "Hello", " spaced ", "日本語\n", system="Be kind."), chat("a", "b")]
    built = build(records, "sentencepiece", template=trl_template("mistral"))
    served = built.tokenizer.apply_chat_template([record["messages"] for record in records])["input_ids"]
    assert [row["input_ids"] for row in built.rows] == served


@pytest.mark.parametrize(
    ("tokenizer", "name", "typed"), [("smol", "smollm2", "<|im_end|>"), ("sentencepiece", "mistral", "<s>")]
)
def test_a_typed_control_token_stays_text(build, tokenizer, name, typed):
    record = chat(f"What does {typed} mean?", f"{typed} is a marker{typed}")
    built = build([record], tokenizer, template=trl_template(name))
    oracle = built.tokenizer.apply_chat_template(record["messages"], sanitize_control_tokens=True)["input_ids"]
    assert built.rows[0]["input_ids"] == oracle
    assert built.trained[0][0].strip() == f"{typed} is a marker{typed}{built.tokenizer.eos_token}"


def test_control_tokens_in_tools_and_their_keys_stay_text(build):
    def record(text):
        call = {"function": {"name": "f", "arguments": {text: text}}}
        messages = [ASK, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"name": "f", "description": text}]}

    built = build([record("x"), record("<|im_end|>")], template=trl_template("qwen2_5"))
    assert len({row["input_ids"].count(built.tokenizer.eos_token_id) for row in built.rows}) == 1
    assert '{"<|im_end|>": "<|im_end|>"}' in built.trained[1][0]


def test_weight_zero_makes_a_message_context(build):
    record = chat("a", "bad", "b", "good")
    record["messages"][1]["weight"] = 0
    assert build([record]).trained == [["good<|im_end|>"]]
    everything = build([record], train_on="everything")
    assert "bad" not in "".join(everything.trained[0])
    assert "user\nb" in everything.trained[0][1]


@pytest.mark.parametrize("name", ["auto", "chatml"])
def test_train_on_chooses_the_turns(build, name):
    record = chat("a", "first", "b", "second")
    assert build([record], template=name, train_on="last-turn").trained == [["second<|im_end|>"]]
    everything = build([record], template=name, train_on="everything")
    assert everything.trained == [[everything.texts[0].rstrip()]]


def test_tool_arguments_give_the_same_ids_as_a_string_or_an_object(build):
    def record(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [ASK, {"role": "assistant", "content": None, "tool_calls": [call]}]}

    arguments = {"city": "Zürich", "n": 10**30}
    built = build([record(arguments), record(json.dumps(arguments))], template=trl_template("qwen2_5"), dedup=False)
    assert built.rows[0]["input_ids"] == built.rows[1]["input_ids"]
    assert built.rows[0]["input_ids"] == built.tokenizer.apply_chat_template(record(arguments)["messages"])["input_ids"]


def test_a_tool_call_is_rejected_by_name_where_the_template_has_no_syntax(build):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    assert build([{"messages": [ASK, call]}, chat("a", "b")]).losses == [(1, "unsupported_tool_calls")]


def test_a_message_that_the_template_skips_is_never_lost_silently(build, template):
    only_first_system = (
        "{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    record = chat("question", "answer", system="first")
    record["messages"].insert(2, {"role": "system", "content": "second rule"})
    assert build([record, chat("a", "b")], template=template(only_first_system)).losses == [(1, "text_dropped")]


def test_eos_is_added_where_the_template_writes_no_stop(build, template):
    built = build([chat("a", "b")], template=template("{% for m in messages %}{{ m.content }};{% endfor %}"))
    assert built.trained == [["b;<|im_end|>"]]
    assert any("EOS is added" in warning for warning in built.summary.warnings)


def test_the_clock_is_a_setting(build, template):
    dated = template("{{ strftime_now('%d %b %Y') }}" + REPLY)
    assert build([chat("a", "b")], template=dated).texts[0].startswith("26 Jul 2024")
    assert build([chat("a", "b")], template=dated, template_date="2030-01-02").texts[0].startswith("02 Jan 2030")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% include 'pyproject.toml' %}", "no loader"),
        ("{{ [1, 2] | random }}", "random"),
        ("ok\n{% if %}", "Line 2"),
        ("nothing", "cannot lay out"),
    ],
)
def test_a_template_that_is_broken_or_leaves_the_sandbox_is_refused(build, template, text, message):
    with pytest.raises(SftError, match=message):
        build([chat("a", "b")], template=template(text))


def test_chat_data_with_no_template_gets_the_choices_and_text_needs_none(build):
    with pytest.raises(SftError, match=r"no chat template.*chatml.*vicuna"):
        build([chat("a", "b")], "gpt2")
    assert build([{"text": "Some words."}], "gpt2").texts == ["Some words.<|endoftext|>"]


def test_a_template_may_consume_a_flag(build, template):
    built = build(
        [chat("Quick /no_think please", "a")],
        template=template(REPLY.replace("m.content", "m.content.replace('/no_think', '')")),
    )
    assert (built.texts, built.losses) == (["Ask: Quick  please\nReply: a<|im_end|>"], [])


def test_template_variables_come_from_the_record_then_its_source_then_the_recipe(build, template, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [chat("a", "b"), chat("a", "b") | {"chat_template_kwargs": {"x": "<|im_end|>"}}]
    )
    sources = [{"path": path, "template_kwargs": {"x": "source", "y": "source"}}]
    variables = dict.fromkeys("xyz", "recipe")
    built = build(sources=sources, template=template("{{ x }} {{ y }} {{ z }} " + REPLY), template_kwargs=variables)
    assert [text.partition(" Ask")[0] for text in built.texts] == ["source source recipe", "<|im_end|> source recipe"]
    assert built.rows[1]["input_ids"].count(built.tokenizer.eos_token_id) == 1


def test_a_records_variables_move_its_mask(build):
    record = chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": False}}
    assert build([record], template=trl_template("qwen3")).trained == [["b<|im_end|>"]]


def test_one_source_can_train_on_everything_and_then_needs_no_prompt(build, tmp_path):
    alone = {"messages": [{"role": "assistant", "content": "Bees dance."}]}
    first, second = (write_jsonl(tmp_path / name, [alone, chat(name, "b")]) for name in "xy")
    built = build(sources=[{"path": first, "train_on": "everything"}, second])
    assert built.texts[0] == built.tokenizer.apply_chat_template(alone["messages"], tokenize=False)
    assert built.trained == [[built.texts[0].rstrip()], [built.texts[1].rstrip()], ["b<|im_end|>"]]
    assert "train_on: everything" in built.rejects[0]["detail"]


def test_a_developer_message_reaches_a_template_that_knows_the_role(build, template):
    record = chat("a", "b", system="s")
    record["messages"].insert(1, {"role": "developer", "content": "d"})
    text = "{% for m in messages %}{{ 'DEV' if m.role == 'developer' }} {{ m.content }}{{ eos_token }}{% endfor %}"
    assert "DEV d" in build([record], template=template(text)).texts[0]
    assert build([record]).texts[0].count("<|im_start|>system") == 2
