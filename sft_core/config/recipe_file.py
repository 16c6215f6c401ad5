"""Reads YAML into plain values: a recipe's file, or a mapping on the command line."""

import json
from pathlib import Path
from typing import Any

import yaml

from sft_core.errors import SftError, first_line


class _Loader(yaml.SafeLoader):
    """Notes each key that a mapping has twice. PyYAML would keep the last value, and say nothing."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.repeats: list[tuple[int, str, int]] = []
        """The line, the key, and the line that had it first."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Nothing is merged yet, so a key that overrides one of `<<: *defaults` is here once.
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                line = key.start_mark.line + 1
                if key.value in lines:
                    self.repeats.append((line, key.value, lines[key.value]))
                lines.setdefault(key.value, line)
        return mapping


def read_mapping(text: str, flag: str) -> dict[str, Any]:
    """The value of an option, in JSON or YAML. JSON comes first, since YAML reads a few of its spellings otherwise."""
    try:
        values = json.loads(text)
    except ValueError:
        try:
            values = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            values = None
    if not isinstance(values, dict) or _has_joined_pair(values):
        raise SftError(f"{flag} takes a JSON or YAML mapping. Write it as '{{name: value}}', with that space.")
    return values


def _has_joined_pair(values: dict[Any, Any]) -> bool:
    """YAML reads {factor:4} and {factor=4} as a key with no value."""
    return any(
        _has_joined_pair(value) if isinstance(value, dict) else value is None and bool({":", "="} & set(str(key)))
        for key, value in values.items()
    )


def read_recipe_file(path: str | Path) -> dict[str, Any]:
    try:
        loader = _Loader(Path(path).read_bytes())
        values = loader.get_single_data()
    except OSError as error:
        raise SftError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or first_line(error)
        raise SftError(
            f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {problem}. "
            "Check the indentation, and quote values that hold : or {."
        ) from None
    if repeats := sorted(loader.repeats):
        problems = [f'{path}:{line}: "{key}" is set again, after line {first}.' for line, key, first in repeats]
        raise SftError(f"{' '.join(problems)} Keep one, or join their values under one key.")
    if not isinstance(values, dict):
        raise SftError(f"{path}: a recipe is a YAML mapping. Start with the fields sources, out and tokenizer.")
    return values
