"""Answers are read back as they were written, in the syntax of any template."""

import json
import re
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.config.metric_names import BUILT_IN
from sft_core.evaluation.answers import AnswerReader, Call
from sft_core.evaluation.metric import Case
from sft_core.evaluation.metrics import choose_metrics
from tests.support import BYTES, chats, trl_template

WRITTEN_HERE = {
    # Each has the answers' layout of a family that trl has no template of.
    "granite": ("<|tool_call|>{{ m.tool_calls | map(attribute='function') | list | tojson }}", "{{ m.content }}"),
    "mistral_0_3": (
        '[TOOL_CALLS] [{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}'
        "{{ '' if loop.last else ', ' }}{% endfor %}]",
        " {{ m.content }}",
    ),
    "command_r": (
        "<|START_ACTION|>[{% for c in m.tool_calls %}{{ {'tool_call_id': '0', 'tool_name': c.function.name, "
        "'parameters': c.function.arguments} | tojson }}{{ '' if loop.last else ',' }}{% endfor %}]<|END_ACTION|>",
        "<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|>",
    ),
    "llama4": (
        "[{% for c in m.tool_calls %}{{ c.function.name }}({% for k, v in c.function.arguments.items() %}{{ k }}="
        "{{ v | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]",
        "{{ m.content }}",
    ),
}
FAMILIES = [
    *("qwen3", "qwen3_6", "qwen3_coder_v2", "llama3_1", "mistral_large_4", "gptoss", "deepseekv3_v2", "deepseekv3_v5"),
    *("deepseekv4_1_flash", "gemma4", "gemma4_v10", "glm4moe", "glm5", "olmo3_instruct", "inkling", "muse_spark"),
    *WRITTEN_HERE,
]
STOPS = ("<|im_end|>", "</s>", "<|eot_id|>", "<|return|>", "<|call|>", "<｜end▁of▁sentence｜>", "<turn|>", "<|eot|>")
STOPS += ("<|tool_response>", "<|content_model_end_sampling|>", "<|END_OF_TURN_TOKEN|>", "<|end|>", "<end_of_turn>")
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"properties": {}}}}]
QUESTION = {"role": "user", "content": "A question?"}


