"""The commands that read raw data."""

import contextlib
import shlex
import time
from collections import Counter
from typing import Annotated

import orjson
from typer import Option

from sft_core.cli.options import Dask, Direct, Json, RecipeValues, takes_data_options
from sft_core.errors import SftError
from sft_core.rows import as_lists

_LOSSES_SHOWN = 5
NoFlow = Annotated[bool, Option("--direct", hidden=True)]
"""Accepted and without effect, so that the options of `prepare` can be reused as they are."""


@takes_data_options
def preview(
    given: RecipeValues,
    rows: Annotated[int, Option(min=1, help="Rows to show of each source.")] = 3,
    json: Json = False,
    direct: NoFlow = False,
) -> None:
    """Show the first rows with their loss mask.

    They are laid out as the model will see them. Nothing is written.
    """
    from sft_core.build.dry import DryRun
    from sft_core.build.workers import go_without_torch
    from sft_core.report import terminal
    from sft_core.report.spans import Viewer

    go_without_torch()
    run, out, err = DryRun(given.recipe(out="."), fast=False), terminal.make_console(), terminal.make_console(True)
    viewer, barren = Viewer(run.bundle.files["tokenizer.json"], run.bundle.template_ids), []
    previews = list(run.preview(rows))
    if json:
        shown = [
            {"source": s.name, "origin": o, **as_lists(tokens)} for s, found in previews for o, tokens in found.rows
        ]
        print(orjson.dumps({"rows": shown}).decode())
    else:
        out.print(terminal.legend(out))
    for source, found in previews:
        if not json:
            terminal.say(out, f"{source.name}, schema {', '.join(found.schemas) or 'unknown'}", "\nSource ", "bold")
            for origin, tokens in found.rows:
                terminal.show_row(out, origin, viewer.spans(tokens), tokens)
        terminal.show_warnings(err, found.warnings)
        losses = [f"{origin}: {loss.reason}: {loss.detail}" for origin, loss in found.losses[:_LOSSES_SHOWN]]
        if found.rows:
            terminal.show_warnings(err, losses)
        else:
            barren.append(f"{source.path} gives no rows. {losses[0] if losses else 'It is empty: check the path.'}")
    if barren:
        raise SftError("\n".join(barren))
    read = sum(found.read for _, found in previews)
    terminal.say(
        err, f"\nOnly the first {read:,} records were checked. --rows shows more, and `sft prepare` checks all."
    )


@takes_data_options
def prepare(given: RecipeValues, direct: Direct = False, dask: Dask = None, json: Json = False) -> None:
    """Build Parquet shards, and publish them as a new version."""
    started, recipe = time.monotonic(), given.recipe()
    if direct and dask:
        raise SftError("--dask runs through Prefect. Leave out --direct or --dask.")
    from sft_core.build import head_start, workers
    from sft_core.build.plan import check_reachable
    from sft_core.cli.bars import showing_progress
    from sft_core.cli.prefect_setup import flow_runner
    from sft_core.report import terminal

    out, err = terminal.make_console(), terminal.make_console(stderr=True)
    check_reachable(recipe)
    with showing_progress(err, "start"):
        if direct:
            from sft_core.build.direct import build

            with workers.pool(recipe.workers):
                summary = build(recipe)
        else:
            with flow_runner() as run, contextlib.nullcontext() if dask else head_start.begin(recipe):
                from sft_core.flows import prepare_flow

                summary = run(prepare_flow, recipe, dask)
    terminal.show_warnings(err, summary.warnings)
    if json:
        print(summary.model_dump_json(indent=2))
        return
    terminal.show_counts(out, summary)
    label = "\nPublished " if summary.published else "\nNothing new: still "
    terminal.say(out, f"{summary.version} at {recipe.out} ({time.monotonic() - started:.1f} s)", label, "bold green")
    url, model = shlex.quote(recipe.out), shlex.quote(recipe.tokenizer)
    losses = [f"sft rejects {url}"] if summary.records.rejected or summary.records.dropped_parts else []
    for command in (
        *losses,
        f"sft inspect {url} --report report.html",
        f"sft train {url} --model {model} --out tuned --lora-rank 16",
    ):
        terminal.say(out, command, "Next: ", "bold")


@takes_data_options
def chunk(
    given: RecipeValues,
    with_origin: Annotated[bool, Option("--with-origin", help="Add each chunk's document, to group by.")] = False,
    json: Json = False,
    direct: NoFlow = False,
) -> None:
    """Cut parallel text into aligned chunks that fit.

    They go to the JSON Lines file --out, in a seeded order.
    """
    from sft_core.build.dry import DryRun, rejects_name
    from sft_core.build.workers import go_without_torch
    from sft_core.report import terminal

    go_without_torch()
    recipe, out = given.recipe(), terminal.make_console()
    count, found = DryRun(recipe, fast=True).write_chunks(with_origin)
    terminal.show_warnings(terminal.make_console(stderr=True), found.warnings)
    rejected, parts = (Counter(loss.reason for _, loss in found.losses if loss.whole == w) for w in (True, False))
    if json:
        records = {
            "read": found.read,
            "kept": found.read - rejected.total(),
            "rejected": rejected,
            "dropped_parts": parts,
        }
        print(orjson.dumps({"chunks": count, "records": records}, option=orjson.OPT_INDENT_2).decode())
        return
    terminal.say(out, f"Wrote {count:,} chunks of {found.read - rejected.total():,} documents to {recipe.out}.")
    if found.losses:
        lost = ", ".join(f"{times:,} {reason}" for reason, times in (rejected + parts).items())
        terminal.say(out, f"Lost: {lost}. They are listed in {rejects_name(recipe.out)}.")
