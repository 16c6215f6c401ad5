"""The commands that read raw data."""

import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic_core import to_json
from typer import Option

from sft_core.cli.options import Dask, Direct, Inputs, Json, Overwrite, RecipeFile
from sft_core.cli.settings import Given, takes_settings
from sft_core.config.recipe import Recipe
from sft_core.config.recipe_file import read_recipe_file
from sft_core.config.schema import recipe_schema
from sft_core.config.settings import validate
from sft_core.errors import SftError


def _read_recipe(file: Path | None, inputs: list[str] | None) -> dict[str, Any]:
    """The values of the recipe file, with the inputs as its sources if there are any."""
    values = (read_recipe_file(file) if file else {}) | ({"sources": inputs} if inputs else {})
    if not values.get("sources"):
        raise SftError("There is nothing to read. Name an INPUT, or a --recipe that has sources.")
    return values


def _make_recipe(given: Given, inputs: list[str] | None, file: Path | None, **fallbacks: Any) -> Recipe:
    return validate(Recipe, fallbacks | _read_recipe(file, inputs) | given, str(file or "Bad settings"))


@takes_settings(Recipe)
def init(given: Given, inputs: Inputs = None, recipe_file: RecipeFile = None, force: Overwrite = False) -> None:
    """Write a recipe for these files, and show a row.

    It goes to --out, by default recipe.yaml. Where a file can be read in several ways, a terminal asks which.
    """
    from sft_core.pipeline.first_recipe import draft_recipe
    from sft_core.pipeline.preview import preview as first_rows
    from sft_core.pipeline.workers import skip_slow_imports
    from sft_core.report import first_recipe, terminal
    from sft_core.report.preview import show_preview
    from sft_core.store import outputs

    skip_slow_imports()
    values = _read_recipe(recipe_file, inputs)
    path = given.get("out", "recipe.yaml")
    folder, name = outputs.folder_and_name(path)
    if not force:
        outputs.claim(folder, [name])  # A recipe is there to be edited, so not even one of ours is overwritten.
    dataset = values.get("out", f"{os.path.splitext(path)[0]}-dataset")
    draft = draft_recipe(values | given | {"out": dataset}, first_recipe.ask)
    show_preview(first_rows(draft.recipe(), 1), as_json=False)
    folder.write(name, first_recipe.recipe_text(draft).encode())
    out = terminal.make_console()
    out.print()
    for guess in first_recipe.guesses(draft):
        terminal.say(out, guess, "Check: ", "bold yellow")
    terminal.say(
        out, f"{path}, with max_length: {draft.settings['max_length']}. {draft.about_length}", "Wrote ", "bold"
    )
    terminal.say(out, f"sft prepare --recipe {shlex.quote(path)}", "Next: ", "bold")


@takes_settings(Recipe)
def preview(
    given: Given,
    inputs: Inputs = None,
    recipe_file: RecipeFile = None,
    rows: Annotated[int, Option(min=1, help="Rows to show of each source.")] = 3,
    json: Json = False,
) -> None:
    """Show the first rows with their loss mask.

    They are laid out as the model will see them. Nothing is written.
    """
    from sft_core.pipeline.preview import preview as first_rows
    from sft_core.pipeline.workers import skip_slow_imports
    from sft_core.report.preview import show_extent, show_preview

    skip_slow_imports()
    found = first_rows(_make_recipe(given, inputs, recipe_file, out=os.devnull), rows)
    show_preview(found, json)
    show_extent(found)


@takes_settings(Recipe, "tokenizer", "revision", "trust_remote_code", "template", "template_kwargs", "template_date")
def check_template(given: Given, recipe_file: RecipeFile = None, json: Json = False) -> None:
    """Show what a template trains, or refuses, for each kind of chat."""
    from sft_core.pipeline import template_check
    from sft_core.pipeline.workers import skip_slow_imports
    from sft_core.report.preview import show_template_check

    skip_slow_imports()
    settings = (read_recipe_file(recipe_file) if recipe_file else {}) | given
    show_template_check(template_check.check_template(settings, str(recipe_file or "Bad settings")), json)


