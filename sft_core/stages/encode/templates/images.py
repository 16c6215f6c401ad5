"""Rows with images. A template writes one token for each, and the processor's text takes its place, untrained."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sft_core.data.images import HASH, NO_IMAGES, POSITION, SIZE, WIDTH, Image, ImageValues, as_numbers
from sft_core.data.marked import ids_of
from sft_core.data.rows import Int32, offsets_of
from sft_core.errors import RecordError
from sft_core.stages.encode.rows import Rows
from sft_core.stages.encode.templates.drafts import Annotated
from sft_core.stages.encode.tokens.engine import Parts


class ImageDraft(Annotated):
    def __init__(self, draft: Parts, images: list[Image], token: str) -> None:
        """`images` are those of the whole chat. A row that ends early has the first of them."""
        is_escaped, by_weight = (draft.is_escaped, draft.by_weight) if isinstance(draft, Annotated) else (False, {})
        weighted: dict[float, Parts] = {weight: ImageDraft(own, images, token) for weight, own in by_weight.items()}
        super().__init__(_filled(draft, token, [image.text for image in images]), is_escaped, weighted)
        self.images = images[: _count(draft, token)]
        self.with_placeholders = _filled(draft, token, [image.placeholder for image in images])
        """By which its targets differ from those about another picture."""


def with_images(drafts: list[Parts], images: list[Image], token: str) -> list[Parts]:
    """Typed control tokens are stand-ins in a draft, so each `token` there is the template's."""
    counts = [_count(draft, token) for draft in drafts]
    if counts[-1] != len(images) or max(counts) > len(images):
        problem = f"the template writes {counts[-1]} of its {len(images)} image(s)."
        raise RecordError("unsupported_content", f"{problem} Put them in user turns, and use the model's own template.")
    return [ImageDraft(draft, images, token) for draft in drafts]


def locate_images(rows: Rows, drafts: Sequence[Parts], slot_ids: list[int]) -> Rows:
    found = {n: _values(rows[n], draft.images, slot_ids) for n, draft in enumerate(drafts) if type(draft) is ImageDraft}
    return replace(rows, images=[found.get(row, NO_IMAGES) for row in range(len(rows))]) if found else rows


def _values(tokens: Int32, images: list[Image], slot_ids: list[int]) -> ImageValues:
    slots, values = np.flatnonzero(np.isin(ids_of(tokens), slot_ids)), np.zeros((len(images), WIDTH), np.uint64)
    values[:, HASH] = as_numbers(image.hash for image in images)
    values[:, POSITION] = slots[offsets_of([image.slots for image in images])[:-1]]
    values[:, SIZE] = [image.size for image in images]
    return values


def _count(draft: Parts, token: str) -> int:
    return sum(part.count(token) for part in draft)


def _filled(draft: Parts, token: str, texts: list[str]) -> Parts:
    """With each token replaced by the next of the texts. Where everything is trained, that cuts a part in two."""
    parts, remaining = [""], iter(texts)

    def add(text: str, is_trained: bool) -> None:
        if text and is_trained == len(parts) % 2:
            parts.append("")
        parts[-1] += text

    for number, part in enumerate(draft):
        first, *others = part.split(token)
        add(first, number % 2 == 1)
        for text in others:
            add(next(remaining), False)
            add(text, number % 2 == 1)
    return parts if len(parts) % 2 else [*parts, ""]
