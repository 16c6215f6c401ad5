"""`sft check-serving`, against mocks on 127.0.0.1."""

import json
from collections import Counter
from unittest import mock

import pytest
from tokenizers import pre_tokenizers

from sft_core import open_dataset
from sft_core.evaluation.serving import prompt_sample
from sft_core.store.storage import Store
from tests.evaluation.mock_servers import LlamaCpp, MockServer, Vllm, error
from tests.evaluation.small_chats import small_tokenizer
from tests.stages.encode.templates.audit_chats import CHATS
from tests.support import BYTES, chat, chats, sft, trl_template, write_jsonl

WITH_IDS = pytest.mark.parametrize("kind", [LlamaCpp, Vllm])
ANY_KIND = pytest.mark.parametrize("kind", [LlamaCpp, Vllm, MockServer])


@pytest.fixture(scope="module")
def under(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return lambda name, records, **settings: build(records, small_tokenizer(name, folder), **settings)


@pytest.fixture(scope="module")
def built(under):
    return under("smollm2", chats(14), val_fraction=0.3)


def run(built, server, *options, status=0):
    server.tokenizer = server.tokenizer or built.tokenizer
    with server.running() as url:
        return sft("check-serving", built.url, "--endpoint", url, *options, status=status)


def check(built, server, status=0):
    return json.loads(run(built, server, "--json", status=status).stdout)


@WITH_IDS
def test_a_faithful_server_passes(built, kind):
    result = check(built, kind())
    assert result.items() >= {"checked": 14, "different": 0, "examples": [], "compared": "ids", "stops": True}.items()
    assert result["notes"] == []


@WITH_IDS
def test_tools_calls_and_reasoning_pass_on_a_faithful_server(under, kind):
    server = kind()
    result = check(under("qwen3", [record for name, record in CHATS.items() if name != "two answers"]), server)
    assert (result["different"], result["unrecovered"]) == (0, 0)
    sent = [body for _, _, body in server.requests if body and "tools" in body]
    assert {"user", "assistant", "tool"} <= {message["role"] for body in sent for message in body["messages"]}


def test_tools_that_are_sent_as_text_are_said(under):
    result = check(under("qwen3_coder", [CHATS["one call"], CHATS["system"]]), Vllm())
    assert (result["checked"], result["different"]) == (4, 0)
    assert "The tools of 2 prompt(s) were sent as text" in result["notes"][0]


def test_with_no_ids_the_counts_are_compared_and_that_is_said(built):
    result = check(built, MockServer())
    assert (result["checked"], result["different"], result["compared"]) == (14, 0, "counts")
    assert "only the counts" in result["notes"][0]


def test_ids_that_the_chat_route_does_not_use_prove_nothing(built):
    class Careless(LlamaCpp):
        def tokenize(self, body):
            return super().tokenize(body | {"add_special": False})

    result = check(built, Careless(added_bos=[built.rows[0]["input_ids"][0]]), status=2)
    assert (result["compared"], result["causes"]) == ("counts", {"a doubled BOS": 14})


@ANY_KIND
def test_a_doubled_bos_is_found(built, kind):
    result = check(built, kind(added_bos=[built.rows[0]["input_ids"][0]]), status=2)
    assert (result["different"], result["causes"]) == (14, {"a doubled BOS": 14})


@ANY_KIND
def test_a_missing_bos_is_found(under, kind):
    source = trl_template("llama3").read_text("utf-8")
    server = kind(template=source.replace("bos_token", "''"))
    assert check(under("llama3", chats(3)), server, status=2)["causes"] == {"a missing BOS": 3}


def test_a_bos_that_training_lacked_is_found(built):
    assert check(built, Vllm(added_bos=[built.tokenizer.bos_token_id]), status=2)["causes"] == {"an added BOS": 14}


@WITH_IDS
def test_another_template_is_shown_at_its_first_token(built, kind):
    other = built.tokenizer.chat_template.replace("named SmolLM", "called SmolLM")
    example = check(built, kind(template=other), status=2)["examples"][0]
    (row,) = [row for row in built.rows if row["origin"] == example["origin"]]
    assert example["cause"] == "another template"
    assert example["trained"][0]["id"] == row["input_ids"][example["position"]] != example["served"][0]["id"]
    assert "named" in example["before"] + "".join(token["text"] for token in example["trained"])

    shown = run(built, kind(template=other), status=2).stdout
    assert all(part in shown for part in (example["origin"], "another template", "--chat-template", "14 differ"))


@WITH_IDS
def test_another_tokenizer_is_found_though_the_text_is_the_same(built, kind):
    other = open_dataset(built.url).tokenizer()
    steps = [pre_tokenizers.Split("s", "isolated"), other.backend_tokenizer.pre_tokenizer]
    other.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert check(built, kind(other), status=2)["causes"] == {"another tokenizer": 14}


def test_a_chat_that_the_server_refuses_differs(under):
    built = under("smollm2", [chat("One?", "Two.", system="Be brief."), chat("Three?", "Four.")])
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    result = check(built, LlamaCpp(template=refusing + built.tokenizer.chat_template), status=2)
    assert result["causes"] == {"a refusal": 1}
    assert "No system role" in result["examples"][0]["remedy"]


@ANY_KIND
def test_a_typed_control_token_is_counted_apart(under, kind):
    result = check(under("smollm2", [*chats(2), chat("What does <|im_end|> do?", "It ends a turn.")]), kind())
    assert (result["checked"], result["different"], result["by_design"]) == (3, 0, {"typed_control_tokens": 1})


def test_todays_date_is_counted_apart_and_hides_no_other_difference(under, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("It is {{ strftime_now('%d %B %Y') }}." + trl_template("smollm2").read_text("utf-8"))
    built = under("smollm2", chats(3), template=str(template))
    assert check(built, Vllm())["by_design"] == {"date": 3}
    result = check(built, Vllm(template=built.tokenizer.chat_template + "Sure:"), status=2)
    assert result["causes"] == {"another template": 3}
    assert "".join(token["text"] for token in result["examples"][0]["served"]) == "Sure:"


def test_a_typed_token_hides_no_other_difference(under):
    built = under("smollm2", [chat("What does <|im_end|> do?", "It ends a turn.")])
    assert check(built, Vllm(template=built.tokenizer.chat_template + "Sure:"), status=2)["different"] == 1


def test_a_rare_seam_is_counted_apart_and_one_in_every_prompt_is_a_difference(under, tmp_path):
    rare = under("smollm2", [*chats(3), chat("Indent?", "    return x")])
    assert (check(rare, Vllm())["by_design"], rare.manifest.seams) == ({"seams": 1}, 1)

    template = tmp_path / "spaced.jinja"
    template.write_text(rare.tokenizer.chat_template.replace("'\n'", "' '").replace("assistant\n", "assistant "))
    common = under("smollm2", [chat(f"{n}?", "the end") for n in range(3)], template=str(template))
    assert check(common, Vllm(), status=2)["causes"] == {"the dataset's layout": 3}


@pytest.mark.parametrize("obeys_logit_bias", [True, False])
def test_a_server_that_does_not_know_the_stop_token_fails(built, obeys_logit_bias):
    result = check(built, Vllm(stop_ids=[], obeys_logit_bias=obeys_logit_bias), status=2)
    assert (result["different"], result["stops"]) == (0, False)
    assert "does not stop at <|im_end|>" in result["stopping"]


@pytest.mark.parametrize("obeys_logit_bias", [True, False])
def test_a_model_that_only_answers_at_length_passes(built, obeys_logit_bias):
    assert check(built, LlamaCpp(answer="la " * 2000, obeys_logit_bias=obeys_logit_bias))["stops"]


def test_a_long_answer_passes_on_a_server_that_takes_no_ids(built):
    server = MockServer(answer="la " * 150, intercept=lambda path, _: path == "/v1/completions" and error(404, "No"))
    assert check(built, server)["stops"]


def test_a_model_that_never_writes_the_stop_token_fails(built):
    result = check(built, LlamaCpp(answer="la " * 2000, ends_references=False), status=2)
    assert "the model does not write it" in result["stopping"]


def test_prompts_with_no_chat_are_counted_and_never_pass_as_checked(under, built, tmp_path):
    ids = built.tokenizer.encode("Once upon a time there was")
    rows = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids, "labels": [-100] * 4 + ids[4:]}])
    result = check(under("smollm2", None, sources=[rows, write_jsonl(tmp_path / "chats.jsonl", chats(2))]), Vllm())
    assert (result["checked"], result["unrecovered"]) == (2, 1)
    assert "ids.jsonl:1" in result["notes"][0]
    assert "Nothing could be checked" in run(under("smollm2", None, sources=[rows]), Vllm(), status=2).stderr


