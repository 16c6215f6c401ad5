"""Tokens on their way through the cache into a shard, against plain lists."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core.data.records import Record
from sft_core.data.schema import row_table, with_origin
from sft_core.data.targets import Targets
from sft_core.stages.encode.rows import Rows
from sft_core.store.cache import BlobWriter, StaleCacheError, read_tokens
from sft_core.store.shards import serialize
from sft_core.store.storage import Store

tokens = st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(-200_000, 200_000), min_size=1, max_size=30)


@given(batches=st.lists(tokens, min_size=1, max_size=4))
def test_the_cache_gives_back_any_tokens(tmp_path, monkeypatch, batches):
    monkeypatch.setattr("sft_core.store.cache.FILE_BYTES", 100)
    writer = BlobWriter(Store(tmp_path), "key")
    blobs = [writer.add_tokens(np.array(batch, np.int32)) for batch in batches]
    writer.flush()
    assert [read_tokens(Store(tmp_path), blob).tolist() for blob in blobs] == batches


def test_cached_tokens_that_are_cut_or_altered_anywhere_are_never_wrong(tmp_path):
    store, expected = Store(tmp_path), list(range(-150_000, 150_000, 7001))
    writer = BlobWriter(store, "key")
    blob = writer.add_tokens(np.array(expected, np.int32))
    writer.flush()
    data, refused = store.read(blob.path), 0
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            store.write(blob.path, damaged)
            try:
                assert read_tokens(store, blob).tolist() == expected
            except StaleCacheError:
                refused += 1
    assert refused > 1.9 * len(data)


@pytest.mark.slow
@given(rows=st.lists(tokens, min_size=1, max_size=8), cuts=st.lists(st.integers(0, 8)), block=st.integers(1, 99))
def test_a_shard_holds_its_rows_however_they_arrive(rows, cuts, block):
    flat = np.concatenate(rows).astype(np.int32)
    lengths = np.array([len(row) for row in rows], np.int32)
    records, no_targets = [Record("text", [], digest=bytes(32))] * len(rows), [[]] * len(rows)
    encoded = Rows.of(flat, lengths)
    whole = with_origin(row_table(encoded.examples(), records, Targets(no_targets, no_targets), encoded.seams), "a", 0)
    tables = [whole[start:end] for start, end in pairwise([0, *sorted(cuts), 8])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_core.store.shards.block_tokens", lambda _: block)
        shard, data = serialize(tables, lengths, key="k", split="train", source="a", max_length=30)
    table = pq.read_table(pa.BufferReader(data))
    assert table["input_ids"].to_pylist() == [[token if token >= 0 else -token - 1 for token in row] for row in rows]
    assert table["labels"].to_pylist() == [[token if token >= 0 else -100 for token in row] for row in rows]
    assert sum(block.tokens for block in shard.blocks) == len(flat)
