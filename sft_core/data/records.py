"""The one record type that moves from ingest to encoding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from sft_core.data.images import Image, Reference

EQUAL_ANSWERS = "equal_answers"
"""The reason of a pair that prefers nothing."""
SMALLEST_WEIGHT, LARGEST_WEIGHT = 1e-12, 1e12
"""So that a product of weights is neither 0 nor infinite in float32. Anything smaller is 0."""
LINE_END = re.compile(r"\r\n|\r|\n")
Tools = list[dict[str, Any]] | None
Variables = dict[str, Any] | None
"""For a Jinja template."""
Notes = dict[str, str]
"""Parts dropped from a record that is kept, as reason: detail."""


class Pin(IntEnum):
    """The split that a record's own column, or the name of its file, gives it. Where they differ, the higher holds."""

    NONE = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


@dataclass(slots=True)
class Message:
    role: str
    content: str
    train: bool = False
    extra: dict[str, Any] | None = None
    """As chat templates expect them: `reasoning_content`, `tool_calls`, `tool_call_id` and `name`, or OLMo's
    `functions` and `function_calls`."""
    is_developer: bool = False
    """For a system message that was written with OpenAI's role `developer`."""
    spans: list[tuple[str, bool]] | None = None
    """For an answer that is trained only in part: its content in pieces, each with whether it is."""
    weight: float = 1.0
    """For an answer that is trained: its weight in the loss, which is above 0."""
    images: tuple[Image, ...] = ()
    """Those whose placeholders its content holds, in their order."""
    references: Sequence[Reference | None] = ()
    """While it is being read: what its parts give for each mark in its content. None leaves that to a column."""

    @property
    def calls_tools(self) -> bool:
        return self.extra is not None and ("tool_calls" in self.extra or "function_calls" in self.extra)

    def as_context(self) -> "Message":
        return Message(
            self.role, self.content, False, self.extra, self.is_developer, None, 1.0, self.images, self.references
        )


class Parallel(NamedTuple):
    """What is known of a parallel document, beside its two texts."""

    languages: tuple[str, str] | None = None
    """If its file names them."""
    is_whole_file: bool = False
    """For two text files that are still to be aligned, and then cut into documents."""
    as_read: tuple[str, str] | None = None
    """If it was repaired: the sides by which its twins know it."""
    breaks: Sequence[int] = ()
    """If it was repaired: the lines that follow a long gap."""
    chunk: tuple[str, str] | None = None
    """For a chunk of it: the two sides, without the prompt."""


_NOT_PARALLEL = Parallel()


@dataclass(slots=True)
class Record:
    """A chat; plain text, as one message; a parallel document, as a user and an assistant message; or a row of ids."""

    kind: Literal["chat", "text", "parallel", "tokens"]
    messages: list[Message]
    tools: Tools = None
    line: int = 0
    """Its line in the file, or its place in an array or table. It counts from 1 at the start of the partition."""
    number: int = 0
    """Counts the records of a partition from 0, of which a line can hold several. The chunks of a document share it."""
    group: str | None = None
    """What ties this record to others on one side of the split. None: its content does."""
    pin: Pin = Pin.NONE
    digest: bytes = b""
    """Set by cleaning: 16 bytes that identify the content, then 8 for the group, and 8 for the user turns."""
    prefix_hashes: Sequence[int] = (0,)
    """Set by cleaning: a hash of the messages up to each answer. The last is of them all."""
    is_cut_short: bool = False
    """For a plain text that has lost its true end, and so gets no EOS."""
    template_kwargs: Variables = None
    """Variables for a Jinja template, added to its source's."""
    parallel: Parallel = _NOT_PARALLEL
    tokens: Sequence[int] = ()
    """For a row of ids, with `~id` where one is not trained. Its messages are their text, for the checks to read."""
    columns: dict[str, str | None] | None = None
    """Further columns for its rows. All records of a source must have the same names here."""
    as_json: bytes | None = None
    """For an output that writes records as text. The first of its rows carries this."""
    rejected: list[Message] | None = None
    """For a pair: the rejected answer, which follows the `history` as the chosen one does in `messages`."""
    desirable: bool | None = None
    """For a labelled answer. A pair has None, and in a labelled dataset it gives a row for each of its answers."""
    loss_weight: float = 1.0
    """It multiplies the weights of the messages, and is above 0."""
    references: Sequence[Reference] = ()
    """Its images until they are read: one for each mark in its messages."""

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    @property
    def is_preference(self) -> bool:
        return self.rejected is not None or self.desirable is not None

    @property
    def history(self) -> list[Message]:
        """The messages before the first that is trained. The sides of a pair share them."""
        return list(takewhile(lambda message: not message.train, self.messages))

    @property
    def answers(self) -> list[list[Message]]:
        """What follows the history: the chosen or labelled answer, and then any rejected one."""
        return [self.messages[len(self.history) :], *([self.rejected] if self.rejected else [])]

    @property
    def all_messages(self) -> list[Message]:
        return self.messages + self.rejected if self.rejected else self.messages

    @property
    def has_weighted_messages(self) -> bool:
        return any(message.weight != 1 for message in self.all_messages)


@dataclass(frozen=True)
class Benchmark:
    name: str
    items: list[Record]
    """The question of each, as a plain text."""
    origins: list[str]
    warnings: list[str]
