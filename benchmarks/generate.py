"""Greedy answers to 64 rows: `sft eval` against transformers' `generate` in padded batches of 8, as 0.1.0 ran it."""

import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import corpus
from benchmarks.train import make_dataset
from sft_core import evaluate, open_dataset, progress
from tests.support import SHARED, SMOL, read_jsonl, stored_rows

ROWS, _BATCH = 64, 8


def _records() -> dict[str, list[Any]]:
    if not SHARED.is_dir():
        return {"generated chats": [{"messages": chat["messages"][:2]} for chat in islice(corpus.chats(), ROWS)]}
    files = {"GSM8K": "gold/gsm8k_test.jsonl", "SAMSum": "data/summary_samsum_validation.jsonl"}
    return {name: read_jsonl(SHARED / path)[:ROWS] for name, path in files.items()}


def _ours(url: str) -> tuple[float, dict[str, str]]:
    """The seconds from the first prompt to the last answer, and the answers by origin."""
    moments: list[float] = []
    with progress.listening(lambda event: moments.append(time.perf_counter()) if event.stage == "generate" else None):
        result = evaluate(url, SMOL)
    return moments[-1] - moments[0], {each.origin: each.generated for each in result.generations}


def _peer(url: str) -> tuple[float, dict[str, str]]:
    """Rows of like length share a batch, and an answer has twice its reference's tokens and 32 more."""
    tokenizer, answers = open_dataset(url).tokenizer(), {}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    asked = []
    for row in stored_rows(url, "val"):
        trained = [place for place, label in enumerate(row["labels"]) if label >= 0]
        asked.append((2 * len(trained) + 32, row["input_ids"][: trained[0]], row["origin"]))
    asked.sort()
    started = time.perf_counter()
    for first in range(0, len(asked), _BATCH):
        rooms, prompts, origins = zip(*asked[first : first + _BATCH], strict=True)
        batch = tokenizer.pad({"input_ids": list(prompts)}, padding_side="left", return_tensors="pt")
        outputs = model.generate(**batch, max_new_tokens=max(rooms), do_sample=False)[:, batch["input_ids"].shape[1] :]
        for origin, room, ids in zip(origins, rooms, outputs, strict=True):
            answers[origin] = tokenizer.decode(ids[:room], skip_special_tokens=True).strip()
    return time.perf_counter() - started, answers


def run(folder: Path) -> Iterator[str]:
    for name, records in _records().items():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            url = make_dataset(Path(scratch), records, SMOL, val_fraction=1)
            (ours, our_answers), (theirs, their_answers) = _ours(url), _peer(url)
        agree = sum(our_answers[origin].startswith(answer) for origin, answer in their_answers.items())
        written = sum(map(len, our_answers.values())) / sum(map(len, their_answers.values()))
        yield (
            f"{name}: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.2f} times as fast, for {written:.2f} times "
            f"the text. {agree} of {len(their_answers)} answers agree."
        )
