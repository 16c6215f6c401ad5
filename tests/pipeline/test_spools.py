"""A large file that is read by one process and encoded by all."""

import csv
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Recipe, SftError
from sft_core.pipeline.executor import Executor
from sft_core.pipeline.inputs import Start, list_inputs
from sft_core.pipeline.partition import Workload
from sft_core.pipeline.plan import make_plan
from sft_core.pipeline.spools import spooling, write_spool
from sft_core.store.storage import Store
from tests.support import BYTES

ROWS = [(f"Question {n}?", "語" * 20) for n in range(100)]


def write_as(form, folder, rows):
    """Each with a record that is broken, and JSON with a number whose spelling counts."""
    lines = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in rows]
    lines[1:1] = ['{"prompt": oops}', '{"prompt": "Price?", "completion": 1.50}']
    path = folder / f"a.{form}"
    if form == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["A title"], ["prompt", "completion"], *rows, ["a", "b", "c"], *rows[:1]])
    elif form == "json":
        path.write_text("[" + ",\n".join(lines) + "]")
    else:
        path.write_bytes(
            gzip.compress("\n\n".join(lines).encode()) if "gz" in form else "\n".join(lines).encode("utf-16")
        )
    return path


texts = st.text('ab ,"\n語', min_size=1, max_size=20)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl.gz", "jsonl", "json", "csv"])
@settings(max_examples=8)
@given(rows=st.lists(st.tuples(texts, texts), min_size=10, max_size=30), size=st.integers(25, 50))
def test_a_spooled_file_gives_the_rows_and_ledger_of_one_that_is_read_whole(build, tmp_path, form, rows, size):
    options = {
        "sources": [write_as(form, tmp_path, [("Hello", "World"), *rows])],
        "template": "plain",
        "val_fraction": 0.3,
    }
    whole = build(None, BYTES, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", size)
        patch.setattr("sft_core.stages.ingest.files.spool._BATCH_ITEMS", 2)
        spooled = build(None, BYTES, **options)
    assert (spooled.rows, spooled.rejects, spooled.summary.warnings) == (
        whole.rows,
        whole.rejects,
        whole.summary.warnings,
    )
    assert spooled.summary.partitions.encoded > 1
    keys = {key for file in spooled.manifest.inputs for key in file.partitions}
    assert {path.stem for path in Path(spooled.url).glob("cache/*.json")} == keys


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", 1000)
    monkeypatch.setattr("sft_core.stages.ingest.files.spool._BATCH_ITEMS", 2)


@pytest.mark.parametrize("form", ["jsonl.gz", "json", "csv"])
def test_a_build_that_lost_some_partitions_gives_the_same_version(build, tmp_path, small_pieces, form):
    options = {"sources": [write_as(form, tmp_path, ROWS)], "template": "plain", "out": tmp_path / "out"}
    first = build(None, BYTES, **options)
    lost = first.manifest.inputs[0].partitions[::2]
    for key in lost:
        (tmp_path / f"out/cache/{key}.json").unlink()
    again = build(None, BYTES, **options)
    assert (again.summary.version, again.summary.partitions.encoded) == (first.summary.version, len(lost))


def test_encoding_starts_before_a_file_is_read_and_damage_at_its_end_still_stops_it(tmp_path, small_pieces):
    path = write_as("json", tmp_path, ROWS)
    path.write_text(path.read_text()[:-5])
    recipe = Recipe(sources=[path], out=tmp_path / "out", tokenizer=BYTES, template="plain")
    store = Store(recipe.out)
    partitions = make_plan(list_inputs(recipe, store, Start.now(store)), Executor()).files[0].partitions
    workloads = [Workload(store.root, [partition]) for partition in partitions]

    def start(partition):
        with pytest.raises(SftError) as caught:
            write_spool(partition)

        def wait(timeout=None):
            raise caught.value

        return wait

    given_out = []
    with pytest.raises(SftError, match="is cut short"), spooling(store, workloads, start) as ready:
        given_out.extend(ready)
    assert len(workloads) - 3 <= len(given_out) < len(workloads)
    assert not store.list("cache").keys() - {"cache/update.lock"}
