"""`sft check-serving`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from sft_core.cli.options import Json, Url, Version

if TYPE_CHECKING:
    from rich.console import Console

    from sft_core.evaluation.serving.check import Difference, ServingCheck, Token


def check_serving(
    url: Url,
    endpoint: Annotated[str, Option(metavar="ADDRESS", help="The server, such as http://127.0.0.1:8080/v1.")],
    version: Version = None,
    prompts: Annotated[int, Option(min=1, help="The most prompts to check.")] = 200,
    served_model: Annotated[str | None, Option(metavar="NAME", help="Which, if the server has several.")] = None,
    json: Json = False,
) -> None:
    """Check that a server gives the model the ids that it was trained on, and that the model stops."""
    from sft_core.cli.bars import showing_progress
    from sft_core.evaluation.serving import check
    from sft_core.evaluation.serving.endpoint import Endpoint
    from sft_core.pipeline.workers import skip_slow_imports
    from sft_core.report.terminal import make_console

    skip_slow_imports()
    with showing_progress(make_console(stderr=True), "read"):
        result = check.check_serving(url, version, Endpoint(endpoint, served_model), prompts)
    if json:
        print(result.model_dump_json(indent=2))
    else:
        _show(make_console(), result)
    if not result.passed:
        raise typer.Exit(2)


def _show(console: "Console", result: "ServingCheck") -> None:
    from sft_core.report.terminal import say

    summary = f"{result.checked:,} prompt(s) checked on {result.model}, by their {result.compared}"
    say(console, f"{summary}: {result.different:,} differ.", *(("", "") if result.passed else ("failed: ", "bold red")))
    for cause, count in result.causes.items():
        examples = [example for example in result.examples if example.cause == cause]
        say(console, f"{cause}, in {count:,} prompt(s)", "\nLikely cause: ", "bold")
        for example in examples:
            for line in _lines(example):
                say(console, line)
        say(console, examples[0].remedy, "Remedy: ", "bold")
    say(console, result.stopping, "\n" if result.causes else "")
    for note in result.notes:
        say(console, note, "note: ", "yellow")


def _lines(example: "Difference") -> list[str]:
    served = "refused" if example.served_length is None else f"{example.served_length:,} served"
    place = "" if example.position is None else f", first at token {example.position:,}"
    lines = [f"  {example.origin} ({example.split}): {example.trained_length:,} tokens trained, {served}{place}"]
    if example.trained or example.served:
        lines += [f"    after    {_quoted(example.before)}"] if example.before else []
        lines += [f"    trained  {_tokens(example.trained)}", f"    served   {_tokens(example.served)}"]
    return lines


def _tokens(tokens: list["Token"]) -> str:
    return "  ".join(f"{_quoted(token.text or '')}={token.id}" for token in tokens) or "(the end)"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
