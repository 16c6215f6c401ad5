"""Runs the frame stages: which records are kept, on which side, and how often."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.data.hashing import checksum
from sft_core.data.rows import Int32, offsets_of
from sft_core.data.targets import count_shared, tokens_of_first
from sft_core.pipeline.contents import CachedContents
from sft_core.pipeline.encoded import EncodedPartition
from sft_core.pipeline.plan import Plan
from sft_core.stages.frames import Build, FrameStage
from sft_core.stages.shard import Slice
from sft_core.store.cache import CachedBatch
from sft_core.store.manifest import SplitCounts, TimedStage
from sft_core.store.row_hashes import NONE

_SIZES = ("length", "trained", "rejected_length", "rejected_trained", "desirable", "weighted")
LOSS = {
    "id": pl.Int64,
    "source": pl.UInt32,
    "file": pl.String,
    "line": pl.Int64,
    "reason": pl.String,
    "detail": pl.String,
    "whole": pl.Boolean,
    "share": pl.Float64,
}


@dataclasses.dataclass(frozen=True)
class Selection:
    partitions: list[EncodedPartition]
    records: pl.DataFrame
    """Those that are kept so far. `FrameStage.run` lists the columns, and `id` counts all records in input order."""
    losses: pl.DataFrame
    """Those of the frame stages. The record stages' stay in the cache."""
    stages: list[TimedStage]
    build: Build


def select(plan: Plan, partitions: list[EncodedPartition]) -> Selection:
    selection = read_keys(plan, partitions)
    for stage in plan.setup.frame_stages:
        selection = run_frame_stage(stage, selection)
    return selection


def read_keys(plan: Plan, partitions: list[EncodedPartition]) -> Selection:
    """Every record that gave a row, once, on the training side."""
    setup = plan.setup
    contents = CachedContents(setup.store.root, f"tokenizers/{setup.tokenizer.key}/tokenizer.json", partitions)
    records, rows = _records_and_rows(partitions)
    short_answers = rows.select("id", "question", "answer").filter(pl.col("question") != 0)
    names = [source.name for source in setup.sources]
    build = Build(contents, names, rows.select("targets", "id"), short_answers, _images(partitions))
    return Selection(partitions, records, pl.DataFrame(schema=LOSS), _stages(partitions), build)


def run_frame_stage(stage: FrameStage, before: Selection) -> Selection:
    started = time.perf_counter()
    records, losses = stage.run(before.records, before.build), before.losses
    if "reason" in records.columns:
        rejected = records.filter(pl.col("reason").is_not_null())
        rejected = rejected.with_columns(pl.col("file").cast(pl.String), whole=True, share=1.0)
        losses = pl.concat([losses, rejected.select(*LOSS)])
        is_kept, records = records["reason"].is_null(), records.drop("reason", "detail")
        records = records if is_kept.all() else records.filter(is_kept)
    counts = TimedStage(
        name=stage.name,
        rows_in=before.stages[-1].rows_out,
        rows_out=records.select((pl.col("rows").cast(pl.Int64) * pl.col("copies")).sum()).item(),
        rejected=len(before.records) - len(records),
        seconds=time.perf_counter() - started,
    )
    return Selection(before.partitions, records, losses, [*before.stages, counts], before.build)


def chosen_rows(selection: Selection, source: int, val: bool) -> Iterator[Slice]:
    """A source's rows on one side: all first copies, then all second ones, so that copies lie far apart."""
    records = selection.records.select("id", "copies", "source", "val").filter(source=source, val=val)
    partitions = [partition for partition in selection.partitions if partition.source == source]
    first_id = partitions[0].records_before
    copies = np.zeros(sum(partition.entry.ledger.read for partition in partitions), np.uint32)  # [the source's records]
    copies[records["id"].to_numpy() - first_id] = records["copies"].to_numpy()
    trained = selection.build.trained_targets if val else NONE
    for copy in range(int(copies.max(initial=0))):
        for partition in partitions:
            own = copies[partition.records_before - first_id :]
            yield from _slices(partition, own[partition.keys["number"].to_numpy()] > copy, trained)


