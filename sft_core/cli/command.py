"""What Typer's commands lack: flags that may take a value, and plain `--help` with the options in groups."""

import math
import re
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

_TYPES = {"<str>": "TEXT", "<int>": "N", "<int range>": "N", "<float>": "X"}
_FEW_OPTIONS = 15
"""So few are listed in one group."""


def _is_switch(option: TyperOption) -> bool:
    """A switch is written as --compile, as --no-compile, or as --compile VALUE."""
    return not option.is_flag and option.opts[-1] == option.opts[0].replace("--", "--no-", 1)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self._with_switch_values(ctx, args))

    def _with_switch_values(self, ctx: Any, args: list[str]) -> list[str]:
        """Gives each switch a value, so that Typer can parse it as any other option."""
        options = {flag: p for p in self.params if isinstance(p, TyperOption) and not p.is_flag for flag in p.opts}
        words, arguments = list(args), 0
        undecided: list[int] = []  # The places of switches before a word that may be an argument, or a wrong value.
        places = iter(range(len(args)))
        for place in places:
            flag, equals, _ = args[place].partition("=")
            following = args[place + 1] if place + 1 < len(args) else "--"
            option = options.get(flag)
            if flag == "--":
                arguments += len(list(places))
            elif option is None:
                arguments += not flag.startswith("-")
            elif _is_switch(option) and flag == option.opts[1]:
                if equals:
                    ctx.fail(f"Option {flag!r} does not take a value.")
                words[place] = f"{option.opts[0]}=false"
            elif equals:
                continue
            elif not _is_switch(option) or following in str(option.metavar).split("|"):
                next(places, None)  # The next word is its value.
            else:
                words[place] = f"{flag}=true"
                undecided += [] if following.startswith("-") else [place]
        for place in undecided[: int(max(0, arguments - self._most_arguments()))]:
            words[place] = args[place]
        return words

    def _most_arguments(self) -> float:
        return sum(math.inf if p.nargs < 0 else p.nargs for p in self.params if isinstance(p, TyperArgument))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usage, text = record
                if not isinstance(parameter, TyperOption):
                    sections["Arguments"].append((usage.split()[0].upper(), text))
                    continue
                if _is_switch(parameter):
                    usage = f"{parameter.opts[0]} [{parameter.metavar}] / {parameter.opts[1]}"
                usage = re.sub("<.*>", lambda found: _TYPES.get(found[0], found[0][1:-1]), usage)
                group = parameter.rich_help_panel if len(self.params) > _FEW_OPTIONS else None
                sections.setdefault(group or "Options", []).append((usage, text))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
