"""The `prompt` setting: text with {column} placeholders."""

import string
from collections.abc import Mapping


class Prompt:
    """Unlike `str.format`, it takes any column name, and never looks up an attribute or an index."""

    def __init__(self, text: str) -> None:
        self._parts = [(literal, name) for literal, name, _, _ in string.Formatter().parse(text)]
        self.in_order = [name for _, name in self._parts if name]
        """With a name that is written twice given twice."""
        self.names = set(self.in_order)

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(literal + values[name] if name else literal for literal, name in self._parts)
