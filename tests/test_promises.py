"""What users rely on: the public surface, and the files that earlier releases stored."""

import dataclasses
import inspect
import json
import shutil

import pytest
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
from tests.support import ROOT, stored_rows

STORED = ROOT / "tests" / "stored" / "format-1"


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


def test_the_public_surface_is_the_frozen_one():
    assert list(surface()) == (ROOT / "tests" / "surface.txt").read_text("utf-8").splitlines()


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
