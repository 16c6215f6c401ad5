import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core import Recipe
from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.stages.encode.tokenizer import SavedTokenizer
from sft_core.stages.encode.tokens.engine import Engine
from sft_core.stages.encode.tokens.resolve import TokenizerRequest, resolve
from sft_core.stages.parallel.chunk import Chunk
from tests.support import load_tokenizer, read_jsonl, shared, tokenizer_path

PROMPT = "Translate this from Japanese to English:\n### JAPANESE: {} \n### ENGLISH: "
REAL = ["data/parallel_kyoto_ja_en.jsonl.gz", "data/parallel_ami_ja_en.jsonl"]


@cache
def saved_tokenizer():
    folder = tokenizer_path("sentencepiece")
    resolved = resolve(TokenizerRequest.of(Recipe(sources=["x"], out="x", tokenizer=folder, template="vanilla")))
    url = f"{folder}/tokenizer.json"
    return SavedTokenizer(key=resolved.key, chat_format=resolved.chat_format, url=url, sha256=resolved.key, fast=True)


def real_length(pairs):
    """By transformers alone."""
    tokenizer, (src, trg) = load_tokenizer("sentencepiece"), zip(*pairs, strict=True)
    return len(tokenizer.encode(PROMPT.format("\n".join(src)))) + len(tokenizer.encode("\n".join(trg)))


def cut(pairs, limit):
    ledger = Ledger()
    messages = [
        Message(role, "\n".join(side))
        for role, side in zip(("user", "assistant"), zip(*pairs, strict=True), strict=True)
    ]
    stage = Chunk(saved_tokenizer(), limit, "split", "all-turns", None, {}, 0, None, None, None, None)
    chunks = [
        record.parallel.chunk for batch in stage.run([[Record("parallel", messages)]], ledger) for record in batch
    ]
    return [list(zip(src.split("\n"), trg.split("\n"), strict=True)) for src, trg in chunks], ledger.losses


def assert_exact_cover(pairs, limit, check_lengths=True):
    """Walk the document: each line is the next of a chunk, or is listed."""
    chunks, losses = cut(pairs, limit)
    if not chunks:
        assert losses[-1].whole
        return 0
    lost, position = {int(re.match(r"line (\d+)", loss.detail)[1]) - 1: loss.reason for loss in losses}, 0
    for chunk in chunks:
        while position in lost:
            position += 1
        assert pairs[position : position + len(chunk)] == chunk, "no line is spliced, moved or repeated"
        assert not lost.keys() & set(range(position, position + len(chunk)))
        position += len(chunk)
        if check_lengths:
            assert real_length(chunk) <= limit
            assert position == len(pairs) or real_length([*chunk, pairs[position]]) > limit
    assert all(index in lost for index in range(position, len(pairs)))
    assert all(real_length([pairs[index]]) > limit for index, reason in lost.items() if reason == "line_too_long")
    return sum(map(len, chunks))


line = st.text(st.sampled_from("あ語 ab.é👩"), max_size=40)


@given(pairs=st.lists(st.tuples(line, line), max_size=30), limit=st.integers(20, 200))
def test_every_line_of_any_document_is_in_one_full_chunk_or_in_the_ledger(pairs, limit):
    assert_exact_cover([("あ", "a"), *pairs], limit)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [2048, 128])
def test_no_line_of_the_real_files_is_lost(limit):
    documents = [record for name in REAL for record in read_jsonl(shared(name))]
    lines = [list(zip(d["src"].split("\n"), d["trg"].split("\n"), strict=True)) for d in documents]
    covered = sum(assert_exact_cover(pairs, limit, check_lengths=n % 10 == 0) for n, pairs in enumerate(lines))
    assert sum(map(len, lines)) == 26_205
    assert covered == 26_205 or limit == 128


def test_last_line_survives_when_it_opens_a_chunk():
    pairs = [("あ" * 9, "a"), ("い" * 9, "b")]
    assert cut(pairs, real_length(pairs) - 1) == ([pairs[:1], pairs[1:]], [])


def test_an_overlong_line_is_listed_ends_the_chunk_and_costs_nothing_else():
    long = ("あ" * 99, "x")
    chunks, losses = cut([("あ", "a"), long, ("い", "b"), long], 60)
    assert chunks == [[("あ", "a")], [("い", "b")]]
    assert [loss.detail[:6] for loss in losses] == ["line 2", "line 4"]


def test_the_text_tokenized_grows_in_step_with_the_document(monkeypatch):
    sizes, ids = [], Engine.ids

    def counting(self, texts, as_text=False):
        sizes.append(sum(map(len, texts)))
        return ids(self, texts, as_text)

    monkeypatch.setattr(Engine, "ids", counting)
    pairs = [(f"これは{n}行目です。", f"This is line {n}.") for n in range(5000)]
    cut(pairs, 2048)
    assert sum(sizes) < 6 * sum(len(src + trg) + 2 for src, trg in pairs)


def test_the_default_prompt_gives_the_references_layout_under_vanilla(build):
    built = build([{"src": "猫\r\n犬\n", "trg": "cat\r\ndog"}], template="vanilla")
    assert built.texts == [PROMPT.format("猫\n犬") + "cat\ndog<|im_end|>"]
    assert built.trained == [["cat\ndog<|im_end|>"]]


def test_the_default_prompt_is_the_reference_scripts():
    assert f'"{PROMPT.format("")}</s>"'.replace("\n", "\\n") in shared("reference/001_*").read_text()


def test_stripping_keeps_the_alignment_and_unequal_documents_are_rejected_whole(build):
    built = build([{"src": "</s>\nb\nc", "trg": "x\ny\nz"}, {"src": "a\nb", "trg": "x"}], template="vanilla")
    assert built.texts == [PROMPT.format("\nb\nc") + "x\ny\nz<|im_end|>"]
    assert built.losses == [(2, "unequal_lines")]


def test_languages_prompt_and_margin_are_settings(build):
    records = [{"src": "Guten Tag\n" * 30 + "Ende", "trg": "Good day\n" * 30 + "End"}]
    assert "--src-lang" in build([{"src": "Ja", "trg": "Yes"}]).summary.warnings[0]
    german = build(records, src_lang="German", max_length=128, chunk_margin=20)
    assert "from German to English:\n### GERMAN: Guten" in german.texts[0]
    assert not german.summary.warnings
    assert 100 < max(row["length"] for row in german.rows) <= 108
    assert build(records, prompt="To {trg_lang}: {src}", template="vanilla").texts[0].startswith("To English: Guten")
