"""The public loader's views of examples, as padded tensors.

Padding is found by length, never by id, so the pad token may be any token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sft_core.data.examples import COLUMNS, Examples, Per, Ragged
from sft_core.data.images import stored_images
from sft_core.data.rows import IGNORED, Int64, offsets_of
from sft_core.errors import SftError, require_extra
from sft_core.images.inputs import inputs_by_token, joined, needs_geometry
from sft_core.images.reader import ImageReader

require_extra("train", "torch")
import torch  # noqa: E402

from sft_core.loader.batches import Items  # noqa: E402

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Collator:
    """A `collate_fn` for rows with `input_ids` and `labels`, from any loader."""

    pad_token_id: int
    _: KW_ONLY
    pad_to_length: int | None = None
    """Default: the longest row of the batch."""
    pad_to_multiple_of: int | None = None
    padding_side: Literal["right", "left"] = "right"

    def __post_init__(self) -> None:
        if self.padding_side not in ("right", "left"):
            raise SftError(f'padding_side is "{self.padding_side}". Use "right" or "left".')
        if min(self.pad_to_length or 1, self.pad_to_multiple_of or 1) < 1:
            raise SftError("pad_to_length and pad_to_multiple_of must be positive, or None.")

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        # Text is from `keep`, and null from a table that was joined to one with more columns.
        names = [name for name in COLUMNS if any(not isinstance(row.get(name), str | None) for row in rows)]
        if "images" in names:
            raise SftError("These rows have images, whose pixels only `Dataset.loader` can give. Use that.")
        examples = Examples({name: _column(rows, name) for name in names})
        return padded_view(self, Items(examples, [1] * len(rows)))


def padded_view(style: Collator, items: Items) -> Batch:
    """A sequence for each example. A column by example is [examples], and any other lies as its side's `labels` does.

    The two sides of pairs have one width, so that they can be joined for one forward pass.
    """
    examples, rejected = items.examples, {}
    if examples.are_pairs:
        longest = max(examples.lengths.max(initial=0), examples.rejected.lengths.max(initial=0))
        style = replace(style, pad_to_length=_width(style, int(longest)))
        rejected = {f"rejected_{name}": grid for name, grid in _padded_tokens(style, examples.rejected).items()}
    batch, sizes = _padded_tokens(style, examples) | rejected, [1] * len(examples) or [0]
    for name in _placed_columns(examples):
        if COLUMNS[name].per is Per.EXAMPLE:
            batch[name] = _place(examples[name], np.array(sizes, bool), COLUMNS[name].padding)
        elif name not in rejected:
            batch[name] = _by_position(style, examples, name, sizes)
    return batch if len(examples) else _with_zero_loss(batch)


def _padded_tokens(style: Collator, examples: Examples) -> Batch:
    """What a model takes of each example: its ids, labels and mask, and with padding on the left its positions."""
    ids, offsets = examples.columns["input_ids"]
    bounds = list(pairwise(offsets.tolist())) or [(0, 0)]
    width = _width(style, max([end - start for start, end in bounds]))
    grids = np.empty((3, len(bounds), width), np.int64)  # As three, their pages would be mapped anew for each batch.
    grids[0], grids[1] = style.pad_token_id, IGNORED
    grids[2].view(np.uint8).fill(0)  # For bytes, numpy calls memset, which is quicker than its own loop.
    real = np.empty((3, len(ids)), np.int64)
    real[0], real[1], real[2] = ids, examples["labels"], 1
    is_left, flat = style.padding_side == "left", grids.reshape(3, -1)
    for row, (start, end) in enumerate(bounds):
        first = (row + 1) * width - (end - start) if is_left else row * width
        flat[:, first : first + end - start] = real[:, start:end]
    batch = {name: torch.from_numpy(grids[n]) for n, name in enumerate(("input_ids", "labels", "attention_mask"))}
    if is_left:
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        batch["labels"][batch["position_ids"] == 0] = IGNORED  # Or a pad would learn to predict a row's first token.
    return batch


def packed_view(style: Collator, items: Items) -> Batch:
    """A sequence for each item. Positions restart at each row, and the padding counts as further rows.

    transformers finds the rows from that, but only with no attention mask and no cache. So the batch turns the cache
    off, with a tensor, which can be moved to a device like the rest.
    """
    examples, sizes = items.examples, items.sizes or [0]
    ids, offsets = examples.columns["input_ids"]
    lengths, labels = offsets[1:] - offsets[:-1], examples["labels"].copy()
    labels[offsets[:-1]] = IGNORED  # Or the last token of one row would learn to predict the first of the next.
    filled: Int64 = np.diff(offsets[offsets_of(sizes)])
    real = _real_positions(style, filled)
    positions = np.empty(real.shape, np.int64)
    positions[real] = _counting(lengths)
    # Padding never counts higher than a real row, since a model with learned positions may have no more.
    positions[~real] = _counting(real.shape[1] - filled) % lengths.max(initial=1)
    batch = {
        "input_ids": _place(ids, real, style.pad_token_id),
        "labels": _place(labels, real, IGNORED),
        "position_ids": torch.from_numpy(positions),
        "use_cache": torch.tensor(False),
    }
    for name in _placed_columns(examples):
        batch[name] = _by_position(style, examples, name, sizes)
    return batch if items.sizes else _with_zero_loss(batch)


def view_with_images(reader: ImageReader, style: Collator, packs: bool, items: Items) -> Batch:
    """With all that the model needs for its images. The sides of pairs share the pixels."""
    values, offsets = items.examples.images
    is_packed = packs and not (len(values) and reader.processor.images_see_themselves)
    if packs and not is_packed:  # transformers would let the images of one row into the masks of the others.
        style = replace(style, pad_to_length=None)
    batch = (packed_view if is_packed else padded_view)(style, items)
    edges = offsets[offsets_of(items.sizes)] if is_packed else offsets
    pixels = joined(
        [reader.pixels(stored_images(values[start:end])) for start, end in pairwise(edges.tolist()) if end > start]
    )
    inputs = dict(pixels)
    if not is_packed and pixels and needs_geometry(reader.processor, pixels):
        batch.pop("position_ids", None)  # The model counts its own, by the mask.
        batch.pop("rejected_position_ids", None)
    for side in ("", "rejected_") if items.examples.are_pairs else ("",):
        positions = batch["position_ids"].numpy() if is_packed else None
        found = inputs_by_token(reader.processor, pixels, batch[f"{side}input_ids"].numpy(), positions)
        inputs |= {side + name: array for name, array in found.items()}
    return batch | {name: torch.from_numpy(array) for name, array in inputs.items()}


def _placed_columns(examples: Examples) -> list[str]:
    return [name for name in examples.optional if COLUMNS[name].per is not Per.IMAGE]


def _with_zero_loss(batch: Batch) -> Batch:
    """For the one row of padding that a rank gets if nothing is left for it, so that all take equal steps.

    A model's mean loss, and its experts' balance, would each be 0 / 0.
    """
    return batch | {"num_items_in_batch": torch.tensor(1), "output_router_logits": torch.tensor(False)}


def _column(rows: Sequence[Mapping[str, Any]], name: str) -> Ragged:
    cells = [_cell(row, name) for row in rows]
    return Ragged(np.concatenate(cells), offsets_of(list(map(len, cells))))


def _cell(row: Mapping[str, Any], name: str) -> NDArray[Any]:
    column, value = COLUMNS[name], row.get(name)
    if value is not None:
        return np.asarray([value] if column.per is Per.EXAMPLE else value, column.dtype)
    if column.default is None or column.per is not Per.TOKEN:
        raise SftError(f'Only some rows of a batch have "{name}". Load each kind of dataset by itself.')
    return np.full(len(row["input_ids"]), column.default, column.dtype)


def _by_position(style: Collator, examples: Examples, name: str, sizes: list[int]) -> torch.Tensor:
    """[sequences, width, ...]: a target's value lies at its label, and an example's at each of its tokens."""
    column, (values, offsets) = COLUMNS[name], examples.columns[name]
    if column.per is not Per.TOKEN:
        offsets = examples.offsets(Per.TOKEN)
    if column.per is Per.EXAMPLE:
        values = np.repeat(values, examples.lengths, axis=0)
    where = _real_positions(style, np.diff(offsets[offsets_of(sizes)]))
    if column.per is Per.TARGET:
        where[where.nonzero()] = examples.is_target
    return _place(values, where, column.padding)


def _real_positions(style: Collator, filled: Int64) -> NDArray[np.bool_]:
    """[sequences, width]: which positions are not padding, given how many of each sequence are."""
    width = _width(style, int(filled.max()))
    positions = np.arange(width)
    return positions < filled[:, None] if style.padding_side == "right" else positions >= width - filled[:, None]


def _counting(sizes: Int64) -> Int64:
    """0 to size - 1 for each of the sizes, end to end."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], sizes)


def _width(style: Collator, longest: int) -> int:
    multiple = style.pad_to_multiple_of or 1
    if style.pad_to_length and longest > style.pad_to_length:
        raise SftError(f"A row has {longest} tokens, and pad_to_length is {style.pad_to_length}. Raise it.")
    return -(-(style.pad_to_length or max(longest, 1)) // multiple) * multiple


def _place(values: NDArray[Any], where: NDArray[np.bool_], padding: float) -> torch.Tensor:
    """Whole numbers become int64, which torch wants of ids."""
    grid = np.full(where.shape + values.shape[1:], padding, np.int64 if values.dtype.kind == "i" else values.dtype)
    grid[where] = values
    return torch.from_numpy(grid)
