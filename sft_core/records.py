"""The one record type that moves from ingest to encoding, and the ledger of what is lost on the way."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sft_core.errors import RecordError

Tools = list[dict[str, Any]] | None
Notes = dict[str, str]
"""Parts dropped from a record that is kept, as reason: detail."""


@dataclass(slots=True)
class Message:
    role: str
    content: str
    train: bool = False
    extra: dict[str, Any] | None = None
    """Any of `reasoning_content`, `tool_calls`, `tool_call_id` and `name`, as chat templates expect them."""

    def as_context(self) -> "Message":
        return Message(self.role, self.content, False, self.extra)


@dataclass(slots=True)
class Record:
    """A chat; or plain text, as one message; or a parallel document, as a user and an assistant message."""

    kind: Literal["chat", "text", "parallel"]
    messages: list[Message]
    tools: Tools = None
    line: int = 0
    """The line or record number, counted from 1 at the start of the partition."""
    group: str | None = None
    """What ties this record to others on one side of the split. None: its content does."""
    digest: bytes = b""
    """Set by cleaning: 16 bytes that identify the content, then 8 that identify the group."""


class Loss(NamedTuple):
    line: int
    reason: str
    detail: str
    whole: bool
    """True for a rejected record, False for a part dropped from a record."""


@dataclass
class Ledger:
    losses: list[Loss] = field(default_factory=list)
    schemas: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    def reject(self, line: int, error: RecordError) -> None:
        self.losses.append(Loss(line, error.reason, _storable(error.detail), True))

    def drop_part(self, line: int, reason: str, detail: str) -> None:
        self.losses.append(Loss(line, reason, _storable(detail), False))

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


def _storable(detail: str) -> str:
    """Details quote users' text, which can be huge or hold lone surrogates."""
    return detail[:600].encode(errors="backslashreplace").decode()
