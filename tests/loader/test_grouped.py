"""`batching: grouped` keeps a record's rows in one step. Each record here is made of one letter, which names it."""

import json
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import SftError, open_dataset
from sft_core.loader.dataset import Dataset, example_loader
from sft_core.store.shards import serialize
from sft_core.store.storage import Store
from tests.support import BYTES, ROOT, stored_rows, trl_template, write_jsonl

LIMIT = 16
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("sft_core.store.shards.block_tokens", lambda _: 3 * LIMIT)
    monkeypatch.setattr("sft_core.loader.order.WINDOW_BLOCKS", 2)


def text(letter, rows):
    """A record of that many rows, no two of which are the same."""
    return {"text": "".join(f"{letter * 12}{row:04}" for row in range(rows))[:-3]}


@pytest.fixture(scope="module")
def texts(build):
    return lambda *records, **more: build(*records, tokenizer=BYTES, template="plain", max_length=LIMIT, **more)


@pytest.fixture
def several(texts):
    return texts([text(letter, 1 + number % 5) for number, letter in enumerate(LETTERS)], val_fraction=0.2)


def items_of(loader):
    """For each step, the ids of each row of each item."""
    steps = []
    for examples, sizes, _ in loader:
        rows = [tuple(examples.row(index)["input_ids"].tolist()) for index in range(len(examples))]
        steps.append([tuple(rows[start:end]) for start, end in pairwise(np.cumsum([0, *sizes]))])
    return steps


def global_steps(dataset, split="train", size=4, world=1, state=None, **options):
    ranks = []
    for rank in range(world):
        loader = example_loader(
            dataset, split, batch_size=size // world, batching="grouped", rank=rank, world_size=world, **options
        )
        if state:
            loader.load_state_dict(state)
        ranks.append(items_of(loader))
    return [[item for share in step for item in share] for step in zip(*ranks, strict=True)]


def records_of(rows):
    """How often each record is stored, as the ids of its rows."""
    by_origin = {}
    for row in rows:
        by_origin.setdefault((row["source"], row["origin"]), Counter())[tuple(row["input_ids"])] += 1
    return Counter(tuple(found) for found in by_origin.values() for _ in range(max(found.values())))


def assert_whole_records(dataset, rows, split="train", size=4, world=1):
    steps = global_steps(dataset, split, size, world)
    assert Counter(item for step in steps for item in step) == records_of(rows)
    assert all(len(step) == size for step in steps[:-1])


def with_shards_of(built, size):
    """The same rows, in shards of that many."""
    store, shards = Store(built.url), []
    for old in built.manifest.shards:
        table = pq.read_table(store.url(old.path))
        groups = pa.array([int(group, 16) for group in table["group"].to_pylist()], pa.uint64())
        table = table.drop_columns("group").append_column("group", groups)
        for start in range(0, len(table), size):
            part, names = table.slice(start, size), {"key": f"{old.path}{start}", "split": old.split}
            shard, data = serialize([part], part["length"].to_numpy(), source=old.source, max_length=LIMIT, **names)
            store.write(shard.path, data)
            shards.append(shard)
    return Dataset(store, built.manifest.model_copy(update={"shards": shards}))


@settings(max_examples=12)
@given(
    rows=st.lists(st.sampled_from([1, 1, 2, 3, 11]), min_size=1, max_size=12),
    weight=st.sampled_from([1, 1.2, 2, 3.5]),
    shard_rows=st.sampled_from([1, 2, 7, 99]),
    size=st.integers(1, 4),
    world=st.integers(1, 3),
)
def test_an_item_is_one_whole_record_wherever_blocks_and_shards_end(
    texts, tmp_path_factory, rows, weight, shard_rows, size, world
):
    path = write_jsonl(tmp_path_factory.mktemp("raw") / "a.jsonl", map(text, LETTERS, rows))
    built = texts(sources=[{"path": path, "weight": weight}])
    assert sorted(map(len, set(records_of(built.train)))) == sorted(rows)
    assert_whole_records(with_shards_of(built, shard_rows), built.train, size=size * world, world=world)


