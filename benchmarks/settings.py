"""What a recipe's filters, transform and comparisons add to a build, and near-duplicates against datatrove."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.corpus import chat_corpus, english_sentences
from benchmarks.measure import Measured, measure, quickest
from benchmarks.scale import comparing, prepare
from tests.support import ROOT, chat, write_jsonl

_ROUNDS = 3
_PEER = ["datatrove[processing]==0.10.1", "spacy", "orjson"]


def direct(source: Path, folder: Path, *options: str) -> Measured:
    with tempfile.TemporaryDirectory(dir=folder) as out:
        return prepare(source, Path(out), "--direct", *options)


def in_turns(source: Path, folder: Path, variants: dict[str, list[str]]) -> Iterator[str]:
    """The quickest of a few runs each, against the first variant."""
    rounds = [[direct(source, folder, *options) for options in variants.values()] for _ in range(_ROUNDS)]
    best = [quickest(runs) for runs in zip(*rounds, strict=True)]
    for name, took in zip(variants, best, strict=True):
        yield f"  {name:32}{took}: {took.seconds / best[0].seconds - 1:+.0%}"
    stages = json.loads(best[0].output)["stage_seconds"]
    yield f"  The checks, which always run, take {stages['check'] / best[0].cpu_seconds:.0%} of the first's CPU time."


def run_shaping(folder: Path, megabytes: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, tools = Path(scratch, "scored.jsonl"), Path(scratch, "tools.py")
        with chat_corpus(folder, megabytes).open("rb") as lines, source.open("wb") as scored:
            fields = b'{"id": "r%d", "lang": "en", "score": %d, '
            scored.writelines(fields % (number, 1 + number % 5) + line[1:] for number, line in enumerate(lines))
        tools.write_text("def same(record):\n    return record\n")
        yield f"shape {megabytes:,} MB, with a condition that keeps all"
        variants = {
            "no setting": [],
            "where and keep": ["--where", "score >= 1 and lang = 'en'", "--keep", "id", "--keep", "lang"],
            "an identity transform": ["--transform", f"{tools}:same"],
        }
        yield from in_turns(source, folder, variants)


def run_overlap(folder: Path, megabytes: int) -> Iterator[str]:
    yield f"compare {megabytes:,} MB"
    variants = {"no setting": [], "near_dedup and decontaminate": comparing(folder)}
    yield from list(in_turns(chat_corpus(folder, megabytes), folder, variants))[:2]


def run_overlap_scale(folder: Path, megabytes: int) -> Iterator[str]:
    small, big = (direct(chat_corpus(folder, size), folder, *comparing(folder)) for size in (megabytes, 10 * megabytes))
    yield f"compare {megabytes:,} MB: {small}; ten times that: {big}: {big.seconds / small.seconds:.1f} times as long"
    text = " ".join(english_sentences()[1000:1020])
    for count in (25_000, 100_000):
        source = Path(write_jsonl(folder / "alike.jsonl", (chat(f"Recite number {n}.", text) for n in range(count))))
        took = direct(source, folder, "--near-dedup", "0.8")
        yield f"  {count:>7,} near-identical records: {took}, and {json.loads(took.output)['records']['kept']} is kept"


def run_datatrove(folder: Path, megabytes: int) -> Iterator[str]:
    """The peer has an environment of its own. It needs a file for each core, and both sides get those."""
    python = folder / "datatrove" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *_PEER], check=True, capture_output=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, chat_corpus(folder, megabytes).open() as lines:
        records, cores = list(map(json.loads, lines)), os.cpu_count() or 1
        for original in records[::100]:
            *earlier, last = original["messages"]
            records.append({"messages": [*earlier, last | {"content": last["content"] + " Thanks."}]})
        source = Path(scratch, "in")
        source.mkdir()
        for core in range(cores):
            write_jsonl(source / f"{core}.jsonl", islice(records, core, None, cores))
        ours = direct(source, folder, "--near-dedup", "0.8")
        peer = measure(python, ROOT / "benchmarks/peer_datatrove.py", source, Path(scratch, "out"))
        theirs = sum(len(path.read_bytes().splitlines()) for path in Path(scratch, "out/kept").iterdir())
    removed = len(records) - json.loads(ours.output)["records"]["kept"]
    yield f"near-duplicates in {megabytes:,} MB, of which a hundredth are planted"
    yield f"  datatrove     {peer}, and removes {len(records) - theirs:,}"
    yield f"  sft prepare   {ours}, and removes {removed:,}: {peer.seconds / ours.seconds:.1f} times as fast in all"
