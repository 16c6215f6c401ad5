"""Puts each answer behind an empty prompt, to tell how much its own prompt helps to predict it."""

import os

import numpy as np

from sft_core.data.examples import Examples
from sft_core.data.images import POSITION
from sft_core.data.rows import IGNORED, Int32
from sft_core.data.turns import Turns

OPENING = 32
"""So many tokens of an answer show what it is about."""
_LONGEST_FRAME = 256


def empty_prompt(rows: Examples) -> Int32:
    """What all prompts start with, and then what they all end with: the template around nothing."""
    turns = Turns.of(rows)
    places = zip(turns.row[turns.has_prompt], turns.start[turns.has_prompt], strict=True)
    prompts = [rows.row(row)["input_ids"][:start] for row, start in places] or [rows["input_ids"][:1]]
    start = os.path.commonprefix([prompt[:_LONGEST_FRAME].tolist() for prompt in prompts])
    end = os.path.commonprefix([prompt[len(start) :][::-1][:_LONGEST_FRAME].tolist() for prompt in prompts])
    images, offsets = rows.images
    first_tokens = np.repeat(rows.columns["input_ids"].offsets[:-1], np.diff(offsets)) + images[:, POSITION].astype(int)
    frame = np.array([*start, *end[::-1]] or prompts[0][-1:], np.int32)
    return frame[~np.isin(frame, rows["input_ids"][first_tokens])]  # With no image, it can have no slot for one.


def without_prompts(rows: Examples, prompt: Int32) -> Examples:
    """A row for each turn that has a prompt: the opening of its answer, after this prompt."""
    turns, ids, labels = Turns.of(rows), [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
    for row, start, length in np.column_stack(turns)[turns.has_prompt]:
        opening = rows.row(row)["input_ids"][start : start + min(length, OPENING)]
        ids.append(np.append(prompt, opening))
        labels.append(np.append(np.full_like(prompt, IGNORED), opening))
    return Examples.of([len(row) for row in ids[1:]], input_ids=np.concatenate(ids), labels=np.concatenate(labels))
