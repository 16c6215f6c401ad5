"""A run harms no file that is not its own, and keeps `sft gc` off its version."""

import functools
import json
import logging
import shutil
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

from sft_core import SftError, open_dataset, progress, with_loader
from sft_core.cli import app
from sft_core.store.storage import Store
from sft_core.train.out_folder import check_out
from tests.support import BYTES, chats
from tests.train.families import load_as_saved, save_family


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def refused(small, tmp_path, monkeypatch):
    """Asserts that the command stops before Prefect starts, as a dry run does, and changes nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sft_core.cli.prefect_setup.flow_runner", lambda: pytest.fail("Prefect started"))

    def check(model, out, message):
        before = contents(tmp_path)
        for flags in ([], ["--dry-run"], ["--direct"]):
            with pytest.raises(SftError, match=message):
                run("train", small.url, "--model", model, "--out", out, *flags)
        assert contents(tmp_path) == before

    return check


@pytest.mark.parametrize("spelling", ["base", "./base/", "link", "other/../base", "~/base", "file://{here}/base"])
def test_out_may_not_be_the_model_however_either_is_spelt(refused, family, tmp_path, spelling):
    shutil.copytree(family("llama"), "base")
    Path("link").symlink_to("base")
    Path("other").mkdir()
    refused("base", spelling.format(here=tmp_path), "is the model itself")
    refused(spelling.format(here=tmp_path), "base", "is the model itself")


def test_a_tuned_model_may_not_be_trained_into_its_own_folder(refused, tune):
    tune(max_steps=1)
    refused("out", "out", "is the model itself")


@pytest.mark.parametrize("place", ["adapter", "checkpoints/step-00000001"])
def test_the_model_may_not_lie_where_the_run_writes(refused, family, place):
    refused(shutil.copytree(family("llama"), f"out/{place}"), "out", f"out/{place}/.* is there already")


def test_a_model_of_links_into_out_is_safe(refused, family):
    Path("links").mkdir()
    for path in Path(shutil.copytree(family("llama"), "out")).iterdir():
        Path("links", path.name).symlink_to(path.resolve())
    refused("links", "out", "is there already")


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin", "q4.gguf", "config.json"),
        *("adapter_model.safetensors", "adapter/README.md", "tokenizer.json", "chat_template.jinja", "training.json"),
        *("metrics.jsonl", "loss.png", "checkpoints/step-00000100/weights.pt"),
    ],
)
def test_out_may_hold_no_other_model_and_no_file_that_training_writes(refused, family, name):
    Store("out").write(name, b"theirs")
    refused(family("llama"), "out", f"{name} is there already.* new --out")


def test_a_finished_run_with_no_checkpoints_is_kept(refused, family, tune):
    tune(max_steps=1)
    shutil.rmtree("out/checkpoints")
    refused(family("llama"), "out", "finished run, with no checkpoint")


def test_another_model_on_s3_is_kept(settings, bucket):
    check_out(settings(out=f"{bucket}/out"))
    Store(bucket).write("out/model.safetensors", b"theirs")
    with pytest.raises(SftError, match="is there already"):
        check_out(settings(out=f"{bucket}/out"))


def test_a_file_that_only_this_model_brings_is_kept_too(tune, tmp_path):
    base = save_family("llama", tmp_path / "base")
    Store(base).write("own.py", b"ours")
    Store(tmp_path).write("out/own.py", b"theirs")
    with pytest.raises(SftError, match=r"own\.py is there already"):
        tune(model=base)
    assert list(contents(tmp_path / "out").values()) == [b"theirs"]


def test_other_files_and_nested_folders_stay_as_they_are(tune, family, tmp_path):
    base = shutil.copytree(family("llama"), tmp_path / "out" / "base")
    for name in ("notes.txt", "checkpoints/step-100/weights.pt"):
        Store(tmp_path / "out").write(name, b"theirs")
    before = contents(tmp_path)
    tune(model=base, max_steps=1)
    tune(model=base, max_steps=1, out=base / "tuned")
    assert contents(tmp_path).items() >= before.items()


def test_a_run_that_died_before_its_first_checkpoint_runs_again(tune, monkeypatch):
    write = Store.write

    def die_at_the_checkpoint(store, name, data):
        if name.endswith("checkpoint.json"):
            raise KeyboardInterrupt
        write(store, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", die_at_the_checkpoint)
        with pytest.raises(KeyboardInterrupt):
            tune(max_steps=1)
    assert tune(max_steps=1).resumed_from == 0


def model_in(store):
    return {name: store.read(name) for name in store.list("") if name.startswith("model")}


def assert_replaced_only_when_whole(tune, out, monkeypatch):
    store, upload = Store(out), Store.upload
    tune(out=out, max_steps=1)
    old = model_in(store)

    def fail_last(store, name, file):
        if name.endswith("tokenizer_config.json"):
            raise SftError("The disk is full.")
        upload(store, name, file)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "upload", fail_last)
        with pytest.raises(SftError, match="full"):
            tune(out=out, max_steps=2)
    assert model_in(store) == old
    assert json.loads(store.read("training.json"))["steps"] == 1
    assert tune(out=out, max_steps=2).resumed_from == 2
    assert not store.list("checkpoints/new-model")
    assert model_in(store) == model_in(Store(tune("unbroken", max_steps=2).out)) != old


ONE_FILE, SEVERAL = 10**9, 70_000


@pytest.fixture
def tune_in_files(tune, tmp_path):
    """Gives `tune` for a base whose files have at most so many bytes."""
    return lambda size: functools.partial(tune, model=save_family("llama", tmp_path / "base", size))


@pytest.mark.slow
@pytest.mark.parametrize("size", [ONE_FILE, SEVERAL])
def test_new_weights_are_whole_before_the_old_ones_go(tune_in_files, tmp_path, monkeypatch, size):
    assert_replaced_only_when_whole(tune_in_files(size), tmp_path / "out", monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("old_size", "size"), [(ONE_FILE, SEVERAL), (SEVERAL, ONE_FILE)])
def test_old_weights_in_other_files_go_too(tune_in_files, tmp_path, old_size, size):
    tune = tune_in_files(size)
    out = Store(tune(max_steps=1).out)
    out.remove(model_in(out))
    for name, data in model_in(Store(save_family("llama", tmp_path / "old", old_size))).items():
        out.write(name, data)
    tune(max_steps=2)
    assert model_in(out) == model_in(Store(tune("unbroken", max_steps=2).out))


@pytest.mark.slow
def test_new_weights_on_s3_are_whole_before_the_old_ones_go(tune_in_files, bucket, monkeypatch):
    assert_replaced_only_when_whole(tune_in_files(SEVERAL), f"{bucket}/out", monkeypatch)


def test_old_and_new_files_never_load_as_one_model(tune_in_files, monkeypatch):
    tune = tune_in_files(SEVERAL)
    out, move = tune(max_steps=1).out, Store.move

    def die_at_the_second_file(store, name, to):
        if to.startswith("model-00002"):
            raise KeyboardInterrupt
        move(store, name, to)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "move", die_at_the_second_file)
        with pytest.raises(KeyboardInterrupt):
            tune(max_steps=2)
    with pytest.raises(OSError, match="no file named"):
        load_as_saved(out)
    load_as_saved(tune(max_steps=2).out)


def test_eval_overwrites_only_its_own_file_unless_forced(small, family, tmp_path):
    command = ("eval", small.url, "--model", family("llama"), "--generations", 0, "--out", tmp_path)
    (tmp_path / "eval.json").write_text('{"accuracy": 1}')
    with pytest.raises(SftError, match=r"eval\.json is there already.*--force"):
        run(*command)
    assert json.loads((tmp_path / "eval.json").read_text()) == {"accuracy": 1}
    assert run(*command, "--force").exit_code == run(*command).exit_code == 0
    assert "sources" in json.loads((tmp_path / "eval.json").read_text())


def in_a_trainer(url, version, model, out, during):
    class During(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            during()

    arguments = transformers.TrainingArguments(out, max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
    kind = with_loader(transformers.Trainer, open_dataset(url, version))
    kind(load_as_saved(model), arguments, callbacks=[During()]).train()


@pytest.mark.parametrize("reader", ["train", "eval", "with_loader"])
def test_gc_spares_a_version_while_it_is_read(build, family, tmp_path, reader):
    url, model, seen = str(tmp_path / "data"), family("llama"), []
    older, _ = (build(chats(12, n), BYTES, template="plain", out=url, val_fraction=0.3).summary for n in (0, 50))
    files = open_dataset(url, older.version).files()

    def collect():
        if not seen:
            seen.append(None)
            seen[0] = run("gc", url, "--keep", 1).exit_code

    if reader == "with_loader":
        in_a_trainer(url, older.version, model, tmp_path / "out", collect)
    else:
        flags = ["--out", tmp_path / "out", "--direct"] if reader == "train" else ["--generations", 0]
        with progress.listening(lambda _: collect()):
            run(reader, url, "--version", older.version, "--model", model, *flags)
    assert seen == [0]
    assert all(Path(file).exists() for file in files)
    run("gc", url, "--keep", 1)
    assert not any(Path(file).exists() for file in files)


@pytest.mark.parametrize("reader", ["train", "eval", "with_loader"])
def test_a_reader_that_may_not_write_names_sft_tag(small, family, tmp_path, caplog, reader):
    url = shutil.copytree(small.url, tmp_path / "data", ignore=shutil.ignore_patterns("leases"))
    (url / "leases").write_text("No folder can be made here, even by root.")
    if reader == "with_loader":
        with caplog.at_level(logging.WARNING):
            in_a_trainer(url, None, family("llama"), tmp_path / "out", lambda: None)
        said = caplog.text
    else:
        flags = ["--out", tmp_path / "out", "--direct", "--max-steps", 1] if reader == "train" else ["--generations", 0]
        said = run(reader, url, "--model", family("llama"), *flags).stderr
    assert "sft tag" in " ".join(said.split())
