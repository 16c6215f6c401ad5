"""Runs the manual's `bash`, `python` and `yaml` blocks. `sh` blocks need a cluster or run forever."""

import json
import os
import re
import shutil
import subprocess

import jsonschema
import pytest
import yaml

from sft_core import Recipe, Source, Training
from sft_core.pipeline import prepare as direct
from sft_core.stages.encode.templates import builtin
from tests.servers import BIN
from tests.support import ROOT, SMOL, sft

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(bash|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_the_examples_run(page, tmp_path, monkeypatch, bucket, model):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for recipe in tmp_path.glob("examples/*.yaml"):
        recipe.write_text(recipe.read_text("utf-8").replace(SMOL, model), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    monkeypatch.setattr(builtin, "_templates", dict(builtin._templates))
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        # For speed: a tiny model with the same tokenizer, and no temporary Prefect server.
        code = re.sub(
            r"^(sft (?:prepare|train|score)) ", r"\1 --direct ", code.replace(SMOL, model), flags=re.MULTILINE
        )
        code = code.replace("s3://my-bucket", bucket)
        if language == "bash":
            done = subprocess.run(["bash", "-euc", code], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        elif language == "python":
            exec(code, {})
        else:
            (tmp_path / "recipe.yaml").write_text(code)
            assert direct.build(Recipe.from_file("recipe.yaml")).records.rejected == {}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [title.lower().replace(",", "").replace(" ", "-") for title in titles], (
                    f"{page.name}: {anchor}"
                )


def test_every_setting_template_and_reason_is_documented():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("sft_core/**/*.py"))
    reasons = set(re.findall(r'(?:RecordError\(\s*|drop_part\([\w.]+, |expected_reasons = \(|notes\[)"(\w+)"', source))
    expected = {
        "recipes": [*Recipe.model_fields, *Source.model_fields],
        "training": Training.model_fields,
        "templates": builtin.template_names(),
        "inputs": reasons,
    }
    for page, names in expected.items():
        text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
        assert [name for name in names if f"`{name}`" not in text] == []


def test_the_published_schema_is_current_and_takes_the_example_recipes():
    schema = json.loads((ROOT / "docs" / "recipe.schema.json").read_text("utf-8"))
    assert schema == json.loads(sft("schema").stdout)
    validator = jsonschema.Draft202012Validator(schema)
    for path in [
        *ROOT.glob("examples/*.yaml"),
        ROOT / "deployments/recipe.yaml",
        ROOT / "deployments/translation.yaml",
    ]:
        validator.validate(yaml.safe_load(path.read_text("utf-8")))
    assert not any(map(validator.is_valid, [{"max_lenght": 9}, {"overlong": "cut"}, {"sources": [{"pth": "a"}]}]))


def test_help_has_groups_and_no_python_types():
    text = sft("prepare", "--help").stdout + sft("train", "--help").stdout
    assert {"Parallel text:", "LoRA:"} <= set(text.splitlines())
    assert not re.search(r"<(list|str|int|float)", text)
