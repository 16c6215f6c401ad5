"""Each fast path against the plain one."""

import datetime
import itertools
import re
import unicodedata
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.config.template import Specials
from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.stages.encode.encoder import Encoder, Limits
from sft_core.stages.encode.templates.jinja import JinjaSource
from sft_core.stages.encode.templates.jinja_layout import JinjaLayout, compile_templates
from sft_core.stages.encode.tokens import engine as engine_module
from sft_core.stages.encode.tokens.engine import Engine
from sft_core.stages.encode.tokens.pretrained import Pretrained
from sft_core.stages.encode.tokens.resolve import TokenizerRequest, resolve
from tests.stages.encode.templates.test_audit import ORIGINALS
from tests.support import read_jsonl, shared, tokenizer_path, trl_template

PAIRS = [("smol", "smollm2"), ("llama3", "llama3_1"), ("qwen", "qwen3"), ("sentencepiece", "mistral")]
TRICKY = [" ", "  ", "\n", "\r\n", "\x04", "▁", "e\u0301", "\u212b", "{0}", "Zq1Zq", "<|im_end|>", "<s>", "<|eot_id|>"]
TRICKY += ["<think>", "</think>", "<tool_response>", "</tool_response>", "/no_think", "👩‍🔬", "日本", "word"]
texts = st.lists(st.text(st.characters(codec="utf-8"), max_size=12) | st.sampled_from(TRICKY), max_size=6).map("".join)
conversations = st.lists(st.tuples(texts, texts.filter(str.strip)), min_size=1, max_size=3)


@cache
def encoders(tokenizer, source):
    resolved = resolve(TokenizerRequest(Pretrained(tokenizer_path(tokenizer)), source, {}, datetime.date(2024, 1, 1)))
    text, limits = resolved.files["tokenizer.json"].decode(), Limits(100_000, "split", "all-turns")
    return [Encoder(Engine(text, fast), resolved.chat_format, limits, fast) for fast in (True, False)]


def assert_paths_agree(tokenizer, source, chats):
    results = []
    for encoder in encoders(tokenizer, source):
        messages = [
            [m for q, a in pairs for m in (Message("user", q), Message("assistant", a, True))] for pairs in chats
        ]
        ledger = Ledger()
        rows = encoder([Record("chat", found) for found in messages], ledger).rows
        results.append((rows.tokens.tolist(), rows.offsets.tolist(), rows.seams.tolist(), ledger))
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize(("tokenizer", "template"), PAIRS)
@given(chats=st.lists(conversations, min_size=1, max_size=4))
def test_the_fast_path_equals_the_plain_one_on_any_unicode(tokenizer, template, chats):
    assert_paths_agree(tokenizer, trl_template(template).read_text(), chats)


@pytest.mark.slow
def test_filling_a_shape_equals_rendering_under_every_family():
    (encoder, _), ask = encoders("smol", trl_template("smollm2").read_text()), Message("user", "Which fruit?")
    messages = [
        Message("system", "Be plain."),
        ask,
        Message("assistant", "Fig.", True),
        ask,
        Message("assistant", "Pear.", True),
    ]
    for path in (path for path in ORIGINALS if not re.search(r"_v\d+$", path.stem)):
        source = JinjaSource(
            path.read_text("utf-8"), {"bos_token": "<s>", "eos_token": "<|im_end|>"}, datetime.date.min
        )
        compiled = compile_templates(
            {"default": source}, encoder.engine.added, Specials(None, "<|im_end|>", "", ()), None
        )
        fast, plain = (JinjaLayout(*compiled, encoder.engine, False, None, is_fast) for is_fast in (True, False))
        for chat in (messages[1:], messages) if plain._drafter.traits.system else (messages[1:],):
            fast_notes, plain_notes = {}, {}
            assert (fast.draft(chat, None, fast_notes), fast_notes) == (
                plain.draft(chat, None, plain_notes),
                plain_notes,
            )


