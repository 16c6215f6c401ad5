"""No command overwrites a file that it did not write."""

from pathlib import Path

import pytest

from sft_core.store.storage import Store
from tests.support import BYTES, chats, sft, write_jsonl

OPTIONS = ["--tokenizer", BYTES, "--template", "plain"]
COMMANDS = {
    "export": (["export", "a", "--out", "{}", *OPTIONS], ["train.jsonl", "val.jsonl", "export.rejects"]),
    "chunk": (["chunk", "a", "--out", "{}/chunks.jsonl", *OPTIONS], ["chunks.jsonl", "chunks.jsonl.rejects"]),
    "report": (["inspect", "data", "--report", "{}/report.html"], ["report.html"]),
}
FILES = [(command, name) for command, (_, names) in COMMANDS.items() for name in names]


@pytest.fixture(autouse=True)
def _folder(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("a", [{"src": f"あ{n}", "trg": f"a{n}"} for n in (1, 2, 2)])
    build(None, BYTES, read=False, sources=["a"], out="data", template="plain")


def run(command, store, *more, status=0):
    return sft(*(str(word).format(store.root) for word in COMMANDS[command][0]), *more, status=status)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name"), FILES)
def test_a_users_file_stays_unless_forced(command, name):
    (store := Store("o")).write(name, b"<!doctype html>\nmine")
    message = run(command, store, status=2).stderr
    assert (name in message, "--force" in message, list(store.list(""))) == (True, True, [name])
    assert store.read(name).endswith(b"mine")
    run(command, store, "--force")
    assert not store.read(name).endswith(b"mine")


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("place", ["local", "s3"])
def test_a_command_replaces_its_own_files(command, place, request):
    store = Store("o" if place == "local" else request.getfixturevalue("bucket") + "/o")
    run(command, store)
    write_jsonl("a", [{"src": "い", "trg": "b"}])
    run(command, store)
    assert not any(name.endswith("rejects") for name in store.list(""))
    assert command == "report" or "い".encode() in store.read(COMMANDS[command][1][0])


def test_an_export_that_was_edited_is_the_users():
    run("export", store := Store("o"))
    store.write("train.jsonl", store.read("train.jsonl").replace(b"a1", b"b1"))
    run("export", store, status=2)


def test_a_kill_between_two_files_leaves_both_ours(monkeypatch):
    run("export", store := Store("o"))
    write_jsonl("a", chats(3))
    upload = Store.upload
    with monkeypatch.context() as patch:
        patch.setattr(Store, "upload", lambda self, name, file: upload(self, name, file) if "train" in name else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("export", store)
    run("export", store)


def test_not_even_force_overwrites_an_input_however_it_is_spelt(tmp_path):
    Path("link").symlink_to(tmp_path)
    assert "one of the inputs" in sft("chunk", "a", "--out", "link/a", "--force", *OPTIONS, status=2).stderr


@pytest.mark.parametrize("name", ["latest.json", "unpublished.json"])
def test_a_dataset_takes_no_folder_whose_files_it_would_replace(name):
    Store("o").write(name, b'{"release": "1.2"}')
    assert "folder of its own" in sft("prepare", "a", "--out", "o", "--direct", *OPTIONS, status=2).stderr
    assert list(Store("o").list("")) == [name]
