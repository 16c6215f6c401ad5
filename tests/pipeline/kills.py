"""Kills and pauses work at seeded random moments, on S3 with a tenth of the requests failing.

`python -m tests.pipeline.kills` makes 100 kills of builds, gc, tags and rollbacks, and 20 of training. It also pauses
40 builds past their lease, while gc runs or a newer build ends.
"""

import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from sft_core import Recipe, Training
from sft_core.pipeline import prepare
from sft_core.store import lease, remote, versions
from sft_core.store.manifest import list_tags, list_versions, read_manifest
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage, verify
from tests import servers
from tests.support import BYTES, chats, write_jsonl

# Each victim is forked from a process that has done the imports, so that it starts at once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.pipeline.kills", "sft_core.train.run", "s3fs"])


def _build(out, raw):
    prepare.build(Recipe(sources=[raw], out=out, tokenizer=BYTES, template="plain", val_fraction=0.1))


def _gc(out, raw):
    collect_garbage(Store(out), 1)


def _tag(out, raw):
    versions.tag(Store(out), "latest", "good")


def _roll_back(out, raw):
    versions.roll_back(Store(out), "good")


def _train(url, settings):
    from sft_core.train.launch import train

    train(url, None, settings)


def _in_victim(environment, work, *arguments):
    os.environ.update(environment)
    remote.RETRY_SECONDS = [0.01] * 8
    work(*arguments)


class Killer:
    def __init__(self, proxy, url):
        self.proxy, self.url, self.draw = proxy, url, random.Random(0)

    def run(self, work, *arguments, kill_at=None):
        """Gives the number of requests made, or whether it was killed: within milliseconds of request `kill_at`."""
        environment, made = dict(os.environ, AWS_ENDPOINT_URL=self.url), itertools.count(1)
        victim = PROCESSES.Process(target=_in_victim, args=(environment, work, *arguments))

        def count(method, path):
            if next(made) == kill_at:
                threading.Timer(self.draw.uniform(0, 0.01), victim.kill).start()

        self.proxy.intercept, self.proxy.failure_rate = count, 0.1
        victim.start()
        victim.join()
        assert victim.exitcode in ((0, -9) if kill_at else (0,))
        time.sleep(0.05)  # A request that was on its way may still arrive.
        return next(made) - 1 if not kill_at else victim.exitcode == -9

    def pause(self, meanwhile, work, *arguments, at):
        """Gives whether it was paused, near request `at`. If so, its lease expired, and `meanwhile` ran."""
        environment, made, is_due = dict(os.environ, AWS_ENDPOINT_URL=self.url), itertools.count(1), threading.Event()
        victim = PROCESSES.Process(target=_in_victim, args=(environment, work, *arguments))

        def count(method, path):
            if next(made) == at:
                os.kill(victim.pid, signal.SIGSTOP)
                is_due.set()

        self.proxy.intercept, self.proxy.failure_rate = count, 0.1
        victim.start()
        while victim.is_alive() and not is_due.wait(0.01):
            pass
        if is_due.is_set():
            later = SimpleNamespace(time=lambda: time.time() + lease.EXPIRY_SECONDS + 60, sleep=time.sleep)
            try:
                time.sleep(self.draw.choice([0, 0.05]))  # The request that it has sent lands during this, or before.
                with mock.patch.object(lease, "time", later):
                    meanwhile()
            finally:
                os.kill(victim.pid, signal.SIGCONT)
        victim.join()
        assert victim.exitcode == 0
        return is_due.is_set()


def state_of(store):
    """What readers see, all of which must be whole."""
    stored = list(list_versions(store))
    assert [verify(store, read_manifest(store, version)) for version in stored] == [{}] * len(stored)
    assert set(list_tags(store).values()) <= set(stored)
    return {"latest": read_manifest(store).version, "tags": list_tags(store), "versions": sorted(stored)}


def copy(source, url):
    for name in source.list(""):
        Store(url).write(name, source.read(name))
    return Store(url)