@pytest.mark.slow
@pytest.mark.parametrize(("tokenizer", "template"), PAIRS)
def test_real_chats_take_the_fast_path_and_agree(tokenizer, template, monkeypatch):
    records = read_jsonl(shared("data/conversation_moss_en_zh.jsonl.gz"))[::12]
    source = trl_template(template).read_text()
    assert_paths_agree(tokenizer, source, [[(t["human"], t["assistant"]) for t in r["conversation"]] for r in records])
    fast = encoders(tokenizer, source)[0]
    monkeypatch.setattr(Engine, "_marked_by_offsets", None)
    fast.length([Message("user", "Warm"), Message("assistant", "up.", True)])
    monkeypatch.setattr("sft_core.stages.encode.templates.drafts.Drafter.draft", None)
    assert fast.length([Message("user", "Neither rendered"), Message("assistant", "nor offsets.", True)]) > 5


@pytest.mark.parametrize("tokenizer", ["llama3", "sentencepiece"])
def test_text_of_every_utf8_length_is_masked_without_offsets(tokenizer, monkeypatch):
    """A wrong width would cost only speed, since such a row falls back."""
    fast, plain = (encoder.engine for encoder in encoders(tokenizer, trl_template(dict(PAIRS)[tokenizer]).read_text()))
    codes = [*range(0x100), *range(0x100, 0xD800, 37), *range(0xE000, 0x110000, 4099)]
    drafts = [[f"a{letter}", f"{letter}b{letter}", f"{letter}c"] for letter in map(chr, codes)]
    drafts = [parts for parts in drafts if unicodedata.is_normalized("NFC", "".join(parts))]
    expected = plain.marked(drafts)
    monkeypatch.setattr(Engine, "_marked_by_offsets", None)
    found = fast.marked(drafts)
    assert (found.tokens.tolist(), found.seams.tolist()) == (expected.tokens.tolist(), expected.seams.tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression",
    [
        "m.content | tojson",
        "m.content ~ '!' * (m.content | length > 50)",
        "m.content ~ ('!' if 'magic' in m.content else '')",
        "m.content ~ ('!' if m.content == 'magic' else '')",
        "m.content ~ ('!' if m.content.startswith('<a>') and m.content.endswith('</a>') else '')",
        "m.content ~ ('!' if word in m.content else '')",
    ],
)
def test_a_template_that_looks_at_the_text_is_rendered(expression):
    source = "{% set word = 'hidden' %}{% for m in messages %}{{ " + expression + " }}{{ eos_token }}{% endfor %}"
    chats = [[(text, text)] for text in ("magic", "a magic b", "<a>x</a>", "x" * 60, "a hidden b", "plain")]
    assert_paths_agree("smol", source, chats)


@pytest.mark.slow
@pytest.mark.parametrize(("honest_calls", "records"), [(0, 1), (2, 1), (4, 40)])
def test_a_partition_is_encoded_again_when_fastokens_disagrees(build, monkeypatch, honest_calls, records):
    """It goes wrong on the probe (2 calls), on a batch of one text, or after batches that passed."""
    texts = [{"text": f"Some text, number {n}. " * (9 if records > 1 else 900)} for n in range(records)]
    expected, honest, calls = build(texts), engine_module._fast_ids, itertools.count()

    def wrong(*arguments):
        rows = honest(*arguments)
        return rows if next(calls) < honest_calls else type(rows)(rows.tokens + 1, rows.offsets, rows.seams)

    monkeypatch.setattr(engine_module, "_fast_ids", wrong)
    monkeypatch.setattr(engine_module, "_AUDIT_TOKENS", 1500)
    monkeypatch.setattr("sft_core.stages.ingest.BATCH_BYTES", 1000)
    for cache_name in ("_engines", "_encoders"):
        monkeypatch.setattr(f"sft_core.stages.encode.tokenizer.{cache_name}", {})
    built = build(texts)
    assert [row["input_ids"] for row in built.rows] == [row["input_ids"] for row in expected.rows]
    assert ["encoded again" in warning for warning in built.summary.warnings] == ([True] if honest_calls else [])
