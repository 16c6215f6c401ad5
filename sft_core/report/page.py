"""The HTML report of a dataset."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import yaml

from sft_core.data.examples import REQUIRED
from sft_core.data.hashing import permutation
from sft_core.data.rows import IGNORED, Int32
from sft_core.loader.order import RUN_STEPS
from sft_core.report.html import claim_page, render_page, write_page
from sft_core.report.rows import read_rejects, read_row, viewer_of
from sft_core.report.terminal import describe_overlaps
from sft_core.store.manifest import Manifest
from sft_core.store.shards import read_column
from sft_core.store.storage import Store

_BINS = 32
_BATCH = 8
_EXAMPLES = 3
_SAMPLE_TOKENS = 1200
_KIND = "Dataset"


def write_report(store: Store, manifest: Manifest, url: str, force: bool) -> None:
    if not force:
        claim_page(url, _KIND)
    write_page(url, render_report(store, manifest))


def render_report(store: Store, manifest: Manifest) -> str:
    with ThreadPoolExecutor(8) as threads:
        lengths = list(threads.map(lambda shard: read_column(store, shard, "length").to_numpy(), manifest.shards))
    by_source, training = defaultdict(list), [np.zeros(0, np.int32)]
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
        url=store.root,
        manifest=manifest,
        histograms={name: _histogram(np.concatenate(found), manifest.max_length) for name, found in by_source.items()},
        fills=_fills(np.concatenate(training), manifest),
        batch=_BATCH,
        overlaps=list(describe_overlaps(manifest)),
        examples=examples,
        samples=_samples(store, manifest, lengths),
        recipe=yaml.safe_dump(manifest.recipe, sort_keys=False, allow_unicode=True),
    )


def _histogram(lengths: Int32, limit: int) -> dict[str, Any]:
    counts, edges = np.histogram(lengths, _BINS, (0, limit))
    bars = [
        {"rows": int(count), "low": round(low), "high": round(high), "height": count / counts.max()}
        for count, low, high in zip(counts, edges[:-1], edges[1:], strict=True)
    ]
    return {"bars": bars, "median": int(np.median(lengths)), "longest": int(lengths.max())}


def _fills(lengths: Int32, manifest: Manifest) -> dict[str, float]:
    """The share of positions that hold a real token, under each batching."""
    if not len(lengths):
        return {}
    shuffled, run = lengths[permutation(len(lengths), "report")], _BATCH * RUN_STEPS
    bucketed = np.concatenate([np.sort(shuffled[start : start + run]) for start in range(0, len(shuffled), run)])

    def padded(order: Int32) -> int:
        starts = np.arange(0, len(order), _BATCH)
        return int(np.maximum.reduceat(order, starts) @ np.diff(starts, append=len(order)))

    packs = sum(block.packs for shard in manifest.shards if shard.split == "train" for block in shard.blocks)
    positions = {
        "padding to the limit": len(lengths) * manifest.max_length,
        "padding": padded(shuffled),
        "bucketing": padded(bucketed),
        "packing": packs * manifest.max_length,
    }
    return {name: int(lengths.sum()) / count for name, count in positions.items()}


def _samples(store: Store, manifest: Manifest, lengths: list[Int32]) -> list[dict[str, Any]]:
    """From each source, a row of middling length."""
    viewer, samples = viewer_of(store, manifest), {}
    for shard, found in zip(manifest.shards, lengths, strict=True):
        if shard.source not in samples:
            row = read_row(store, shard, int(np.argsort(found, kind="stable")[len(found) // 2]))
            length, half = len(row.tokens["labels"]), _SAMPLE_TOKENS // 2
            parts = [slice(None)] if length <= _SAMPLE_TOKENS else [slice(half), slice(-half, None)]
            samples[shard.source] = {
                "row": row,
                "length": length,
                "trained": int((row.tokens["labels"] != IGNORED).sum()),
                "pieces": [viewer.spans({name: row.tokens[name][part] for name in REQUIRED}) for part in parts],
                "skipped": length - _SAMPLE_TOKENS,
            }
    return list(samples.values())
