"""Work that begins before the flow does."""

import contextlib

import pytest

from sft_core import Recipe, progress
from sft_core.build import head_start
from sft_core.build.select import select
from sft_core.errors import TransientError
from sft_core.store.lease import live_leases
from sft_core.store.storage import Store
from tests.servers import wait_for
from tests.support import chats, tokenizer_path, write_jsonl


@pytest.fixture
def recipe(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", chats(9))
    return Recipe(sources=[source], out=tmp_path / "out", tokenizer=tokenizer_path("smol"), workers=1)


def test_work_that_is_done_before_the_flow_asks_counts_as_this_runs(recipe):
    store, heard = Store(recipe.out), []
    with head_start.begin(recipe):
        wait_for(lambda: [name for name in store.list("cache") if name.endswith(".json")], "a receipt")
        assert live_leases(store, "build")
        written = store.list("cache")
        with progress.listening(heard.append):
            plan = head_start.make_plan(recipe)
            (workload,) = plan.workloads
            head_start.encode_partitions(workload)
        assert store.list("cache") == written
        assert progress.Event("encode", total=workload.size) in heard
        assert (select(plan).encoded, select(plan).reused) == (1, 0)
        assert head_start.make_plan(recipe).workloads == []
    assert not live_leases(store, "build")
    with progress.listening((later := []).append):
        assert later == []


@pytest.mark.parametrize("step", ["plan.make_plan", "partition.encode_partitions"])
def test_a_failure_reaches_the_flow_and_its_retry_starts_afresh(recipe, monkeypatch, step):
    def fail(_):
        raise TransientError("outage")

    monkeypatch.setattr("sft_core.build.workers.pool", lambda count: contextlib.nullcontext())
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(f"sft_core.build.{step}", fail)
            stack.enter_context(head_start.begin(recipe))
        if "plan" in step:
            with pytest.raises(TransientError):
                head_start.make_plan(recipe)
        plan = head_start.make_plan(recipe)
        if "encode" in step:
            with pytest.raises(TransientError):
                head_start.encode_partitions(*plan.workloads)
        head_start.encode_partitions(*plan.workloads)
        assert select(plan).counts.records.kept == 9
