"""Joins the inputs of several images or rows into those of one forward pass."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sft_core.data.rows import Int64, offsets_of
from sft_core.images.processor import Arrays, Processor

_GRID = "image_grid_thw"


def joined(parts: Sequence[Arrays]) -> Arrays:
    """As a processor batches them: one after another, with zeros for the tiles or pixels that one has fewer of."""
    found = {}
    for name in parts[0] if parts else ():
        arrays = [part[name] for part in parts]
        shape = np.max([array.shape for array in arrays], axis=0)[1:]
        found[name], start = np.zeros((sum(map(len, arrays)), *shape), arrays[0].dtype), 0
        for array in arrays:
            found[name][(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
            start += len(array)
    return found


def inputs_by_token(
    processor: Processor, pixels: Arrays, ids: Int64, positions: Int64 | None, paths: Int64 | None = None
) -> Arrays:
    """What a model needs beside the pixels. `ids` is [sequences, width], and so are the `positions` of packed rows.

    With no token types, Gemma would attend causally within an image. Qwen-VL counts its own positions through a whole
    sequence, so packed rows need theirs made here. Where they share prefixes, `paths` has the places of each whole row.
    """
    is_slot = np.isin(ids, processor.info.slot_ids)
    inputs: Arrays = dict.fromkeys(processor.token_types, is_slot.astype(np.int64))
    if positions is not None and needs_geometry(processor, pixels):
        cells = pixels[_GRID][:, 1:] // processor.own.image_processor.merge_size
        found = _with_geometry(
            positions.ravel(), is_slot.ravel(), cells, np.arange(ids.size) if paths is None else paths
        )
        inputs["position_ids"] = found.reshape(4, *ids.shape)
    return inputs


def needs_geometry(processor: Processor, pixels: Arrays) -> bool:
    """Whether the positions of an image's tokens say where in it they lie."""
    return _GRID in pixels and "mm_token_type_ids" in processor.token_types


def _with_geometry(positions: Int64, is_slot: NDArray[np.bool_], cells: Int64, paths: Int64) -> Int64:
    """[4, places]: the positions that tell rows apart, and then time, height and width.

    `cells` is the height and width of each image. Its tokens count from where it starts, in those two directions, and
    the text after it goes on from the larger of them.
    """
    in_image, advance = np.zeros((3, len(positions)), np.int64), np.where(is_slot, 0, 1)
    slots = np.split(np.flatnonzero(is_slot), np.cumsum(cells.prod(axis=1))[:-1])
    for own, (height, width) in zip(slots, cells.tolist(), strict=True):
        in_image[:, own], advance[own[-1]] = np.indices((1, height, width)).reshape(3, -1), max(height, width)
    before, start = offsets_of(advance[paths])[:-1], np.zeros(len(positions), np.int64)
    start[paths] = before - before[np.arange(len(paths)) - positions[paths]]
    return np.vstack([positions, start + in_image])