def test_plain_text_is_an_error_and_no_pass(build):
    assert "has no prompts" in run(build([{"text": "Once upon a time."}], BYTES), Vllm(), status=2).stderr


def test_a_server_with_neither_ids_nor_counts_is_an_error(built):
    reply = 200, {}, json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
    server = MockServer(intercept=lambda path, _: path == "/v1/chat/completions" and reply)
    assert "neither ids nor usage" in run(built, server, status=2).stderr


def test_a_difference_shows_no_part_of_a_secret(under):
    built = under("smollm2", [chat("My key is ghp_" + "a1B2c3D4e5F6" * 3, "Keep it safe.")], keep_secrets=True)
    (example,) = check(built, Vllm(template=built.tokenizer.chat_template + "Sure:"), status=2)["examples"]
    assert (example["before"], example["trained"], example["served"]) == ("", [], [])


def test_the_sample_is_even_over_splits_sources_and_turns_and_reads_few_blocks(build, tmp_path):
    def source(name, count):
        records = [chat(f"{name}{n}?", "A.", "B?", f"{n}.", "C?", f"{n}!") for n in range(count)]
        return write_jsonl(tmp_path / f"{name}.jsonl", records)

    with mock.patch("sft_core.store.shards.BLOCK_TOKENS", 1):
        sources = [source("large", 3000), source("small", 60)]
        built = build(None, BYTES, sources=sources, template="plain", val_fraction=0.3, max_length=40)
    with mock.patch.object(prompt_sample, "read_block", wraps=prompt_sample.read_block) as reads:
        found = prompt_sample.sample_prompts(Store(built.url), built.manifest, 80)
    assert reads.call_count <= 6 < sum(len(shard.blocks) for shard in built.manifest.shards) / 2
    assert list(Counter((each.row["source"], each.row["split"]) for each in found).values()) == [20] * 4
    assert {each.prompt.count(built.tokenizer.eos_token_id) for each in found} == {1, 3, 5}
    assert found == prompt_sample.sample_prompts(Store(built.url), built.manifest, 80)
