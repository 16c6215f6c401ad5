"""A row as the model sees it, in runs of text that share a style. All that is invisible is made visible."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

import tokenizers
from tokenizers.decoders import DecodeStream

from sft_core.data.rows import IGNORED, Row
from sft_core.data.secrets import masked
from sft_core.escapes import escaped
from sft_core.report.sides import Side

_ODD_SPACES = re.compile(r"^ +| +$| {2,}", re.MULTILINE)
_LONG_RUN = 4
_RUN_OF_TAGS = re.compile(rf"(<[^<>\s]{{1,40}}>)\1{{{_LONG_RUN - 1},}}")


class StyledText(NamedTuple):
    text: str
    trained: bool
    control: bool
    mark: str = ""
    """What to write after it: its weight, where it ends a trained run of a row that has several."""


class _Piece(NamedTuple):
    """One token."""

    text: str
    trained: bool
    control: bool
    weight: float


def printable(text: str) -> str:
    """With control characters spelled out, and secrets masked."""
    return escaped(masked(text))


def _counted(tokens: list[str]) -> Iterator[str]:
    """A run of one control token, such as the slots of an image, is written once."""
    for token, run in groupby(tokens):
        count = len(list(run))
        yield from [f"{token}×{count:,}"] if count >= _LONG_RUN else [token] * count


def count_image_slots(prompt: str) -> str:
    """The same for a prompt that is already text, so that its question is not crowded out."""
    return _RUN_OF_TAGS.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1]):,}", prompt)


class Viewer:
    def __init__(self, tokenizer: tokenizers.Tokenizer, template_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {n: token.content for n, token in added.items() if token.special or n in template_ids}

    def spans(self, side: Side, start: int, end: int) -> list[StyledText]:
        """Those of its tokens from `start` to `end`."""
        spans, has_several_weights = [], len(side.weights) > 1
        pieces = islice(self._pieces(side.row), start, end)
        for (trained, weight), stretch in groupby(pieces, key=lambda piece: (piece.trained, piece.weight)):
            for control, run in groupby(stretch, key=lambda piece: piece.control):
                texts = [piece.text for piece in run]
                for text in _counted(texts) if control else ["".join(texts)]:
                    shown = _ODD_SPACES.sub(lambda match: "·" * len(match[0]), printable(text)).replace("\n", "↵\n")
                    spans.append(StyledText(shown, trained, control))
            if trained and has_several_weights:
                spans[-1] = spans[-1]._replace(mark=f"×{weight:g}")
        return spans

    def targets(self, row: Row) -> list[str]:
        """The trained texts, as they are."""
        runs = groupby(self._pieces(row), key=lambda piece: piece.trained)
        return ["".join(piece.text for piece in run) for trained, run in runs if trained]

    def _pieces(self, row: Row) -> Iterator[_Piece]:
        stream, ids = DecodeStream(skip_special_tokens=False), row["input_ids"].tolist()
        weights = row["loss_weights"].tolist() if "loss_weights" in row else [1] * len(ids)
        for number, label, weight in zip(ids, row["labels"].tolist(), weights, strict=True):
            text = stream.step(self._tokenizer, number) or ""
            yield _Piece(self._controls.get(number, text), label != IGNORED, number in self._controls, weight)
