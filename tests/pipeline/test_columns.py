"""A declared column, filled by a stage, reaches everything that holds rows. Plain lists are the oracle."""

import dataclasses
import json
import shutil
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Collator, SftError, open_dataset
from sft_core.data.examples import COLUMNS, REQUIRED, Column, Examples, Per, Ragged
from sft_core.data.rows import as_lists, offsets_of
from sft_core.data.schema import examples_of, with_examples
from sft_core.loader.dataset import example_loader
from sft_core.pipeline.stage_list import STAGES
from sft_core.stages.base import RecordStage
from sft_core.store.cache import CacheEntry, read_batch, read_entry
from sft_core.store.row_hashes import read_hashes
from sft_core.store.storage import Store
from tests.support import BYTES, chat, chats, sft, write_jsonl

DECLARED = {
    "cost": Column(Per.TOKEN, np.float32, padding=-1, default=1),
    "neighbours": Column(Per.TARGET, np.int32, padding=-2),
    "is_odd": Column(Per.EXAMPLE, np.bool_),
    "echo": Column(Per.TOKEN, np.int32, padding=-3),
}


@pytest.fixture(autouse=True)
def _declared(monkeypatch):
    for name, column in DECLARED.items():
        monkeypatch.setitem(COLUMNS, name, column)
    monkeypatch.setattr("sft_core.store.shards.block_tokens", lambda _: 300)


def columns_for(ids, labels):
    """What each column should hold for a row. `echo` has a length of its own."""
    return {
        "cost": [(token + place) / 4 for place, token in enumerate(ids)],
        "neighbours": [[label - 1, label + 1, place] for place, label in enumerate(labels) if place and label != -100],
        "is_odd": sum(ids) % 2 == 1,
        "echo": ids[::3],
    }


def filling(fill):
    """The stages, with one that gives each table `fill(examples, lines)`."""

    @dataclasses.dataclass(frozen=True)
    class Fill(RecordStage):
        name = "fill"

        def run(self, batches, ledger):
            for table in batches:
                yield with_examples(table, fill(examples_of(table), table["line"].to_numpy()))

    return [*STAGES, Fill]


def fill_all(examples, lines):
    rows = [examples.row(index) for index in range(len(examples))]
    cells = [columns_for(row["input_ids"].tolist(), row["labels"].tolist()) for row in rows]
    cost, neighbours, echo = ([v for cell in cells for v in cell[name]] for name in ("cost", "neighbours", "echo"))
    examples = examples.with_columns(cost=cost, neighbours=neighbours, is_odd=[cell["is_odd"] for cell in cells])
    own_length = Ragged(np.array(echo, np.int32), offsets_of([len(cell["echo"]) for cell in cells]))
    return Examples({**examples.columns, "echo": own_length})


@pytest.fixture
def filled(build):
    defaults = {"tokenizer": BYTES, "template": "plain", "max_length": 200}
    return lambda records, fill=fill_all, **more: build(records, stages=filling(fill), **defaults | more)


def assert_aligned(rows):
    for row in rows:
        assert {name: row[name] for name in DECLARED} == columns_for(row["input_ids"], row["labels"])


def cached_rows(built):
    store = Store(built.url)
    entries = [read_entry(store, key, CacheEntry) for file in built.manifest.inputs for key in file.partitions]
    return [row for entry in entries for batch in entry.batches for row in read_batch(store, batch).to_pylist()]


def hashes(built):
    return [value for shard in built.manifest.shards for value in read_hashes(Store(built.url), shard).tolist()]


def laid_out(rows, widths, side):
    """One sequence of a batch, which holds these rows."""
    cells = {
        "input_ids": [token for row in rows for token in row["input_ids"]],
        "cost": [value for row in rows for value in row["cost"]],
        "echo": [value for row in rows for value in row["echo"]],
        "neighbours": [
            [label - 1, label + 1, place] if place and label != -100 else [-2] * 3
            for row in rows
            for place, label in enumerate(row["labels"])
        ],
        "is_odd": [row["is_odd"] for row in rows for _ in row["input_ids"]],
    }
    pads = {"input_ids": widths["pad"], "cost": -1, "echo": -3, "neighbours": [-2] * 3, "is_odd": False}
    gaps = {name: [pads[name]] * (widths.get(name, widths["input_ids"]) - len(cells[name])) for name in cells}
    return {name: cells[name] + gaps[name] if side == "right" else gaps[name] + cells[name] for name in cells}