@pytest.mark.parametrize("rows", [1, 4])
def test_copies_that_lie_side_by_side_are_separate_items(texts, tmp_path, rows):
    built = texts(sources=[{"path": write_jsonl(tmp_path / "a.jsonl", [text("a", rows)]), "weight": 3}])
    for dataset in (open_dataset(built.url), with_shards_of(built, 3)):
        assert [len(item) for item in global_steps(dataset)[0]] == [rows] * 3


def test_files_and_sources_with_the_same_line_numbers_or_paths_stay_apart(texts, tmp_path):
    (tmp_path / "many").mkdir()
    for letter in "abc":
        write_jsonl(tmp_path / f"many/{letter}.jsonl", [text(letter, 2) | {"group": "one"}])
    twice = write_jsonl(tmp_path / "d.jsonl", [text("d", 2)])
    sources = [tmp_path / "many", {"path": twice, "name": "first"}, {"path": twice, "name": "second"}]
    (step,) = global_steps(open_dataset(texts(sources=sources, dedup=False).url), size=8)
    assert list(map(len, step)) == [2] * 5


def test_records_that_a_transform_makes_of_one_line_are_separate_items(texts):
    built = texts(
        [{"letters": "abc"}], transform=lambda record: [text(letter, 2) for letter in record["letters"]], read=False
    )
    assert [len(item) for item in global_steps(open_dataset(built.url))[0]] == [2] * 3


def test_the_rows_that_a_reasoning_template_makes_of_a_chat_share_a_batch(build):
    def thinking(number):
        turns = [
            (
                {"role": "user", "content": f"Q{number}.{n}"},
                {"role": "assistant", "content": "A", "reasoning_content": "R"},
            )
            for n in range(1 + number % 3)
        ]
        return {"messages": [message for turn in turns for message in turn]}

    built = build(list(map(thinking, range(6))), template=trl_template("qwen3"))
    loader = open_dataset(built.url).loader("train", 1, "grouped")
    assert (len(loader), len(built.train)) == (6, 12)
    for step, batch in enumerate(loader):
        origins = loader.origins(0, step)
        rows = [row for row in built.train if [row["origin"]] == origins[0]]
        assert origins == [[row["origin"]] for row in rows]
        real = batch["attention_mask"] == 1
        for name in ("input_ids", "labels"):
            assert [ids[mask].tolist() for ids, mask in zip(batch[name], real, strict=True)] == [r[name] for r in rows]


def test_the_order_depends_on_the_seed_and_not_on_ranks_or_workers_and_resumes(several):
    dataset = open_dataset(several.url)
    expected = global_steps(dataset)
    assert expected != global_steps(dataset, seed=1)
    assert global_steps(dataset, world=4) == global_steps(dataset, num_workers=1) == expected
    state = dataset.loader("train", 4, "grouped").state_dict()
    for step in (1, len(expected) - 1):
        assert global_steps(dataset, world=2, state=json.loads(json.dumps(state | {"step": step}))) == expected[step:]


def test_validation_holds_whole_records_too(several):
    assert_whole_records(open_dataset(several.url), several.val, "val", size=3, world=3)


@pytest.mark.parametrize("sample", ["format-1", "90538a5"])
def test_a_dataset_that_a_release_stored_is_grouped(sample):
    (url,) = {path.parent for path in (ROOT / "tests/stored" / sample).rglob("latest.json")}
    assert_whole_records(open_dataset(url), stored_rows(url, "train"))


def test_records_are_found_once_a_machine_and_again_after_damage(several, tmp_path, monkeypatch):
    dataset = open_dataset(several.url)
    expected = global_steps(dataset, cache_dir=tmp_path)
    (path,) = tmp_path.glob("*.runs")
    path.write_bytes(path.read_bytes().replace(b'"starts":"', b'"starts":"ff'))
    assert global_steps(dataset, cache_dir=tmp_path) == expected
    monkeypatch.delattr("sft_core.loader.records.read_column")
    assert global_steps(dataset, cache_dir=tmp_path) == expected


def test_a_missing_shard_is_named(several, tmp_path):
    shard = Path(shutil.copytree(several.url, tmp_path / "copy"), several.manifest.shards[0].path)
    shard.unlink()
    with pytest.raises(SftError, match=f"{shard.name} is missing"):
        open_dataset(tmp_path / "copy").loader(batching="grouped")
