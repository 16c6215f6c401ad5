"""Finds what is trained of one answer, by comparing two renders.

the prompt, as served     <user>Hi<end><bot>
the chat with its answer  <user>Hi<end><bot>Hello<end>
the target                                  Hello<end>
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from sft_core.data.records import Tools, Variables
from sft_core.errors import RecordError
from sft_core.stages.encode.templates.forms import EscapedMessage, Form
from sft_core.stages.encode.templates.jinja import Chat, Renderer
from sft_core.stages.encode.templates.markup import TAG_OR_WORD, holds_words, shared_start
from sft_core.stages.encode.templates.probe import AGAIN, ANSWER, Traits
from sft_core.stages.encode.tokens.controls import Controls, restore_stand_ins

Span = tuple[int, int]
_EMPTY_BLOCK = re.compile(r"[<\[]([\w:|]{1,32})[>\]]\s*+[<\[]/\1[>\]]\s*+(<think>\s*+)?")
"""Such as <think></think>, with the opening of any reasoning that follows it."""
_LONGEST_EMPTY_BLOCK = 100


class Turn(NamedTuple):
    message: int
    text: str
    """Of a row that ends with this answer."""
    spans: list[Span]
    """Its target. There are several where a template gives each call a turn of its own."""
    unserved: str = ""
    """The end of the served prompt, if the template's own chats go on otherwise, as they do after an open <think>."""

    @property
    def start(self) -> int:
        return self.spans[0][0]

    @property
    def end(self) -> int:
        return self.spans[-1][1]

    @property
    def target(self) -> str:
        return "".join(self.text[start:end] for start, end in self.spans)


@dataclass
class TurnFinder:
    """The turns of one chat, in one form."""

    renderer: Renderer
    traits: Traits
    stops: Controls
    form: Form
    messages: list[EscapedMessage]
    tools: Tools = None
    variables: Variables = None
    has_stand_ins: bool = False

    def __post_init__(self) -> None:
        self.chat = self.form.chat(self.messages)

    def is_thought_unserved(self, turn: Turn) -> bool:
        """Whether the template closes the reasoning before this turn's, so that the model could never write that."""
        thought, closer = self.messages[turn.message].thought, self.traits.end_of_thought
        if thought is None:
            return False
        blocks = _EMPTY_BLOCK.finditer(turn.text, max(0, turn.start - _LONGEST_EMPTY_BLOCK))
        block = next((block for block in blocks if block.end() >= turn.start), None)
        if block and (block[2] or (thought.strip() and turn.text.startswith(thought.strip(), block.end()))):
            return True
        if closer is None or not thought:
            return False
        return closer in turn.unserved or turn.text[: turn.start].rstrip().endswith(closer)

    def _render(self, chat: Chat, prompt: bool = False) -> str:
        text = self.renderer(chat, self.form.tools(self.tools), prompt, self.variables)
        return restore_stand_ins(text) if self.has_stand_ins else text

    def __getitem__(self, index: int) -> Turn:
        prompt = self._render(self.chat[:index], prompt=True) if index else ""
        text, start, unserved = self._render(self.chat[: index + 1]), len(prompt), ""
        if not text.startswith(prompt):
            text, start, unserved = self._align(index, prompt, text)
        if index and not unserved:
            before = self.messages[index - 1]
            kind = "call" if before.calls else before.role.replace("developer", "system")
            start += len(shared_start(self.traits.unserved_headers.get(kind, ""), text[start:]))
        said, footer = self.messages[index], self._footer_start(text, start)
        text = text[:footer]
        if not self.stops.pattern.search(text, start):
            ending = self.traits.call_ending if said.calls else self.traits.ending
            text = text.removesuffix(ending.trailer) + (ending.appended or ending.stop)
        turn = Turn(index, text, self._spans(text, start, said), unserved)
        is_whole_chat = footer is None and not text[turn.end :].strip()
        return turn if is_whole_chat else turn._replace(text=text[: turn.end])

    def _footer_start(self, text: str, start: int) -> int | None:
        return next((found for opening in self.traits.footers if (found := text.rfind(opening, start)) >= 0), None)

    def _spans(self, text: str, start: int | None, said: EscapedMessage) -> list[Span]:
        """Up to the first stop token. What follows counts only if it is a turn of its own with more of this message."""
        pieces = {said.text.strip(), (said.thought or "").strip(), *(call["function"]["name"] for call in said.calls)}
        spans: list[Span] = []
        while start is not None and (stop := self.stops.pattern.search(text, start)):
            if not spans or any(piece and piece in text[start : stop.start()] for piece in pieces):
                spans.append((start, stop.end()))
            start = self._after_header(text, stop.end())
        return spans

    def _after_header(self, text: str, position: int) -> int | None:
        """None unless a header is the next thing there, but for markup."""
        found = text.find(self.traits.header, position) if self.traits.header else -1
        if found < 0 or holds_words(text[position:found]):
            return None
        return found + len(shared_start(self.traits.prompt, text[found:]))

    def _align(self, index: int, prompt: str, text: str) -> tuple[str, int, str]:
        """Where the served prompt does not open the chat. Returns the row's text, the answer's start, and `unserved`.

        A sentinel marks the end of the last message in both. Up to there the row is the served prompt, since a template
        may show its system text, or earlier reasoning, only while it waits for an answer.
        """
        last = self.messages[index - 1]
        marked = replace(last, text=last.text + AGAIN, as_typed=last.as_typed and last.as_typed + AGAIN)
        history = self.form.chat([*self.messages[: index - 1], marked])
        stand_in = self.form.message(EscapedMessage("assistant", ANSWER))
        renders = self._render(history, True), *(self._render([*history, end]) for end in (self.chat[index], stand_in))
        served, answered, header = (render.partition(AGAIN)[2].replace(AGAIN, "") for render in renders)
        if not (all(AGAIN in render for render in renders) and prompt.endswith(served) and text.endswith(answered)):
            raise RecordError("template_error", "the template's layout does not show where this answer starts.")
        agreed = len(shared_start(served, answered))
        if agreed == len(served):
            return prompt + answered[agreed:], len(prompt), ""
        start = max(agreed, len(shared_start(header.rpartition(ANSWER)[0], answered)))
        if served.rstrip().endswith(tuple(TAG_OR_WORD.findall(answered[:start])[-1:])):  # Both end with the header.
            return prompt + answered[start:], len(prompt), ""
        context = prompt.removesuffix(served)
        return context + answered, len(context) + start, served[agreed:]

    def in_row(self, turn: Turn, row: Turn) -> Turn | None:
        """An earlier turn as a later one's row has it, if it is whole there and follows its served prompt."""
        if turn.end <= row.start and row.text.startswith(turn.text[: turn.end]):
            return turn._replace(text=row.text)
        stop = self.stops.pattern.search(row.text, turn.start, row.start)
        if stop is None or turn.unserved or not row.text.startswith(turn.text[: turn.start]):
            return None
        # The last turn of a chat may have more than those before it, such as an empty <think> block.
        own, there = self.stops.pattern.sub("", turn.target).strip(), row.text[turn.start : stop.start()].strip()
        said = self.messages[turn.message]
        has_its_pieces = not said.thought and said.text.strip() in there
        is_same = own == there or (own.endswith(there) and has_its_pieces and not holds_words(own.removesuffix(there)))
        return Turn(turn.message, row.text, [(turn.start, stop.end())]) if is_same else None
