import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import chat, load_tokenizer, trl_template

LONG = "word " * 80


@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
def test_a_prompt_longer_than_the_limit_is_rejected_and_counted(build, overlong):
    built = build([chat(LONG, "yes"), chat("a", "b")], template="plain", max_length=32, overlong=overlong)
    assert built.records.rejected == {"too_long": 1}


@pytest.mark.slow
@pytest.mark.parametrize("template", ["chatml", trl_template("qwen3")])
@settings(max_examples=15)
@given(sizes=st.lists(st.tuples(st.integers(0, 25), st.integers(0, 50)), max_size=40), limit=st.integers(50, 120))
def test_split_trains_each_answer_once_and_whole_or_lists_it(build, template, sizes, limit):
    pairs = [(f"Q{n}." + " q" * q, f"A{n}." + " a" * a + "!") for n, (q, a) in enumerate([(0, 0), *sizes])]
    built = build([chat(*(t for pair in pairs for t in pair), system="Rules.")], template=template, max_length=limit)
    targets = [text.rpartition("\n")[2] for row in built.trained for text in row]
    listed = "".join(reject["detail"].partition(" do not")[0] for reject in built.rejects)
    lost = {(int(number) - 3) // 2 for number in listed.removeprefix("message(s) ").split(", ") if number}
    assert targets == [f"{answer}<|im_end|>" for n, (_, answer) in enumerate(pairs) if n not in lost]
    assert all(text.startswith("<|im_start|>system\nRules.") for text in built.texts)


def test_a_piece_keeps_as_much_history_as_fits(build):
    texts = [text for n in range(6) for text in (f"Q{n}", f"A{n}")]
    built = build([chat(*texts)], template="plain", max_length=19)  # Six tokens an exchange.
    assert [text.count("Q") for text in built.texts] == [3, 3, 3, 3]
    assert [len(row) for row in built.trained] == [3, 1, 1, 1]


def test_pieces_do_not_overlap_when_everything_is_trained(build):
    texts = [text for n in range(6) for text in (f"Q{n}", f"A{n}")]
    built = build([chat(*texts)], template="plain", max_length=19, train_on="everything")
    assert "".join(built.texts) == "".join(f"{text}<|im_end|>" for text in texts)


def test_truncate_and_drop_do_as_they_say(build):
    records = [chat("Go", LONG), {"text": LONG}, chat("a", "b")]
    whole = build(records, template="plain").rows
    cut = build(records, template="plain", max_length=32, overlong="truncate")
    assert [row["labels"] for row in cut.rows] == [row["labels"][:32] for row in whole]
    assert cut.records.dropped_parts == {"truncated": 2}
    assert build(records, template="plain", max_length=32, overlong="drop").losses == [(1, "too_long"), (2, "too_long")]


@pytest.mark.parametrize("name", ["smol", "sentencepiece"])
@pytest.mark.parametrize("limit", [16, 27, 81])
def test_text_is_cut_into_windows_with_eos_only_at_its_end(build, name, limit):
    tokenizer, text = load_tokenizer(name), "word " * 78 + "<|im_end|> <s>"
    built = build([{"text": text}], name, max_length=limit)
    trained = [label for row in built.rows for label in row["labels"] if label != -100]
    assert trained == [
        *tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True),
        tokenizer.eos_token_id,
    ]
    if name == "sentencepiece":
        assert all(row["input_ids"][0] == tokenizer.bos_token_id and row["labels"][0] == -100 for row in built.rows)


def test_a_piece_keeps_a_system_message_from_the_middle_of_the_chat(build):
    record = chat("a", "word " * 30, "b", "word " * 30)
    record["messages"].insert(2, {"role": "system", "content": "Now in French."})
    assert "Now in French." in build([record], max_length=80).texts[1]


def test_max_history_caps_what_each_row_repeats_and_a_warning_names_it(build):
    record = chat(*(text for n in range(10, 70) for text in (f"Q{n}", f"A{n}")))  # Eight tokens an exchange.
    options = {"template": "plain", "max_length": 160}
    (warning,) = build([record], **options).summary.warnings
    assert f"{41 * 160:,} tokens, where the chats have 480. Set max_history" in warning
    capped = build([record], **options, max_history=80)
    assert [text.count("Q") - len(targets) for text, targets in zip(capped.texts, capped.trained, strict=True)] == [
        0,
        *[10] * 4,
    ]
    assert [text for row in capped.trained for text in row] == [f"A{n}<|im_end|>" for n in range(10, 70)]
    assert capped.summary.warnings == []
