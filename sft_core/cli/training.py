"""`sft train` and `sft eval`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

import sft_core
from sft_core.cli.options import Direct, Json, Overwrite, Url, Version
from sft_core.cli.settings import Given, takes_settings
from sft_core.config.evaluation import EvaluationSettings
from sft_core.config.recipe_file import read_recipe_file
from sft_core.config.settings import validate
from sft_core.config.training import Training
from sft_core.errors import SftError
from sft_core.loader.dataset import open_dataset
from sft_core.train import launch
from sft_core.train.out_folder import check_out


@takes_settings(Training)
def train(
    given: Given,
    url: Url,
    recipe: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Its `train` section; options override it.")
    ] = None,
    version: Version = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the steps, tokens and memory, and load no weights.")
    ] = False,
    direct: Direct = False,
    json: Json = False,
) -> None:
    """Fine-tune a model on a dataset. The same command again resumes from the last checkpoint."""
    section = (read_recipe_file(recipe).get("train") if recipe else None) or {}
    if not isinstance(section, dict):
        raise SftError(f"{recipe}: train is a mapping of settings. Start it with the fields model and out.")
    settings = validate(Training, section | given, str(recipe or "Bad settings"))
    launch.check_installed()
    check_out(settings)
    from sft_core.report import terminal, training

    if dry_run:
        from sft_core.train.estimate import estimate

        found = estimate(url, version, settings)
        if json:
            print(found.model_dump_json(indent=2))
        else:
            training.show_estimate(terminal.make_console(), found)
        return
    if "LOCAL_RANK" in os.environ and not direct:
        raise SftError("Under torchrun or accelerate launch, every rank would start a flow of its own. Add --direct.")
    open_dataset(url, version)
    from sft_core.cli.bars import showing_progress
    from sft_core.cli.prefect_setup import flow_runner

    with showing_progress(terminal.make_console(stderr=True), "start"):
        if direct:
            result = launch.train(url, version, settings)
        else:
            run = flow_runner()
            from sft_core.flows import train_flow

            result = run(train_flow, url, settings, version)
    if os.environ.get("RANK", "0") != "0":
        return
    if json:
        print(result.model_dump_json(indent=2))
    else:
        training.show_result(terminal.make_console(), result, settings.out, has_adapter=bool(settings.lora_rank))


@takes_settings(EvaluationSettings)
def evaluate(
    given: Given,
    url: Url,
    version: Version = None,
    out: Annotated[
        str | None, Option(metavar="URL", help="A folder for eval.json, which has every generation and its reference.")
    ] = None,
    report: Annotated[str | None, Option(metavar="FILE.html", help="Write the scores and answers as a page.")] = None,
    force: Overwrite = False,
    json: Json = False,
) -> None:
    """Score a model on the validation rows, or compare two: the loss, and greedy answers against the references."""
    from sft_core.cli.bars import showing_progress
    from sft_core.report import scores, terminal

    with showing_progress(terminal.make_console(stderr=True), "eval"):
        result = sft_core.evaluate(url, version=version, out=out, report=report, force=force, **given)
    if json:
        print(result.model_dump_json(indent=2))
    else:
        scores.show_evaluation(terminal.make_console(), result)
