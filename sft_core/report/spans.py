"""A row as the model sees it, in runs of text that share a style. All that is invisible is made visible."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import tokenizers
from tokenizers.decoders import DecodeStream

from sft_core.data.rows import IGNORED, Row
from sft_core.data.secrets import masked
from sft_core.escapes import escaped

_ODD_SPACES = re.compile(r"^ +| +$| {2,}", re.MULTILINE)


class Span(NamedTuple):
    text: str
    trained: bool
    control: bool


def printable(text: str) -> str:
    """With control characters spelled out, and secrets masked."""
    return escaped(masked(text))


class Viewer:
    def __init__(self, tokenizer: tokenizers.Tokenizer, template_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {n: token.content for n, token in added.items() if token.special or n in template_ids}

    def spans(self, row: Row) -> list[Span]:
        spans = []
        for (trained, control), run in groupby(self._pieces(row), key=lambda piece: piece[1:]):
            texts = [piece.text for piece in run]
            for text in texts if control else ["".join(texts)]:
                shown = _ODD_SPACES.sub(lambda match: "·" * len(match[0]), printable(text)).replace("\n", "↵\n")
                spans.append(Span(shown, trained, control))
        return spans

    def targets(self, row: Row) -> list[str]:
        """The trained texts, as they are."""
        runs = groupby(self._pieces(row), key=lambda piece: piece.trained)
        return ["".join(piece.text for piece in run) for trained, run in runs if trained]

    def _pieces(self, row: Row) -> Iterator[Span]:
        stream = DecodeStream(skip_special_tokens=False)
        for number, label in zip(row["input_ids"].tolist(), row["labels"].tolist(), strict=True):
            text = stream.step(self._tokenizer, number) or ""
            yield Span(self._controls.get(number, text), label != IGNORED, number in self._controls)
