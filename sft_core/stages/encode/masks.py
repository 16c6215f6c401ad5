"""Masks that do not follow the turns of a chat: the spans of an answer, and the labels of a row of ids."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from sft_core.data.marked import ids_of
from sft_core.data.records import Message
from sft_core.data.rows import Int32
from sft_core.errors import RecordError
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.tokens.engine import Parts


def text_by_mask(row: Int32, decoder: tokenizers.Tokenizer, with_control_tokens: bool = True) -> Parts:
    """A row's text, untrained and trained in turn."""
    edges = np.flatnonzero(np.diff(row >= 0, prepend=False, append=False))
    runs = [run.tolist() for run in np.split(ids_of(row), edges)]
    return list(decoder.decode_batch(runs, skip_special_tokens=not with_control_tokens))


def mask_spans(rows: Rows, messages: list[Message], decoder: tokenizers.Tokenizer) -> Rows:
    """The rows of one chat, without the spans that are not to be trained. No token changes."""
    tokens, answers = rows.tokens.copy(), [message for message in messages if message.train]
    stream = DecodeStream(skip_special_tokens=False)
    trained = np.flatnonzero(tokens >= 0)
    texts = [stream.step(decoder, token) or "" for token in tokens[trained].tolist()]
    text, ends = "".join(texts), np.array(list(accumulate(map(len, texts))))
    is_context = np.zeros(len(text), bool)
    for start, end in _untrained_spans(text, answers):
        is_context[start:end] = True
    # A token stays trained if it has a visible character to train, or nothing of such a span.
    is_visible = np.array([not character.isspace() for character in text], bool)
    starts = np.r_[0, ends[:-1]]
    ends = np.where(ends > starts, ends, np.minimum(ends + 1, len(text)))  # A part of a character goes with the rest.
    context, target = (np.r_[0, np.cumsum(flags)] for flags in (is_context, is_visible & ~is_context))
    is_masked = (context[ends] > context[starts]) & (target[ends] == target[starts])
    tokens[trained[is_masked]] ^= -1
    return replace(rows, tokens=tokens)


def _untrained_spans(text: str, answers: list[Message]) -> Iterator[tuple[int, int]]:
    """Where they lie in the text of all trained tokens."""
    position = 0
    for answer in answers:
        content = answer.content.strip()
        found = text.find(content, position)
        if found < 0 and answer.spans:
            detail = "an answer with a span mask is cut, or rewritten by the template, so its spans cannot be found."
            raise RecordError("template_error", f"{detail} Raise --max-length, or use another --template.")
        if found < 0:
            continue
        start, position = found - (len(answer.content) - len(answer.content.lstrip())), found + len(content)
        for piece, is_trained in answer.spans or ():
            if not is_trained:
                yield max(start, found), min(start + len(piece), position)
            start += len(piece)