def kill_upkeep(killer, bucket, folder, count):
    """Yields what was killed."""
    raw, start = folder / "raw", Store(f"{bucket}/start")
    raw.mkdir()
    for number in range(6):
        write_jsonl(raw / f"{number}.jsonl", chats(30, 30 * number))
        if number < 3:
            _build(start.root, str(raw))
        if number == 0:
            _tag(start.root, None)
    before, places, clean = state_of(start), (f"{bucket}/{number}" for number in itertools.count()), {}
    works = itertools.cycle([_build, _gc, _roll_back, _tag, _build])
    while count:
        work = next(works)
        if work not in clean:
            store = copy(start, next(places))
            clean[work] = killer.run(work, store.root, str(raw)), state_of(store)
        requests, after = clean[work]
        store = copy(start, next(places))
        if killer.run(work, store.root, str(raw), kill_at=killer.draw.randint(1, requests)):
            seen = state_of(store)
            assert all(seen[part] in (before[part], after[part]) for part in seen)
            killer.run(work, store.root, str(raw))
            assert state_of(store) == after
            count -= 1
            yield work.__name__.strip("_")


def pause_builds(killer, bucket, folder, count):
    """Yields what happened during each pause."""
    raw, start = folder / "paused", Store(f"{bucket}/paused")
    raw.mkdir()
    write_jsonl(raw / "0.jsonl", chats(30))
    _build(start.root, str(raw))
    write_jsonl(raw / "1.jsonl", chats(30, 30))
    places = (copy(start, f"{bucket}/paused-{number}") for number in itertools.count())
    requests = killer.run(_build, (clean := next(places)).root, str(raw))
    while count:
        store, expected, is_race = next(places), [read_manifest(clean).version], count % 2

        def meanwhile(store=store, expected=expected, is_race=is_race):
            if is_race:
                write_jsonl(raw / "2.jsonl", chats(30, 60))
                _build(store.root, str(raw))
                expected[0] = read_manifest(store).version
            assert not collect_garbage(store, 1).build_running
            assert verify(store, read_manifest(store)) == {}

        if killer.pause(meanwhile, _build, store.root, str(raw), at=killer.draw.randint(requests // 4, requests)):
            assert (read_manifest(store).version, verify(store, read_manifest(store))) == (expected[0], {})
            count -= 1
            yield "a newer build and gc" if is_race else "gc"
        (raw / "2.jsonl").unlink(missing_ok=True)


def kill_training(killer, bucket, folder, count):
    """Yields the step from which each run resumed."""
    from sft_core.train.out_folder import checkpoint_steps
    from tests.train.families import save_family

    _build(f"{bucket}/data", write_jsonl(folder / "chats.jsonl", chats(40)))
    model = save_family("llama", folder / "model", attention_dropout=0.2)
    options = {"model": model, "max_steps": 12, "batch_size": 4, "checkpoint_every": 2, "learning_rate": 0.01}
    outs = (Training(out=f"{bucket}/model-{number}", **options) for number in itertools.count())
    unbroken = next(outs)
    requests = killer.run(_train, f"{bucket}/data", unbroken)
    while count:
        settings = next(outs)
        if killer.run(_train, f"{bucket}/data", settings, kill_at=killer.draw.randint(1, requests)):
            steps = checkpoint_steps(Store(settings.out))
            killer.run(_train, f"{bucket}/data", settings)
            assert Store(settings.out).read("model.safetensors") == Store(unbroken.out).read("model.safetensors")
            count -= 1
            yield max(steps, default=0)


def main(folder):
    os.environ.update(servers.QUIET, SFT_CACHE_DIR=str(folder / "blocks"), OMP_NUM_THREADS="1")
    with servers.s3_server(folder) as endpoint, (proxy := servers.Proxy(endpoint)).serve() as url:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        remote.attempt("s3://kills", lambda s3, path: s3.mkdir(path))
        killer = Killer(proxy, url)
        print("Whole after each kill of:", dict(Counter(kill_upkeep(killer, "s3://kills", folder, 100))), flush=True)
        print("Whole after each pause for:", dict(Counter(pause_builds(killer, "s3://kills", folder, 40))), flush=True)
        print("The same weights after resuming from steps:", sorted(kill_training(killer, "s3://kills", folder, 20)))
        print(f"{len(proxy.faults):,} requests failed, of {len(proxy.requests) + len(proxy.faults) * 2 // 3:,}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
