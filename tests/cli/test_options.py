"""The options that are derived from the settings."""

import datetime
import json
import re
from typing import Annotated, Literal

import pytest
import typer
from pydantic import Field
from typer.testing import CliRunner

from sft_core import Recipe, SftError, Training
from sft_core.cli import app
from sft_core.cli.command import Command
from sft_core.cli.settings import takes_settings
from sft_core.config.settings import Option, validate
from tests.support import sft


class Validated(Exception):
    """Ends a command once it has its settings."""


@pytest.fixture
def settings_of(monkeypatch, tmp_path):
    """The settings that a command would run with. The recipe is written as JSON, which is YAML too."""

    def stop(settings):
        raise Validated(settings)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sft_core.cli.training.check_out", stop)
    monkeypatch.setattr("sft_core.pipeline.setup.check_reachable", stop)

    def run(*words, **recipe):
        (tmp_path / "r.yaml").write_text(json.dumps(recipe))
        with pytest.raises(Validated) as stopped:
            sft(words[0], "--direct", "--recipe", "r.yaml", *words[1:])
        return stopped.value.args[0]

    return run


@pytest.fixture
def training(settings_of):
    return lambda *words, **section: settings_of("train", *words, train={"model": "m", "out": "o", **section})


def refusal(*words):
    return sft("train", "--direct", "--model", "m", "--out", "o", *words, status=2).stderr


def test_a_new_field_is_an_option_with_its_help_and_group():
    class Extended(Training):
        loss: Annotated[Literal["sft", "dpo"], Option("Imitation")] = "sft"
        """What is minimised."""
        idol: Annotated[str | None, Option("Imitation", "NAME")] = None
        """The model to imitate."""
        pull: float = Field(0.1, gt=0)
        """How near to stay."""

    seen, extended = [], typer.Typer(rich_markup_mode=None, add_completion=False)
    extended.command("train", cls=Command)(takes_settings(Extended)(lambda given: seen.append(given)))
    text = " ".join(CliRunner().invoke(extended, ["--help"]).output.split())
    assert "Imitation: --loss sft|dpo What is minimised. Default: sft. --idol NAME The model to imitate." in text
    assert "--pull X How near to stay. Default: 0.1. --help" in text
    CliRunner().invoke(extended, ["--loss", "dpo", "--pull", "0.5"])
    assert seen == [{"loss": "dpo", "pull": 0.5}]


@pytest.mark.parametrize(
    ("command", "model", "without"),
    [("train", Training, set()), ("prepare", Recipe, {"sources", "gates", "train", "recipe_format"})],
)
def test_every_setting_is_described_and_has_an_option_of_its_name(command, model, without):
    flags = {flag for option in typer.main.get_command(app).commands[command].params for flag in option.opts}
    names = {flag.removeprefix("--").replace("-", "_") for flag in flags} | {"columns", "roles"}
    assert set(model.model_fields) - names == without
    assert [name for name, field in model.model_fields.items() if not field.description] == []


def test_options_that_are_left_out_change_nothing(training, settings_of):
    section = {"compile": False, "gradient_checkpointing": True, "trust_remote_code": True, "report_to": ["wandb"]}
    section |= {"config_overrides": {"a": 1}, "microbatch_tokens": 64, "seed": 3, "batching": "packing"}
    assert training("data", **section) == Training(model="m", out="o", **section)
    recipe = {"sources": ["a"], "out": "o", "tokenizer": "t", "dedup": False, "strip": [], "roles": {"b": "user"}}
    assert settings_of("prepare", **recipe) == Recipe(**recipe)


def test_options_override_the_recipe_even_with_a_default_or_a_zero(training):
    words = [
        "data",
        "--seed",
        "0",
        "--no-trust-remote-code",
        "--microbatch-tokens",
        "auto",
        "--report-to",
        "wandb,mlflow",
    ]
    found = training(*words, seed=3, trust_remote_code=True, microbatch_tokens=64)
    assert found == Training(model="m", out="o", report_to=["wandb", "mlflow"])
    assert training("data", "--microbatch-tokens", 512).microbatch_tokens == 512


