import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.stages.clean.stripping import strip_all
from tests.support import chat, write_jsonl


@given(st.lists(st.sampled_from(["<", "/", "s", ">", "</", "s>", "</s>", "a"])).map("".join))
def test_stripping_equals_replacing_until_none_is_left(text):
    expected = text
    while "</s>" in expected:
        expected = expected.replace("</s>", "")
    assert strip_all(text, ["</s>"]) == expected


def test_deeply_nested_markers_are_stripped():
    assert strip_all("a" + "</" * 200_000 + "s>" * 200_000 + "b", ["</s>"]) == "ab"


def test_chat_whitespace_is_left_alone_and_the_list_is_a_setting(build):
    record = chat(" a</s> \n", "b<pad> ")
    assert build([record], template="plain").texts == [" a \n<|im_end|>b<pad> <|im_end|>"]
    assert build([record], template="plain", strip=["<pad>"]).texts == [" a</s> \n<|im_end|>b <|im_end|>"]


def test_eos_text_in_content_never_becomes_eos(build):
    built = build([chat("a</s>", "b</s>c")], "sentencepiece", template="plain", strip=[])
    assert built.rows[0]["input_ids"].count(built.tokenizer.eos_token_id) == 2


def test_the_cap_on_characters_is_counted_and_adds_no_eos(build):
    built = build([{"text": "one two three"}, {"text": "four"}], max_chars=7)
    assert (built.texts, built.losses) == (["one two", "four<|im_end|>"], [(1, "max_chars")])


def test_the_first_duplicate_wins_across_sources_and_schemas(build, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [chat("q", "a"), chat("q", "other")])
    second = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "q", "completion": "a</s>"}])
    built = build(sources=[first, second])
    assert built.rejects == [{"origin": f"{second}:1", "reason": "duplicate", "detail": f"the same as {first}:1."}]
    assert len(build(sources=[first, second], dedup=False).rows) == 3


@pytest.mark.parametrize(
    ("answer", "cleaned", "count"),
    [
        ("Was <s>$9</s>, now $7.</s>", "Was <s>$9</s>, now $7.", 1),
        ("<s>$9</s> $7", "<s>$9</s> $7", 0),
        ("Not <s>this</s>", "Not <s>this</s>", 0),
        ("a</s></s>", "a", 2),
    ],
)
def test_stripping_is_counted_and_spares_a_tag_that_is_markup(build, answer, cleaned, count):
    built = build([chat("q", answer)])
    (source,) = built.summary.sources.values()
    assert (built.trained, source.stripped.get("</s>", 0)) == ([[f"{cleaned}<|im_end|>"]], count)


def test_an_end_marker_in_an_answer_gets_a_warning_that_names_strip(build):
    records = [chat("Topic?", "Sport<|endoftext|>\n")]
    assert 'strip: ["</s>", "<|endoftext|>"]' in build(records).summary.warnings[0]
    assert build(records, strip=["<|endoftext|>"]).summary.warnings == []


@pytest.mark.parametrize("edges", [("<s>", "</s>"), ("", "")])
def test_pretemplated_text_has_real_control_tokens_and_one_bos(build, edges):
    records = [{"text": "[INST] Hi [/INST] Yes.</s>[INST] More? [/INST] No.".join(edges)}]
    built = build(records, "sentencepiece", pretemplated=True)
    assert built.rows[0]["input_ids"] == built.tokenizer.encode(
        "[INST] Hi [/INST] Yes.</s>[INST] More? [/INST] No.</s>"
    )
    assert (built.rows[0]["labels"].count(-100), built.summary.warnings) == (1, [])


def test_text_that_was_templated_for_another_tokenizer_gets_a_warning(build):
    assert "another" in build([{"text": "<s>[INST] a [/INST] b</s>"}], pretemplated=True).summary.warnings[0]
