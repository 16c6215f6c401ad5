"""Reads a value that a template or a model wrote into a text."""

import ast
import json
from typing import Any


def read_literal(text: str, default: Any = None) -> Any:
    """The value of JSON, or of what Python's `repr` gives for it. `default` if the text is neither."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return default
