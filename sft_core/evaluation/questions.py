"""The questions in a row: each trained answer, with all that comes before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sft_core.data.examples import Examples
from sft_core.data.images import StoredImage, stored_images
from sft_core.data.turns import Turns


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    answer: list[int]
    """The reference, with its stop token if it has one."""
    row: dict[str, Any]
    """The shard's text columns: `source`, `origin`, `group`, and those that the recipe keeps."""
    images: tuple[StoredImage, ...] = ()
    """Those of the prompt."""


def questions_of(example: Examples, row: dict[str, Any]) -> Iterator[Question]:
    """From one example. Plain text has at most its first token untrained, and so no prompt."""
    ids = example["input_ids"].tolist()
    turns = Turns.of(example)
    for _, start, length in np.column_stack(turns)[turns.has_prompt].tolist():
        yield Question(ids[:start], ids[start : start + length], row, images_before(example, start))


def images_before(example: Examples, end: int) -> tuple[StoredImage, ...]:
    return tuple(image for image in stored_images(example.images.values) if image.position < end)
