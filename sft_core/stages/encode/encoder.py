"""Turns batches of records into rows, and fits those that are too long."""

import contextlib
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from sft_core.config.recipe import Overlong, TrainOn
from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Notes, Record, Tools, Variables
from sft_core.data.rows import Int32, Int64, offsets_of
from sft_core.errors import RecordError, SftError
from sft_core.stages.encode import findings, overlong
from sft_core.stages.encode.masks import mask_spans, text_by_mask
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.targets import TargetFinder
from sft_core.stages.encode.templates.builtin import get_template, template_choices
from sft_core.stages.encode.templates.jinja_layout import JinjaLayout, compile_templates
from sft_core.stages.encode.templates.layout import WARNING, Layout
from sft_core.stages.encode.templates.piece_layout import PieceLayout
from sft_core.stages.encode.tokens.engine import Engine
from sft_core.stages.encode.tokens.resolve import ChatFormat
from sft_core.stages.encode.weights import with_message_weights

_MANY_MESSAGES = 64
RAISE_LIMIT = "Raise --max-length."


@dataclass(frozen=True)
class Limits:
    max_length: int
    overlong: Overlong
    train_on: TrainOn
    max_history: int | None = None


class Encoded(NamedTuple):
    rows: Rows
    records: list[Record]
    """The record that each row came from."""
    target_hashes: list[list[int]]


