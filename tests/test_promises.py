"""What users rely on: the public surface, and the files that earlier releases stored."""

import dataclasses
import importlib.metadata
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import typer.main
from pydantic import BaseModel

import sft_core
import sft_core.flows
from sft_core import Recipe, open_dataset
from sft_core.cli import app
from sft_core.data.results import TrainResult
from sft_core.loader.loader import Loader
from sft_core.pipeline import prepare as direct
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store
from sft_core.store.upkeep import verify
from tests.support import ROOT, chats, sft, stored_rows, write_jsonl

STORED = ROOT / "tests" / "stored" / "format-1"
SETTINGS = {*Recipe.model_fields, *sft_core.Training.model_fields}


def parameters(owner, function):
    """A positional parameter has its place, since callers may rely on that."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for place, parameter in enumerate(found):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{owner}({'*' if parameter.kind is parameter.KEYWORD_ONLY else place}: {parameter.name}{default})"


def describe(name, thing):
    yield name
    if not inspect.isclass(thing):
        yield from parameters(name, getattr(thing, "fn", thing))
        return
    fields = thing.model_fields if issubclass(thing, BaseModel) else {}
    yield from (
        f"{name}.{key}{'' if field.is_required() else f' = {field.default!r}'}" for key, field in fields.items()
    )
    if dataclasses.is_dataclass(thing):
        yield from parameters(name, thing)
    for key, member in vars(thing).items():
        if not key.startswith(("_", "model_")) and isinstance(member, property | classmethod | type(describe)):
            yield from (
                [f"{name}.{key}"] if isinstance(member, property) else describe(f"{name}.{key}", getattr(thing, key))
            )


def surface():
    public = {name: getattr(module, name) for module in (sft_core, sft_core.flows) for name in module.__all__}
    for name, thing in (public | {"Dataset.loader()": Loader, "train_flow()": TrainResult}).items():
        yield from describe(name, thing)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"sft {name} {flag}" for option in command.params for flag in option.opts + option.secondary_opts)


def is_shown(line, manual):
    """Whether the manual's code has its last name. An option is shown by the setting of its name too."""
    name = re.sub(r"( = |=).*|\)$", "", line)
    if name.startswith("sft "):
        flag = name.split()[2]
        is_setting = flag.removeprefix("--").removeprefix("no-").replace("-", "_") in SETTINGS
        return flag.startswith("--") and (is_setting or flag in manual)
    return re.findall(r"\w+", name)[-1] in manual


def test_the_surface_that_the_manual_shows_is_the_frozen_one():
    text = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    manual = {*re.findall(r"--[\w-]+", code), *re.findall(r"\w+", code)}
    shown = [line for line in surface() if is_shown(line, manual)]
    assert shown == (ROOT / "tests" / "surface.txt").read_text("utf-8").splitlines()


def test_the_version_is_that_of_the_package():
    assert sft("--version").stdout == f"sft-core {importlib.metadata.version('sft-core')}\n"


@pytest.mark.parametrize("command", ["preview", "chunk", "export"])
def test_a_command_with_no_flow_has_no_direct(command):
    assert "No such option" in sft(command, "a", "--direct", status=2).stderr


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return json.loads((STORED / "expected.json").read_text("utf-8"))


def test_a_dataset_of_format_1_opens_whole(stored):
    assert verify(Store("dataset"), read_manifest(Store("dataset"))) == {}
    tokenizer = open_dataset("dataset").tokenizer()
    rows = stored_rows("dataset", "train") + stored_rows("dataset", "val")
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == stored["texts"]


def test_a_recipe_of_format_1_still_gives_the_stored_rows(stored):
    direct.build(Recipe.from_file("recipe.yaml", out="again"))
    for split in ("train", "val"):
        assert stored_rows("again", split) == stored_rows("dataset", split)


@pytest.mark.parametrize("name", ["pairs", "labelled", "weights"])
def test_a_dataset_of_format_2_opens_whole_and_its_recipe_still_gives_its_rows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("format-2"), tmp_path / "stored"))
    manifest, expected = read_manifest(Store(name)), json.loads(Path("expected.json").read_text("utf-8"))[name]
    assert (manifest.format, manifest.kind, verify(Store(name), manifest)) == (2, expected["kind"], {})
    rows, tokenizer = stored_rows(name, "train"), open_dataset(name).tokenizer()
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == expected["texts"]
    assert {column: [row[column] for row in rows] for column in expected["columns"]} == expected["columns"]
    direct.build(Recipe.from_file(f"{name}.yaml", out="again", tokenizer=STORED / "model"))
    assert stored_rows("again", "train") == rows


