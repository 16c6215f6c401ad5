"""`sft score` and `sft suspects`."""

import os
from collections.abc import Iterable
from typing import Annotated

import orjson
from typer import Option

import sft_core
from sft_core.cli.options import Direct, Json, Overwrite, Url, Version
from sft_core.cli.settings import Given, takes_settings
from sft_core.config.scoring import Scoring, SuspectSearch
from sft_core.config.settings import validate
from sft_core.escapes import escaped_json
from sft_core.loader.dataset import open_dataset
from sft_core.scoring import launch
from sft_core.store.storage import Store


@takes_settings(Scoring)
def score(
    given: Given,
    url: Url,
    version: Version = None,
    as_list: Annotated[bool, Option("--list", help="Then print each row's loss, as JSON Lines.")] = False,
    direct: Direct = False,
    json: Json = False,
) -> None:
    """Store a model's scores of each row beside the dataset. Rows that have them are not computed again."""
    from sft_core.cli.bars import showing_progress
    from sft_core.cli.prefect_setup import flow_runner
    from sft_core.report import terminal
    from sft_core.scoring.listing import list_losses
    from sft_core.train.launch import check_installed

    settings = validate(Scoring, given, "Bad settings")
    check_installed()
    version = open_dataset(url, version).version
    with showing_progress(terminal.make_console(stderr=True), "start"):
        if direct or as_list or "LOCAL_RANK" in os.environ:
            result = launch.score(url, version, settings)
        else:
            run = flow_runner()
            from sft_core.flows import score_flow

            others = settings.model_dump(exclude={"model", "top_k"}, exclude_defaults=True)
            result = run(score_flow, url, settings.model, settings.top_k, version, others)
    if os.environ.get("RANK", "0") != "0":
        return
    if as_list:
        _print_lines(list_losses(Store(url), result))
    elif json:
        print(result.model_dump_json(indent=2))
    else:
        counts = f"Scored {result.scored:,} rows of version {result.dataset_version}, and reused {result.reused:,}."
        terminal.say(terminal.make_console(), f"{counts} The scores are in {result.folder}.")


@takes_settings(SuspectSearch)
def suspects(
    given: Given,
    url: Url,
    version: Version = None,
    report: Annotated[str | None, Option(metavar="FILE.html", help="Also write them as a page to review.")] = None,
    force: Overwrite = False,
) -> None:
    """Print the records that are most likely to be wrong, worst first, as JSON Lines for `exclude`."""
    from sft_core.cli.bars import showing_progress
    from sft_core.report import terminal

    settings = validate(SuspectSearch, given, "Bad settings")
    with showing_progress(terminal.make_console(stderr=True), "start"):
        found = sft_core.find_suspects(url, version=version, report=report, force=force, **settings.model_dump())
    _print_lines(suspect.model_dump() for suspect in found)


def _print_lines(lines: Iterable[object]) -> None:
    for line in lines:
        print(escaped_json(orjson.dumps(line).decode()))
