"""Greedy answers equal those that transformers gives for each prompt alone."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import evaluate
from sft_core.evaluation import decoding
from sft_core.evaluation.decoding import GenerationRequest
from tests.support import BYTES, chat, messages_of, write_jsonl
from tests.train.families import FAMILIES, load_as_saved, save_family

STOPS = set(range(0, 257, 12))


def alone(model, prompt, room, stops):
    ids = list(prompt)
    while len(ids) < len(prompt) + room and not (len(ids) > len(prompt) and ids[-1] in stops):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@functools.cache
def made(name):
    torch.manual_seed(0)
    return FAMILIES[name]().double().eval().requires_grad_(False)


_PROMPTS = st.lists(st.sampled_from([5, 6, 7]), min_size=1, max_size=12)  # So that many begin alike.


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@settings(max_examples=15)
@given(st.lists(st.builds(GenerationRequest, _PROMPTS, st.integers(1, 9)), min_size=1, max_size=7), st.integers(1, 4))
def test_any_prompts_in_any_number_of_slots_get_the_answers_of_each_alone(name, requests, slots):
    model = made(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_PROMPT_TOKENS", 5)
        found = sorted(decoding.decode(model, requests, STOPS, slots))
    assert found == [(number, alone(model, *request[:2], STOPS)) for number, request in enumerate(requests)]


def test_no_token_is_computed_for_padding_an_ended_answer_or_a_shared_start():
    model, counts = made("llama"), []
    requests = [GenerationRequest([*range(20, 60), last, last], room) for last, room in ((5, 9), (6, 2), (7, 4))]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel())):
        list(decoding.decode(model, requests, (), 3))
    assert sum(counts) == 40 + 3 * 2 + (8 + 1 + 3)


@pytest.fixture(scope="module")
def questions(build, tmp_path_factory):
    records = [chat("Why" + " so" * n + "?", "Yes" + "." * n) for n in range(4)]
    path = write_jsonl(tmp_path_factory.mktemp("questions") / "why.jsonl", records)
    return build(tokenizer=BYTES, sources=[{"path": path, "split": "val"}], template="plain")


def assert_answers_as_alone(questions, folder, **options):
    model, tokenizer = load_as_saved(folder).requires_grad_(False), questions.tokenizer
    stops = {*questions.manifest.tokenizer.stop_ids, 3}
    found = evaluate(questions.url, folder, max_new_tokens=12, precision="fp32", **options).generations
    for row, generation in zip(questions.val, found, strict=True):
        ids = alone(model, row["input_ids"][: row["labels"].count(-100)], 12, stops)
        assert generation.stopped == (ids[-1] in stops)
        assert generation.generated == tokenizer.decode([token for token in ids if token not in stops]).strip()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_answers_as_it_does_alone_also_with_router_logits_on(name, questions, tmp_path, monkeypatch):
    calls, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *arguments: calls.append(name) or decode(*arguments))
    assert_answers_as_alone(questions, save_family(name, tmp_path), batch_size=3)
    has_plain_attention = name not in ("gemma2", "gpt_oss", "falcon_h1", "qwen3_5", "bamba")
    assert bool(calls) == has_plain_attention


def test_a_cache_that_gives_other_logits_is_not_used(questions, tmp_path, monkeypatch):
    attend = decoding.SlotCache.attend
    monkeypatch.setattr(decoding.SlotCache, "attend", lambda *arguments: attend(*arguments) * 1.1)
    with messages_of() as messages:
        assert_answers_as_alone(questions, save_family("llama", tmp_path))
    assert "Continuous batching is off: its logits differ by" in " ".join(messages)
