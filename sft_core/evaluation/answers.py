"""Takes an answer apart into its reasoning, its text and its tool calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Call(NamedTuple):
    name: str
    arguments: Any
    """Parsed. Text, if they are not well formed."""


@dataclass(frozen=True)
class Answer:
    text: str
    """All of it, as the model writes it, without its stop token and the white space at its edges."""
    content: str
    """Without reasoning and calls."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    stopped: bool = True
    """False if it was cut off."""


class AnswerReader:
    """Reads answers in the syntax of one tokenizer's chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @property
    def has_reasoning(self) -> bool:
        """Whether the template has a place for it."""
        return False

    def read(self, text: str, prompt: str, stopped: bool = True) -> Answer:
        """The prompt may have opened the reasoning."""
        return Answer(text.strip(), text.strip(), stopped=stopped)
