"""Lays chats out with a piece-by-piece template."""

from collections.abc import Sequence

import numpy as np

from sft_core.config.template import BoundTemplate, Piece, Specials, Template
from sft_core.data.marked import mark
from sft_core.data.records import Message, Notes, Tools, Variables
from sft_core.data.rows import gather, offsets_of
from sft_core.errors import RecordError
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.tokens.engine import Engine, Parts

Pieces = list[tuple[Piece, float]]
"""A row's pieces, each with its weight, which is 0 where it is not trained."""
_USE_JINJA = "Use the model's own template (--template auto) or a Jinja file."


class PieceLayout:
    repeats_history = False

    def __init__(self, template: Template, specials: Specials, engine: Engine, everything: bool) -> None:
        names = [*template.tokens(), *specials.controls, specials.eos, specials.bos or specials.eos]
        ids = {name: number for name in names if (number := engine.token_id(name)) is not None}
        self._template, self._engine, self._everything = template, engine, everything
        self._bound = BoundTemplate(template, specials, ids)
        self._names = {number: name for name, number in ids.items()}
        self._bos = ids[specials.bos] if specials.bos else None
        self._has_system = any("{{system}}" in str(part) for part in template.prefix + template.prompt)

    def draft(self, messages: list[Message], tools: Tools, notes: Notes, variables: Variables = None) -> list[Pieces]:
        if variables:
            notes["variables_dropped"] = f"this template takes no chat_template_kwargs. {_USE_JINJA}"
        system, chat = (messages[0].content, messages[1:]) if messages[0].role == "system" else (None, messages)
        self._check(system, chat, bool(tools) or any(m.extra and "functions" in m.extra for m in messages), notes)
        exchanges = [(query.content, answer.content) for query, answer in zip(chat[::2], chat[1::2], strict=True)]
        weights = [answer.weight * answer.train for answer in chat[1::2]]
        if self._template.use_history:
            return [self._row(exchanges, weights, system)]
        if len(exchanges) > 1:
            notes["history_dropped"] = "this template keeps no history, so each exchange is a row of its own."
        return [self._row([pair], [weight], system) for pair, weight in zip(exchanges, weights, strict=True) if weight]

    def parts(self, draft: Pieces) -> Parts:
        parts = [""]
        for piece, weight in draft:
            if (weight > 0) == len(parts) % 2:
                parts.append("")
            parts[-1] += piece if isinstance(piece, str) else self._names[piece]
        return parts if len(parts) % 2 else [*parts, ""]

    def by_weight(self, draft: Pieces) -> dict[float, Pieces]:
        weights = {weight for _, weight in draft} - {0, 1}
        return {weight: [(piece, own == weight) for piece, own in draft] for weight in weights}

    def tokenize(self, drafts: Sequence[Pieces]) -> Rows:
        pieces = [piece for row in drafts for piece, _ in row]
        distinct = list(dict.fromkeys(pieces))
        texts, ids = [p for p in distinct if isinstance(p, str)], [p for p in distinct if isinstance(p, int)]
        pool = Rows.concat([self._engine.ids(texts, as_text=True), Rows.of(np.array(ids, np.int32), [1] * len(ids))])
        place = {piece: index for index, piece in enumerate([*texts, *ids])}
        order = np.array([place[piece] for piece in pieces], np.int64)
        lengths = np.diff(pool.offsets)[order]
        trained = np.repeat(np.array([weight for row in drafts for _, weight in row], bool), lengths)
        row_ends = offsets_of(lengths)[offsets_of([len(row) for row in drafts])]
        return Rows.of(mark(gather(pool.tokens, pool.offsets[order], lengths), trained), np.diff(row_ends))

    def _row(self, exchanges: list[tuple[str, str]], weights: list[float], system: str | None) -> Pieces:
        row: Pieces = []
        for (prompt, answer), weight in zip(self._bound.turns(exchanges, system), weights, strict=True):
            row += [(piece, self._everything and piece != self._bos) for piece in prompt]
            row += [(piece, weight) for piece in answer]
        return row

    def _check(self, system: str | None, chat: list[Message], has_tools: bool, notes: Notes) -> None:
        if system and not self._has_system:
            raise RecordError("unsupported_system", "this template has no system prompt. Use another, such as chatml.")
        for message in chat:
            if message.images:
                raise RecordError("unsupported_content", f"this template has no place for an image. {_USE_JINJA}")
            if message.role == "tool" or message.calls_tools:
                raise RecordError("unsupported_tool_calls", f"this template has no syntax for tools. {_USE_JINJA}")
            if message.extra and "reasoning_content" in message.extra and message.train:
                notes["reasoning_dropped"] = f"this template has no place for reasoning. {_USE_JINJA}"
        if [message.role for message in chat] != ["user", "assistant"] * (len(chat) // 2):
            raise RecordError("unsupported_turns", f"this template needs user and assistant in turn. {_USE_JINJA}")
        if has_tools:
            notes["tools_dropped"] = f"this template has no place for tool definitions. {_USE_JINJA}"
