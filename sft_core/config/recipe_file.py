"""Reads a recipe's YAML file into plain values."""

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