class Encoder:
    def __init__(self, engine: Engine, chat_format: ChatFormat, limits: Limits, fast: bool = True) -> None:
        self.engine, self._chat_format, self.limits, self._fast = engine, chat_format, limits, fast
        bos = chat_format.specials.bos
        self._bos = ~np.array([engine.token_id(bos)] if bos else [], np.int32)
        self._eos = np.array([engine.token_id(chat_format.specials.eos)], np.int32)
        self.targets = TargetFinder(engine, limits.train_on == "everything")

    @cached_property
    def layout(self) -> Layout[Any]:
        """Made on first use, since plain text needs no template. Parallel text without one is laid out bare."""
        chat_format, everything = self._chat_format, self.limits.train_on == "everything"
        if chat_format.jinja:
            renderers, stops = compile_templates(
                chat_format.jinja, self.engine.added, chat_format.specials, chat_format.stops
            )
            bos, processor = chat_format.specials.bos, chat_format.processor
            return JinjaLayout(renderers, stops, self.engine, everything, bos, self._fast, processor)
        return PieceLayout(
            chat_format.template or get_template("vanilla"), chat_format.specials, self.engine, everything
        )

    def length(self, messages: list[Message], tools: Tools = None, variables: Variables = None) -> int:
        """The length of a chat's longest row."""
        return int(self.layout.tokenize(self.layout.draft(messages, tools, {}, variables)).lengths.max())

    def __call__(self, records: list[Record], ledger: Ledger, pretemplated: bool = False) -> Encoded:
        chats = [record for record in records if record.kind in ("chat", "parallel")]
        if len(chats) == len(records):
            return self._chats(records, ledger)
        parts = [
            self._chats(chats, ledger),
            self._texts([record for record in records if record.kind == "text"], ledger, pretemplated),
            self._token_rows([record for record in records if record.kind == "tokens"], ledger),
        ]
        rows, owners = Rows.concat([part.rows for part in parts]), [r for part in parts for r in part.records]
        hashes = [of_row for part in parts for of_row in part.target_hashes]
        if len(owners) in (len(part.records) for part in parts):
            return Encoded(rows, owners, hashes)
        order = sorted(range(len(owners)), key=lambda row: owners[row].number)
        rows = Rows.concat([rows.slice(row, row + 1) for row in order])
        return Encoded(rows, [owners[row] for row in order], [hashes[row] for row in order])

    def _chats(self, records: list[Record], ledger: Ledger) -> Encoded:
        if not records:
            return Encoded(Rows.concat([]), [], [])
        self.check_template(records, ledger)
        notes: list[Notes] = [{} for _ in records]
        drafts, counts, too_long = self._draft(records, notes, ledger)
        rows = self.layout.tokenize(drafts)
        first_row = offsets_of(counts)  # [records + 1]
        long_rows = np.flatnonzero(rows.lengths > self.limits.max_length)
        too_long.update((np.searchsorted(first_row, long_rows, "right") - 1).tolist())

        changes: dict[tuple[int, int], Rows] = {}
        fitted_drafts = []
        for index in sorted(too_long):
            span = int(first_row[index]), int(first_row[index + 1])
            try:
                fitted, own = self._fit(records[index], rows.slice(*span), drafts[slice(*span)], notes[index], ledger)
            except RecordError as error:
                ledger.reject(records[index], error)
                fitted, own = Rows.concat([]), []
            changes[span] = Rows.concat([changes[span], fitted]) if span in changes else fitted
            counts[index] = len(fitted)
            fitted_drafts.append((span, own))
        for (first, last), own in reversed(fitted_drafts):
            drafts[first:last] = own
        self._count_repeats(rows, [span for span in _several(first_row) if span not in changes], ledger)
        list_notes(records, notes, ledger)
        owners = [record for record, count in zip(records, counts, strict=True) for _ in range(count)]
        hashes = list(map(self.targets.hashes, map(self.layout.parts, drafts), owners))
        rows = with_message_weights(rows.splice(changes) if changes else rows, drafts, owners, self.layout)
        encoded = Encoded(rows, owners, hashes)
        has_spans = any(message.spans for record in records for message in record.messages)
        return self._with_span_masks(encoded, ledger) if has_spans else encoded

    def _with_span_masks(self, encoded: Encoded, ledger: Ledger) -> Encoded:
        kept, owners, hashes, end = [], [], [], 0
        for _, group in groupby(encoded.records, key=id):
            record, *others = group
            start, end = end, end + 1 + len(others)
            rows, own = encoded.rows.slice(start, end), encoded.target_hashes[start:end]
            if any(message.spans for message in record.messages):
                try:
                    rows = mask_spans(rows, record.messages, self.engine.decoder)
                except RecordError as error:
                    ledger.reject(record, error)
                    continue
                own = self._hashes_by_mask(rows, record)
            kept.append(rows)
            owners += [record] * len(rows)
            hashes += own
        return Encoded(Rows.concat(kept), owners, hashes)

    def _token_rows(self, records: list[Record], ledger: Ledger) -> Encoded:
        """Each is a row as it is. Only one that is all trained can be split, as a text is."""
        kept, owners, hashes, limit = [], [], [], self.limits.max_length
        for record in records:
            tokens, notes = np.array(record.tokens, np.int32), Notes()
            rows = Rows.of(tokens, [len(tokens)])
            try:
                if len(tokens) > limit and self.limits.overlong == "split" and tokens[1:].min() >= 0:
                    rows = Rows.of(tokens, list(map(len, overlong.windows(tokens, limit))))
                elif len(tokens) > limit:
                    rows = self._cut_or_drop(rows, notes)[0]
            except RecordError as error:
                ledger.reject(record, error)
                continue
            list_notes([record], [notes], ledger)
            kept.append(rows)
            owners += [record] * len(rows)
            hashes += self._hashes_by_mask(rows, record)
        return Encoded(Rows.concat(kept), owners, hashes)

    def _hashes_by_mask(self, rows: Rows, record: Record) -> list[list[int]]:
        pictures = "".join(image.placeholder for image in record.images)  # Their tokens are the same for any picture.
        texts = (text_by_mask(rows[row], self.engine.decoder) for row in range(len(rows)))
        return [self.targets.hashes([pictures + first, *rest], record) for first, *rest in texts]

    def _draft(
        self, records: list[Record], notes: list[Notes], ledger: Ledger
    ) -> tuple[list[Any], list[int], set[int]]:
        """The rows as text, how many each record has, and the records that are left to be cut."""
        layout, limits = self.layout, self.limits
        drafts: list[Any] = []
        counts, too_long = [], set()
        for index, record in enumerate(records):
            if limits.train_on == "last-turn":
                record.messages[:-1] = [message.as_context() for message in record.messages[:-1]]
            rows = []
            if len(record.messages) > _MANY_MESSAGES and limits.overlong == "split":
                too_long.add(index)  # Rendering all of it would take time quadratic in its turns.
            else:
                try:
                    rows = layout.draft(record.messages, record.tools, notes[index], record.template_kwargs)
                except RecordError as error:
                    ledger.reject(record, error)
            drafts += rows
            counts.append(len(rows))
        return drafts, counts, too_long

    def _fit(
        self, record: Record, rows: Rows, drafts: list[Any], notes: Notes, ledger: Ledger
    ) -> tuple[Rows, list[Any]]:
        """The rows that take the place of these, with their drafts."""
        limits = self.limits
        if limits.overlong != "split":
            cut = self._cut_or_drop(rows, notes)
            return Rows.concat(list(cut.values())), [drafts[index] for index in cut]
        length = partial(self.length, tools=record.tools, variables=record.template_kwargs)
        keep_history = limits.train_on != "everything"
        pieces, dropped = overlong.split_chat(
            record.messages, length, limits.max_length, limits.max_history, keep_history
        )
        if not pieces:
            remedy = "Raise --max-length, or shrink its images with image_kwargs." if record.images else RAISE_LIMIT
            raise RecordError("too_long", f"no answer fits {limits.max_length} tokens with its prompt. {remedy}")
        if dropped:
            numbers = ", ".join(str(index + 1) for index in dropped)
            detail = f"message(s) {numbers} do not fit {limits.max_length} tokens with their prompt. {RAISE_LIMIT}"
            answers = sum(message.train for message in record.messages)
            ledger.drop_part(record, "answer_too_long", detail, share=len(dropped) / answers)
        by_piece = [self.layout.draft(piece, record.tools, notes, record.template_kwargs) for piece in pieces]
        drafts = [row for rows in by_piece for row in rows]
        fitted = self.layout.tokenize(drafts)
        repeated = self._count_repeats(fitted, _several(offsets_of(list(map(len, by_piece)))), ledger)
        if len(pieces) > 1:
            with contextlib.suppress(RecordError):  # Only a warning needs the length of the whole.
                whole = length([*(message.as_context() for message in record.messages[:-1]), record.messages[-1]])
                ledger.counts[findings.REPEATED_BY_CUTTING] += max(0, len(fitted.tokens) - repeated - whole)
        return fitted, drafts

    def _count_repeats(self, rows: Rows, chats: list[tuple[int, int]], ledger: Ledger) -> int:
        """The tokens in all but the longest row of each chat, which is given as a range of rows."""
        lengths = rows.lengths.tolist() if chats and self.layout.repeats_history else []
        repeated = sum(sum(lengths[first:last]) - max(lengths[first:last], default=0) for first, last in chats)
        ledger.counts[findings.REPEATED_BY_TEMPLATE] += repeated
        return int(repeated)

    def _cut_or_drop(self, rows: Rows, notes: Notes) -> dict[int, Rows]:
        limit, length = self.limits.max_length, rows.lengths.max()
        if self.limits.overlong != "truncate":
            raise RecordError("too_long", f"it has {length} tokens, over the limit of {limit}. {RAISE_LIMIT}")
        cut = overlong.truncate(rows, limit)
        if not cut:
            raise RecordError("too_long", f"the prompt alone fills the limit of {limit} tokens. {RAISE_LIMIT}")
        notes["truncated"] = f"cut from {length} tokens to {limit}."
        return cut

    def _texts(self, records: list[Record], ledger: Ledger, pretemplated: bool) -> Encoded:
        """Every window opens with BOS, if the tokenizer adds one. Only the text's true end gets EOS."""
        if not records:
            return Encoded(Rows.concat([]), [], [])
        ids = self.engine.ids([record.messages[0].content for record in records], as_text=not pretemplated)
        size = self.limits.max_length - len(self._bos)
        rows, owners = [], []
        for index, record in enumerate(records):
            tokens, has_ended = self._pretemplated(ids[index], record, ledger) if pretemplated else (ids[index], False)
            if not (has_ended or record.is_cut_short):
                tokens = np.concatenate([tokens, self._eos])
            notes: Notes = {}
            try:
                if len(tokens) + len(self._bos) < 2:
                    raise RecordError("empty_text", "the text is too short to train on.")
                if len(tokens) <= size or self.limits.overlong == "split":
                    found = [np.concatenate([self._bos, window]) for window in overlong.windows(tokens, size)]
                else:
                    whole = np.concatenate([self._bos, tokens])
                    found = [self._cut_or_drop(Rows.of(whole, [len(whole)]), notes)[0].tokens]
                    ledger.drop_part(record, "truncated", notes["truncated"])
            except RecordError as error:
                ledger.reject(record, error)
                continue
            rows += found
            owners += [record] * len(found)
        hashes = [[xxh3_64_intdigest(row.data)] for row in rows]  # A window of plain text is one target.
        return Encoded(Rows.of(np.concatenate([self._eos[:0], *rows]), [len(row) for row in rows]), owners, hashes)

    def _pretemplated(self, ids: Int32, record: Record, ledger: Ledger) -> tuple[Int32, bool]:
        """Without the BOS that each window gets, and whether the text ends with a control token of its own."""
        text, specials = record.messages[0].content, self._chat_format.specials
        if not any(token in text for token in specials.controls):
            ledger.warn("some pretemplated text holds no control token of this tokenizer. Was it made for another?")
        has_bos = len(self._bos) and len(ids) and ids[0] == ~self._bos[0]
        return ids[1:] if has_bos else ids, text.rstrip().endswith(specials.controls)

    def check_template(self, records: list[Record], ledger: Ledger) -> None:
        if isinstance(self.layout, JinjaLayout):
            if doubt := self.layout.doubt_about_stop():
                ledger.warn(doubt)
        elif self._chat_format.template is None:
            if any(record.kind == "chat" for record in records):
                raise SftError(f"The tokenizer has no chat template. Set --template to {template_choices()}.")
            ledger.warn("the tokenizer has no chat template, so parallel text is laid out with `vanilla`.")


def list_notes(records: list[Record], notes: list[Notes], ledger: Ledger) -> None:
    for record, noted in compress(zip(records, notes, strict=True), notes):
        if warning := noted.pop(WARNING, None):
            ledger.warn(warning)
        for reason, detail in noted.items():
            ledger.drop_part(record, reason, detail)


def _several(first_row: Int64) -> list[tuple[int, int]]:
    """The ranges of rows of the chats that have more than one."""
    chats = np.flatnonzero(np.diff(first_row) > 1)
    return list(zip(first_row[chats].tolist(), first_row[chats + 1].tolist(), strict=True))