def assert_batches_hold(built, split, **options):
    by_origin, dataset = {row["origin"]: row for row in built.rows}, open_dataset(built.url)
    for batching, side in product(("padding", "packing"), ("right", "left")):
        loader = dataset.loader(split, batching=batching, padding_side=side, **options)
        for step, batch in enumerate(loader):
            widths = {name: batch[name].shape[1] for name in ("input_ids", "echo")}
            assert widths["input_ids"] == batch["labels"].shape[1]
            for index, origins in enumerate(loader.origins(0, step) or [[]]):
                rows = [by_origin[origin] for origin in origins]
                expected = laid_out(rows, widths | {"pad": built.manifest.tokenizer.pad_id}, side)
                if batching == "padding":
                    expected["is_odd"] = any(row["is_odd"] for row in rows)
                assert {name: batch[name][index].tolist() for name in expected} == expected
        loader = example_loader(dataset, split, batching=batching, **options)
        for step, (examples, sizes, _) in enumerate(loader):
            origins = loader.origins(0, step)
            assert sizes == list(map(len, origins))
            assert examples["neighbours"].shape[1:] == (3,)
            for index, origin in enumerate(origin for item in origins for origin in item):
                assert as_lists(examples.row(index)) == {
                    name: by_origin[origin][name] for name in (*REQUIRED, *DECLARED)
                }


TEXT = st.text("abé", min_size=1, max_size=9)
RECORD = st.lists(TEXT, min_size=2, max_size=4).map(lambda texts: chat(*texts)) | TEXT.map(lambda t: {"text": t * 2})


@settings(max_examples=6)
@given(records=st.lists(RECORD, min_size=1, max_size=30), batch_size=st.integers(1, 5))
def test_columns_of_each_kind_stay_with_their_rows_from_the_cache_to_a_batch(filled, records, batch_size):
    built = filled([*records, *records[:2], *chats(6)], val_fraction=0.3)
    assert_aligned(cached_rows(built))
    assert_aligned(built.rows)
    for split in ("train", "val"):
        assert_batches_hold(built, split, batch_size=batch_size)


def test_shards_hold_columns_in_plain_types(filled):
    schema = pq.read_schema(open_dataset(filled(chats(2)).url).files()[0])
    assert [schema.field(name).type for name in ("cost", "is_odd")] == [pa.list_(pa.float32()), pa.bool_()]
    assert schema.field("neighbours").type == pa.list_(pa.list_(pa.int32(), 3))


def test_a_rank_with_no_rows_gets_every_column(filled):
    assert_batches_hold(filled(chats(1)), "train", batch_size=1, rank=1, world_size=2)


def test_examples_cross_from_a_loader_worker(filled):
    ((examples, *_),) = example_loader(open_dataset(filled(chats(3)).url), "train", num_workers=1)
    assert_aligned([as_lists(examples.take([2, 0]).row(index)) for index in range(2)])
    assert examples.take([])["neighbours"].shape == (0, 3)


def test_a_collator_and_inspect_carry_the_columns_too(filled):
    built = filled(chats(3))
    loader = open_dataset(built.url).loader("train", 3)
    rows = [row for (origin,) in loader.origins(0, 0) for row in built.rows if row["origin"] == origin]
    collated = Collator(built.manifest.tokenizer.pad_id)(rows)
    assert {k: v.tolist() for k, v in collated.items()} == {k: v.tolist() for k, v in next(iter(loader)).items()}
    assert_aligned(json.loads(sft("inspect", built.url, "--origin", rows[0]["origin"], "--json").stdout)["rows"])


