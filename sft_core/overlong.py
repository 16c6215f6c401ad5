"""Ways to fit a record that is longer than max_length."""

from collections.abc import Callable, Iterator
from itertools import groupby

import numpy as np

from sft_core.records import Message
from sft_core.rows import Int32, Rows


def split_chat(
    messages: list[Message], fits: Callable[[list[Message]], bool], keep_history: bool
) -> tuple[list[list[Message]], list[int]]:
    """Cut a chat between turns. Returns the pieces, and the indexes of the answers that fit in none.

    A piece opens with the system prompts so far and a user turn. Each answer is trained in one piece, after as many
    whole exchanges as fit. The opening only ever moves forward, so this makes at most two measurements a turn.
    """
    lead = next(index for index, message in enumerate(messages) if message.role != "system")

    rules = [index for index, message in enumerate(messages) if message.role == "system"]

    def piece(opening: int, answers: list[int]) -> list[Message]:
        body = enumerate(messages[opening : answers[-1] + 1], opening)
        systems = [messages[index] for index in rules if index < opening]
        return systems + [m.as_context() if keep_history and n not in answers else m for n, m in body]

    openings, placed, dropped = [lead], [], []
    for index, message in enumerate(messages[lead:], lead):
        if message.role == "user" and index > lead and messages[index - 1].role != "user":
            openings.append(index)
        if not message.train:
            continue
        while not (fitting := fits(piece(openings[0], [index]))) and len(openings) > 1:
            openings = openings[1:] if keep_history else openings[-1:]
        if fitting:
            placed.append((openings[0], index))
        else:
            dropped.append(index)
    groups = groupby(placed, key=lambda pair: pair[0])
    return [piece(opening, [index for _, index in pairs]) for opening, pairs in groups], dropped


def windows(tokens: Int32, size: int) -> Iterator[Int32]:
    """Cut plain text. No window is a single token, which has nothing before it to be predicted from."""
    cuts = list(range(size, len(tokens), size))
    if cuts and len(tokens) - cuts[-1] == 1:
        cuts[-1] -= 1
    yield from np.split(tokens, cuts)


def truncate(rows: Rows, max_length: int) -> Rows:
    """Cut each row at the limit, and leave out those with nothing left to train. A cut answer gets no stop token."""
    cut = [(rows[index][:max_length], rows.seams[index : index + 1]) for index in range(len(rows))]
    return Rows.concat([Rows(row, np.array([0, len(row)]), seams) for row, seams in cut if (row[1:] >= 0).any()])
