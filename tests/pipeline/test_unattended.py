"""What a build does with no one watching: when answers are lost, the input collapses, or versions are undone."""

import os
import time

import pytest

from sft_core import SftError
from sft_core.pipeline import gates, prepare
from sft_core.store import lease, upkeep, versions
from sft_core.store.manifest import list_versions, read_latest, read_manifest
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage, verify
from tests.support import BYTES, chat, chats, messages_of, sft, write_jsonl

LONG = "A very long answer. " * 20


@pytest.fixture
def night(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw").mkdir()

    def run(records=None, name="a", **options):
        if records is not None:
            write_jsonl(f"raw/{name}.jsonl", records)
        return build(None, BYTES, False, **{"sources": ["raw"], "out": run.store.root, "template": "plain"} | options)

    run.store = Store("out")
    return run


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        ([chat(f"q{n}", "Yes.", "Why?", LONG) for n in range(10)], "answer_too_long"),
        ([chat(f"q{n}", LONG, "Sure?", "Yes.") for n in range(10)], "answer_too_long"),
        ([{"src": f"あ{n}\nい", "trg": f"a{n}\n{LONG}"} for n in range(10)], "line_too_long"),
    ],
)
def test_lost_answers_count_towards_the_limit(night, records, reason):
    with pytest.raises(SftError, match=f"(?s)50% of the answers in raw were lost.*{reason}"):
        night(records, max_length=200, max_reject_fraction=0.49)
    assert night(max_length=200, max_reject_fraction=0.5).records.dropped_parts == {reason: 10}


def test_one_lost_answer_in_each_long_chat_is_within_the_limit(night):
    records = [chat(*[f"q{n}", "a"] * 11, "Why?", LONG) for n in range(5)]
    assert night(records, max_length=200, max_reject_fraction=0.1).records.kept == 5


def test_lost_answers_count_in_a_new_file_too(night):
    night(chats(300), max_length=200)
    with pytest.raises(SftError, match="the new file raw/b"):
        night([chat(f"q{n}", "a", "b", LONG) for n in range(20)], "b", max_length=200, max_reject_fraction=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gates": {"max_growth": 1}},
        {"tokens": 3000},
        {"sources": [{"path": "raw/a.jsonl", "split": "val"}, "raw/b.jsonl"]},
        {"sources": ["raw/a.jsonl", {"path": "raw/b.jsonl", "weight": 50}]},
    ],
)
def test_under_an_unchanged_recipe_a_source_may_not_lose_over_half(night, options):
    write_jsonl("raw/b.jsonl", chats(2, 100))
    first = night(chats(29), **options).version
    with pytest.raises(SftError, match=r"max_shrink: .* shrank.*The most is 50%"):
        night(chats(3), **options)
    assert read_latest(night.store).version == first
    assert night(force=True, **options).published


@pytest.mark.parametrize("options", [{"max_length": 500}, {"gates": {"max_shrink": 1}}])
def test_a_changed_recipe_or_gate_lets_it_shrink(night, options):
    night(chats(29))
    assert night(chats(3), **options).published


@pytest.mark.parametrize(("keep", "expected"), [(3, [2, 1, 0]), (1, [2]), (4, [2, 1, 0, 4])])
def test_gc_keeps_the_good_versions_before_those_that_were_rolled_back(night, keep, expected):
    found = [night(chats(count)).version for count in range(10, 15)]
    versions.roll_back(night.store, found[2])
    assert collect_garbage(night.store, keep).kept == [found[number] for number in expected]
    assert all(verify(night.store, read_manifest(night.store, found[number])) == {} for number in expected)


@pytest.mark.parametrize(
    "again",
    [
        lambda bad: [*bad, bad[0]],
        lambda bad: ["{", *bad],
        lambda bad: bad[::-1],
        lambda bad: [record | {"id": 1} for record in [bad[-1], *bad]],
    ],
)
def test_a_rollback_holds_the_rows_whatever_else_changes_also_after_gc(night, again):
    good, bad = night(chats(10)).version, [*chats(10), chat("q", "wrong")]
    undone = night(bad).version
    versions.roll_back(night.store, good)
    collect_garbage(night.store, 1)
    with pytest.raises(SftError, match=f"rollback: it has the rows of {undone}"):
        night(again(bad))
    assert night([*chats(10), chat("q", "right")]).published


