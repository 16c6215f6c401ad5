"""The fast path: render each shape of chat once, with sentinels, and fill the text in.

A shape is the sequence of roles and of trained flags. Filling is exact only if the template passes text through
without looking at it. So the template must pass a set of probes, and a chat takes the plain path if it holds anything
that the template was seen to react to, or that its source searches for.
"""

import re
from functools import lru_cache

from sft_core.data.records import Message, Notes
from sft_core.errors import RecordError
from sft_core.stages.encode.templates.drafts import Drafter
from sft_core.stages.encode.templates.layout import WARNING
from sft_core.stages.encode.tokens.controls import Controls
from sft_core.stages.encode.tokens.engine import Parts

Shape = tuple[tuple[str, bool], ...]
Drafted = tuple[list[Parts], str | None]
"""The rows of a chat, and its warning."""
_LONGEST_SHAPE = 64
_SENTINEL = re.compile(r"Zq(\d+)Zq")
_ODD_TEXTS = ("x", "7", "Aa \"b\" 'c' \\n <d> & {e} %s\n\n\tÉ  日本\r\n# `f`: g.", "Long text. " * 20_000 + "End")
_EDGES = (" x ", "\nx\n", "\n\n x", "x\t\r\n")


class Shapes:
    def __init__(self, drafter: Drafter, controls: Controls, search_strings: set[str]) -> None:
        self._drafter = drafter
        self._skeleton = lru_cache(maxsize=1024)(self._render_skeleton)
        chat = (("user", False), ("assistant", True)) * 2
        shape = (("system", False), *chat) if drafter.traits.system else chat

        def passes(*texts: str) -> bool:
            return all(self._is_exact(shape, text) for text in texts)

        def is_harmless(string: str) -> bool:
            """Words are mostly keys and roles. Markup may matter only in pairs, which no probe would show."""
            is_word = re.fullmatch(r"[\w ]+", string) or string.isspace()
            return bool(is_word) and passes(
                f"{string.strip()}x", f"x{string}x", f"x{string.strip()}", string.strip() or "x"
            )

        self.enabled = passes(*_ODD_TEXTS)
        self._keeps_edges = self.enabled and passes(*_EDGES)
        suspects = [string for string in search_strings if self.enabled and not is_harmless(string)]
        self._triggers = Controls([*controls.tokens, *suspects, "<think>", "<tool_call>", "<tool_response>"])

    def fill(self, messages: list[Message], notes: Notes) -> list[Parts] | None:
        """The rows of a chat, or None if it must be rendered."""
        if not self.enabled or len(messages) > _LONGEST_SHAPE:
            return None
        texts, shape = [], []
        for message in messages:
            text = message.content
            if message.extra or message.is_developer or message.weight != 1 or not text:
                return None
            if text.isspace() or not (self._keeps_edges or text.strip() == text):
                return None
            texts.append(text)
            shape.append((message.role, message.train))
        skeleton = self._skeleton(tuple(shape))
        if skeleton is None or self._triggers.occur_in("".join(texts)):
            return None
        rows, warning = skeleton
        if warning:
            notes[WARNING] = warning
        return [[part.format(*texts) for part in row] for row in rows]

    def _render_skeleton(self, shape: Shape) -> Drafted | None:
        """The rows of a shape, as format strings."""
        drafted = self._render(shape, [f"Zq{index}Zq" for index in range(len(shape))])
        if drafted is None:
            return None
        rows = [[_SENTINEL.sub(r"{\1}", p.replace("{", "{{").replace("}", "}}")) for p in row] for row in drafted[0]]
        skeleton = rows, drafted[1]
        texts = [f"{_ODD_TEXTS[2]} {index}" for index in range(len(shape))]
        return skeleton if self._agrees(skeleton, shape, texts) else None

    def _is_exact(self, shape: Shape, text: str) -> bool:
        skeleton = self._skeleton(shape)
        return skeleton is not None and self._agrees(skeleton, shape, [text] * len(shape))

    def _agrees(self, skeleton: Drafted, shape: Shape, texts: list[str]) -> bool:
        rows, warning = skeleton
        return ([[part.format(*texts) for part in row] for row in rows], warning) == self._render(shape, texts)

    def _render(self, shape: Shape, texts: list[str]) -> Drafted | None:
        notes: Notes = {}
        messages = [Message(role, text, train) for (role, train), text in zip(shape, texts, strict=True)]
        try:
            rows = self._drafter.draft(messages, None, notes)
        except RecordError:
            return None
        warning = notes.pop(WARNING, None)
        return None if notes else (rows, warning)
