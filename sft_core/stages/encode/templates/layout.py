"""What the encoder asks of a template."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from sft_core.data.records import Message, Notes, Tools, Variables
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.tokens.engine import Parts

Draft = TypeVar("Draft")
WARNING = "warning"
"""The key of a note that tells of no lost part, and becomes a warning."""


class Layout(Protocol[Draft]):
    repeats_history: bool
    """Whether the rows of one chat repeat its earlier turns."""

    def draft(self, messages: list[Message], tools: Tools, notes: Notes, variables: Variables = None) -> list[Draft]:
        """The rows of a chat that ends with a trained answer, as text. Raises RecordError."""

    def parts(self, draft: Draft) -> Parts:
        """A row's text, untrained and trained in turn."""

    def by_weight(self, draft: Draft) -> dict[float, Draft]:
        """For each weight other than 1 in a row: the same row, with only the answers of that weight trained."""

    def tokenize(self, drafts: Sequence[Draft]) -> Rows:
        """The rows of many chats at once."""