def test_a_rollback_does_not_hold_the_rows_that_it_went_back_to(night):
    good = night(chats(10)).version
    night([*chats(10), "{"])
    versions.roll_back(night.store, good)
    assert night(["{", *chats(10)]).published


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs some work in the middle of the next build, just before it calls a function."""

    def arrange(owner, name, work):
        real = getattr(owner, name)

        def interrupted(*arguments, **named):
            monkeypatch.setattr(owner, name, real)
            work()
            return real(*arguments, **named)

        monkeypatch.setattr(owner, name, interrupted)

    return arrange


@pytest.mark.slow
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("change", ["a new file", "the recipe"])
def test_a_slow_build_leaves_a_newer_one_the_latest_and_says_so(anywhere, meanwhile, change, force):
    newer = []
    options = {"records": chats(5, 50), "name": "b"} if change == "a new file" else {"template": "alpaca"}
    meanwhile(prepare, "publish", lambda: newer.append(anywhere(**options).version))
    slow = anywhere(chats(10), force=force)
    assert (slow.published, [slow.superseded_by], [read_latest(anywhere.store).version]) == (False, newer, newer)
    assert newer[0] in slow.warnings[-1]
    assert verify(anywhere.store, read_manifest(anywhere.store, slow.version)) == {}


def test_a_newer_build_that_finds_nothing_new_supersedes_too(night, meanwhile):
    first = night(chats(10)).version
    meanwhile(prepare, "publish", night)
    assert night(template="alpaca").superseded_by == first


def test_a_clock_that_once_ran_ahead_holds_up_no_later_build(night, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sft_core.pipeline.inputs.time", type("Clock", (), {"time": lambda: time.time() + 9999}))
        night(chats(10))
    assert night(chats(11)).published


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment",
    [(prepare, "make_plan"), (prepare, "read_keys"), (prepare, "publish"), (versions, "_change_latest")],
    ids=str,
)
def test_a_build_that_is_paused_past_its_lease_publishes_a_whole_version(anywhere, meanwhile, monkeypatch, moment):
    def collect():
        with monkeypatch.context() as patch:
            patch.setattr(
                upkeep, "live_leases", lambda store, holder: lease.live_leases(store, "gc") if holder == "gc" else {}
            )
            assert collect_garbage(anywhere.store, 1).files

    anywhere(chats(10))
    meanwhile(*moment, collect)
    summary = anywhere(chats(12), template="alpaca", transform=lambda record: record)
    assert (summary.published, verify(anywhere.store, read_manifest(anywhere.store))) == (True, {})


@pytest.mark.slow
def test_a_build_whose_predecessor_is_replaced_and_collected_while_it_compares_starts_over(
    night, meanwhile, monkeypatch
):
    def overtake():
        night(chats(14))
        monkeypatch.setattr(
            upkeep, "live_leases", lambda store, holder: lease.live_leases(store, "gc") if holder == "gc" else {}
        )
        assert collect_garbage(night.store, 1).files

    night(chats(10))
    meanwhile(gates, "gate_failures", overtake)
    night(chats(12))
    assert (read_manifest(night.store).records.kept, verify(night.store, read_manifest(night.store))) == (14, {})


def test_gc_between_a_builds_last_look_and_its_write_makes_it_look_again(night, bucket, meanwhile):
    night.store = Store(bucket)
    night(chats(10))

    def collect():
        night.store.remove(night.store.list("leases"))
        assert collect_garbage(night.store, 1).files

    meanwhile(versions, "_pointing_at", collect)
    assert (night(chats(12)).published, verify(night.store, read_manifest(night.store))) == (True, {})


def test_a_gc_that_was_paused_past_its_lease_removes_no_more(night, meanwhile, monkeypatch):
    night(chats(10))
    night(chats(11))
    meanwhile(upkeep, "begin_collection", lambda: monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0))
    with pytest.raises(SftError, match="paused"):
        collect_garbage(night.store, 1)
    assert len(list_versions(night.store)) == 2


def test_gc_spares_a_version_while_it_is_read(anywhere):
    old = anywhere(chats(10)).version
    with lease.reading(anywhere.store, old):
        anywhere(chats(11))
        assert old in collect_garbage(anywhere.store, 1).kept
    assert old not in collect_garbage(anywhere.store, 1).kept


def test_a_reader_that_may_not_write_names_sft_tag(night):
    version = night(chats(10)).version
    os.rmdir("out/leases")
    night.store.write("leases", b"A file is in the way, which stops even root.")
    with messages_of() as messages, lease.reading(night.store, version):
        assert f"sft tag {night.store.root} {version}" in messages[0]


def test_a_tag_that_moves_says_from_where(night):
    first, second = night(chats(10)).version, night(chats(11)).version
    said = [sft("tag", "out", version, "good").stdout for version in (first, first[:4], second)]
    assert ["moved" in text for text in said] == [False, False, True]
    assert f"moved from {first}" in said[2]
