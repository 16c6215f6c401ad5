"""One epoch of shuffled batches of 32, in one process: `python -m benchmarks.epoch URL WAY`. Prints JSON."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable

import datasets
import torch
from torch.nn.utils.rnn import pad_sequence

from sft_core import open_dataset


def pad(rows: list[dict[str, object]]) -> dict[str, torch.Tensor]:
    ids, labels = ([torch.as_tensor(row[name]) for row in rows] for name in ("input_ids", "labels"))
    mask = torch.arange(max(map(len, ids))) < torch.tensor([len(row) for row in ids])[:, None]
    return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100), "attention_mask": mask}


def batches(url: str, way: str, scratch: str) -> Iterable[dict[str, torch.Tensor]]:
    if not way.startswith("datasets"):
        return open_dataset(url).loader("train", 32, way, cache_dir=scratch)
    files = open_dataset(url).files("train")
    rows = datasets.load_dataset(
        "parquet", data_files=files, split="train", columns=["input_ids", "labels"], streaming=True, cache_dir=scratch
    ).shuffle(seed=0, buffer_size=10_000)
    return torch.utils.data.DataLoader(rows.with_format("numpy") if "numpy" in way else rows, 32, collate_fn=pad)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=os.environ.get("SFT_CACHE_DIR")) as cache:
        started, first, trained = time.perf_counter(), None, 0
        for batch in batches(*sys.argv[1:], cache):
            first = first or time.perf_counter() - started
            trained += int((batch["labels"].numpy() != -100).sum())
        print(json.dumps({"seconds": time.perf_counter() - started, "first": first, "trained": trained}))
