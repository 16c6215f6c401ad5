"""`sft prepare` against TRL, whole command against whole command."""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from benchmarks.corpus import chat_corpus
from benchmarks.measure import Measured, measure, quickest
from sft_core import open_dataset
from tests.support import ROOT, SFT, SHARED, chat, load_tokenizer, read_jsonl, tokenizer_path, trl_template, write_jsonl

TEMPLATES = {"smol": "smollm2", "llama3": "llama3", "qwen": "qwen3"}


class Row(NamedTuple):
    ids: int
    labels: int
    """With `ids`, a hash."""
    length: int


def real_chats(folder: Path) -> Path:
    """The public chat files as they are, with nothing repeated, in the one schema that TRL reads."""
    data = SHARED / "data"
    records = read_jsonl(data / "messages_gsm8k_en.jsonl.gz")
    for path in sorted(data.glob("conversation_*")):
        for record in read_jsonl(path):
            records.append(chat(*(turn[side] for turn in record["conversation"] for side in ("human", "assistant"))))
    for record in json.loads((data / "alpaca_en.json").read_bytes()):
        records.append(chat(f"{record['instruction']}\n{record['input']}".strip(), record["output"]))
    return Path(write_jsonl(folder / "real.jsonl", records))


def run(folder: Path, megabytes: int, family: str) -> Iterator[str]:
    """0 megabytes: the real files."""
    if not megabytes and not SHARED.is_dir():
        yield "prepare real chat: skipped, since it needs the public data in ../shared"
        return
    source = chat_corpus(folder, megabytes) if megabytes else real_chats(folder)
    tokenizer, template = tokenizer_path(family), trl_template(TEMPLATES[family])
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = [source, "--tokenizer", tokenizer, "--template", template, "--max-length", 8192, "--json"]

        def ours(name: str, *more: str) -> Measured:
            return measure(*SFT, "prepare", *options, "--out", f"{scratch}/{name}", *more)

        # The machine's speed can drift while the peer runs, so ours run before it and after it.
        first_use = [ROOT / "examples/chat.jsonl", *options[1:], "--out", f"{scratch}/first"]
        measure(*SFT, "prepare", *first_use)  # Caches the tokenizer, and creates Prefect's database.
        flow, direct = [ours("flow")], [ours("direct", "--direct")]
        peer = measure(sys.executable, "-m", "benchmarks.peer_trl", source, f"{scratch}/trl", tokenizer, template)
        flow.append(ours("flow again"))
        direct.append(ours("direct again", "--direct"))
        assert len({json.loads(took.output)["version"] for took in flow + direct}) == 1
        kind = "generated" if megabytes else "real"
        yield f"prepare {source.stat().st_size / 1e6:,.0f} MB of {kind} chat, {template.stem}"
        yield f"  TRL           {peer}"
        for name, runs in (("sft", flow), ("sft --direct", direct)):
            quicker, slower = sorted(runs, key=lambda took: took.seconds)
            ratio = peer.seconds / slower.seconds
            yield f"  {name:14}{slower}: {ratio:.1f} times as fast (the other run took {quicker.seconds:.1f} s)"
        yield "  " + compare(f"{scratch}/flow", f"{scratch}/trl/train.parquet", source, family)


def run_script(folder: Path, megabytes: int) -> Iterator[str]:
    """The quickest of three runs each, which alternate."""
    source, tokenizer = chat_corpus(folder, megabytes), tokenizer_path("smol")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = [*SFT, "prepare", source, "--tokenizer", tokenizer, "--max-length", 8192, "--direct", "--out"]

        def run_peer(name: str, turn: int) -> Measured:
            out = f"{scratch}/{name}{turn}"
            return measure(sys.executable, "-m", f"benchmarks.peer_{name}", source, out, tokenizer)

        turns = [
            (measure(*command, f"{scratch}/{turn}"), run_peer("map", turn), run_peer("bare", turn)) for turn in range(3)
        ]
    ours, script, bare = map(quickest, zip(*turns, strict=True))
    yield f"prepare {megabytes:,} MB: a script with datasets.map {script}"
    for name, took in {"sft --direct": ours, "the bare libraries": bare}.items():
        yield f"  {name:20}{took}: {script.seconds / took.seconds:.1f} times as fast"


def run_start(folder: Path, family: str) -> Iterator[str]:
    """The quickest of five runs each, which alternate. The first fills the caches."""
    tokenizer, code = (
        tokenizer_path(family),
        "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1])",
    )
    source = SHARED / "data/alpaca_en.json" if SHARED.is_dir() else ROOT / "examples/chat.jsonl"
    options = [source, "--tokenizer", tokenizer, "--template", trl_template(TEMPLATES[family])]
    with tempfile.TemporaryDirectory(dir=folder) as out:
        commands = {
            "transformers loads it": [sys.executable, "-c", code, tokenizer],
            "sft preview": [*SFT, "preview", *options],
            "sft prepare, unchanged": [*SFT, "prepare", *options, "--out", out, "--direct"],
        }
        turns = [{name: measure(*command) for name, command in commands.items()} for _ in range(5)]
    runs = {name: quickest(turn[name] for turn in turns) for name in commands}
    yield f"start on {source.name} with the tokenizer of {family}"
    for name, took in runs.items():
        yield f"  {name:24}{took.seconds:.2f} s: {took.seconds / next(iter(runs.values())).seconds:.2f} of that"


def compare(url: str, theirs: str, source: Path, family: str) -> str:
    """Line by line. TRL also trains the newline after a stop token, and truncates a chat that we split.

    It replaces Qwen 3's template with one that keeps reasoning in the history. There, transformers gives the right ids.
    """
    tokenizer, template = load_tokenizer(family), trl_template(TEMPLATES[family]).read_text("utf-8")
    newline = tokenizer.encode("\n", add_special_tokens=False)[0]

    def served(record: bytes) -> int:
        ids = tokenizer.apply_chat_template(json.loads(record)["messages"], chat_template=template)["input_ids"]
        return hash(np.array(ids, np.int32).tobytes())

    def rows(path: str, *extra: str) -> Iterator[tuple[Row, str]]:
        for batch in pq.ParquetFile(path).iter_batches(2048, columns=["input_ids", "labels", *extra]):
            for row in range(len(batch)):
                ids, labels = (batch[name][row].values.to_numpy().astype(np.int32) for name in ("input_ids", "labels"))
                labels[labels == newline] = -100
                origin = batch["origin"][row].as_py() if extra else ""
                yield Row(hash(ids.tobytes()), hash(labels.tobytes()), len(ids)), origin

    dataset, ours = open_dataset(url), {}
    for path in dataset.files("train") + dataset.files("val"):
        for row, origin in rows(path, "origin"):
            ours.setdefault(int(origin.rpartition(":")[2]), []).append(row)
    kept = {found[-1].ids for found in ours.values()}
    outcomes: Counter[str] = Counter()
    with source.open("rb") as records:
        for line, (record, (row, _)) in enumerate(zip(records, rows(theirs), strict=True), 1):
            if ours.get(line) == [row]:
                outcomes["agree in ids and labels"] += 1
            elif row.length == 8192:
                outcomes["are over-long"] += 1
            elif line not in ours:
                assert served(record) in kept, f"line {line} is missing"
                outcomes["are duplicates"] += 1
            else:
                assert family == "qwen", f"line {line} differs"
                assert ours[line][-1].ids == served(record), f"line {line} differs"
                outcomes["have several turns, and the ids that are served"] += 1
    return "Of the chats, " + ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()) + "."
