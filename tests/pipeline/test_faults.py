"""Kills, outages, races, full disks and garbage collection."""

import errno
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from sft_core import Recipe, SftError, open_dataset
from sft_core.errors import TransientError
from sft_core.pipeline import prepare as direct
from sft_core.store.lease import lease
from sft_core.store.manifest import list_versions, read_manifest
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage, verify
from tests.pipeline.kills import Killer, kill_training, kill_upkeep, pause_builds
from tests.servers import Proxy, running, wait_for
from tests.support import BYTES, SFT, chats, sft, tokenizer_path, write_jsonl


@pytest.fixture
def killer(s3_endpoint):
    with (proxy := Proxy(s3_endpoint)).serve() as url:
        yield Killer(proxy, url)


@pytest.mark.slow
def test_a_kill_leaves_a_whole_dataset_and_a_rerun_the_clean_one(killer, bucket, tmp_path):
    assert len(set(kill_upkeep(killer, bucket, tmp_path, 4))) > 2


@pytest.mark.slow
def test_a_paused_build_leaves_the_newest_version_whole(killer, bucket, tmp_path):
    assert len(set(pause_builds(killer, bucket, tmp_path, 4))) == 2


@pytest.mark.slow
def test_killed_training_ends_with_the_weights_of_an_unbroken_run(killer, bucket, tmp_path):
    assert any(step > 0 for step in kill_training(killer, bucket, tmp_path, 10))


@pytest.mark.slow
def test_workers_end_with_a_killed_build_and_its_work_is_reused(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time\ndef fix(record):\n    open('calls', 'a').write('.')\n"
        "    while 'stall' in record and os.path.exists('stall'): time.sleep(1)\n"
        "    return record"
    )
    inputs = [write_jsonl(tmp_path / "a", chats(3)), write_jsonl(tmp_path / "b", [{"text": "A text.", "stall": 1}])]
    options = ["--tokenizer", BYTES, "--template", "plain", "--transform", "slow.py:fix", "--workers", 1]
    arguments = ["prepare", *inputs, *options, "--transform-cache", "v1", "--out", "out", "--direct"]
    (tmp_path / "stall").touch()
    with running([*SFT, *arguments], tmp_path / "log", cwd=tmp_path) as process:
        wait_for(lambda: (tmp_path / "calls").exists() and (tmp_path / "calls").read_text() == "....", "the stall")
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_for(lambda: not any(map(is_alive, children)), "the workers to follow their parent", 30)
    (tmp_path / "stall").unlink()
    sft(*arguments, cwd=tmp_path)
    assert (tmp_path / "calls").read_text() == "....."


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_prepare_and_an_epoch_survive_one_failed_request_in_ten(build, bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr("sft_core.store.shards.block_tokens", lambda _: 2000)
    for number in range(8):
        Store(bucket).upload(f"raw/{number}.jsonl", Path(write_jsonl(tmp_path / "a", chats(100, 100 * number))))
    calm = build(sources=[f"{bucket}/raw"])
    proxy.failure_rate = 0.1
    stormy = build(sources=[f"{bucket}/raw"], out=f"{bucket}/out")
    assert (stormy.summary.version, stormy.rows) == (calm.summary.version, calm.rows)
    proxy.faults.clear()
    loaded = [
        row[mask == 1].tolist()
        for b in open_dataset(stormy.url).loader()
        for row, mask in zip(b["input_ids"], b["attention_mask"], strict=True)
    ]
    assert sorted(loaded) == sorted(row["input_ids"] for row in calm.rows)
    assert proxy.faults


@pytest.mark.slow
def test_after_an_outage_the_last_version_is_whole_and_finished_work_is_kept(
    build, bucket, proxy, tmp_path, monkeypatch
):
    settings = {"sources": [write_jsonl(tmp_path / "a.jsonl", chats(5))], "out": bucket}
    first, real = build(**settings), direct.write_shard
    write_jsonl(tmp_path / "a.jsonl", chats(6))

    def fail(job):
        proxy.failure_rate = 1
        return real(job)

    with monkeypatch.context() as patch:
        patch.setattr(direct, "write_shard", fail)
        patch.setattr("sft_core.store.remote.RETRY_SECONDS", [0])
        with pytest.raises(TransientError, match="Cannot reach"):
            build(**settings)
    proxy.failure_rate = 0
    assert read_manifest(Store(bucket)) == first.manifest
    assert verify(Store(bucket), first.manifest) == {}
    assert build(**settings).summary.partitions.reused == 1


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "s3"])
def test_racing_builds_leave_only_whole_versions(tmp_path, request, place):
    out = str(tmp_path / "out") if place == "local" else request.getfixturevalue("bucket")
    source = write_jsonl(tmp_path / "a.jsonl", chats(500))
    recipes = [Recipe(sources=[source], out=out, tokenizer=tokenizer_path("smol"), seed=n // 2) for n in range(4)]
    with ThreadPoolExecutor(4) as threads:
        versions = {summary.version for summary in threads.map(direct.build, recipes)}
    assert set(list_versions(Store(out))) == versions
    assert open_dataset(out).version in versions
    assert [verify(Store(out), read_manifest(Store(out), version)) for version in versions] == [{}, {}]


def test_a_full_disk_gives_a_clear_error_and_leaves_no_scraps(build, tmp_path, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, data):
        write(path, data[:10] if path.parent.name == "shards" else data)
        if path.parent.name == "shards":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(SftError, match="disk is full"):
        build(chats(5), out=tmp_path)
    assert not [*tmp_path.glob("shards/*"), *tmp_path.glob("latest.json")]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "s3"])
