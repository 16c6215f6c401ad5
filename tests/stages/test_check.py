import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.data.records import Message, Record
from sft_core.stages.check import _findings
from tests.support import chat, chats, sft, tokenizer_path, write_jsonl

# Made up, and joined here so that no scanner takes this file for a leak.
TOKEN = "ghp" + "_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"
KEY_BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7"
KEY = "-----BEGIN RSA PRIVATE" + f" KEY-----\n{KEY_BODY}\n{KEY_BODY}\n-----END RSA PRIVATE KEY-----"
ASK = "What is the capital of Peru?"
PLANTED = {
    "mojibake": [
        chat(f"Where is {n}?", text.encode().decode("cp1252", "ignore"))
        for n, text in enumerate(("Un café.", "It’s so.", "日本語です"))
    ],
    "html": [
        chat("Say it.", "<p>You can return it (with its price tag).</p>"),
        {"text": "Fish &amp; chips"},
        chat("One<br/>two", "Yes."),
    ],
    "loop": [
        chat(ASK, "It is Lima. " * 6),
        chat(ASK, "Well, " + "and so on " * 30 + "and that is all there is to say about the matter."),
        chat(ASK, "好的，" + "我不知道。" * 20),
    ],
    "echo": [chat(ASK, ASK), chat(ASK, f"{ASK.upper()}\nLima."), {"src": "Not translated.", "trg": "Not translated."}],
    "refusal": [
        chat(ASK, "I’m sorry, but I can’t help with that."),
        chat(ASK, "Lima. As an AI language model, I have never been."),
        chat(ASK, "抱歉，我无法回答。"),
    ],
    "secret": [
        chat(f"Why does {TOKEN} fail?", "It expired."),
        {"text": KEY},
        {
            "messages": [
                *chat("Log in.")["messages"],
                {"role": "assistant", "content": "Done.", "reasoning": f"Use {TOKEN}"},
            ]
        },
    ],
}
HARMLESS = [
    chat("Traduis.", "À côté, « naïve » São Paulo: ±5 °C, Ärger… 日本語"),
    chat("Decline it.", "Dear Bob, I'm sorry, but I can't come on Friday."),
    chat("Write HTML for a greeting.", "<p>Hello</p>"),
    chat("A table?", "| a | b<br>c |\n" + "|---|" * 30 + "\n" + "0, " * 40),
    chat('Repeat "I like figs" six times.', "I like figs. " * 6),
    chat('"The Long Goodbye"', '"The Long Goodbye" is a novel.'),
    chat("I'm sorry, but I can't come. As an AI, I wonder?", 'He said, "I cannot help with that." Then he left.'),
    chat(
        "Set it.",
        "export KEY=sk-your-api-key-goes-right-here AKIA" + "IOSFODNN7EXAMPLE a-task-with-a-very-long-name-indeed",
    ),
]


@pytest.mark.parametrize("check", PLANTED)
def test_a_check_counts_its_planted_cases_and_filters_them_only_when_asked(build, check):
    records = [*PLANTED[check], *HARMLESS]
    counted, filtered = build(records, keep_secrets=True), build(records, reject_on=[check], max_reject_fraction=0)
    (source,) = counted.summary.sources.values()
    assert {name: found.records for name, found in source.checks.items()} == {check: 3}
    assert [example.origin[-2:] for example in source.checks[check].examples] == [":1", ":2", ":3"]
    assert counted.records.rejected == {}
    assert filtered.losses == [(n, "filtered") for n in (1, 2, 3)]
    assert all(reject["detail"].startswith(f"{check}: ") for reject in filtered.rejects)


@given(
    opening=st.text(max_size=30),
    words=st.lists(st.text("abcdefgh", min_size=2, max_size=7), min_size=1, max_size=12),
    times=st.integers(8, 40),
)
def test_any_answer_that_ends_in_a_loop_is_found(opening, words, times):
    unit = " ".join(dict.fromkeys(words)) + f" {len(words)}. "
    answer = opening + unit * max(times, 100 // len(unit))
    assert "loop" in _findings([Record("chat", [Message("user", "q"), Message("assistant", answer, True)])])[0]


def test_an_examples_origin_counts_the_lines_of_earlier_partitions(build, monkeypatch):
    monkeypatch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", 2000)
    (source,) = build([*chats(60), PLANTED["html"][0]]).summary.sources.values()
    assert source.checks["html"].examples[0].origin.endswith(":61")


def test_no_secret_is_shown_whole(build, tmp_path):
    records = [*PLANTED["secret"], chat("q", "a") | {"note": TOKEN}, '{"broken": "' + TOKEN, chat("q", f"{TOKEN} " * 9)]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    built = build(sources=[source])
    shown = [json.dumps(built.rejects), built.manifest.model_dump_json()]
    shown.append(sft("inspect", built.url, "--origin", f"{source}:2").stdout)
    shown.append(sft("inspect", built.url, "--report", tmp_path / "r.html").stdout)
    preview = sft("preview", source, "--tokenizer", tokenizer_path("smol"), "--rows", 9)
    shown += [(tmp_path / "r.html").read_text(), preview.stdout + preview.stderr]
    assert [text for text in shown if TOKEN in text or KEY_BODY in text] == []
    assert all(TOKEN[:8] in text for text in shown[-2:])
