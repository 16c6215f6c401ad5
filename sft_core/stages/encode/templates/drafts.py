"""The rows of a chat under a Jinja template, as text.

Each form that the template takes is tried until one passes the checks. This costs two renders a turn; `shapes` avoids
them for ordinary chats.
"""

import json
import re
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from sft_core.data.records import Message, Notes, Tools, Variables
from sft_core.errors import RecordError
from sft_core.stages.encode.templates import checks
from sft_core.stages.encode.templates.endings import Stops
from sft_core.stages.encode.templates.forms import EscapedMessage, Form
from sft_core.stages.encode.templates.jinja import Renderer
from sft_core.stages.encode.templates.layout import WARNING
from sft_core.stages.encode.templates.probe import Probe
from sft_core.stages.encode.templates.turns import Turn, TurnFinder
from sft_core.stages.encode.templates.written_tools import from_hermes, from_olmo
from sft_core.stages.encode.tokens.controls import Controls
from sft_core.stages.encode.tokens.engine import Parts

Row = list[Turn]
"""From the last turn to the first. They all have the same text."""
_NOT_SERVED = (
    "this template closes the reasoning before an answer begins, so only the answer is trained. "
    "To train it, turn thinking on in template_kwargs, as in {enable_thinking: true}, or use another --template."
)


class Annotated(list[str]):
    """The parts of a row, where they do not say all."""

    def __init__(self, parts: Parts, is_escaped: bool, by_weight: dict[float, Parts]) -> None:
        """`is_escaped`: it holds stand-ins for typed control tokens. `Layout.by_weight` explains the other."""
        super().__init__(parts)
        self.is_escaped, self.by_weight = is_escaped, by_weight


