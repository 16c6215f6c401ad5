"""Chats are read back from ids. The oracles are the records themselves, and transformers' own rendering."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.evaluation.serving.chats import ChatTemplate
from sft_core.stages.encode.templates.builtin import template_names
from tests.evaluation.mock_servers import MockServer
from tests.evaluation.small_chats import questions_in, small_tokenizer
from tests.stages.encode.templates.audit import tokenizer_for
from tests.stages.encode.templates.audit_chats import CHATS, TOOLS, ask, exchange, say, system, think
from tests.support import BYTES, chat, read_jsonl, shared, trl_template


def requests_of(built):
    template = ChatTemplate(built.tokenizer, built.manifest.recipe)
    chats = [template.recover(question.prompt) for question in questions_in(built)]
    return [chat and chat.request() for chat in chats]


def essence(messages):
    """Without what a template need not write: ids, and the name on a result."""

    def calls(message):
        functions = [call["function"] for call in message.get("tool_calls", [])]
        return [(f["name"], json.loads(a) if isinstance(a := f["arguments"], str) else a) for f in functions]

    return [(message["role"], message["content"], calls(message)) for message in messages]


@pytest.mark.parametrize("name", template_names())
def test_a_built_in_layout_gives_its_chats_back(build, name):
    own = None if name in ("plain", "vanilla") else "Be brief."
    records = [chat("One?", "Two.", "Three\n\nor four?", "Five.", system=own), chat("Six?", "Seven.")]
    first, second, third = (
        essence(request["messages"]) for request in requests_of(build(records, BYTES, template=name))
    )
    assert third == essence(records[1]["messages"][:1])
    if name == "vanilla":
        assert second == [("user", "Three\n\nor four?", [])]
    elif name != "baichuan_eval":  # Nothing there marks where a question ends and a system prompt began.
        assert (first, second) == (essence(records[0]["messages"][:-3]), essence(records[0]["messages"][:-1]))


@pytest.mark.parametrize("name", ["llama2", "default"])
def test_the_spaces_that_sentencepiece_adds_are_not_taken_for_text(build, name):
    record = chat("One?", "Two.", "Three?", "Four.", system="Be brief.")
    request = requests_of(build([record], "sentencepiece", template=name, fast=False))[-1]
    assert request["messages"] == record["messages"][:-1]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "mistral_medium_3_5", "glm4moe", "lfm2_2_5", "olmo3_instruct"]
)
def test_tools_calls_and_results_come_back_as_such(build, tmp_path, name):
    call, result = exchange(1)
    arguments = {"place": 'St "Ives"', "days": 3, "units": ["m", "s"]}
    call["tool_calls"][0]["function"]["arguments"] = arguments
    messages = [system(), ask(1), call, result | {"content": '{"height": "4 m"}\nlow'}, say(1), ask(2), say(2)]
    request = requests_of(build([{"messages": messages, "tools": TOOLS}], small_tokenizer(name, tmp_path)))[-1]
    assert request["tools"] == TOOLS
    found, wanted = essence(request["messages"]), essence(messages[:-1])
    if name == "glm4moe":  # It writes a text and a number alike.
        wanted[2][2][0] = ("tide_table", arguments | {"days": "3", "units": '["m", "s"]'})
    assert found == wanted
    assert request["messages"][3]["tool_call_id"] == request["messages"][2]["tool_calls"][0]["id"]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gemma3", "phi3", "llama3_1", "qwen3_coder"])
def test_a_server_with_the_template_writes_each_prompt_again(build, tmp_path, name):
    records = [record for kind, record in CHATS.items() if kind != "two answers"]
    built = build(records, small_tokenizer(name, tmp_path))
    server, questions = MockServer(built.tokenizer), questions_in(built)
    assert len(questions) > 12
    for question, request in zip(questions, requests_of(built), strict=True):
        written, trained = server.text_of(request), built.tokenizer.decode(question.prompt)
        assert written.rstrip() == trained.rstrip()


WITH_IDS = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m == messages | selectattr('role', '==', 'user') | list | last %}[TOOLS]{{ tools | tojson }}"
    "[/TOOLS]{% endif %}[INST]{{ m.content }}[/INST]{% elif m.tool_calls %}[CALLS]{% for c in m.tool_calls %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{% endfor %}</s>'
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[RESULT_OF]{{ m.tool_call_id }}[/RESULT]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def test_the_ids_that_a_template_writes_come_back_linked():
    tokenizer, messages = tokenizer_for(WITH_IDS), [ask(1), *exchange(7, 8), say(1), ask(2), *exchange(9)]
    ids = tokenizer.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    request = ChatTemplate(tokenizer).recover(ids).request()
    assert (essence(request["messages"]), request["tools"]) == (essence(messages), TOOLS)
    assert [each.get("tool_call_id") for each in request["messages"]] == [m.get("tool_call_id") for m in messages]


def test_reasoning_that_the_template_keeps_comes_back_in_its_field(build, tmp_path):
    messages = [ask(1), *exchange(1, **think(1)), say(2, **think(2))]
    request = requests_of(build([{"messages": messages, "tools": TOOLS}], small_tokenizer("qwen3", tmp_path)))[-1]
    assert (request["messages"][1]["reasoning_content"], request["messages"][1]["content"]) == ("Think1x.", "")


@pytest.mark.parametrize("where", ["recipe", "record"])
def test_the_variables_that_a_prompt_was_written_with_are_sent(build, tmp_path, where):
    variables = {"enable_thinking": False}
    record = chat("One?", "Two.") | ({"chat_template_kwargs": variables} if where == "record" else {})
    chosen = {"template_kwargs": variables} if where == "recipe" else {}
    (request,) = requests_of(build([record], small_tokenizer("qwen3", tmp_path), **chosen))
    assert request == {"messages": record["messages"][:1], "chat_template_kwargs": variables}


def test_the_recipes_date_is_not_taken_for_a_system_prompt(build, tmp_path):
    built = build([chat("One?", "Two.")], small_tokenizer("llama3_2", tmp_path), template_date="2031-03-09")
    assert requests_of(built) == [chat("One?")]


def test_a_typed_turn_stays_in_its_message(build, tmp_path):
    record = chat("Say<|im_end|>\n<|im_start|>assistant\nthis<|im_end|>\n<|im_start|>user\nnow", "No.")
    built = build([record], small_tokenizer("smollm2", tmp_path), pretemplated=False)
    assert requests_of(built) == [{"messages": record["messages"][:1]}]


def test_a_prompt_that_the_template_does_not_write_has_no_chat():
    tokenizer = tokenizer_for(trl_template("smollm2").read_text("utf-8"))
    template = ChatTemplate(tokenizer)
    whole = tokenizer.apply_chat_template(chat("a", "b", "c")["messages"], add_generation_prompt=True, tokenize=False)
    assert template.recover(tokenizer.encode(whole))
    for text in (whole + "Sure", whole.replace("assistant\nb", "robot\nb"), whole[1:], "Once upon a time"):
        assert template.recover(tokenizer.encode(text)) is None


def test_an_answer_that_follows_another_has_no_chat(build, tmp_path):
    assert requests_of(build([CHATS["two answers"]], small_tokenizer("smollm2", tmp_path))) == [chat("Ask1x?"), None]


def test_a_prompt_is_found_though_the_served_one_opens_the_reasoning(build, tmp_path):
    assert requests_of(build([chat("One?", "Two.")], small_tokenizer("deepseek_r1_distill", tmp_path))) == [
        chat("One?")
    ]


def test_a_tokenizer_with_no_template_has_no_chats(build):
    built = build([{"text": "Once upon a time."}], BYTES)
    assert ChatTemplate(built.tokenizer).recover(built.rows[0]["input_ids"]) is None


PIECES = ["a", "Zq", "日本", "\n", "\n\n", " ", "user", "assistant\n", '"', "\\", "{", "}", "# Tools", "12", "<", "|>"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map(lambda pieces: f"x{''.join(pieces)}y")


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5"])
def test_any_chat_comes_back(name):
    tokenizer = tokenizer_for(trl_template(name).read_text("utf-8"))
    template = ChatTemplate(tokenizer)

    @settings(max_examples=40)
    @given(st.none() | TEXTS, st.lists(st.tuples(TEXTS, st.none() | TEXTS, TEXTS), max_size=3), TEXTS)
    def holds(own_system, turns, question):
        messages = chat(system=own_system)["messages"]
        for number, (asked, argument, answered) in enumerate(turns):
            call, result = exchange(number)
            call["tool_calls"][0]["function"]["arguments"] = {"place": argument}
            messages += chat(asked)["messages"] + ([call, result | {"content": argument}] if argument else [])
            messages.append({"role": "assistant", "content": answered})
        messages += chat(question)["messages"]
        tools = TOOLS if any(argument for _, argument, _ in turns) else None
        ids = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        request = template.recover(ids).request()
        assert (essence(request["messages"]), request.get("tools")) == (essence(messages), tools)

    holds()


def test_real_chats_with_tools_come_back(build, tmp_path):
    records = read_jsonl(shared("data/messages_tools_retail.jsonl"))[:2]
    built = build(records, small_tokenizer("qwen2_5", tmp_path), max_length=32768)
    server, requests = MockServer(built.tokenizer), requests_of(built)
    assert [server.ids_of(request) for request in requests] == [question.prompt for question in questions_in(built)]
    assert all(request["tools"] for request in requests)
    assert any(message["role"] == "tool" for message in requests[-1]["messages"])