@pytest.mark.parametrize("name", DECLARED)
def test_one_changed_value_is_one_changed_row(filled, tmp_path, name):
    def changed(examples, lines):
        examples = fill_all(examples, lines)
        values, offsets = examples.columns[name]
        values[offsets[3] - 1] = ~values[offsets[3] - 1] if name != "cost" else 0
        return examples

    fixed = {"sources": [write_jsonl(tmp_path / "a.jsonl", chats(9))], "out": tmp_path / "out"}
    old, new = filled(None, **fixed), filled(None, changed, **fixed)
    cached = hashes(new)
    assert [a != b for a, b in zip(hashes(old), cached, strict=True)] == [line == 3 for line in range(1, 10)]
    shutil.rmtree(tmp_path / "out/cache")
    assert hashes(new) == cached
    found = json.loads(sft("diff", new.url, old.summary.version, new.summary.version, "--json").stdout)
    assert (found["added"], found["removed"], found["moved"]) == (1, 1, 0)
    assert found["sources"]["a"]["examples"]["added"] == [f"{fixed['sources'][0]}:3"]


def test_rows_that_lack_a_column_get_its_default_and_keep_their_hash(filled, tmp_path):
    def weigh_line_5(examples, lines):
        return examples.with_columns(cost=np.repeat(1 + (lines == 5), examples.lengths)) if 5 in lines else examples

    (tmp_path / "a").mkdir()
    for name, records in {"a/1": chats(2), "a/2": chats(5, 2), "b": chats(2, 7)}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    fixed = {"sources": [tmp_path / "a", tmp_path / "b.jsonl"], "out": tmp_path / "out"}
    plain, weighed = filled(None, lambda examples, _: examples, **fixed), filled(None, weigh_line_5, **fixed)
    assert not DECLARED.keys() & plain.rows[0].keys()
    assert [row["cost"] for row in weighed.rows] == [[1 + (n == 6)] * row["length"] for n, row in enumerate(plain.rows)]
    shutil.rmtree(tmp_path / "out/cache")
    assert [a != b for a, b in zip(hashes(plain), hashes(weighed), strict=True)] == [n == 6 for n in range(9)]


def test_a_column_with_no_default_cannot_be_in_only_some_rows(filled, tmp_path):
    sources = [write_jsonl(tmp_path / "a", chats(2)), write_jsonl(tmp_path / "b", chats(3, 2))]
    with pytest.raises(SftError, match='Only some rows have "echo"'):
        filled(None, lambda examples, lines: fill_all(examples, lines) if 3 in lines else examples, sources=sources)


def test_a_column_of_the_wrong_length_is_refused():
    examples = Examples.of([2], input_ids=np.array([4, 5]), labels=np.array([4, 5]))
    with pytest.raises(ValueError, match="2 values for 1 targets"):
        examples.with_columns(neighbours=[4, 5])


def test_an_answer_that_becomes_context_in_validation_loses_its_values_by_target(filled, tmp_path):
    (tmp_path / "val").mkdir()
    write_jsonl(tmp_path / "val/1.jsonl", [chat("Name a fruit.", "Pear.", "Another?", "Fig.")])
    write_jsonl(tmp_path / "val/2.jsonl", chats(2))  # The same shard also has rows that share nothing.
    train = write_jsonl(tmp_path / "train.jsonl", [chat("Name a fruit.", "Pear.", "And a nut?", "Pecan.")])
    built = filled(None, sources=[{"path": train, "split": "train"}, {"path": tmp_path / "val", "split": "val"}])
    assert built.manifest.shared_answers == 1
    assert len(built.val) == 3
    assert_aligned(built.rows)


def test_a_kept_text_column_is_not_taken_for_the_declared_one_of_its_name(build):
    built = build([record | {"cost": "high"} for record in chats(2)], BYTES, template="plain", keep=["cost"])
    assert [row["cost"] for row in built.rows] == ["high", "high"]
    for batch in (next(iter(open_dataset(built.url).loader())), Collator(0)(built.rows)):
        assert list(batch) == ["input_ids", "labels", "attention_mask"]
