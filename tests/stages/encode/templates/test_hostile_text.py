"""Text on which a careless pattern or loop takes quadratic time. Each case would then run for many minutes."""

import pytest

from sft_core.data.records import Message
from sft_core.stages.encode.templates import checks
from sft_core.stages.encode.templates.forms import EscapedMessage, Form
from sft_core.stages.encode.templates.markup import holds_words, shared_end, shared_start
from sft_core.stages.encode.templates.written_tools import from_hermes
from sft_core.stages.encode.tokens.controls import Controls
from tests.stages.encode.templates.audit_chats import TOOLS

N = 200_000
TEXTS = {
    "open lists": "<tools>x" * N,
    "space in a list": "<tools>" + " " * N,
    "space in a call": "<tool_call>x" + " " * N + "x</tool_call>",
    "written breaks in a call": "<tool_call>x" + "\\n" * N + "x</tool_call>",
    "open calls": "<tool_call>" * N,
    "open results": " " * N + "<tool_response>" * N,
    "open thoughts": " " * N + "<think>" * N,
    "open tags": "<[" * N,
}


@pytest.mark.parametrize("name", TEXTS)
def test_markup_that_never_closes_stays_text(name):
    text = TEXTS[name]
    messages = [Message(role, text) for role in ("system", "assistant", "tool")]
    assert from_hermes(list(messages), TOOLS) == (messages, TOOLS)
    assert EscapedMessage.of(messages[1], Controls(())).text == text
    assert text.startswith(shared_start(text + "a", text + "b"))
    assert text.endswith(shared_end("a" + text, "b" + text))
    assert holds_words(text + "> a")


def test_many_words_that_a_template_wrote_in_ascii_are_found():
    assert checks.has_all_words("\\u00e9 " * N, ["é " * N])
    assert not checks.has_all_words("\\u00e9 " * N, ["é " * N + "è"])


def test_many_arguments_are_found_in_any_order():
    values = [f"v{number}\nw{number}" for number in range(N // 2)]
    written = " ".join(value.replace("\n", "\\n") for value in reversed(values))
    assert checks.has_all_words(written, values)
    assert not checks.has_all_words(written, [*values, "absent"])


def test_many_results_are_linked_to_their_calls():
    count = N // 4
    calls = [{"id": f"{number:09}", "function": {"name": "f", "arguments": {}}} for number in range(count)]
    results = [EscapedMessage("tool", "ok", other={"tool_call_id": call["id"]}) for call in calls[:0:-1]]
    chat = Form(linked=True).chat(
        [EscapedMessage("assistant", "", calls=calls), *results, EscapedMessage("tool", "with no id")]
    )
    assert [message["tool_call_id"] for message in chat[1:]] == [call["id"] for call in reversed(calls)]
