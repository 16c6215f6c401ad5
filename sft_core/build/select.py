"""Selection: from the keys of all encoded rows, decides which go to which shard. It never reads a token."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray

from sft_core import progress, split
from sft_core.build import accounts
from sft_core.build.accounts import Part
from sft_core.build.cache import INDEX, Receipt, StaleCacheError, read_blob, read_note, receipt_path
from sft_core.build.plan import IO_THREADS, Plan
from sft_core.build.shard import ROW, ShardJob, Slice, plan_shards
from sft_core.build.stages import TimedStage
from sft_core.store.manifest import Counts, File, SplitCounts


@dataclass(frozen=True)
class Selection:
    shards: list[ShardJob]
    counts: Counts
    rejects: File
    stages: list[TimedStage]
    """Those before `shard`, with the time that this run spent in them."""
    encoded: int
    reused: int


def select(plan: Plan) -> Selection:
    started = time.perf_counter()
    parts = _load(plan)
    records = _records(parts)
    records = records.hstack(split.assign(records, plan.sources, plan.recipe)).drop("high", "low", "group")
    losses = accounts.ledger(parts, records)
    accounts.check_losses(plan, parts, losses)

    shards: list[ShardJob] = []
    splits: list[dict[str, SplitCounts]] = []
    for number, source in enumerate(plan.sources):
        fates = records.filter(pl.col("source") == number)
        own = [part for part in parts if part.source == number]
        splits.append({})
        for side in ("train", "val"):
            copies = np.where(fates["val"].to_numpy() == (side == "val"), fates["copies"].to_numpy(), 0)
            splits[number][side] = counts = SplitCounts()
            slices = list(_slices(own, copies, counts))
            shards += plan_shards(plan.store.root, side, str(source.name), plan.recipe.max_length, slices)

    fresh = {key for workload in plan.workloads for key in workload.keys}
    stages = accounts.add_stages(parts, fresh)
    rows_out = sum(counts.rows for sides in splits for counts in sides.values())
    lost = len(records) - records["reason"].null_count()
    seconds = time.perf_counter() - started
    stages.append(
        TimedStage(name="split", rows_in=stages[-1].rows_out, rows_out=rows_out, rejected=lost, seconds=seconds)
    )
    counted = accounts.count(plan, parts, records, losses, splits, stages)
    used = [part.key in fresh for part in parts if part.is_used]
    progress.report(progress.Event("shard", total=len(shards)))
    return Selection(shards, counted, accounts.write_ledger(plan.store, losses), stages, sum(used), used.count(False))


def _load(plan: Plan) -> list[Part]:
    store = plan.store

    def load(key: str) -> tuple[Receipt, NDArray[Any], list[Any]]:
        receipt = read_note(store, receipt_path(key), Receipt)
        if receipt is None:
            raise StaleCacheError(f"{store.url(receipt_path(key))} went missing during the build. Run this again.")
        index, losses = read_blob(store, receipt.index), read_blob(store, receipt.losses)
        return receipt, np.frombuffer(index, INDEX), orjson.loads(losses)

    parts = []
    with ThreadPoolExecutor(IO_THREADS) as threads:
        loaded = threads.map(load, [partition.key for planned in plan.files for partition in planned.partitions])
        for planned in plan.files:
            lines = 0
            for partition in planned.partitions:
                receipt, rows, losses = next(loaded)
                is_used = partition.start == 0 or receipt.read > 0
                parts.append(
                    Part(partition.key, planned.source, planned.file.name, lines, is_used, receipt, rows, losses)
                )
                lines += receipt.lines
    return parts


def _opens_record(rows: NDArray[Any]) -> NDArray[np.bool_]:
    return np.diff(rows["line"], prepend=-1).astype(bool)


def _records(parts: list[Part]) -> pl.DataFrame:
    """One line for each record that gave a row."""
    opens = [_opens_record(part.rows) for part in parts]
    counts = [int(mask.sum()) for mask in opens]
    columns = {
        name: np.concatenate([part.rows[name][mask] for part, mask in zip(parts, opens, strict=True)])
        for name in ("high", "low", "group", "line")
    }
    columns["part"] = np.repeat(np.arange(len(parts), dtype=np.uint32), counts)
    columns["source"] = np.repeat(np.array([part.source for part in parts], np.uint32), counts)
    return pl.DataFrame(columns)


def _slices(parts: list[Part], copies: NDArray[Any], counts: SplitCounts) -> Iterator[Slice]:
    """A source's rows, blob by blob: all first copies, then all second ones, so that copies lie far apart."""
    for copy in range(int(copies.max(initial=0))):
        first_record = 0
        for part in parts:
            record = np.cumsum(_opens_record(part.rows)) - 1  # [rows]
            chosen = part.rows[copies[first_record + record] > copy]
            first_record += int(record[-1]) + 1 if len(record) else 0
            counts.rows += len(chosen)
            counts.tokens += int(chosen["length"].sum())
            counts.trained_tokens += int(chosen["trained"].sum())
            rows = chosen[list(ROW.names or ())].astype(ROW)
            rows["line"] += part.lines_before
            blobs, starts = np.unique(chosen["blob"], return_index=True)
            for blob, (start, end) in zip(blobs, pairwise([*starts, len(rows)]), strict=True):
                yield Slice(part.receipt.tokens[blob], part.file, rows[start:end])
