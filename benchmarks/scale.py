"""What the form of the input costs, what a rerun and a diff cost, how memory grows, and what the driver does."""

import csv
import gzip
import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, count, islice
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.corpus import chat_corpus, english_sentences
from benchmarks.measure import Measured, measure, quickest
from sft_core.store import remote
from sft_core.store.storage import Store
from tests.servers import dask_cluster, prefect_server, s3_server
from tests.support import SFT, chat, tokenizer_path, write_jsonl


def reshape(corpus: Path, form: str, folder: Path) -> Path:
    if form == "one file":
        return corpus
    path = folder / {"gzip": "input.jsonl.gz", "JSON array": "input.json", "CSV": "input.csv"}.get(form, "input")
    with corpus.open("rb") as lines:
        if form == "gzip":
            with gzip.open(path, "wb", compresslevel=1) as packed:
                shutil.copyfileobj(lines, packed)
        elif form == "JSON array":
            with path.open("wb") as array:
                array.writelines((b"," if number else b"[") + line for number, line in enumerate(lines))
                array.write(b"]")
        elif form == "CSV":
            with path.open("w", newline="", encoding="utf-8") as table:
                cells = ([line.decode().strip().removeprefix('{"messages": ').removesuffix("}")] for line in lines)
                csv.writer(table).writerows(chain([["id", "messages"]], ([n, *cell] for n, cell in enumerate(cells))))
        else:
            path.mkdir()
            for number, some in zip(count(), iter(lambda: list(islice(lines, 100)), [])):
                (path / f"{number:06}.jsonl").write_bytes(b"".join(some))
    return path


def prepare(source: Path | str, out: Path | str, *options: str) -> Measured:
    settings = ["--tokenizer", tokenizer_path("smol"), "--max-length", 8192, "--json"]
    return measure(*SFT, "prepare", source, "--out", out, *settings, *options)


def comparing(folder: Path) -> list[str]:
    """Both settings, with a benchmark of 1,300 made-up questions of 45 words."""
    draw, words = random.Random(1), " ".join(english_sentences()).split()
    items = ({"question": " ".join(draw.choices(words, k=45))} for _ in range(1300))
    return ["--near-dedup", "0.8", "--decontaminate", write_jsonl(folder / "quiz.jsonl", items)]


