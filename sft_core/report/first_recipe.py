"""Writes the recipe that `sft init` drafted, with its comments, and asks what the draft cannot know."""

import sys
import textwrap
from collections.abc import Iterator

from rich.prompt import IntPrompt

from sft_core.data.advice import Advice, as_yaml
from sft_core.pipeline.first_recipe import DraftSource, FirstRecipe
from sft_core.report import terminal


def ask(question: str, ways: list[Advice]) -> Advice | None:
    """None where nobody is there to answer."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return None
    console = terminal.make_console()
    terminal.say(console, question, "\n")
    for number, way in enumerate(ways, 1):
        terminal.say(console, way, f"  {number}. ", "bold")
    numbers = [str(number) for number in range(1, len(ways) + 1)]
    return ways[IntPrompt.ask("Which is it?", console=console, choices=numbers, default=1) - 1]


def recipe_text(draft: FirstRecipe) -> str:
    lines = ["sources:", *(line for source in draft.sources for line in _source_lines(source))]
    for name, value in draft.settings.items():
        lines += _comment(draft.about_length, "") if name == "max_length" else ()
        lines.append(f"{name}: {as_yaml(value)}")
    return "\n".join(lines) + "\n"


def _source_lines(source: DraftSource) -> Iterator[str]:
    settings, indent = dict(source.settings), "    "
    yield f"  - path: {as_yaml(settings.pop('path'))}"
    for decision in source.decisions:
        yield from _comment(f"{decision.chosen.condition}:", indent)
        for name in decision.chosen.settings:
            if settings.get(name) == decision.chosen.settings[name]:
                yield f"{indent}{name}: {as_yaml(settings.pop(name))}"
        for way in decision.others:
            yield from _comment(f"{way.condition}, use this instead:", indent)
            yield from (f"{indent}# {name}: {as_yaml(value)}" for name, value in way.settings.items())
    for name, value in settings.items():
        if name == "ignore" and source.ignored:
            yield from _comment("Not trained. `sft preview` says how to use one that you take off this list.", indent)
        yield f"{indent}{name}: {as_yaml(value)}"


def _comment(text: str, indent: str) -> list[str]:
    """A column's name may hold a line break, which would end the comment."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(printable, 116, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")


def guesses(draft: FirstRecipe) -> Iterator[str]:
    for source in draft.sources:
        for decision in source.decisions:
            if not decision.is_asked:
                others = f" {len(decision.others)} other reading(s) are in the comments." * bool(decision.others)
                yield f"{source.settings['path']}: took the likeliest reading. {decision.chosen}{others}"