@takes_settings(Recipe)
def prepare(
    given: Given,
    inputs: Inputs = None,
    recipe_file: RecipeFile = None,
    direct: Direct = False,
    dask: Dask = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Give the summary and the ledger, and publish nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Publish past a gate, or after a rollback.")] = False,
    rebuild: Annotated[bool, Option("--rebuild", help="Use no cache.")] = False,
    json: Json = False,
) -> None:
    """Build Parquet shards, and publish them as a new version."""
    started, recipe = time.monotonic(), _make_recipe(given, inputs, recipe_file)
    if direct and dask:
        raise SftError("--dask runs through Prefect. Leave out --direct or --dask.")
    from sft_core.cli.bars import showing_progress
    from sft_core.cli.prefect_setup import flow_runner
    from sft_core.pipeline import workers
    from sft_core.pipeline.setup import check_reachable
    from sft_core.report import terminal

    out, err = terminal.make_console(), terminal.make_console(stderr=True)
    check_reachable(recipe)
    with showing_progress(err, "start"):
        if direct:
            from sft_core.pipeline.prepare import build

            workers.skip_slow_imports()
            with workers.pool(recipe.workers):
                summary = build(recipe, dry_run=dry_run, force=force, rebuild=rebuild)
        else:
            run = flow_runner()
            from sft_core.flows import prepare_flow

            summary = run(prepare_flow, recipe, dask, dry_run, force, rebuild)
    terminal.show_warnings(err, summary.warnings)
    if json:
        print(summary.model_dump_json(indent=2))
        return
    terminal.show_counts(out, summary)
    label = "Dry run: nothing published of" if dry_run else "Published" if summary.published else "Nothing new: still"
    label = "Superseded: did not publish" if summary.superseded_by else label
    took = f"{summary.version} at {recipe.out} ({time.monotonic() - started:.1f} s)"
    terminal.say(out, took, f"\n{label} ", "bold green")
    has_losses = bool(summary.records.rejected or summary.records.dropped_parts)
    for command in _next_commands(recipe, recipe_file, has_losses, dry_run):
        terminal.say(out, command, "Next: ", "bold")


def _next_commands(recipe: Recipe, file: Path | None, has_losses: bool, dry_run: bool) -> Iterator[str]:
    url, model = shlex.quote(recipe.out), shlex.quote(recipe.tokenizer)
    if has_losses:
        yield f"sft rejects {url} --unpublished" if dry_run else f"sft rejects {url}"
    if dry_run:
        return
    yield f"sft inspect {url} --report report.html"
    if recipe.is_benchmark:
        yield f"sft eval {url} --model {model}"
    elif recipe.train and file:
        yield f"sft train {url} --recipe {shlex.quote(str(file))}"
    else:
        yield f"sft train {url} --model {model} --out tuned --lora-rank 16"


@takes_settings(Recipe)
def chunk(
    given: Given,
    inputs: Inputs = None,
    recipe_file: RecipeFile = None,
    with_origin: Annotated[bool, Option("--with-origin", help="Add each chunk's file and line.")] = False,
    json: Json = False,
    force: Overwrite = False,
) -> None:
    """Cut parallel text into aligned chunks that fit.

    They go to the JSON Lines file --out, in a seeded order.
    """
    from sft_core.pipeline.chunks import rejects_name, write_chunks
    from sft_core.pipeline.workers import skip_slow_imports

    skip_slow_imports()
    recipe = _make_recipe(given, inputs, recipe_file)
    summary = write_chunks(recipe, with_origin, force)
    written = f"{summary.chunks:,} chunks of {summary.records.kept:,} documents"
    _show_written(summary, json, written, recipe.out, rejects_name(recipe.out))


@takes_settings(Recipe)
def export(
    given: Given, inputs: Inputs = None, recipe_file: RecipeFile = None, json: Json = False, force: Overwrite = False
) -> None:
    """Write the kept records as OpenAI messages, as text, or as TRL's preferences.

    They go to train.jsonl and val.jsonl in the folder --out, split as `prepare` splits them.
    """
    from sft_core.pipeline import export as output
    from sft_core.pipeline.workers import skip_slow_imports

    skip_slow_imports()
    recipe = _make_recipe(given, inputs, recipe_file)
    summary = output.export(recipe, force)
    written = f"{summary.lines['train']:,} training and {summary.lines['val']:,} validation records"
    _show_written(summary, json, written, recipe.out, f"{recipe.out.rstrip('/')}/{output.REJECTS}")


def schema() -> None:
    """Print the JSON Schema of a recipe, for editors."""
    print(to_json(recipe_schema(), indent=2).decode())


def _show_written(summary: Any, as_json: bool, written: str, url: str, rejects: str) -> None:
    from sft_core.report import terminal

    out, records = terminal.make_console(), summary.records
    terminal.show_warnings(terminal.make_console(stderr=True), summary.warnings)
    if as_json:
        print(to_json(summary, indent=2, exclude={"warnings"}).decode())
        return
    terminal.say(out, f"Wrote {written} to {url}.")
    if losses := records.rejected | records.dropped_parts:
        lost = ", ".join(f"{times:,} {reason}" for reason, times in losses.items())
        terminal.say(out, f"Left out: {lost}. They are listed in {rejects}.")
