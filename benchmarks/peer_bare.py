"""The least that a build can do: `python -m benchmarks.peer_bare IN OUT TOKENIZER`.

On each core it parses lines, tokenizes ChatML with sft-core's quickest tokenizer, and writes Parquet as sft-core does.
It has no masks, checks, hashes, cache or split, so it shows the most that quicker Python could gain.
"""

import os
import sys
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from sft_core.stages.encode.tokens.digits import load_fast
from sft_core.store.shards import PARQUET_OPTIONS

SCHEMA = pa.schema(dict.fromkeys(("input_ids", "labels"), pa.list_(pa.int32())))


def as_chatml(line):
    messages = orjson.loads(line)["messages"]
    return "".join([f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages])


def write_part(part):
    tokenizer = load_fast(Path(folder, "tokenizer.json").read_text("utf-8"))
    start, end = (os.path.getsize(source) * edge // parts for edge in (part, part + 1))
    with open(source, "rb") as file, pq.ParquetWriter(f"{out}/{part}.parquet", SCHEMA, **PARQUET_OPTIONS) as writer:
        if file.seek(start):
            file.readline()
        while file.tell() < end:
            texts = list(map(as_chatml, file.readlines(min(2 << 20, end - file.tell()))))
            ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=False)
            rows = pa.ListArray.from_arrays(np.frombuffer(offsets, np.int64), np.frombuffer(ids, np.int32))
            writer.write_table(pa.table([rows, rows], SCHEMA))


if __name__ == "__main__":
    os.environ.update(FASTOKENS_BPE_THREADS="1", RAYON_NUM_THREADS="1")
    (source, out, folder), parts = sys.argv[1:], os.cpu_count()
    os.makedirs(out)
    with get_context("fork").Pool(parts) as pool:
        pool.map(write_part, range(parts))