@cache
def template(name):
    if name not in WRITTEN_HERE:
        return trl_template(name).read_text("utf-8")
    calls, text = WRITTEN_HERE[name]
    turn = f"{{% if m.tool_calls %}}{calls}{{% else %}}{text}{{% endif %}}"
    return (
        f"{{% for m in messages %}}<|{{{{ m.role }}}}|>{turn}</s>{{% endfor %}}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )


@cache
def reader(name):
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    return AnswerReader(
        SimpleNamespace(chat_template=template(name), special_tokens_map=specials, added_tokens_decoder={}, **specials)
    )


def render(name, *messages, **options):
    """By transformers, and not by the renderer that the reader learns from."""
    from transformers.utils.chat_template_utils import render_jinja_template

    options |= {"bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([[QUESTION, *messages]], TOOLS, chat_template=template(name), **options)[0][0]


def written(name, content="", calls=(), reasoning=None):
    """An answer as a model would write it, and its prompt."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        spell = json.dumps if name.startswith("deepseekv3") else dict
        functions = [{"name": call.name, "arguments": spell(call.arguments)} for call in calls]
        message["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": each} for each in functions]
    served, whole = (
        text.partition(QUESTION["content"])[2]
        for text in (render(name, add_generation_prompt=True), render(name, message))
    )
    while not whole.startswith(served):  # The prompt may hold an empty or open block of reasoning.
        served = served[: served.rfind("<")]
    text = whole.removeprefix(served).rstrip()
    return text.removesuffix(next((stop for stop in STOPS if text.endswith(stop)), "")), served


def read_back(name, **parts):
    return reader(name).read(*written(name, **parts))


# A text that reads as another value, or has white space at its edges, is the same to a template that quotes none.
TEXTS = st.text("ab é日\n\"'\\{}[],:=()<>/", max_size=12).map(lambda text: f"x{text}x")
KEYS = st.sampled_from(["name", "arguments", "city", "max_count", "a1"])
SCALARS = TEXTS | st.integers(-1000, 10**20) | st.booleans() | st.sampled_from([2.5, -0.125])
VALUES = SCALARS | st.lists(SCALARS | st.none(), max_size=2) | st.dictionaries(KEYS, SCALARS | st.none(), max_size=2)
CALLS = st.builds(Call, st.sampled_from(["f", "get_weather", "math.gcd"]), st.dictionaries(KEYS, VALUES, max_size=3))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(calls=st.lists(CALLS, min_size=1, max_size=3))
def test_calls_are_read_back_as_they_were_rendered(name, calls):
    calls = calls[:1] if name in ("llama3_1", "gptoss") else calls
    answer = read_back(name, calls=calls)
    assert json.dumps(answer.calls, sort_keys=True) == json.dumps(calls, sort_keys=True)
    assert (answer.content, answer.reasoning) == ("", "")


@pytest.mark.parametrize("name", [*FAMILIES, "smollm2", "gemma3", "cohere2", "phi4", "laguna"])
@pytest.mark.parametrize("content", ['{"name": "Ada", "age": 36}', "Use <b>f(x=1)</b> or [NOTE] <think>.\n\nDone."])
def test_text_is_read_back_whole_and_as_no_call(name, content):
    answer = read_back(name, content=content)
    assert (answer.content, answer.reasoning, answer.calls) == (content, "", ())


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_6", "gptoss", "deepseekv4_1_flash", "gemma4_v10", "glm4moe", "glm5", "inkling", "muse_spark"],
)
def test_reasoning_is_kept_apart_from_text_and_calls(name):
    thought, calls = 'Is it 7? Or <tool_call>{"name": "g"}', (Call("f", {"a": 1}),)
    assert reader(name).has_reasoning
    answer = read_back(name, content="It is 8.", reasoning=thought)
    assert (answer.reasoning, answer.content, answer.calls) == (thought, "It is 8.", ())
    answer = read_back(name, calls=calls, reasoning=thought)
    assert (answer.reasoning, answer.content, answer.calls) == (thought, "", calls)

    text, prompt = written(name, content="It is 8.", reasoning=thought)
    cut_off = reader(name).read(text[: text.index("?")], prompt, stopped=False)
    assert (cut_off.reasoning, cut_off.content, cut_off.stopped) == ("Is it 7", "", False)


@pytest.mark.parametrize("name", ["qwen2_5", "mistral_large_4", "gemma4", "glm5", "lfm2_2_5_vl_v2", "inkling"])
def test_text_beside_a_call_is_kept(name):
    answer = read_back(name, content="Let me look.", calls=[Call("f", {"a": "b"})])
    assert (answer.content, answer.calls) == ("Let me look.", (Call("f", {"a": "b"}),))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_breaks_off_is_still_a_call_and_not_the_right_one(name):
    calls = (Call("f", {"city": "Oslo"}), Call("f", {"city": "Paris"}))[name in ("llama3_1", "gptoss") :]
    text, prompt = written(name, calls=calls)
    found = reader(name).read(text[: text.index("Paris") + 3], prompt).calls
    assert isinstance(found[-1].arguments, str)


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "f", "arguments": {"a": 1}}}',
        '{"name": "f", "arguments": {"a": 1,}}',
        '{"name": "f", "a": 1}',
        '{"name": 3, "arguments": {}}',
        "f(a=1)",
        "",
        '{"a":' * 100_000,
    ],
    ids=lambda call: call[:40],
)
def test_a_malformed_call_has_its_text_for_arguments(call):
    found = reader("qwen3").read(f"<tool_call>\n{call}\n</tool_call>", "").calls
    assert isinstance(found[-1].arguments, str)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}',
        ),
        ("qwen3", '<tool_call>{"arguments":"{\\"a\\": 1}","name":"f"}</tool_call>'),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"),
        ("smollm2", '<think>\nHm.\n</think>\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'),
        ("olmo3_think", "<think>Hm.</think><function_calls>f(a=1)</function_calls>"),
        ("gemma4", "<|channel>thought\nHm.<channel|><|tool_call>call:f{ a: 1}<tool_call|><|tool_response>"),
    ],
)
def test_a_call_is_read_where_a_model_spells_it_otherwise_than_its_template(name, text):
    answer = reader(name).read(text, "")
    assert (answer.content, answer.calls) == ("", (Call("f", {"a": 1}),))


@given(name=st.sampled_from(FAMILIES), data=st.data())
def test_any_shuffle_of_a_calls_pieces_is_read_and_scored_without_an_error(name, data):
    text, prompt = written(name, calls=[Call("f", {"a": "b", "c": [-1.5, {"d": None}]})])
    pieces = [*re.findall(r"<[^<>]*>|\w+|.", text), "\0", "\ud800", "\\boxed{", "1e999", "1/0", "```"]
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(text))] * 2)))
    spoiled = text[:start] + "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=6))) + text[end:]
    answer = reader(name).read(spoiled, prompt)
    for metric in choose_metrics([answer], BUILT_IN):
        metric.tally(Case(answer, answer, {}))


def test_reasoning_that_the_prompt_opened_ends_at_its_closing_tag():
    read, prompt = reader("deepseek_r1_distill").read, "<｜Assistant｜><think>\n"
    assert read("It is 7.\n</think>\n\nIt is 8.", prompt).content == "It is 8."
    assert read("It is 7.", prompt, stopped=False).content == ""
    assert read("It is 8.", prompt).content == "It is 8."


@pytest.mark.parametrize("name", ["chatml", "alpaca", "llama2", "plain"])
def test_a_datasets_tokenizer_with_a_built_in_template_reads_its_own_references(build, name):
    built = build(chats(2), tokenizer=str(BYTES), template=name)
    own = AnswerReader(built.tokenizer)
    assert not own.has_reasoning
    assert own.read(" <think>7?</think> It is <b>8</b>\n", built.texts[0]).content == "It is <b>8</b>"


@pytest.mark.parametrize("chat_template", [None, "{{ raise_exception('No chats.') }}"])
def test_a_tokenizer_with_no_usable_template_gives_the_text_as_it_is(chat_template):
    specials = {"special_tokens_map": {}, "bos_token": None, "eos_token": "</s>", "added_tokens_decoder": {}}
    assert AnswerReader(SimpleNamespace(chat_template=chat_template, **specials)).read("Yes.", "").content == "Yes."
