"""Advice: settings that can be pasted into a recipe, and the stop that offers one for each reading of a source."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sft_core.errors import SftError

_BARE = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[^\W\d]([\w .*-]*[\w*])?")


class Advice(NamedTuple):
    condition: str
    """When it is right, as in "If the model needs it"."""
    settings: dict[str, Any]
    """Each has its whole new value."""
    is_guess: bool = True
    """Whether `sft init` may choose it unasked."""

    def __str__(self) -> str:
        settings = " and ".join(f"{name}: {as_yaml(value)}" for name, value in self.settings.items())
        return f"{self.condition}, set {settings}."


class AmbiguousError(SftError):
    """A source can be read in several ways, and its data speaks against the default. The likeliest way is first."""

    def __init__(self, problem: str, advice: Sequence[Advice] = ()) -> None:
        super().__init__(" ".join([problem, *map(str, advice)]))
        self.problem, self.advice = problem, list(advice)

    def __reduce__(self) -> tuple[type, tuple[str, list[Advice]]]:
        return AmbiguousError, (self.problem, self.advice)


def as_yaml(value: Any) -> str:
    """On one line, and with no quotes that YAML can do without."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    written = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in written)
