"""Median rates of five epochs of padded batches, litData's and ours in turn: `python -m benchmarks.epochs URL`.

litData's rows are converted first, which is not timed. Our first epoch fills the loader's cache, which is.
"""

import os
import statistics
import sys
import tempfile
import time

import pyarrow.parquet as pq
import torch

from benchmarks.epoch import pad
from sft_core import open_dataset

COLUMNS = ["input_ids", "labels"]


def litdata_loader(url, folder):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata

    os.mkdir(folder)
    writer, number = litdata.streaming.Cache(folder, chunk_bytes="64MB"), 0
    for file in open_dataset(url).files():
        for row in zip(*pq.read_table(file, columns=COLUMNS).columns, strict=True):
            writer[number] = {name: cell.values.to_numpy() for name, cell in zip(COLUMNS, row, strict=True)}
            number += 1
    writer.done()
    writer.merge()

    def collate(rows):
        return pad([{name: row[name].astype("int64") for name in COLUMNS} for row in rows])

    return lambda: litdata.StreamingDataLoader(
        litdata.StreamingDataset(folder, shuffle=True), batch_size=32, collate_fn=collate
    )


def rate(make_loader):
    started = time.perf_counter()
    return sum(int(batch["attention_mask"].sum()) for batch in make_loader()) / (time.perf_counter() - started) / 1e6


if __name__ == "__main__":
    url = sys.argv[1]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=os.environ.get("SFT_CACHE_DIR")) as scratch:
        loaders = (
            litdata_loader(url, f"{scratch}/litdata"),
            lambda: open_dataset(url).loader("train", 32, cache_dir=f"{scratch}/sft"),
        )
        theirs, ours = zip(*([rate(make) for make in loaders] for _ in range(5)), strict=True)
    print(statistics.median(theirs), statistics.median(ours), ours[0])
