"""Splits and configurations of folders and Hub datasets, with `datasets` as the oracle."""

import json
import os
from pathlib import Path

import datasets
import pytest
import yaml

from sft_core import SftError, Source
from sft_core.stages.ingest.files.inputs import find_all_files, find_files
from tests.stages.ingest.test_inputs import hub
from tests.support import chats, sft, tokenizer_path, write_jsonl


def card(*configs):
    return "---\n" + yaml.safe_dump({"license": "mit", "configs": list(configs)}) + "---\n# A dataset\n"


def config(name, **splits):
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}


TWO = [f"{name}/{split}-00000-of-00001.jsonl" for name in ("main", "socratic") for split in ("train", "test")]
CONFIGS = [config(name, train=f"{name}/train-*", test=f"{name}/test-*") for name in ("main", "socratic")]
ULTRA = [f"data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "train_gen", "test_sft")]
LAYOUTS = {
    "no splits": (["a.jsonl", "b/c.jsonl", "contest.jsonl", "latest.jsonl"], None, None),
    "file names": (["train.jsonl", "my_train2.jsonl", "test.jsonl", "dev.jsonl", "extra.jsonl"], None, None),
    "folder names": (
        ["training/a.jsonl", "x/train-2/test.jsonl", "eval/train.jsonl", "constraint/a.jsonl"],
        None,
        None,
    ),
    "shards": (
        [f"data/{s}-0000{n}-of-00002.jsonl" for s in ("train", "test") for n in (0, 1)] + ["train.jsonl"],
        None,
        None,
    ),
    "folders with no card": (TWO, None, None),
    "a named configuration": (TWO, card(*CONFIGS), "socratic"),
    "a default by flag": (TWO, card(CONFIGS[0], CONFIGS[1] | {"default": True}), None),
    "a default by name": (TWO, card(CONFIGS[0], CONFIGS[1] | {"config_name": "default"}), None),
    "the only configuration": (TWO, card(CONFIGS[1]), None),
    "a data folder": (
        TWO,
        card({"config_name": "a", "data_dir": "main"}, {"config_name": "b", "data_dir": "socratic"}),
        "b",
    ),
    "one glob": (TWO, card({"config_name": "a", "data_files": "**/test*"}), None),
    "several globs": (TWO, card({"config_name": "a", "data_files": ["main/*", "socratic/train*"]}), None),
    "a card against the names": (
        ["a.jsonl", "test.jsonl"],
        card(config("x", train=["test.jsonl"], test="a.jsonl")),
        None,
    ),
}


@pytest.fixture(params=["folder", "hub"])
def choose(request, tmp_path, monkeypatch):
    """Lays files out in `tmp_path`, and gives the names that a source gets, and its warnings."""

    def run(names, readme=None, **settings):
        files = {name: json.dumps({"text": name}).encode() + b"\n" for name in names}
        files |= {"README.md": readme.encode()} if readme else {}
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        path = str(tmp_path) if request.param == "folder" else "hf://datasets/org/set"
        with hub(files) as url, monkeypatch.context() as patch:
            patch.setenv("HF_ENDPOINT", url)
            found, warnings = find_files(Source(path=path, **settings))
        return [file.name.removeprefix(f"{path}/") for file in found], warnings

    return run


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_files_are_those_of_the_train_split_in_datasets(choose, tmp_path, layout):
    names, readme, name = LAYOUTS[layout]
    chosen, warnings = choose(names, readme, config=name)
    theirs = datasets.load_dataset_builder(str(tmp_path), name).config.data_files["train"]
    assert chosen == sorted({Path(file).relative_to(tmp_path).as_posix() for file in theirs})
    assert len(warnings) == (len(chosen) < len(names))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "readme", "settings", "message"),
    [
        (TWO, card(*CONFIGS), {}, "several configurations. Set config to one of: main, socratic"),
        (TWO, card(*CONFIGS), {"config": "mian"}, 'no configuration "mian"'),
        (
            ULTRA,
            card(config("default", **{s: f"data/{s}-*" for s in ("train_sft", "train_gen")})),
            {},
            "train_gen is .*",
        ),
        (ULTRA, None, {}, "several splits"),
        (["test.jsonl"], None, {}, "no train split.*/test.jsonl"),
        (["train.jsonl"], None, {"split": "val"}, "no validation or test split"),
    ],
)
def test_a_choice_that_is_not_ours_to_make_is_named(choose, names, readme, settings, message):
    with pytest.raises(SftError, match=message):
        choose(names, readme, **settings)


def test_test_data_is_left_out_also_where_no_file_says_train(choose):
    chosen, (warning,) = choose(["data.jsonl", "test.jsonl"])
    assert (chosen, "test.jsonl" in warning) == (["data.jsonl"], True)
    assert choose(["data.jsonl", "test.jsonl"], split="val")[0] == ["test.jsonl"]


def test_a_glob_warns_of_test_data_where_no_file_is_called_train(tmp_path):
    for name in ("part", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", chats(1))
    every, *on_purpose = find_all_files(
        [Source(path=tmp_path / name) for name in ("*.jsonl", "test*", "test.jsonl")], "o"
    )
    assert (len(every[0]), "test.jsonl" in every[1][0], [warnings for _, warnings in on_purpose]) == (2, True, [[], []])


def test_a_saved_dataset_gives_its_own_rows_and_not_those_that_map_left_behind(build, tmp_path):
    splits = {"train": datasets.Dataset.from_list(chats(2)), "test": datasets.Dataset.from_list(chats(3, 2))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda _: chats(1, 9)[0])
    assert list(tmp_path.glob("train/cache-*.arrow"))
    whole, one = build(sources=[tmp_path]), build(sources=[tmp_path / "train"])
    assert (whole.records.read, one.records.read, one.summary.warnings) == (2, 2, [])


@pytest.mark.parametrize("pattern", ["", "/*/*.jsonl"])
def test_a_folder_that_may_not_be_listed_is_an_error(tmp_path, monkeypatch, pattern):
    def scandir(path):  # Root may list anything, so the refusal is made here.
        if path.endswith("/private"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    for name in ("open", "private"):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "a.jsonl", chats(1))
    real = os.scandir
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(SftError, match=r"Cannot list .*/private: Permission denied"):
        find_files(Source(path=f"{tmp_path}{pattern}"))


def test_a_file_name_that_is_not_utf8_is_spelled_out(build, tmp_path):
    for name in (b"caf\xe9.jsonl", b"caf\xe9.bin"):
        write_jsonl(tmp_path / os.fsdecode(name), chats(1))
    built = build(sources=[tmp_path])
    assert built.rows[0]["origin"].endswith("/caf\\xe9.jsonl:1")
    assert "caf\\xe9.bin" in built.summary.warnings[0]
    named = tmp_path / os.fsdecode(b"caf\xe9.jsonl")
    error = sft(
        "prepare", named, "--out", tmp_path / "out", "--tokenizer", tokenizer_path("smol"), "--direct", status=2
    )
    assert "Rename" in error.stderr
