"""What a field's type and docstring do not say about its option on the command line."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """Goes in a field's `Annotated`. A field without one has an option too, in the first group."""

    group: str | None = None
    """The heading that `--help` lists it under."""
    metavar: str | None = None
    """What `--help` calls its value. Default: from the type."""
    pair_flag: str | None = None
    """The flag that gives one entry of a mapping as NAME=VALUE. Default: the mapping is written in JSON or YAML."""
    if_repeated: str | None = None
    """The remedy, where a second value is a mistake. Default: the last one holds."""


class NoOption:
    """Goes in the `Annotated` of a field that only a recipe sets."""
