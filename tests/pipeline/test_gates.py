"""What stands between a bad night and a published version: dry runs, gates, diffs, tags and rollbacks."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import SftError, open_dataset
from sft_core.store import versions
from sft_core.store.diff import diff
from sft_core.store.ledgers import read_to_compare
from sft_core.store.manifest import list_tags, list_versions, read_latest, read_manifest
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage, verify
from tests.servers import running, wait_for
from tests.support import BYTES, SFT, chat, chats, sft, write_jsonl


@pytest.fixture
def night(build, tmp_path):
    """Writes the named files, and builds all that are there, each as a source."""

    def run(options=None, **files):
        for name, records in files.items():
            write_jsonl(tmp_path / f"{name}.jsonl", records)
        defaults = {"sources": sorted(tmp_path.glob("*.jsonl")), "out": run.store.root, "template": "plain"}
        return build(tokenizer=BYTES, read=False, **defaults | (options or {}))

    run.store = Store(tmp_path / "out")
    return run


def rejects(url, *options):
    done = sft("rejects", url, *options)
    return [json.loads(line)["origin"].rpartition("/")[2] for line in done.stdout.splitlines()], done.stderr


def test_a_dry_run_gives_the_summary_and_ledger_and_warms_the_cache(night):
    dry = night({"dry_run": True}, a=[*chats(3), "{", *chats(1)], b=["{", *chats(2, 7)])
    assert (dry.published, night.store.list("shards"), read_latest(night.store)) == (False, {}, None)
    assert rejects(night.store.root, "--unpublished")[0] == ["a.jsonl:4", "a.jsonl:5", "b.jsonl:1"]
    assert rejects(night.store.root, "--unpublished", "--source", "b")[0] == ["b.jsonl:1"]
    real = night()
    assert (real.partitions.encoded, real.version, real.sources) == (0, dry.version, dry.sources)
    assert rejects(night.store.root, "--source", "a", "--reason", "duplicate") == (["a.jsonl:5"], "")
    assert "No build" in sft("rejects", night.store.root, "--unpublished", status=2).stderr


def test_the_limit_on_rejects_holds_for_a_new_file_and_the_failed_build_keeps_its_ledger(night, tmp_path):
    options = {"sources": [tmp_path / "*.jsonl"], "max_reject_fraction": 0.1}
    first = night(options, a=chats(400), b=["{"] * 20).version
    with pytest.raises(SftError, match=r"20 of the 20 records in the new file .*c\.jsonl(.|\n)*--unpublished"):
        night(options, c=["["] + ["{"] * 19)
    collect_garbage(night.store, 1)
    listed, note = rejects(night.store.root)
    assert (len(listed), open_dataset(night.store.root).version) == (20, first)
    assert "the last build failed" in note
    assert len(rejects(night.store.root, "--unpublished")[0]) == 40
    assert night(options, c=["{"] * 19).published


@pytest.mark.parametrize(
    ("gates", "files", "message"),
    [
        ({"max_shrink": 0.1}, {"a": chats(100)}, r"max_shrink: the trained tokens overall shrank by \d\d\.\d%"),
        ({"max_shrink": 0.1}, {"b": chats(5, 900)}, r"published:\n  max_shrink: the trained tokens in b shrank"),
        ({"max_growth": 0.5}, {"b": chats(40, 900)}, r"max_growth: the trained tokens in b grew"),
        ({"max_val_change": 0.2}, {"a": chats(200, 100)}, r"max_val_change: validation changed by"),
    ],
)
def test_a_gate_publishes_nothing_until_it_is_forced(night, gates, files, message):
    options = {"gates": gates, "val_fraction": 0.1}
    first = night(options, a=chats(200), b=chats(10, 900)).version
    passing = night(options, a=chats(203)).version
    assert "would not be published" in night(options | {"dry_run": True}, **files).warnings[-1]
    with pytest.raises(SftError, match=message):
        night(options)
    assert list(list_versions(night.store)) == [passing, first]
    collect_garbage(night.store, 1)
    refused = read_to_compare(night.store, "unpublished")
    assert diff(night.store, read_manifest(night.store), refused).total
    assert night(options | {"force": True}).version == refused.version == night({"val_fraction": 0.1}).version


numbers = st.lists(st.integers(0, 30), min_size=1, max_size=25)


@pytest.mark.slow
@settings(max_examples=15)
@given(old=numbers, new=numbers, seed=st.integers(0, 1), cached=st.booleans())
def test_a_diff_counts_what_a_comparison_of_all_rows_does(build, tmp_path, old, new, seed, cached):
    store, options = Store(tmp_path), {"template": "plain", "out": tmp_path, "val_fraction": 0.4, "dedup": False}
    options["force"] = True
    before, after = (
        build(
            None, BYTES, sources=[write_jsonl(tmp_path / "a", [chat(f"{n}?", "!") for n in found])], seed=own, **options
        )
        for found, own in ((old, 0), (new, seed))
    )
    store.remove([] if cached else store.list("cache"))
    a, b = (
        Counter((row["split"], *row["labels"], *row["input_ids"]) for row in built.rows) for built in (before, after)
    )
    went, came = (Counter(row[1:] for row in rows.elements()) for rows in (a - b, b - a))
    found = diff(store, before.manifest, after.manifest)
    assert (found.added, found.removed, found.moved) == (
        (came - went).total(),
        (went - came).total(),
        (went & came).total(),
    )
    assert found.settings == ({"seed": (0, 1)} if seed else {})
    for origin in found.sources["a"].examples.get("added", []):
        number = new[int(origin.rpartition(":")[2]) - 1]
        assert new.count(number) > old.count(number)


def test_the_commands_take_tags_and_the_starts_of_versions(night):
    url, old, new = night.store.root, night(a=chats(5)).version, night(a=chats(7, 1)).version
    sft("tag", url, old[:6], "good")
    found = json.loads(sft("diff", url, "good", new[:6], "--json").stdout)
    assert (found["added"], found["removed"], found["moved"]) == (3, 1, 0)
    assert "a.jsonl:5" in sft("diff", url, "good", "latest").stdout
    assert new in sft("rollback", url, "good").stdout
    assert open_dataset(url).version == open_dataset(url, "good").version == old
    for label in ("../x", "latest", new):
        with pytest.raises(SftError, match="cannot be a tag"):
            versions.tag(night.store, old, label)
    with pytest.raises(SftError, match=r'no version "nope".*good'):
        open_dataset(url, "nope")


@pytest.mark.slow
def test_gc_spares_a_tagged_version(anywhere):
    first, *_, last = (anywhere(a=chats(count)).version for count in (3, 4, 5))
    versions.tag(anywhere.store, first, "v1")
    assert collect_garbage(anywhere.store, 1).kept == list(list_versions(anywhere.store)) == [last, first]
    assert verify(anywhere.store, read_manifest(anywhere.store, "v1")) == {}
    versions.untag(anywhere.store, first, "v1")
    assert (collect_garbage(anywhere.store, 1).kept, list_tags(anywhere.store)) == ([last], {})


@pytest.mark.slow
def test_a_rollback_holds_until_the_input_changes_or_it_is_forced(anywhere):
    good, bad = anywhere(a=chats(9)).version, anywhere(a=chats(8)).version
    versions.roll_back(anywhere.store, good)
    collect_garbage(anywhere.store, 1)
    with pytest.raises(SftError, match="rolled back from this very version"):
        anywhere()
    assert read_latest(anywhere.store).version == good
    assert anywhere(a=chats(10)).published
    assert anywhere({"force": True}, a=chats(8)).version == anywhere().version == bad


def test_a_rollback_during_a_build_is_not_undone_by_it(anywhere, monkeypatch):
    good, _ = anywhere(a=chats(9)).version, anywhere(a=chats(8))
    write, raced = Store.update, []

    def update(store, name, change):
        if not raced:  # The build has passed its gates, and written its manifest.
            raced.append(True)
            versions.roll_back(store, good)
        write(store, name, change)

    monkeypatch.setattr(Store, "update", update)
    with pytest.raises(SftError, match="rolled back"):
        anywhere()
    assert read_latest(anywhere.store).version == good


@pytest.mark.slow
def test_updates_that_race_lose_none(anywhere):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: anywhere.store.update("list", lambda old: (old or b"") + bytes([n])), range(30)))
    assert sorted(anywhere.store.read("list")) == list(range(30))


@pytest.mark.slow
def test_sigterm_ends_a_build_as_ctrl_c_does(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ndef fix(record): open('begun', 'w'); time.sleep(600)")
    arguments = [write_jsonl(tmp_path / "a", chats(3)), "--tokenizer", BYTES, "--template", "plain", "--direct"]
    command = [*SFT, "prepare", *arguments, "--out", "out", "--transform", "slow.py:fix", "--workers", 1]
    with running(command, tmp_path / "log", cwd=tmp_path) as process:
        wait_for((tmp_path / "begun").exists, "the transform")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    assert not list(tmp_path.glob("out/leases/*.json"))
    assert not any(word in (tmp_path / "log").read_text() for word in ("semaphore", "Traceback"))
