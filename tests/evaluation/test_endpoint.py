"""`Endpoint`, against mocks on 127.0.0.1."""

import json
import socket
import threading

import httpx
import pytest

from sft_core import SftError, progress
from sft_core.evaluation.answers import Call
from sft_core.evaluation.questions import Question
from sft_core.evaluation.serving import connection
from sft_core.evaluation.serving.endpoint import Endpoint
from tests.evaluation.mock_servers import MockServer, Vllm, error
from tests.evaluation.small_chats import questions_in, small_tokenizer
from tests.stages.encode.templates.audit_chats import TOOLS, ask, exchange, think
from tests.support import chat, messages_of

KEY, CHAT = "dummy-key-for-the-mock", "/v1/chat/completions"


@pytest.fixture(autouse=True)
def _no_keys_and_no_pauses(monkeypatch):
    for name in ("SFT_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(connection, "RETRY_SECONDS", (0, 0))


@pytest.fixture(scope="module")
def built(build, tmp_path_factory):
    calling = {"messages": [ask(1), exchange(1, **think(1))[0]], "tools": TOOLS}
    records = [chat("One?", "First."), chat("Two?", "Second."), calling]
    return build(records, small_tokenizer("qwen3", tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def answers(built):
    def run(server, places=(0,), room=50, concurrency=2, address=lambda url: url, **options):
        questions = [questions_in(built)[place] if isinstance(place, int) else place for place in places]
        server.tokenizer = built.tokenizer
        with server.running() as url:
            endpoint = Endpoint(address(url), **options)
            return endpoint.answer(questions, [room] * len(questions), built.tokenizer, concurrency)

    return run


def test_answers_keep_their_order_when_they_come_in_another(answers):
    second_is_done, events = threading.Event(), []

    def answer(body):
        question = body["messages"][-1]["content"]
        assert question == "Two?" or second_is_done.wait(60)
        return f"To {question}"

    with progress.listening(lambda event: (events.append(event), second_is_done.set())):
        found = answers(MockServer(answer=answer), [0, 1])
    assert [(each.text, each.stopped) for each in found] == [("To One?", True), ("To Two?", True)]
    assert events == [progress.Event("generate", 1)] * 2


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_what_a_server_parsed_is_written_as_the_model_wrote_it(answers, built, field):
    call = {"id": "x", "type": "function", "function": {"name": "tide_table", "arguments": '{"place":"Arg1x"}'}}
    server = MockServer(answer={"content": None, field: "Think1x.\n", "tool_calls": [call]})
    (answer,) = answers(server, [2])
    assert (answer.content, answer.reasoning) == ("", "Think1x.")
    assert answer.calls == (Call("tide_table", {"place": "Arg1x"}),)
    assert answer.text == built.tokenizer.decode(questions_in(built)[2].answer[:-1])
    assert server.bodies(CHAT)[0]["tools"] == TOOLS


def test_what_a_server_did_not_parse_is_read_here(answers):
    text = '<think>Hm.</think><tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    (answer,) = answers(MockServer(answer=text), [2], room=200)
    assert (answer.text, answer.reasoning, answer.calls) == (text, "Hm.", (Call("f", {}),))


def test_arguments_that_are_not_json_stay_text(answers):
    message = {"content": "", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]}
    assert answers(MockServer(answer=message), [2])[0].calls == (Call("f", '{"a": '),)


def test_an_answer_that_reaches_its_limit_has_not_stopped(answers):
    assert not answers(MockServer(answer="la " * 50), room=5)[0].stopped


def test_an_answer_that_llama_cpp_cannot_parse_spoils_no_other(answers):
    def intercept(path, body):
        return "One?" in json.dumps(body) and error(500, "Failed to parse input at pos 22: \ufffd")

    with messages_of() as said:
        found = answers(MockServer(intercept=intercept), [0, 1])
    assert [(each.content, each.stopped) for each in found] == [("", False), ("Fine.", True)]
    assert "could not parse 1 of" in said[0]


def test_a_prompt_with_no_chat_is_sent_as_ids_and_that_is_said(answers):
    server = MockServer()
    with messages_of() as said:
        assert answers(server, [Question([70, 71, 72], [73], {})])[0].text == "Fine."
    assert server.bodies("/v1/completions")[0]["prompt"] == [70, 71, 72]
    assert "1 prompt(s)" in said[0]


def test_no_default_of_the_server_bends_the_greedy_choice(answers):
    answers(server := MockServer())
    neutral = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0, "repeat_penalty": 1}
    assert server.bodies(CHAT)[0].items() >= (neutral | {"repetition_penalty": 1, "max_tokens": 50}).items()


def test_a_server_that_refuses_unknown_fields_gets_them_only_once(answers):
    server = MockServer(intercept=lambda path, body: "top_k" in (body or {}) and error(400, "Unknown parameter"))
    assert len(answers(server, [0, 1], concurrency=1)) == 2
    assert ["top_k" in body for body in server.bodies(CHAT)] == [True, False, False]


def test_the_room_for_an_answer_ends_with_the_context_of_vllm(answers, built):
    server = Vllm(models=[{"id": "tuned", "max_model_len": len(questions_in(built)[0].prompt) + 2}])
    assert not answers(server)[0].stopped


@pytest.mark.parametrize("ending", ["", "/", "/v1/"])
def test_the_address_may_lack_v1_or_end_with_a_slash(answers, ending):
    assert answers(MockServer(), address=lambda url: url.removesuffix("/v1") + ending)[0].content == "Fine."


@pytest.mark.parametrize(
    ("models", "wanted", "sent"),
    [(["a"], None, "a"), (["a", "b"], "b", "b"), ([], None, None), (None, None, None), (None, "c", "c")],
)
def test_the_model_is_the_only_one_listed_or_the_one_named(answers, models, wanted, sent):
    server = MockServer(models=models and [{"id": name} for name in models])
    answers(server, served_model=wanted)
    assert server.bodies(CHAT)[0].get("model") == sent


@pytest.mark.parametrize("wanted", [None, "c"])
def test_no_model_is_guessed_among_several(answers, wanted):
    with pytest.raises(SftError, match="--served-model to one of: a, b"):
        answers(MockServer(models=[{"id": "a"}, {"id": "b"}]), served_model=wanted)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again(answers, status):
    refusals = [error(status, "Loading model")] * 2
    assert answers(MockServer(intercept=lambda *_: refusals and refusals.pop()))[0].content == "Fine."


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(401, f"Incorrect key: {KEY}"), r"401: Incorrect key: \*\*\*. Check the key in SFT_API_KEY"),
        (error(400, "request (5001 tokens) exceeds the available context size (4096 tokens)"), "--ctx-size"),
        (error(503, "Loading model"), "503: Loading model"),
        ((200, {}, f"<html>{KEY}</html>"), "is not JSON"),
        ((200, {}, '{"choices": []}'), "lacks the usual fields"),
        ((500, {}, ""), "500: Internal Server Error"),
    ],
)
def test_an_error_says_what_to_do_and_never_shows_the_key(answers, monkeypatch, reply, message):
    monkeypatch.setenv("SFT_API_KEY", KEY)
    with pytest.raises(SftError, match=message) as raised:
        answers(MockServer(intercept=lambda *_: reply))
    assert KEY not in str(raised.value)