class Drafter:
    def __init__(self, render: Renderer, stops: Stops, typed: Controls, everything: bool, bos: str | None) -> None:
        """`typed` are the control tokens that stay text where a message holds them."""
        self.traits = traits = Probe(render, stops).traits()
        self._render, self._typed, self._everything, self._bos = render, typed, everything, bos
        self._stops = Controls([stops.eos, *(stops.configured or ()), traits.ending.stop, traits.call_ending.stop])
        self._flags = Controls(text for text in render.search_strings() if re.fullmatch(r"[/<\[]\S+", text)).pattern
        self._traced = lru_cache(maxsize=1024)(self._trace)

    def draft(self, messages: list[Message], tools: Tools, notes: Notes, variables: Variables = None) -> list[Parts]:
        if not self.traits.written_calls:
            messages, tools = from_olmo(messages, tools)
        if self.traits.calls:
            messages, tools = from_hermes(messages, tools)
        said = [EscapedMessage.of(message, self._typed) for message in messages]
        given = [tools, variables, *(item for message in messages for item in (message.content, message.extra))]
        tools, variables, *_ = escaped = self._typed.escape(given)
        turns = TurnFinder(
            self._render, self.traits, self._stops, self.traits.form, said, tools, variables, escaped != given
        )
        rows, found = self._in_best_form(turns)
        notes |= found
        return rows

    def _in_best_form(self, turns: TurnFinder) -> tuple[list[Parts], Notes]:
        """The first that works, unless it drops reasoning that a later one keeps. Those that lose a part come last."""
        first, errors, tried = turns.form, [], []
        lossy = [replace(first, keeps_call_text=False), replace(first, thought=None)]
        for forms in ([first, *self.traits.other_forms], lossy):
            best = None
            for form in (replace(form, linked=linked) for linked in (False, True) for form in forms):
                attempt, notes = replace(turns, form=form), Notes()
                if attempt.chat in tried:
                    continue
                tried.append(attempt.chat)
                try:
                    result = self._rows(attempt, notes), notes
                except RecordError as error:
                    errors.append(error)
                    continue
                if notes.get("reasoning_dropped", _NOT_SERVED) == _NOT_SERVED:
                    return result
                best = best or result
            if best:
                return best
        raise self._what_it_lacks(turns.messages) or errors[0]

    def _what_it_lacks(self, messages: list[EscapedMessage]) -> RecordError | None:
        for said in messages:
            if said.calls and not self.traits.calls:
                return RecordError(
                    "unsupported_tool_calls", f"the template has no syntax for tool calls. {checks.ANOTHER}"
                )
            if said.role == "tool" and not self.traits.results:
                detail = f"the template has no syntax for tool results. {checks.ANOTHER}"
                return RecordError("unsupported_tool_results", detail)
            if said.role in ("system", "developer") and said.text and not self.traits.system:
                return RecordError(
                    "unsupported_system", f"the template has no place for a system prompt. {checks.ANOTHER}"
                )
        return None

    def _rows(self, turns: TurnFinder, notes: Notes) -> list[Parts]:
        trained = [index for index, said in enumerate(turns.messages) if said.train]
        found = []
        for index in trained:
            is_target = not self._everything or index == trained[-1]
            if not (is_target or turns.messages[index].thought):
                continue
            turn = turns[index]
            if turns.is_thought_unserved(turn):
                if any(said.thought for said in turns.messages):
                    notes["reasoning_dropped"] = _NOT_SERVED
                return self._rows(replace(turns, messages=[said.without_thought() for said in turns.messages]), notes)
            if is_target:
                found.append(turn)
                _check_turn(turns.messages[index], turn, notes)
        drafts = []
        for row in _share_rows(turns, found):
            self._check_row(turns, row, notes)
            if self._everything:
                edges = self._all_but_context(turns, row[0], notes)
            else:
                edges = [edge for turn in reversed(row) for span in turn.spans for edge in span]
            by_weight = {weight: _draft(turns, row, own, {}) for weight, own in self._weighted(turns, row).items()}
            drafts.append(_draft(turns, row, edges, by_weight))
        return drafts

    def _weighted(self, turns: TurnFinder, row: Row) -> dict[float, list[int]]:
        """The edges of the answers of each weight other than 1."""
        last, found = row[0], row[::-1]
        if self._everything:
            earlier = (n for n, said in enumerate(turns.messages[: last.message]) if said.train and said.weight != 1)
            found = [*(_in_row(turns, index, last) for index in earlier), last]
        edges: dict[float, list[int]] = {}
        for turn in found:
            if (weight := turns.messages[turn.message].weight) != 1:
                edges.setdefault(weight, []).extend(edge for span in turn.spans for edge in span)
        return edges

    def _check_row(self, turns: TurnFinder, row: Row, notes: Notes) -> None:
        last, targets = row[0], {turn.message for turn in row}
        checks.check_context(turns.messages[: last.message], turns.tools, last.text[: last.start], self._flags, notes)
        messages = enumerate(turns.messages[: last.message + 1])
        outlines = tuple(checks.Outline.of(said, index in targets) for index, said in messages)
        notes |= self._traced(turns.form, outlines, bool(turns.tools), json.dumps(turns.variables))

    def _trace(self, form: Form, outlines: tuple[checks.Outline, ...], has_tools: bool, variables: str) -> Notes:
        like = TurnFinder(self._render, self.traits, self._stops, form, [], None, json.loads(variables))
        return checks.trace(like, outlines, has_tools)

    def _all_but_context(self, turns: TurnFinder, last: Turn, notes: Notes) -> list[int]:
        """The edges for training on everything but BOS and the answers with weight 0."""
        edges = [len(self._bos) if self._bos and last.text.startswith(self._bos) else 0]
        for index, said in enumerate(turns.messages[: last.message]):
            if said.train:
                checks.check_answer(said, last.text, notes)
            elif said.role == "assistant" and index:
                turn = _in_row(turns, index, last)
                edges += [turn.start, turn.end]
        return [*edges, last.end]


def _draft(turns: TurnFinder, row: Row, edges: list[int], by_weight: dict[float, Parts]) -> Parts:
    parts = [row[0].text[start:end] for start, end in pairwise([0, *edges, len(row[0].text)])]
    return Annotated(parts, turns.has_stand_ins, by_weight) if turns.has_stand_ins or by_weight else parts


def _in_row(turns: TurnFinder, index: int, last: Turn) -> Turn:
    """For an answer with a weight of its own, where everything is trained."""
    if turn := turns.in_row(turns[index], last):
        return turn
    said = turns.messages[index]
    detail = f"this template rewrites history, so weight {said.weight * said.train:g} needs --train-on all-turns."
    raise RecordError("template_error", detail)


def _check_turn(said: EscapedMessage, turn: Turn, notes: Notes) -> None:
    checks.check_answer(said, turn.target, notes)
    if turn.unserved.strip():
        notes[WARNING] = (
            f"the template ends a served prompt with {turn.unserved.strip()!r}, and does not write that before some "
            "of these answers. They are trained as it writes them in a chat. To train what is served, give the "
            "answers reasoning, or set the template's switch for it in template_kwargs."
        )


def _share_rows(turns: TurnFinder, found: list[Turn]) -> list[Row]:
    """Each turn joins the nearest later row that has it whole after its served prompt, or else gets its own."""
    rows: list[Row] = []
    for turn in reversed(found):
        for row in reversed(rows):
            if shared := turns.in_row(turn, row[-1]):
                row.append(shared)
                break
        else:
            rows.append([turn])
    return rows[::-1]
