"""Ways to fit a record that is longer than max_length."""

import bisect
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sft_core.data.images import NO_IMAGES, POSITION
from sft_core.data.records import Message
from sft_core.data.rows import Int32
from sft_core.stages.encode.rows import Rows

Length = Callable[[list[Message]], int]


def split_chat(
    messages: list[Message], length: Length, max_length: int, max_history: int | None, keep_history: bool
) -> tuple[list[list[Message]], list[int]]:
    """Cut a chat between turns. Returns the pieces, and the indexes of the answers that fit in none.

    A piece opens with the system prompts so far and a user turn. Each answer is trained in one piece, after as many
    whole exchanges as fit. The opening only ever moves forward, so this makes about two measurements a turn.
    """
    lead = next(index for index, message in enumerate(messages) if message.role != "system")
    system_indexes = [index for index, message in enumerate(messages) if message.role == "system"]
    piece = partial(_piece, messages, system_indexes, keep_history)
    openings, starts, dropped = [lead], set(exchange_starts(messages)), []
    answers_by_opening: dict[int, list[int]] = {}
    for index, message in enumerate(messages[lead:], lead):
        if index > lead and index in starts:
            openings.append(index)
        if not message.train:
            continue

        def size(opening: int, index: int = index) -> int:
            return length(piece(opening, [index]))

        while not (fits := size(openings[0]) <= max_length) and len(openings) > 1:
            openings = openings[1:] if keep_history else openings[-1:]
        if fits and max_history is not None and answers_by_opening and openings[0] not in answers_by_opening:
            openings = _within(openings, size, size(openings[-1]) + max_history)
        if fits:
            answers_by_opening.setdefault(openings[0], []).append(index)
        else:
            dropped.append(index)
    return [piece(opening, answers) for opening, answers in answers_by_opening.items()], dropped


def exchange_starts(messages: list[Message]) -> list[int]:
    """Where a piece of a chat can open: at a user turn that follows none."""
    roles = [message.role for message in messages]
    return [index for index, role in enumerate(roles) if role == "user" and (not index or roles[index - 1] != "user")]


def _within(openings: list[int], size: Callable[[int], int], limit: int) -> list[int]:
    return openings[bisect.bisect_left(openings, True, key=lambda opening: size(opening) <= limit) :]


def _piece(
    messages: list[Message], system_indexes: list[int], keep_history: bool, opening: int, answers: list[int]
) -> list[Message]:
    """The system prompts before `opening`, then the messages from there to the last of `answers`."""
    piece = [messages[index] for index in system_indexes if index < opening]
    for index, message in enumerate(messages[opening : answers[-1] + 1], opening):
        is_history = keep_history and index not in answers
        piece.append(message.as_context() if is_history else message)
    return piece


def windows(tokens: Int32, size: int) -> Iterator[Int32]:
    """Cut plain text. No window is a single token, which has nothing before it to be predicted from."""
    cuts = list(range(size, len(tokens), size))
    if cuts and len(tokens) - cuts[-1] == 1:
        cuts[-1] -= 1
    yield from np.split(tokens, cuts)


def truncate(rows: Rows, max_length: int) -> dict[int, Rows]:
    """By its index, each row cut at the limit, if it has anything left to train. A cut answer gets no stop token."""
    cut = {}
    for index in range(len(rows)):
        row, images = rows[index][:max_length], rows.images[index] if rows.images else NO_IMAGES
        if (row[1:] >= 0).any():
            if len(images):  # No image is trained, so none is cut at the last trained token.
                row = row[: np.flatnonzero(row >= 0)[-1] + 1]
            kept = rows.images and [images[images[:, POSITION] < len(row)]]
            cut[index] = Rows(row, np.array([0, len(row)]), rows.seams[index : index + 1], images=kept)
    return cut