def run(folder: Path, megabytes: int) -> Iterator[str]:
    """The same chats in each form, with --direct."""
    yield f"prepare {megabytes:,} MB in each form"
    runs = []
    for form in ("one file", "gzip", "JSON array", "CSV", "100 KB files"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = reshape(chat_corpus(folder, megabytes), form, Path(scratch))
            rounds = range(3 if megabytes <= 100 else 1)
            runs.append(quickest(prepare(source, Path(scratch, str(number)), "--direct") for number in rounds))
        yield f"  {form:13}{runs[-1]}: {runs[-1].seconds / runs[0].seconds:.2f} times as long"
    assert len({json.dumps(json.loads(took.output)["splits"]) for took in runs}) == 1, "all must give the same rows"


def run_diff(folder: Path, megabytes: int) -> Iterator[str]:
    """A line is put before all others, so that the two versions share no shard."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, out = Path(scratch, "a.jsonl"), Path(scratch, "out")
        shutil.copy(chat_corpus(folder, megabytes), source)
        first, unchanged = prepare(source, out, "--direct"), prepare(source, out, "--direct")
        with (
            open(write_jsonl(source, [chat("A new", "line.")]), "ab") as file,
            chat_corpus(folder, megabytes).open("rb") as rest,
        ):
            shutil.copyfileobj(rest, file)
        versions = [json.loads(took.output)["version"] for took in (first, prepare(source, out, "--direct"))]
        took = measure(*SFT, "diff", out, *versions, "--json")
    assert json.loads(took.output)["added"] == 1
    yield f"build {megabytes:,} MB: {first}; unchanged: {unchanged}"
    yield f"  diff: {took}: {took.seconds / first.seconds:.0%} of the build's time"


def run_rejects(folder: Path, lines: int) -> Iterator[str]:
    for size in (lines // 10, lines):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = write_jsonl(
                Path(scratch, "a.jsonl"), [chat("Good", "line."), *(f'{{"broken": {n}' for n in range(size))]
            )
            took = prepare(Path(source), Path(scratch, "out"), "--direct", "--max-reject-fraction", "1")
        yield f"{size:,} rejected lines: {took}"


_LAUNCHER = sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
"""On Linux a process starts with the peak of its parent, so that must be a small one."""
_PEAKS = """
import resource, sys, sft_core
source, quiz, out, tokenizer = sys.argv[1:]
sft_core.prepare(sft_core.Recipe(sources=[source], out=out, tokenizer=tokenizer, near_dedup=0.8, decontaminate=[quiz]))
print([1024 * resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)])
"""


def run_driver(folder: Path, few: int, many: int) -> Iterator[str]:
    """The peaks of the driver and of the largest worker, for short rows with near_dedup and decontaminate."""

    def build(rows: int) -> Measured:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source, quiz = Path(scratch, "a.jsonl"), comparing(folder)[-1]
            with source.open("w") as file:  # In each hundred, one record is a copy and one is nearly a copy.
                for row in range(rows):
                    number, end = row - (row % 50 == 49), "!" if row % 100 == 99 else "."
                    print(json.dumps(chat(f"Question {number}?", f"Answer {number}{end}")), file=file)
            return measure(*_LAUNCHER, "-c", _PEAKS, source, quiz, Path(scratch, "out"), tokenizer_path("smol"))

    build(10)  # Caches the tokenizer, whose loading would be the peak of a worker.
    runs = build(few), build(many)
    drivers, workers = zip(*(json.loads(took.output) for took in runs), strict=True)
    for rows, took, driver, worker in zip((few, many), runs, drivers, workers, strict=True):
        yield f"{rows:,} rows: {took}; the driver {driver / 1e6:,.0f} MB, the largest worker {worker / 1e6:,.0f} MB"
    yield f"  the driver grows by {(drivers[1] - drivers[0]) / (many - few):.1f} bytes a row"
    wall, cpu = runs[1].seconds / runs[0].seconds, runs[1].cpu_seconds / runs[0].cpu_seconds
    yield f"  {many / few:g} times the rows take {wall:.1f} times as long, and {cpu:.1f} times the CPU time"


def run_cluster(folder: Path, megabytes: int) -> Iterator[str]:
    """The driver's share of the CPU time on two Dask workers with S3, beyond what a build of 1 MB takes."""
    with tempfile.TemporaryDirectory(dir=folder) as name, ExitStack() as stack:
        scratch = Path(name)
        stack.enter_context(mock.patch.dict(os.environ, AWS_ENDPOINT_URL=stack.enter_context(s3_server(scratch))))
        os.environ["PREFECT_API_URL"] = stack.enter_context(prefect_server(scratch))
        address, workers = stack.enter_context(dask_cluster(scratch, "ab"))
        remote.attempt("s3://bench", lambda s3, path: s3.mkdir(path))

        def cpu_of_workers() -> float:
            return sum(sum(psutil.Process(worker.pid).cpu_times()[:2]) for worker in workers)

        def build(size: int, out: str) -> tuple[float, float]:
            Store("s3://bench").upload(f"{size}.jsonl", chat_corpus(folder, size))
            before, options = cpu_of_workers(), ("--dask", address, *comparing(folder))
            took = prepare(f"s3://bench/{size}.jsonl", f"s3://bench/{out}", *options)
            return took.cpu_seconds, cpu_of_workers() - before

        build(1, "first")  # Caches the tokenizer, and has the workers import the package.
        runs = {size: build(size, str(size)) for size in (1, megabytes)}
    for size, (driver, others) in runs.items():
        yield f"{size:,} MB on Dask, with near_dedup and decontaminate: driver {driver:.1f} CPU s, workers {others:.1f}"
    driver, others = (large - small for small, large in zip(*runs.values(), strict=True))
    yield f"  beyond 1 MB, the driver has {driver / (driver + others):.1%} of the CPU time"