def test_a_port_that_refuses_is_said_at_once():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(SftError, match=r"Cannot connect to http://127\.0\.0\.1"):
            _ = Endpoint(f"http://127.0.0.1:{reserved.getsockname()[1]}").name


def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT", httpx.Timeout(0.05, connect=60))
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SftError, match="gave no answer"):
        _ = Endpoint(f"http://127.0.0.1:{silent.getsockname()[1]}").name


def test_no_redirect_is_followed_and_no_proxy_is_used(answers, monkeypatch):
    other = MockServer()
    with other.running() as elsewhere:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
            monkeypatch.setenv(name, elsewhere.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert answers(MockServer())
        with pytest.raises(SftError, match="no redirect is followed"):
            answers(MockServer(intercept=lambda *_: (307, {"Location": f"{elsewhere}/models"}, "")))
    assert other.requests == []


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({"SFT_API_KEY": f"{KEY}\n"}, f"Bearer {KEY}"),
        ({"OPENAI_API_KEY": KEY}, None),
        ({"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "{other}"}, None),
        ({"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "{url}"}, f"Bearer {KEY}"),
    ],
)
def test_a_key_goes_only_where_it_was_meant_to(monkeypatch, variables, sent):
    server = MockServer()
    with server.running() as url:
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(url=url, other=url.replace("http:", "https:")))
        assert Endpoint(url).name == "tuned"
    assert server.requests[0][1].get("Authorization") == sent


@pytest.mark.parametrize(
    "url",
    ["http://me:{key}@127.0.0.1/v1", "http://127.0.0.1/v1?key={key}", "me:{key}", "127.0.0.1:8080", "", "http://"],
)
def test_an_address_with_credentials_or_without_a_host_is_refused(url):
    with pytest.raises(SftError, match="endpoint") as raised:
        Endpoint(url.format(key=KEY))
    assert KEY not in str(raised.value)


def test_a_key_that_cannot_be_sent_is_not_shown(monkeypatch):
    monkeypatch.setenv("SFT_API_KEY", f"{KEY}\nmore")
    with pytest.raises(SftError, match="SFT_API_KEY holds a character") as raised:
        Endpoint("http://127.0.0.1")
    assert KEY not in str(raised.value)