def test_a_build_takes_lists_pairs_mappings_and_dates(settings_of):
    words = "a b --out o --tokenizer t --column prompt=q=1 --column completion=x --column completion=y --role bot=user"
    words += " --no-dedup --no-header --keep 1 --keep id --chunk-lines 2 --template-date 2020-02-03 --strip <eos>"
    assert settings_of("prepare", *words.split(), "--template-kwargs", "{enable_thinking: false}") == Recipe(
        sources=["a", "b"],
        out="o",
        tokenizer="t",
        columns={"prompt": "q=1", "completion": ["x", "y"]},
        roles={"bot": "user"},
        dedup=False,
        header=False,
        keep=["1", "id"],
        chunk_lines=2,
        template_date=datetime.date(2020, 2, 3),
        strip=["<eos>"],
        template_kwargs={"enable_thinking": False},
    )


@pytest.mark.parametrize("name", ["compile", "gradient-checkpointing"])
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("data --{}", True),
        ("--{} data", True),
        ("--{} --seed 1 data", True),
        ("--{} -- data", True),
        ("--no-{} data", False),
        ("--{} auto data", "auto"),
        ("data --{} true", True),
        ("--{} False data", False),
        ("--{}=false data", False),
        ("--{0} --no-{0} data", False),
        ("--no-{0} data --{0}", True),
    ],
)
def test_a_switch_is_a_flag_or_takes_a_value(training, name, words, expected):
    field = name.replace("-", "_")
    assert getattr(training(*words.format(name).split(), **{field: not expected}), field) == expected


def test_the_value_of_another_option_is_no_switch(training):
    found = training("--revision", "--no-compile", "data")
    assert (found.revision, found.compile) == ("--no-compile", "auto")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data --compile maybe", "compile: Input should be true, false or auto"),
        ("--compile maybe --gradient-checkpointing data", "compile: Input should be true, false or auto"),
        ("data --gradient-checkpointing=", "gradient_checkpointing: Input should be true, false or auto"),
        ("data --microbatch-tokens 0", "microbatch_tokens: Input should be a whole number from 1 up, or auto"),
        ("data --microbatch-tokens 4k", "microbatch_tokens: Input should be a whole number from 1 up, or auto"),
    ],
)
def test_a_wrong_value_of_a_union_gets_one_sentence(words, message):
    assert refusal(*words.split()).split() == f"error: Bad settings: {message}".split()


def test_a_negative_switch_takes_no_value():
    assert "does not take a value" in refusal("data", "--no-compile=true")


@pytest.mark.parametrize(
    "texts",
    [
        ['{"rope":{"type":"yarn","theta":1e6},"eps":[1e-5]}'],
        ["{rope: {type: yarn, theta: 1e6}, eps: [1e-5]}"],
        ["rope: {type: yarn, theta: 1.0e6}", "eps: [0.00001]"],
    ],
)
def test_a_mapping_is_json_or_yaml(training, texts):
    found = training("data", *(f"--config-overrides={text}" for text in texts))
    assert found.config_overrides == {"rope": {"type": "yarn", "theta": 1e6}, "eps": [1e-5]}


@pytest.mark.parametrize("text", ["factor=4", "{factor:4}", "{rope: {factor=4}}", "{a: 1", "[1]", ""])
def test_what_is_no_mapping_is_refused(text):
    assert "--config-overrides takes a JSON or YAML mapping" in refusal("data", "--config-overrides", text)


def test_eval_has_no_recipe_and_so_requires_its_model():
    assert re.search("--model or --endpoint", sft("eval", "data", status=2).stderr)


def test_another_trainers_setting_is_pointed_to_ours():
    with pytest.raises(SftError, match=r'"warmup_steps". Use "warmup_fraction"'):
        validate(Training, {"model": "a", "out": "b", "warmup_steps": 10}, "recipe.yaml")
