"""Finds the targets of rows, which `data.targets` explains: their hashes from the text, and their sizes from the mask.

A target is a run of trained text. Where everything is trained, control tokens end targets too.
"""

import re

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64

from sft_core.data.records import Record
from sft_core.data.targets import NO_ANSWER, folded
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.tokens.engine import Engine, Parts

_START_OF_ANSWER = 40


class TargetFinder:
    def __init__(self, engine: Engine, everything: bool) -> None:
        tokens = [token.content for token in engine.added if token.special and everything]
        self._ids = np.array([engine.token_id(token) for token in tokens], np.int32)
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens))})") if tokens else None

    def hashes(self, parts: Parts, record: Record) -> list[int]:
        if self._token:
            return self._hashes_at_control_tokens(parts, record, self._token)
        state, found = xxh3_64(), []
        for index in range(1, len(parts), 2):
            state.update(folded(parts[index - 1] + parts[index]))
            found.append(state.intdigest())
        return found

    def _hashes_at_control_tokens(self, parts: Parts, record: Record, token: re.Pattern[str]) -> list[int]:
        answers = {message.content.strip()[:_START_OF_ANSWER] for message in record.messages if message.train} - {""}
        state, found, has_answered = xxh3_64(), [], False
        for context, trained in zip(parts[::2], parts[1::2], strict=False):
            state.update(folded(context))
            pieces = token.split(trained)
            for target in filter(None, map(str.__add__, pieces[::2], [*pieces[1::2], ""])):
                state.update(folded(target))
                has_answered = has_answered or any(answer in target for answer in answers)
                found.append(state.intdigest() if has_answered else NO_ANSWER)
        return [*found[:-1], state.intdigest()]

    def sizes(self, rows: Rows) -> pa.Array:
        is_trained = rows.tokens >= 0
        is_edge = np.zeros(len(is_trained) + 1, bool)  # Whether a target may start or end before each token.
        is_edge[1:-1] = is_trained[:-1] != is_trained[1:]
        if self._token:
            is_edge[1:] |= np.isin(rows.tokens, self._ids)
        is_edge[rows.offsets] = True
        edges = np.flatnonzero(is_edge)
        chosen = is_trained[edges[:-1]]
        first_targets = np.searchsorted(edges[:-1][chosen], rows.offsets)
        return pa.LargeListArray.from_arrays(first_targets, np.diff(edges)[chosen].astype(np.int32))
