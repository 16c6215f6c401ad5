"""`sft chunk` against the script that it replaces, and its growth with a document's length."""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measure import Measured, measure
from tests.support import SFT, SHARED, read_jsonl, tokenizer_path, write_jsonl


def pairs_of(records: list[dict[str, str]]) -> list[tuple[str, str]]:
    return [pair for r in records for pair in zip(r["src"].split("\n"), r["trg"].split("\n"), strict=False)]


def run(folder: Path) -> Iterator[str]:
    names, tokenizer = ["parallel_kyoto_ja_en.jsonl.gz", "parallel_ami_ja_en.jsonl"], tokenizer_path("sentencepiece")
    documents = [record for name in names for record in read_jsonl(SHARED / "data" / name)]
    lines = pairs_of(documents)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)

        def chunk(source: str) -> Measured:
            options = ["--tokenizer", tokenizer, "--template", "vanilla", "--out", scratch / "ours.jsonl"]
            return measure(*SFT, "chunk", source, *options)

        # The script has its paths built in, so it runs in a folder where they lead to this input and tokenizer.
        (scratch / "NilanE").mkdir()
        (scratch / "NilanE" / "tinyllama-relora-merge").symlink_to(tokenizer)
        ours = chunk(write_jsonl(scratch / "dataset-parallel-complete.jsonl", documents))
        peer = measure(sys.executable, next(SHARED.glob("reference/001_*")), cwd=scratch)
        assert Counter(pairs_of(read_jsonl(scratch / "ours.jsonl"))) == Counter(lines)
        lost = len(lines) - len(pairs_of(read_jsonl(scratch / "dataset-parallel-complete-chunked.jsonl")))
        yield f"chunk the Kyoto and AMI files, {len(lines):,} line pairs"
        yield f"  reference  {peer}, and loses {lost} lines"
        yield f"  sft        {ours}: {peer.seconds / ours.seconds:.1f} times as fast, and loses none"
        for count in (1, 25_000, 50_000, 100_000):
            src, trg = zip(*islice(cycle(lines), count), strict=True)
            took = chunk(write_jsonl(scratch / "one.jsonl", [{"src": "\n".join(src), "trg": "\n".join(trg)}]))
            yield f"  one document of {count:>7,} lines  {took}"
