"""Secrets are not trained, unused values are not stored, and control characters reach no terminal."""

import logging
from pathlib import Path

import pandas as pd
import pytest

from sft_core import Recipe, SftError, prepare
from tests.support import BYTES, chat, chats, read_jsonl, sft, write_jsonl

TOKEN = "ghp_" + "Zk3Vq8LmT2xW9bNc4RfY7uHd1JsP6aGe0oKi"
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "log_in", "arguments": {"key": TOKEN}}}],
}
WITH_A_SECRET = {
    "answer": chat("Your token?", f"It is {TOKEN}, and the password is hunter2."),
    "prompt": chat(f"Is {TOKEN} valid?", "Yes."),
    "call": {"messages": [{"role": "user", "content": "Log in."}, CALL]},
    "text": {"text": f"<b>password</b> hunter2\nexport GH={TOKEN}"},
    "kept column": chat("q", "a") | {"note": TOKEN},
}
OPTIONS = ["--tokenizer", BYTES, "--template", "plain"]


def all_bytes(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("place", WITH_A_SECRET)
def test_a_record_with_a_secret_is_rejected_and_nothing_stored_has_it_or_what_is_beside_it(build, place):
    built = build([*chats(2), WITH_A_SECRET[place]], BYTES, template="plain", keep=["note"])
    assert (built.losses, len(built.rows)) == ([(3, "secret")], 2)
    assert "keep_secrets" in built.rejects[0]["detail"]
    assert not any(text.encode() in all_bytes(built.url) for text in (TOKEN, "hunter2"))


def test_secrets_count_towards_the_limit_unless_they_are_kept_or_named_as_a_filter(build):
    records, options = [*chats(2), WITH_A_SECRET["answer"]], {"template": "plain", "max_reject_fraction": 0.1}
    with pytest.raises(SftError, match="keep_secrets"):
        build(records, BYTES, **options)
    assert TOKEN in build(records, BYTES, keep_secrets=True, **options).texts[2]
    assert build(records, BYTES, reject_on=["secret"], **options).losses == [(3, "filtered")]


def test_an_export_has_no_secret(tmp_path):
    source = write_jsonl(tmp_path / "a", [*chats(10), WITH_A_SECRET["answer"]])
    sft("export", source, "--out", tmp_path / "e", *OPTIONS)
    assert TOKEN.encode() not in all_bytes(tmp_path / "e")
    assert [line["reason"] for line in read_jsonl(tmp_path / "e/export.rejects")] == ["secret"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_no_ignored_value_is_shown_and_no_unused_one_is_stored(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    own = {"email": "ann@example.org", "card": "4111 1111", "note": "calls at night", "rating": 987654}
    records = [own | {"question": f"q{n}", "answer": "a"} for n in range(20)]
    if name == "a.jsonl":
        nested = {"customer": {"email": own["email"], "tier": "gold"}}
        write_jsonl(name, [*(record | nested for record in records), '{"email": "ann@example.org", "question'])
    elif name == "a.csv":
        Path(name).write_text(pd.DataFrame(records).to_csv(index=False) + "ann@example.org,4111 1111\n")
    else:
        pd.DataFrame(records).to_parquet(name)
    options = [name, *OPTIONS, "--ignore", "email", "--ignore", "card", "--where", "question != 'q0' or email = ''"]
    runs = [sft("prepare", *options, "--out", "o", "--direct", *more) for more in ([], ["--json"])]
    runs += [sft("preview", *options), sft("inspect", "o", "--report", "o/report.html"), sft("rejects", "o")]
    shown = "".join(run.stdout + run.stderr for run in runs)
    assert [value in shown for value in map(str, own.values())] == [False, False, True, True]
    stored = all_bytes("o/manifests", "o/rejects").decode() + Path("o/report.html").read_text()
    assert [value for value in map(str, own.values()) if value in stored] == []
    assert all(column in stored for column in own)
    assert own["email"].encode() not in all_bytes("o")


@pytest.mark.parametrize("escape", ["\x1b]0;owned\x07", "\x9b2J", "\u202etxt"])
def test_control_characters_are_spelled_out_in_logs_and_errors(tmp_path, caplog, escape):
    def run(records):
        options = {"out": tmp_path / "o", "tokenizer": BYTES, "template": "plain", "workers": 1}
        prepare(Recipe(sources=[write_jsonl(tmp_path / "a", records)], **options))

    with caplog.at_level(logging.WARNING):
        run([chat("q", "a") | {f"note{escape}": f"Some words{escape}"}])
    with pytest.raises(SftError) as caught:
        run([{"messages": [{"role": escape, "content": "q"}, {"role": "assistant", "content": "a"}]}])
    said = "".join(caplog.messages) + str(caught.value)
    assert ("note" in said, escape[0] in said) == (True, False)
