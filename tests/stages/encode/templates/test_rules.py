"""Ways in which a template can break the three rules, each in a small template of its own."""

import json
import re

import pytest
from tokenizers import AddedToken

from tests.stages.encode.templates.audit import tokenizer_for
from tests.stages.encode.templates.audit_chats import CHATS, TOOLS, ask, exchange, say, system, think
from tests.support import chat, sft, tokenizer_path, trl_template

PROMPT = "{{ '<|bot|>' if add_generation_prompt }}"


def turns(answer="{{ m.content }}<|end|>", after=PROMPT, before=""):
    loop = "{% for m in messages %}{% if m.role == 'assistant' %}<|bot|>ANSWER{% else %}<|user|>{{ m.content }}<|end|>"
    return before + loop.replace("ANSWER", answer) + "{% endif %}{% endfor %}" + after


def calling(each, end="<|end|>"):
    calls = "{% for c in m.tool_calls or [] %}" + each + "{% endfor %}"
    return turns("{{ m.content }}" + calls + "{% if m.tool_calls %}" + end + "{% else %}<|end|>{% endif %}")


@pytest.fixture
def under(build, tmp_path):
    def run(source, *records, eos=None, stops=None, added=(), **settings):
        tokenizer, folder = tokenizer_for(source), tmp_path / str(len(list(tmp_path.iterdir())))
        tokenizer.eos_token = eos or tokenizer.eos_token
        tokenizer.add_tokens(list(added), special_tokens=True)
        tokenizer.save_pretrained(folder)
        if stops is not None:
            ids = tokenizer.convert_tokens_to_ids(stops)
            (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
        return build(list(records), folder, **settings)

    return run


def test_a_second_call_that_vanishes_is_rejected_even_if_it_equals_the_first(under):
    twice = exchange(1)[0]
    twice["tool_calls"] *= 2
    records = CHATS["two calls to one function"], {"messages": [ask(1), twice]}, CHATS["one call"]
    built = under(trl_template("gptoss").read_text(), *records)
    assert built.losses == [(1, "unsupported_tool_calls"), (2, "unsupported_tool_calls")]


def test_definitions_that_vanish_are_listed_though_the_call_names_the_tool(under):
    record = {"messages": CHATS["one call"]["messages"], "tools": TOOLS[:1]}
    assert under(trl_template("deepseekv3").read_text(), record).losses == [(1, "tools_dropped")]


def test_a_template_that_always_opens_the_next_turn_stops_at_the_end_of_this_one(under):
    source = turns("<|say|>{{ m.content }}<|said|><|end|>", after="<|turn|><|bot|>").replace("%}<|", "%}<|turn|><|", 2)
    for eos in ("<|end|>", None):
        assert under(source, chat("a", "b"), eos=eos).trained == [["<|say|>b<|said|><|end|>"]]


@pytest.mark.parametrize(
    ("stops", "stop", "warning"),
    [
        (["<eos>"], "<eos>", "EOS is added"),
        (["<eos>", "<|user|>"], "<|user|>", None),
        (None, "<|user|>", "generation_config"),
    ],
)
def test_the_generation_config_says_whether_the_next_marker_is_a_stop(under, stops, stop, warning):
    built = under(turns().replace("<|end|>", ""), chat("a", "b"), stops=stops)
    assert built.trained == [[f"b{stop}"]]
    assert [warning in text for text in built.summary.warnings] == ([True] if warning else [])


def test_a_stop_that_the_model_does_not_know_yet_gets_a_warning(under):
    assert "any other trainer must" in under(turns(), chat("a", "b"), stops=["<eos>"]).summary.warnings[0]


def test_no_header_is_trained_where_the_template_prompts_only_after_a_user(under):
    source = turns(after="{{ '<|bot|>' if add_generation_prompt and messages[-1].role == 'user' }}")
    assert under(source, CHATS["two answers"]).trained == [["Say1x.<|end|>", "Say2x.<|end|>"]]


@pytest.mark.parametrize("header", ["<|{{ role }}|>", "<|turn|>{{ role }}:\n"])
@pytest.mark.parametrize(
    "closing",
    [
        "{{ '<|end|>\n' if not loop.last or add_generation_prompt }}",
        "{{ '<|end|>' if not loop.last }}",
        "{{ '<|end|>\n--- next ---\n' if not loop.last or m.role == 'user' }}",
    ],
)
def test_no_header_is_trained_where_a_turn_is_closed_only_when_another_follows(under, header, closing):
    loop = "{% for m in messages %}{% set role = m.role %}" + header + "{{ m.content }}" + closing + "{% endfor %}"
    prompt = "{% if add_generation_prompt and messages[-1].role == 'user' %}{% set role = 'assistant' %}"
    record = {"messages": [ask(1), say(1), say(2), system(), say(3)]}
    built = under(loop + prompt + header + "{% endif %}", record, eos="<|end|>")
    assert [text for row in built.trained for text in row] == [f"Say{n}x.<|end|>" for n in (1, 2, 3)]


def test_a_header_that_strips_the_space_after_it_is_not_trained(under):
    built = under(turns(), chat("a", " hello"), added=[AddedToken("<|bot|>", rstrip=True, special=True)])
    assert built.trained == [["hello<|end|>"]]


CALL = "{{ c.function.name }} {{ c.function.arguments | tojson }}"
CALLED = [ask(1), *exchange(1), say(1)]


def test_a_target_ends_at_its_first_stop(under):
    built = under(calling(CALL, end="<|end|>waiting<|result|>"), CHATS["a call at the end"])
    assert built.trained == [['tide_table {"place": "Arg1x"}<|end|>']]


FOOTERS = {
    "a system message": "<|turn|><|system|>Now act, or answer.<|end|>",
    "an open message": "<|turn|><|system|>Now act, or answer.",
    "bare text": "Now act, or answer.",
    "only beside tools": "{% if tools %}<|turn|><|system|>Now call {{ tools[0].function.name }}.<|end|>{% endif %}",
    "the question again": "<|turn|><|system|>Now see to {{ messages[0].content }}<|end|>",
    "a count": "<|turn|><|system|>{{ messages | length }} turns by now.<|end|>",
    "never when served": "{{ '<|turn|><|system|>Now it is over.<|end|>' if not add_generation_prompt }}",
}


def with_footer(footer, after_call=""):
    source = calling(CALL, end=after_call).replace(PROMPT, footer + PROMPT)
    return "{{ tools | tojson if tools }}" + re.sub(r"<\|(bot|user)", r"<|turn|>\g<0>", source)


@pytest.mark.parametrize("after_call", ["", "<|end|>"])
@pytest.mark.parametrize("footer", FOOTERS)
def test_a_row_ends_at_its_last_stop_and_no_footer_is_trained(under, footer, after_call):
    source, record = with_footer(FOOTERS[footer], after_call), {"messages": CALLED, "tools": TOOLS}
    built = under(source, record, eos="<|end|>")
    targets = [text for row in built.trained for text in row]
    assert (targets, built.losses) == (['tide_table {"place": "Arg1x"}<|end|>', "Say1x.<|end|>"], [])
    assert all(row["labels"][-1] == built.tokenizer.eos_token_id for row in built.rows)
    served = built.tokenizer.apply_chat_template(CALLED[:-1], TOOLS, add_generation_prompt=True, tokenize=False)
    assert built.texts[-1] == served + targets[-1]


@pytest.mark.parametrize("name", ["a call at the end", "tools that are not called", "plain"])
def test_a_footer_does_not_count_towards_the_limit(under, name):
    source = with_footer(FOOTERS["a system message"])
    (row,) = under(source, CHATS[name], eos="<|end|>").rows
    length = max(index for index, label in enumerate(row["labels"], 1) if label >= 0)
    assert under(source, CHATS[name], eos="<|end|>", max_length=length).rows[0]["input_ids"] == row["input_ids"]


def test_only_white_space_may_follow_the_last_stop(under):
    assert under(turns("{{ m.content }}<|end|>{{ '\n' }}"), chat("a", "b")).texts[0].endswith("b<|end|>\n")
    assert under(trl_template("phi3").read_text(), chat("a", "b")).texts[0].endswith("b<|end|>")


def test_calls_that_the_template_writes_as_a_turn_each_are_all_trained(under):
    built = under(calling("{{ '<|bot|>' if not loop.first }}" + CALL + "<|end|>", end=""), CHATS["parallel calls"])
    assert [text.split()[0] for text in built.trained[0]] == ["tide_table", "wind_speed", "Say1x.<|end|>"]


def test_arguments_that_are_printed_as_they_come_are_json(under):
    built = under(calling(CALL.replace(" | tojson", "")), CHATS["a call at the end"])
    assert built.trained == [['tide_table {"place": "Arg1x"}<|end|>']]


def test_calls_get_ids_where_the_template_insists_on_its_own(under):
    source = calling("{{ raise_exception('no') if (c.id or '') | length != 9 }}" + CALL)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    assert under(source, {"messages": [ask(1), call]}).trained == [["f {}<|end|>"]]


def test_an_argument_that_the_template_drops_is_never_lost_silently(under):
    source = calling(
        "{{ c.function.name }}{% for v in c.function.arguments.values() if v is string %}{{ v }}{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"days": [17]}}}]}
    assert under(source, {"messages": [ask(1), call]}, chat("a", "b")).losses == [(1, "unsupported_tool_calls")]


def test_a_dropped_result_is_noticed_though_another_has_the_same_text(under):
    source = calling(CALL).replace(
        "in messages", "in messages if m.role != 'tool' or m.name == 'zq_tool' or m is sameas messages[2]"
    )
    messages = [m | {"content": "ok"} if m["role"] == "tool" else m for m in CHATS["parallel calls"]["messages"]]
    assert under(source, {"messages": messages}, chat("a", "b")).losses == [(1, "text_dropped")]


def test_system_text_that_goes_into_the_last_user_turn_opens_each_row(under):
    source = turns().replace("in messages", "in messages if m.role != 'system'")
    source = source.replace(
        "<|user|>", "<|user|>{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    )
    built = under(source, chat("a", "b", "c", "d", system="S"))
    assert built.texts == [
        "<|user|>Sa<|end|><|bot|>b<|end|>",
        "<|user|>a<|end|><|bot|>b<|end|><|user|>Sc<|end|><|bot|>d<|end|>",
    ]
    assert built.trained == [["b<|end|>"], ["d<|end|>"]]


def test_a_default_system_text_that_only_serving_adds_opens_the_row(under):
    built = under(turns(before="{{ 'Be kind.' if add_generation_prompt }}"), chat("a", "b", "c", "d"))
    assert built.texts == ["Be kind.<|user|>a<|end|><|bot|>b<|end|><|user|>c<|end|><|bot|>d<|end|>"]


@pytest.mark.parametrize("answer", [say(1, **think(1)), CHATS["inline reasoning"]["messages"][1]])
def test_reasoning_is_dropped_and_listed_where_the_served_prompt_closes_it(build, answer):
    options = {"template": trl_template("qwen3"), "template_kwargs": {"enable_thinking": False}}
    built = build([{"messages": [ask(1), answer]}], **options)
    assert (built.trained, built.losses) == ([["Say1x.<|im_end|>"]], [(1, "reasoning_dropped")])
    assert "enable_thinking: true" in built.rejects[0]["detail"]


@pytest.mark.parametrize("block", ["<think></think>", "<think>\n\n</think>\n\n", "[THINK][/THINK]"])
@pytest.mark.parametrize("is_served", [False, True])
def test_reasoning_is_dropped_and_listed_where_the_template_always_writes_an_empty_block(under, block, is_served):
    source = turns(block + "{{ m.content }}<|end|>", PROMPT.replace("<|bot|>", "<|bot|>" + block * is_served))
    built = under(source, CHATS["reasoning"], CHATS["inline reasoning"], chat("a", "<think></think>b"))
    assert [text.partition("<|bot|>")[2] for text in built.texts] == [
        f"{block}{answer}<|end|>" for answer in ("Say1x.", "Say1x.", "b")
    ]
    assert built.losses == [(1, "reasoning_dropped"), (2, "reasoning_dropped")]


def test_earlier_reasoning_is_not_trained_after_an_empty_block_with_everything(under):
    record = {"messages": [ask(1), say(1, **think(1)), ask(2), say(2)]}
    built = under(turns("<think></think>{{ m.content }}<|end|>"), record, train_on="everything")
    assert ("Think1x" in built.texts[0], built.losses) == (False, [(1, "reasoning_dropped")])


def test_reasoning_follows_a_prompt_that_opens_the_think_block(build):
    records = [chat("a", "<think>Add.</think>4", "b", "<think>Twice.</think>8"), CHATS["reasoning"]]
    built = build(records, template=trl_template("olmo3_think"))
    assert built.losses == []
    assert [text.lstrip(">") for row in built.trained for text in row] == [
        "Add.</think>4<|im_end|>",
        "Twice.</think>8<|im_end|>",
        "\nThink1x.\n</think>\n\nSay1x.<|im_end|>",
    ]


def test_answers_that_do_not_begin_as_their_served_prompt_ends_get_a_warning(build):
    (warning,) = build([chat("a", "b")], template=trl_template("olmo3_think")).summary.warnings
    assert "ends a served prompt with '<think>'" in warning


def test_turns_share_a_row_wherever_each_is_served_from_a_prefix_of_it(build):
    built = build([CHATS["reasoning in some turns"]], template=trl_template("qwen3"))
    thoughts = [f"<think>\nThink{n}x.\n</think>\n\nSay{n}x.<|im_end|>" for n in (2, 3)]
    assert built.trained == [["Say1x.<|im_end|>", thoughts[0]], [thoughts[1]]]
    first, last = (row["length"] for row in built.rows)
    assert f"{first + last} tokens, where one row a chat would take {last}." in built.summary.warnings[0]


def test_check_template_shows_each_kind_of_chat_or_why_it_is_refused():
    options = "check-template", "--tokenizer", tokenizer_path("smol")
    found = json.loads(sft(*options, "--template", trl_template("qwen2_5"), "--json").stdout)
    assert list(found) == ["plain", "system", "reasoning", "one call", "parallel calls", "chained calls"]
    assert found["plain"] == {"trained": ["Pear.<|im_end|>", "Fig.<|im_end|>"], "losses": []}
    assert found["parallel calls"]["trained"][0].count("<tool_call>") == 2
    shown = sft(*options).stdout
    assert ("⟦Pear." in shown, shown.count("refused: unsupported_tool_calls")) == (True, 3)
    assert "dropped: reasoning_dropped" in shown
