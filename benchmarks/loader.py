"""The loader against `datasets` streaming, from disk and from S3, always with an empty cache."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.corpus import chat_corpus
from benchmarks.measure import measure
from sft_core import Recipe, Summary, prepare
from sft_core.store import remote
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store
from tests import servers
from tests.support import ROOT, tokenizer_path

SERVER = "MinIO" if shutil.which("minio") else "moto"


@contextlib.contextmanager
def bucket(folder: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, servers.s3_server(Path(scratch)) as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        remote.attempt("s3://bench", lambda s3, path: s3.mkdir(path))
        yield "s3://bench"


def build(source: Path, out: str) -> Summary:
    return prepare(Recipe(sources=[source], out=out, tokenizer=tokenizer_path("smol")))


def epoch(summary: Summary, way: str) -> dict[str, Any]:
    took, counts = measure(sys.executable, "-m", "benchmarks.epoch", summary.url, way), summary.splits["train"]
    result = json.loads(took.output)
    share = result["trained"] / counts.trained_tokens
    assert 1 - 32 * 2048 / counts.trained_tokens <= share <= 1, "a peer may leave out a last, partial batch"
    return result | {"rate": share * counts.tokens / result["seconds"] / 1e6, "peak": took.peak_mb}


def run(folder: Path, megabytes: int) -> Iterator[str]:
    source = chat_corpus(folder, megabytes)
    with tempfile.TemporaryDirectory(dir=folder) as local, bucket(folder) as s3:
        for place, out in (("disk", local), (SERVER, s3)):
            summary = build(source, out)
            yield f"load {summary.splits['train'].tokens / 1e6:.0f} M tokens from {place}"
            results = {
                way: epoch(summary, way) for way in ("datasets", "datasets-numpy", "padding", "bucketing", "packing")
            }
            best = max(results["datasets"]["rate"], results["datasets-numpy"]["rate"])
            for way, found in results.items():
                yield (
                    f"  {way:15}{found['rate']:5.1f} M tokens/s, {found['rate'] / best:4.1f} times the faster peer, "
                    f"first batch in {found['first']:.2f} s, {found['peak']:,.0f} MB"
                )


def run_litdata(folder: Path, megabytes: int) -> Iterator[str]:
    """The peer goes in a folder of its own, without the torchvision that it asks for and does not need here."""
    packages = folder / "litdata"
    if not packages.exists():
        wanted = ["litdata==0.2.78", "lightning-utilities", "tifffile", "obstore"]
        measure(sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages, *wanted)
    with tempfile.TemporaryDirectory(dir=folder) as out:
        url = build(chat_corpus(folder, megabytes), out).url
        command = ["env", f"PYTHONPATH={packages}{os.pathsep}{ROOT}", sys.executable, "-m", "benchmarks.epochs", url]
        theirs, ours, first = map(float, measure(*command).output.split()[-3:])
    yield f"load {megabytes:,} MB of chat: litData {theirs:.1f} M tokens/s; sft {ours:.1f}: {ours / theirs:.1f} times"
    yield f"  The first epoch, which decodes the shards: {first:.1f}"


def run_bounds(folder: Path, megabytes: int) -> Iterator[str]:
    """Bytes downloaded and peak memory, at a size and at four times that."""
    yield f"one epoch of padded batches from {SERVER}"
    for size in (megabytes, 4 * megabytes):
        with bucket(folder) as s3:
            summary, proxy = build(chat_corpus(folder, size), s3), servers.Proxy(os.environ["AWS_ENDPOINT_URL"])
            stored = sum(shard.size for shard in read_manifest(Store(s3)).shards if shard.split == "train")
            with proxy.serve() as os.environ["AWS_ENDPOINT_URL"]:
                peak = epoch(summary, "padding")["peak"]
        ratio = proxy.downloaded("shards") / stored
        yield f"  {size:,} MB of chat: downloads {ratio:.3f} times the shards, and peaks at {peak:,.0f} MB"