def _slices(partition: EncodedPartition, is_chosen: NDArray[np.bool_], trained: NDArray[np.uint64]) -> Iterator[Slice]:
    """Targets that are `trained` become context, and a row that has no others is left out."""
    context = np.zeros(len(is_chosen), np.int32)
    if len(trained) and is_chosen.any():
        shared, is_spent = count_shared(partition.keys["targets"].to_arrow(), trained)
        context, is_chosen = tokens_of_first(shared, partition.keys["target_sizes"].to_arrow()), is_chosen & ~is_spent
    first_rows = offsets_of([batch.rows for batch in partition.entry.batches])
    for batch, first in zip(partition.entry.batches, first_rows.tolist(), strict=False):
        rows = np.flatnonzero(is_chosen[first : first + batch.rows]).astype(np.int32)
        if not len(rows):
            continue
        keys = partition.keys.slice(first, batch.rows)
        group, line, length = (keys[name].to_numpy() for name in ("group", "line", "length"))
        # Versions are made of these bytes. If they changed, an upgrade would publish the same rows again.
        places = np.rec.fromarrays(
            [group, line + partition.lines_before, offsets_of(length)[:-1], length], formats="<u8,<i8,<u4,<i4"
        )
        key: tuple[str, ...] = batch.tokens.checksum, partition.file, checksum(places[rows].tobytes())
        key += tuple(f"{name} {blob.checksum}" for name, blob in batch.optional_columns.items())
        if batch.further_columns:
            key += (batch.other_columns.checksum,)
        own = context[first : first + batch.rows]
        if own[rows].any():
            key += (checksum(own[rows].tobytes()),)
        piece = _slice(partition, batch, {name: keys[name].to_numpy()[rows] for name in _SIZES}, rows, key, own[rows])
        yield piece._replace(images=partition.images.take(first + rows).values) if partition.images else piece


def _slice(
    partition: EncodedPartition,
    batch: CachedBatch,
    sizes: dict[str, NDArray[Any]],
    rows: Int32,
    key: tuple[str, ...],
    context: Int32,
) -> Slice:
    lengths, columns = sizes["length"] + sizes["rejected_length"], batch.optional_columns
    counts = SplitCounts(
        rows=len(rows),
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
        rows=rows,
        lengths=lengths,
        counts=counts,
        longest_row=int(np.maximum(sizes["length"], sizes["rejected_length"]).max()),
        has_weights=bool((sizes["weighted"] > context).any()),
        key=key,
        context=context,
    )


def _records_and_rows(partitions: list[EncodedPartition]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """All partitions in one go, since there may be many thousands of small ones."""
    keys = pl.concat([partition.keys for partition in partitions])
    places = pl.DataFrame(
        [(p.records_before, p.lines_before, p.source, p.file) for p in partitions],
        {"id": pl.Int64, "line": pl.Int64, "source": pl.UInt32, "file": pl.Enum(sorted({p.file for p in partitions}))},
        orient="row",
    )
    owner = np.repeat(np.arange(len(partitions), dtype=np.uint32), [len(p.keys) for p in partitions])  # [rows]
    ids = places["id"].to_numpy()[owner] + keys["number"].to_numpy()  # [rows]
    first_row = np.flatnonzero(np.diff(ids, prepend=-1))  # [records]
    edges = np.append(first_row, len(keys))  # [records + 1]
    firsts, places = keys if len(first_row) == len(keys) else keys[first_row], places[owner[first_row]]
    records = firsts.select(
        "content_hash_hi", "content_hash_lo", "group", "prompt_hash", "messages_hash", "prefix_hashes", "pin"
    ).with_columns(
        id=pl.Series(ids[first_row]),
        line=firsts["line"] + places["line"],
        source=places["source"],
        file=places["file"],
        rows=pl.Series(np.diff(edges), dtype=pl.UInt32),
        tokens=pl.Series(np.diff(offsets_of((keys["length"] + keys["rejected_length"]).to_numpy())[edges])),
        trained=pl.Series(
            np.diff(offsets_of((keys["trained"] + keys["rejected_trained"]).to_numpy())[edges]), dtype=pl.UInt32
        ),
        val=False,
        copies=pl.lit(1, pl.UInt32),
    )
    return records.rechunk(), keys.select("targets", "question", "answer", id=pl.Series(ids))


def _images(partitions: list[EncodedPartition]) -> pl.DataFrame:
    found = [pl.DataFrame(schema={"id": pl.Int64, "image": pl.UInt64})]
    for partition in partitions:
        if images := partition.images:
            numbers = np.repeat(partition.keys["number"].to_numpy().astype(np.int64), np.diff(images.offsets))
            found.append(pl.DataFrame({"id": numbers + partition.records_before, "image": images.values[:, 0]}))
    return pl.concat(found)


def _stages(partitions: list[EncodedPartition]) -> list[TimedStage]:
    """The record stages, summed over the partitions, with the time that this build spent in them."""
    totals = [TimedStage(name=stage.name) for stage in partitions[0].entry.stages]
    for partition in partitions:
        for total, stage in zip(totals, partition.entry.stages, strict=True):
            total.rows_in += stage.rows_in
            total.rows_out += stage.rows_out
            total.rejected += stage.rejected
            if partition.is_fresh:
                total.seconds += stage.seconds
    return totals
