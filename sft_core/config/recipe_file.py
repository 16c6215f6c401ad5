"""Reads a recipe's YAML file into plain values."""

from pathlib import Path
from typing import Any

import yaml

from sft_core.errors import SftError, first_line


def read_recipe_file(path: str | Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise SftError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or first_line(error)
        raise SftError(
            f"{path}:{mark.line + 1 if mark else 1}: not valid YAML: {problem}. "
            "Check the indentation, and quote values that hold : or {."
        ) from None
    if not isinstance(values, dict):
        raise SftError(f"{path}: a recipe is a YAML mapping. Start with the fields sources, out and tokenizer.")
    return values