_OPEN_EACH = """
import sys, sft_core
for url, version in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        print(sft_core.open_dataset(url, version or None).version)
    except sft_core.SftError as error:
        print(error)
"""


def test_the_second_release_refuses_format_2_and_opens_what_is_plain(build, tmp_path):
    archive = subprocess.run(["git", "archive", "90538a5", "sft_core"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    plain, stored = build(chats(2), tokenizer=STORED / "model", template="plain"), STORED.with_name("format-2")
    arguments = [plain.url, ""]
    for url in (str(stored / name) for name in ("pairs", "labelled", "weights")):
        arguments += [url, "", url, open_dataset(url).version]
    done = subprocess.run([sys.executable, "-c", _OPEN_EACH, *arguments], cwd=tmp_path, capture_output=True, text=True)
    opened, *refusals = done.stdout.splitlines()
    assert opened == plain.manifest.version
    assert ["has format 2, and this release reads up to format 1" in line for line in refusals] == [True] * 6


@pytest.fixture
def second(tmp_path, monkeypatch):
    """What release 90538a5 stored."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("90538a5"), tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text("utf-8"))


def test_a_dataset_of_the_second_release_opens_whole_with_its_history(second):
    store, versions = Store("dataset"), second["versions"]
    assert [verify(store, read_manifest(store, version)) for version in versions.values()] == [{}] * 3
    assert [open_dataset("dataset", name).version for name in ("first", None)] == [
        versions["first"],
        versions["latest"],
    ]
    rows, tokenizer = (
        stored_rows("dataset", "train") + stored_rows("dataset", "val"),
        open_dataset("dataset").tokenizer(),
    )
    assert [tokenizer.decode(row["input_ids"]) for row in rows] == second["texts"]
    assert json.loads(sft("diff", "dataset", "latest", "unpublished", "--json").stdout)["removed"] == 23
    assert len(sft("rejects", "dataset", "--unpublished").stdout.splitlines()) == 1


def test_its_report_is_replaced_and_shows_no_ignored_value(second):
    assert "note 0" in Path("report.html").read_text("utf-8")
    sft("inspect", "dataset", "--report", "report.html")
    assert "note 0" not in Path("report.html").read_text("utf-8") + sft("inspect", "dataset").stdout


def test_its_recipe_gives_the_same_texts_and_sides_in_the_published_ids(second):
    direct.build(Recipe.from_file("recipe.yaml", out="again"))
    old, new = ([row for split in ("train", "val") for row in stored_rows(url, split)] for url in ("dataset", "again"))
    assert [(row["origin"], row["split"], row["n"]) for row in new] == [(r["origin"], r["split"], r["n"]) for r in old]
    published = tokenizers.Tokenizer.from_file("model/tokenizer.json")
    assert [row["input_ids"] for row in new] == [published.encode(text).ids for text in second["texts"]]
    assert new[0]["input_ids"] != old[0]["input_ids"]


def test_its_rollback_holds_the_rows_after_gc(second):
    """The tokenizer that it stored gives its rows again."""
    sft("gc", "dataset", "--keep", 1)
    write_jsonl("raw.jsonl", [{"n": n} for n in [*range(30), 0]])
    (tokenizer,) = Path("dataset/tokenizers").iterdir()
    shutil.copytree(tokenizer, "own")
    Path("own/tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend", "eos_token": "<eos>"}')
    with pytest.raises(sft_core.SftError, match=f"it has the rows of {second['versions']['rolled_back']}"):
        direct.build(Recipe.from_file("recipe.yaml", tokenizer="own"))


def test_a_stored_hold_and_receipt_are_honoured(stored):
    shutil.copytree(STORED.with_name("holds-and-receipts"), ".", dirs_exist_ok=True)
    with pytest.raises(sft_core.SftError, match="it has the rows of"):
        direct.build(Recipe.from_file("recipe.yaml", out="held", max_length=47))
    sft("export", "--recipe", "recipe.yaml", "--out", "exported")
