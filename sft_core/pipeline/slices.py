"""The chosen rows of each cached batch, with their counts and the keys that name them. Workers find them by part."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.data.examples import Ragged
from sft_core.data.hashing import checksum
from sft_core.data.rows import Int32, offsets_of
from sft_core.data.targets import count_shared, tokens_of_first
from sft_core.pipeline.encoded import EncodedPartition
from sft_core.pipeline.selection import Selection, keys_by_partition
from sft_core.stages.frames import Part
from sft_core.stages.shard import Slice
from sft_core.store.cache import CachedBatch, read_images
from sft_core.store.manifest import SplitCounts
from sft_core.store.row_hashes import NONE, Hashes
from sft_core.store.storage import Store

_SIZES = ("length", "trained", "rejected_length", "rejected_trained", "desirable", "weighted")


class _Run(NamedTuple):
    source: int
    side: str
    copy: int


def chosen_rows(selection: Selection, trained: Hashes) -> list[dict[str, list[Slice]]]:
    """For each source, its rows by side: all first copies, then all second ones, so that copies lie far apart.

    In validation, targets that are `trained` become context, and a row that has no others is left out.
    """
    found = [item for own in selection.map_parts(partial(_slices_of_part, trained)) for item in own.items()]
    chosen: list[dict[str, list[Slice]]] = [{"train": [], "val": []} for _ in selection.build.source_names]
    for run, slices in sorted(found, key=lambda item: item[0].copy):
        chosen[run.source][run.side] += slices
    return chosen


def _slices_of_part(trained: Hashes, part: Part, partitions: list[EncodedPartition]) -> dict[_Run, list[Slice]]:
    records, found = part.records(), defaultdict[_Run, list[Slice]](list)
    copies = np.zeros((2, part.end_id - part.first_id), np.uint32)  # [sides, the part's records]
    copies[records["val"].to_numpy().astype(int), records["id"].to_numpy() - part.first_id] = records["copies"]
    for partition, keys in zip(partitions, keys_by_partition(part, partitions), strict=True):
        images = read_images(Store(part.scratch.out), partition.entry)
        for side, own in zip(("train", "val"), copies[:, keys["id"].to_numpy() - part.first_id], strict=True):
            for copy in range(int(own.max(initial=0))):
                slices = _slices(partition, keys, images, own > copy, trained if side == "val" else NONE)
                found[_Run(partition.source, side, copy)] += slices
    return found


def _slices(
    partition: EncodedPartition,
    all_keys: pl.DataFrame,
    images: Ragged | None,
    is_chosen: NDArray[np.bool_],
    trained: Hashes,
) -> Iterator[Slice]:
    context = np.zeros(len(is_chosen), np.int32)
    if len(trained):
        shared, is_spent = count_shared(all_keys["targets"].to_arrow(), trained)
        context, is_chosen = tokens_of_first(shared, all_keys["target_sizes"].to_arrow()), is_chosen & ~is_spent
    columns = {name: all_keys[name].to_numpy() for name in ("group", "line", *_SIZES)}
    first_rows = offsets_of([batch.rows for batch in partition.entry.batches])
    for batch, first in zip(partition.entry.batches, first_rows.tolist(), strict=False):
        span = slice(first, first + batch.rows)
        rows = np.flatnonzero(is_chosen[span])
        if not len(rows):
            continue
        group, line, length = (columns[name][span] for name in ("group", "line", "length"))
        # Versions are made of these bytes. If they changed, an upgrade would publish the same rows again.
        places = np.rec.fromarrays(
            [group, line + partition.lines_before, offsets_of(length)[:-1], length], formats="<u8,<i8,<u4,<i4"
        )
        key: tuple[str, ...] = batch.tokens.checksum, partition.file, checksum(places[rows].tobytes())
        key += tuple(f"{name} {blob.checksum}" for name, blob in batch.optional_columns.items())
        if batch.further_columns:
            key += (batch.other_columns.checksum,)
        own = context[first + rows]
        if own.any():
            key += (checksum(own.tobytes()),)
        sizes = {name: columns[name][first + rows] for name in _SIZES}
        piece = _slice(partition, batch, sizes, is_chosen[span], key, own)
        yield piece._replace(images=images.take(first + rows).values) if images else piece


def _slice(
    partition: EncodedPartition,
    batch: CachedBatch,
    sizes: dict[str, NDArray[Any]],
    is_chosen: NDArray[np.bool_],
    key: tuple[str, ...],
    context: Int32,
) -> Slice:
    lengths, columns = sizes["length"] + sizes["rejected_length"], batch.optional_columns
    counts = SplitCounts(
        rows=len(lengths),
        tokens=int(lengths.sum()),
        trained_tokens=int((sizes["trained"] + sizes["rejected_trained"] - context).sum()),
    )
    if "rejected_input_ids" in columns:
        counts.longer_chosen = int((sizes["trained"] > sizes["rejected_trained"]).sum())
    if "desirable" in columns:
        counts.desirable = int(sizes["desirable"].sum())
    return Slice(
        batch=batch,
        file=partition.file,
        lines_before=partition.lines_before,
        bitmap=np.packbits(is_chosen).tobytes(),
        lengths=lengths,
        counts=counts,
        longest_row=int(np.maximum(sizes["length"], sizes["rejected_length"]).max()),
        has_weights=bool((sizes["weighted"] > context).any()),
        key=key,
        context=context if context.any() else None,
    )
