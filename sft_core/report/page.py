"""The HTML report of a dataset."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute as pc
import yaml

from sft_core.data.hashing import permutation
from sft_core.data.images import NO_IMAGES, stored_images
from sft_core.data.rows import Int32
from sft_core.images.decoding import thumbnail_url
from sft_core.loader.order import RUN_STEPS
from sft_core.report.html import claim_page, render_page, write_page
from sft_core.report.rows import read_rejects, viewer_of
from sft_core.report.sides import Side, sides_of
from sft_core.report.spans import Viewer
from sft_core.report.terminal import describe_overlaps, describe_preferences, describe_weights
from sft_core.store.archives import read_image
from sft_core.store.manifest import Manifest, Shard, SplitCounts
from sft_core.store.rows import StoredRow, has_weights, read_row
from sft_core.store.shards import read_column
from sft_core.store.storage import Store

_BINS = 32
_BATCH = 8
_EXAMPLES, _THUMBNAILS = 3, 6
_SAMPLE_TOKENS = 1200
_KIND = "Dataset"


def write_report(store: Store, manifest: Manifest, url: str, force: bool) -> None:
    if not force:
        claim_page(url, _KIND)
    write_page(url, render_report(store, manifest))


def render_report(store: Store, manifest: Manifest) -> str:
    with ThreadPoolExecutor(8) as threads:
        lengths = list(threads.map(partial(_lengths, store, manifest), manifest.shards))
    by_source, training = defaultdict(list), []
    for shard, found in zip(manifest.shards, lengths, strict=True):
        by_source[shard.source].append(found)
        training += [found] if shard.split == "train" else []
    examples: dict[str, list[dict[str, str]]] = defaultdict(list)
    for reject in read_rejects(store, manifest):
        if len(examples[reject["reason"]]) < _EXAMPLES:
            examples[reject["reason"]].append(reject)

    return render_page(
        "page.html",
        _KIND,
        manifest.version,
        has_pictures=manifest.images is not None,
        url=store.root,
        manifest=manifest,
        histograms={name: _histogram(np.concatenate(found), manifest.max_length) for name, found in by_source.items()},
        fills=_fills(np.concatenate(training), manifest) if training else {},
        preferences=list(describe_preferences(manifest.splits)),
        totals={name: SplitCounts.total(list(source.splits.values())) for name, source in manifest.sources.items()},
        weights=has_weights(store, manifest) and describe_weights(manifest),
        batch=_BATCH,
        overlaps=list(describe_overlaps(manifest)),
        examples=examples,
        samples=_samples(store, manifest, lengths),
        recipe=yaml.safe_dump(manifest.recipe, sort_keys=False, allow_unicode=True),
    )


def _lengths(store: Store, manifest: Manifest, shard: Shard) -> Int32:
    """[rows, sides]"""
    sides = [read_column(store, shard, "length")]
    if manifest.kind == "pairs":
        sides.append(pc.list_value_length(read_column(store, shard, "rejected_labels")))
    return np.column_stack([side.to_numpy() for side in sides])


def _histogram(lengths: Int32, limit: int) -> dict[str, Any]:
    counts, edges = np.histogram(lengths, _BINS, (0, limit))
    bars = [
        {"rows": int(count), "low": round(low), "high": round(high), "height": count / counts.max()}
        for count, low, high in zip(counts, edges[:-1], edges[1:], strict=True)
    ]
    return {"bars": bars, "median": int(np.median(lengths)), "longest": int(lengths.max())}


def _fills(lengths: Int32, manifest: Manifest) -> dict[str, float]:
    """The share of positions that hold a real token, under each batching."""
    shuffled, run = lengths.max(axis=1)[permutation(len(lengths), "report")], _BATCH * RUN_STEPS
    bucketed = np.concatenate([np.sort(shuffled[start : start + run]) for start in range(0, len(shuffled), run)])

    def padded(order: Int32) -> int:
        starts = np.arange(0, len(order), _BATCH)
        return int(np.maximum.reduceat(order, starts) @ np.diff(starts, append=len(order)) * lengths.shape[1])

    packs = sum(block.packs for shard in manifest.shards if shard.split == "train" for block in shard.blocks)
    positions = {
        "padding to the limit": lengths.size * manifest.max_length,
        "padding": padded(shuffled),
        "bucketing": padded(bucketed),
    }
    if manifest.kind != "pairs":
        positions["packing"] = packs * manifest.max_length
    return {name: int(lengths.sum()) / count for name, count in positions.items()}


def _samples(store: Store, manifest: Manifest, lengths: list[Int32]) -> list[dict[str, Any]]:
    """From each source, a row of middling length, or one with each label."""
    viewer = viewer_of(store, manifest)
    rows: dict[tuple[str, bool], StoredRow] = {}
    for shard, found in zip(manifest.shards, lengths, strict=True):
        labels = (True, False) if manifest.kind == "labelled" else (True,)
        for label in (label for label in labels if (shard.source, label) not in rows):
            order = np.argsort(found.max(axis=1), kind="stable")
            if manifest.kind == "labelled":
                order = order[read_column(store, shard, "desirable").to_numpy()[order] == label]
            if len(order):
                rows[shard.source, label] = read_row(store, shard, int(order[len(order) // 2]))
    return [
        {
            "row": row,
            "thumbnails": _thumbnails(store, row),
            "sides": [_shown(viewer, side) for side in sides_of(row.tokens)],
        }
        for row in [*rows.values(), *_rows_with_images(store, manifest, {row.origin for row in rows.values()})]
    ]


def _rows_with_images(store: Store, manifest: Manifest, shown: set[str]) -> Iterator[StoredRow]:
    """A few more, from the first shard of each source."""
    first_shards = {shard.source: shard for shard in reversed(manifest.shards)} if manifest.images else {}
    for shard in reversed(first_shards.values()):
        numbers = np.flatnonzero(pc.list_value_length(read_column(store, shard, "images")))
        rows = (
            read_row(store, shard, int(n)) for n in np.sort(numbers[permutation(len(numbers), "report")[:_THUMBNAILS]])
        )
        yield from (row for row in rows if row.origin not in shown)


def _thumbnails(store: Store, row: StoredRow) -> list[str]:
    images = stored_images(row.tokens.get("images", NO_IMAGES)[:_THUMBNAILS])
    return [thumbnail_url(read_image(store, image)) for image in images]


def _shown(viewer: Viewer, side: Side) -> dict[str, Any]:
    start, end, half = side.shared, len(side), _SAMPLE_TOKENS // 2
    skipped = end - start - _SAMPLE_TOKENS
    parts = [(start, start + half), (end - half, end)] if skipped > 0 else [(start, end)]
    pieces = [viewer.spans(side, *part) for part in parts]
    return {"caption": side.caption, "shared": side.shared, "pieces": pieces, "skipped": skipped}
