"""Encodes pairs and labelled answers. Each side is one row: a whole chat, of which only the answer is scored.

An answer is never cut, since half of one is neither the better nor the worse. What is too long loses early history,
from both sides alike.
"""

import bisect
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from sft_core.data.examples import Kind
from sft_core.data.ledger import Ledger
from sft_core.data.marked import ids_of
from sft_core.data.records import EQUAL_ANSWERS, Message, Notes, Record
from sft_core.data.rows import offsets_of
from sft_core.data.schema import row_table
from sft_core.data.targets import Targets, folded
from sft_core.errors import RecordError
from sft_core.stages.encode import overlong
from sft_core.stages.encode.encoder import RAISE_LIMIT, Encoder, list_notes
from sft_core.stages.encode.masks import mask_spans
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.weights import with_message_weights, with_weights


@dataclass
class _Sides:
    """One record on its way to rows. The chosen side is first."""

    record: Record
    drafts: list[Any]
    notes: Notes


def preference_table(encoder: Encoder, kind: Kind, records: list[Record], ledger: Ledger) -> pa.Table:
    """The table of rows. A record has one target, its prompt, so that `leaks` keeps or moves it whole."""
    kept, rows = _encode(encoder, records, ledger)
    owners = [sides.record for sides in kept for _ in sides.drafts]
    prompts = [xxh3_64_intdigest(folded(encoder.layout.parts(s.drafts[0])[0])) for s in kept for _ in s.drafts]
    examples, seams = with_weights(rows, owners), rows.seams
    if kind == "pairs":
        chosen, rejected = (examples.take(np.arange(side, len(owners), 2)) for side in (0, 1))
        examples, seams = chosen.with_rejected(rejected), seams[::2] + seams[1::2]
        owners, prompts = owners[::2], prompts[::2]
    else:
        labels = [[True, False] if sides.record.rejected else [sides.record.desirable] for sides in kept]
        examples = examples.with_columns(desirable=[bool(label) for own in labels for label in own])
    sizes = pa.LargeListArray.from_arrays(np.arange(len(owners) + 1), examples.trained_tokens)
    return row_table(examples, owners, Targets([[prompt] for prompt in prompts], sizes), seams)


def _encode(encoder: Encoder, records: list[Record], ledger: Ledger) -> tuple[list[_Sides], Rows]:
    drafted, kept, parts = [], [], []
    if records:
        encoder.check_template(records, ledger)
    for record in records:
        try:
            drafted.append(_draft(encoder, record, record.history))
        except RecordError as error:
            ledger.reject(record, error)
    if not drafted:
        return [], Rows.concat([])
    whole = encoder.layout.tokenize([draft for sides in drafted for draft in sides.drafts])
    for sides, first in zip(drafted, offsets_of([len(sides.drafts) for sides in drafted]).tolist(), strict=False):
        rows = whole.slice(first, first + len(sides.drafts))
        try:
            if rows.lengths.max() > encoder.limits.max_length:
                sides, rows = _fit(encoder, sides.record, int(rows.lengths.max()))
            if len(rows) == 2 and np.array_equal(ids_of(rows[0]), ids_of(rows[1])):
                raise RecordError(EQUAL_ANSWERS, "the template writes both answers as the same tokens.")
            parts.append(_with_span_masks(encoder, sides.record, rows))
        except RecordError as error:
            ledger.reject(sides.record, error)
        else:
            kept.append(sides)
    list_notes([sides.record for sides in kept], [sides.notes for sides in kept], ledger)
    owners, drafts = [s.record for s in kept for _ in s.drafts], [draft for s in kept for draft in s.drafts]
    return kept, with_message_weights(Rows.concat(parts), drafts, owners, encoder.layout)


def _answers(encoder: Encoder, record: Record) -> list[list[Message]]:
    if encoder.limits.train_on != "last-turn":
        return record.answers
    return [[*(message.as_context() for message in answer[:-1]), answer[-1]] for answer in record.answers]


def _draft(encoder: Encoder, record: Record, history: list[Message]) -> _Sides:
    sides = _Sides(record, [], {})
    for answer in _answers(encoder, record):
        draft, *others = encoder.layout.draft([*history, *answer], record.tools, sides.notes, record.template_kwargs)
        if others:
            detail = "an answer has several turns, and this template cannot write them in one row."
            raise RecordError("template_error", f"{detail} Set train_on: last-turn, or use another --template.")
        sides.drafts.append(draft)
    return sides


def _fit(encoder: Encoder, record: Record, length: int) -> tuple[_Sides, Rows]:
    """With the system prompts, and as many of the last exchanges as fit before the longer answer."""
    limits, history = encoder.limits, record.history
    if limits.overlong == "drop":
        raise RecordError("too_long", f"it has {length} tokens, over the limit of {limits.max_length}. {RAISE_LIMIT}")

    @cache
    def encoded(opening: int) -> tuple[_Sides, Rows]:
        system = [message for message in history[:opening] if message.role == "system"]
        sides = _draft(encoder, record, system + history[opening:])
        if lost := opening - len(system):
            sides.notes["history_dropped"] = f"the first {lost} message(s) do not fit {limits.max_length} tokens."
        return sides, encoder.layout.tokenize(sides.drafts)

    def size(opening: int) -> int:
        return int(encoded(opening)[1].lengths.max())

    openings = overlong.exchange_starts(history) or [0]
    shortest, most = size(openings[-1]), limits.max_length
    if shortest > most:
        detail = f"an answer and its prompt have {shortest} tokens, over the limit of {most}, and are never cut."
        raise RecordError("too_long", f"{detail} {RAISE_LIMIT}")
    most = most if limits.max_history is None else min(most, shortest + limits.max_history)
    return encoded(openings[bisect.bisect_left(openings, True, key=lambda opening: size(opening) <= most)])


def _with_span_masks(encoder: Encoder, record: Record, rows: Rows) -> Rows:
    if not any(message.spans for message in record.all_messages):
        return rows
    answers = enumerate(_answers(encoder, record))
    return Rows.concat([mask_spans(rows.slice(n, n + 1), answer, encoder.engine.decoder) for n, answer in answers])