def test_gc_removes_only_what_no_kept_version_needs(build, tmp_path, request, place):
    store = Store(tmp_path / "out" if place == "local" else request.getfixturevalue("bucket"))

    def publish(count, **settings):
        return build(sources=[write_jsonl(tmp_path / "a.jsonl", chats(count))], out=store.root, **settings)

    def listing():
        return {
            name for folder in ("cache", "manifests", "rejects", "shards", "tokenizers") for name in store.list(folder)
        }

    first, second = publish(3), publish(4, template="alpaca")
    again, last = publish(3), publish(5)
    foreign = {"shards/mine.parquet", "cache/notes.txt", "manifests/old.json", f"tokenizers/{'0' * 32}/notes.txt"}
    for name in foreign:
        store.write(name, b"mine")
    before = listing()
    planned = collect_garbage(store, 2, dry_run=True)
    assert listing() == before
    assert collect_garbage(store, 2) == planned
    assert (
        before - listing()
        == planned.files.keys()
        >= {file.path for file in second.manifest.files()} - {first.manifest.rejects.path}
    )
    assert foreign <= listing()
    assert list(list_versions(store)) == [last.summary.version, again.summary.version]
    assert verify(store, first.manifest) == verify(store, last.manifest) == {}
    assert publish(5).summary.partitions.reused == 1


def test_gc_spares_a_running_build_and_not_a_dead_one(build, tmp_path):
    store = Store(build(chats(3), out=tmp_path).url)
    build(chats(4), out=tmp_path)
    with lease(store, "build"):
        assert collect_garbage(store, 1).build_running
        ((name, _),) = store.list("leases").items()
        owner = json.loads(store.read(name))
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        store.write(name, json.dumps({"machine": owner["machine"], "pid": dead.pid}).encode())
    assert name in collect_garbage(store, 1).files
    assert len(list_versions(store)) == 1


def test_a_build_waits_for_a_running_gc(tmp_path):
    entered = threading.Event()

    def start_build():
        with lease(Store(tmp_path), "build"):
            entered.set()

    with lease(Store(tmp_path), "gc"):
        threading.Thread(target=start_build).start()
        time.sleep(0.3)
        assert not entered.is_set()
    assert entered.wait(30)
