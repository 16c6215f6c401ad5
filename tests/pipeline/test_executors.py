"""A version depends neither on where its build runs, nor on how many parts and buckets that uses."""

import copyreg
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Recipe, SftError
from sft_core.errors import RecordError
from sft_core.pipeline import prepare, workers
from sft_core.pipeline.executor import Executor
from sft_core.store.storage import Store
from sft_core.store.tables import Scratch
from tests.pipeline.tangles import spread, tangled
from tests.servers import dask_cluster
from tests.support import chat

SEEDS = st.integers(0, 10**6)


def outcome(summary):
    """The version, with all counts, examples and warnings."""
    return summary.model_dump(exclude={"url", "published", "partitions", "seconds", "stage_seconds"})


def tables_in(out):
    return [name for name in Store(out).list("cache") if re.search(r"\.\d{10,}$", name)]


@settings(max_examples=6)
@given(seed=SEEDS, part_records=st.sampled_from([1, 50, 100]), bucket_rows=st.sampled_from([60, 200]))
def test_many_parts_and_buckets_give_what_one_does(build, tmp_path_factory, seed, part_records, bucket_rows):
    folder = tmp_path_factory.mktemp("tangle")
    recipe = tangled(folder, seed) | {"out": folder / "out", "read": False}
    expected = outcome(build(**recipe))
    with spread(part_records, bucket_rows):
        assert outcome(build(**recipe)) == expected
    assert not tables_in(folder / "out")


@pytest.fixture(scope="module")
def on_dask(tmp_path_factory):
    """Without Prefect, whose tasks tests/flows covers."""
    from distributed import Client

    from sft_core.tasks.executor import DaskExecutor

    with dask_cluster(tmp_path_factory.mktemp("dask"), "a") as (address, _), Client(address) as client:

        class OnDask(Executor):
            def map(self, function, items, step=None):
                return DaskExecutor(client).map(function, items)

        yield OnDask()


@pytest.mark.slow
def test_processes_and_dask_give_the_inline_version(build, tmp_path_factory, on_dask):
    @settings(max_examples=2)
    @given(seed=SEEDS)
    def check(seed):
        folder = tmp_path_factory.mktemp("tangle")
        recipe = tangled(folder, seed, files=2) | {"near_dedup": 0.8}
        with workers.skipped_if(True):
            expected = outcome(build(**recipe, read=False))
        with spread(part_records=50, bucket_rows=400):
            for name, executor in {"processes": Executor(), "dask": on_dask}.items():
                assert outcome(prepare.build(Recipe(out=folder / name, **recipe), executor=executor)) == expected

    with workers.pool(2):
        check()


def test_a_spool_holds_a_broken_record_where_dask_has_changed_how_errors_are_pickled(build, tmp_path, monkeypatch):
    from tblib.pickling_support import pickle_exception

    monkeypatch.setitem(copyreg.dispatch_table, RecordError, pickle_exception)
    monkeypatch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", 40)
    (tmp_path / "a.csv").write_text("question,answer\n" + "Why?,So.\n" * 9 + "one,cell,too,many\n")
    assert len(build(sources=[tmp_path / "a.csv"], dedup=False).rejects) == 1


def test_a_damaged_table_starts_the_build_over(build, tmp_path, monkeypatch):
    recipe = tangled(tmp_path, seed=0, files=1) | {"out": tmp_path / "out", "read": False}
    expected, put, damaged = build(**recipe).version, Scratch.put, []

    def put_and_damage_once(scratch, frames):
        stored = put(scratch, frames)
        if not damaged:
            damaged.append(tmp_path / "out" / stored[0].path)
            damaged[0].write_bytes(bytes(damaged[0].stat().st_size))
        return stored

    monkeypatch.setattr(Scratch, "put", put_and_damage_once)
    with spread(part_records=50, bucket_rows=400):
        assert build(**recipe).version == expected
    assert damaged
    assert not tables_in(tmp_path / "out")


def test_an_interrupted_build_of_few_long_records_stores_tables_and_leaves_none(build, tmp_path, monkeypatch):
    seen = []

    def interrupt(*_):
        seen.extend(tables_in(tmp_path / "out"))
        raise KeyboardInterrupt

    monkeypatch.setattr("sft_core.pipeline.selection.DRIVER_TOKEN_BYTES", 1000)
    monkeypatch.setattr("sft_core.store.tables.SMALLEST_FILE", 0)
    monkeypatch.setattr(prepare, "draft_version", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build([chat(f"{n}?", "Yes. " * 99) for n in range(9)], out=tmp_path / "out", near_dedup=0.8)
    assert seen
    assert not tables_in(tmp_path / "out")


def test_a_refused_build_leaves_no_tables(build, tmp_path):
    records = [*(chat(f"{n}?", "Yes.") for n in range(99)), "{broken"]
    with spread(part_records=50, bucket_rows=40), pytest.raises(SftError, match="invalid_json"):
        build(records, out=tmp_path / "out", max_reject_fraction=0)
    assert not tables_in(tmp_path / "out")
