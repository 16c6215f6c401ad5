from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sft_core import SftError
from sft_core.stages.frames import Build, Part, Records, sizes_of
from sft_core.stages.split import Split
from sft_core.store.tables import Scratch, map_inline
from tests.support import chat, chats, write_jsonl

groups = st.lists(st.lists(st.integers(0, 60), max_size=40), min_size=3, max_size=3)


def sides(sources, max_val):
    """Each group's sides, for sources that are lists of groups."""
    source, group = [n for n, found in enumerate(sources) for _ in found], np.array(sum(sources, []), np.uint64)  # noqa: RUF017
    keys = pl.DataFrame({"source": np.array(source, np.uint32), "group": group}).with_columns(
        id=pl.int_range(pl.len()), pin=pl.lit(0, pl.UInt8), val=False, rows=1, copies=1
    )
    scratch = Scratch("", None)
    part = Part(scratch, 0, len(keys), [], keys, pl.DataFrame(), pl.DataFrame(), **sizes_of(keys))
    split = Split(split=[None] * len(sources), val_fraction=0.3, max_val=max_val, seed=666)
    (part,) = split.run(Records([part], scratch, map_inline, map_inline), Build(None, None, [])).parts
    val = part.records()["val"]
    return {
        number: {side for other, side in zip(group, val, strict=True) if other == number} for number in group.tolist()
    }


@given(before=groups, added=groups, max_val=st.integers(0, 4))
def test_sides_are_whole_capped_and_stable_under_appends_and_reordering(before, added, max_val):
    old = sides(before, max_val)
    assert all(len(found) == 1 for found in old.values())
    assert all(sum(old[group] == {True} for group in set(source)) <= (max_val or 99) for source in before)
    assert sides([source[::-1] for source in before[::-1]], max_val) == old
    new = sides([first + second for first, second in zip(before, added, strict=True)], max_val)
    assert all(new[group] == {False} for group, found in old.items() if found == {False})


def test_appending_and_reordering_files_moves_no_training_row(build, tmp_path):
    a, b = write_jsonl(tmp_path / "a.jsonl", chats(2000)), write_jsonl(tmp_path / "b.jsonl", chats(1000, 1500))

    def validation(built):
        assert not {row["group"] for row in built.train} & {row["group"] for row in built.val}
        return {tuple(row["input_ids"]) for row in built.val}

    first = build(sources=[a, b], val_fraction=0.05, max_val=50)
    assert validation(build(sources=[b, a], val_fraction=0.05, max_val=50)) == validation(first)
    assert 50 < len(first.val) <= 100
    write_jsonl(a, chats(2000) + chats(200, 5000))
    assert not validation(build(sources=[a, b], val_fraction=0.05, max_val=50)) & {
        tuple(row["input_ids"]) for row in first.train
    }


def test_each_source_keeps_its_own_rows_and_cap(build, tmp_path):
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", chats(100, 100 * n)) for n in range(3)]
    built = build(sources=sources, val_fraction=0.5, max_val=5)
    assert Counter(row["source"] for row in built.val) == {"0": 5, "1": 5, "2": 5}
    assert len({tuple(row["input_ids"]) for row in built.rows}) == 300
    assert 120 < len(build(sources=sources, val_fraction=0.5, max_val=0).val) < 180


def test_chunks_of_a_document_and_answers_to_a_prompt_share_a_side(build):
    documents = [{"src": f"{n}あいう\n" * 29 + "え", "trg": "abc\n" * 29 + "d"} for n in range(20)]
    built = build(documents + [chat(f"q{n // 2}", f"a{n}") for n in range(40)], val_fraction=0.5, max_length=160)
    assert Counter(row["origin"] for row in built.rows).most_common()[19][1] >= 3
    assert len({(row["group"], row["split"]) for row in built.rows}) == 40
    assert {row["split"] for row in built.rows} == {"train", "val"}


def test_a_named_column_is_the_group(build):
    built = build(
        [record | {"user": n % 7} for n, record in enumerate(chats(70))], columns={"group": "user"}, val_fraction=0.5
    )
    assert len({(row["group"], row["split"]) for row in built.rows}) == 7


def test_weights_apply_to_training_only(build, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", chats(400))

    def copies(weight):
        built = build(sources=[{"path": path, "weight": weight}], val_fraction=0.1)
        assert len(built.val) == len({row["origin"] for row in built.val} - {row["origin"] for row in built.train}) > 20
        return Counter(row["origin"] for row in built.train), built

    assert set(copies(5)[0].values()) == {5}
    assert set(copies(1.5)[0].values()) == {1, 2}
    sampled, built = copies(0.25)
    assert 60 < len(sampled) < 120
    assert built.records.rejected.keys() == {"sampled_out"}


@pytest.mark.parametrize("seed", range(4))
def test_a_two_row_source_with_weight_five_has_no_row_on_both_sides(build, tmp_path, seed):
    built = build(sources=[{"path": write_jsonl(tmp_path / "a", chats(2)), "weight": 5}], val_fraction=0.5, seed=seed)
    assert len(built.train) == 5 * (2 - len(built.val))
    assert not {row["origin"] for row in built.train} & {row["origin"] for row in built.val}


def test_pinned_sources_keep_their_side_and_matches_of_validation_are_dropped(build, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [chat("held out", "a"), chat("held out", "b"), chat("free", "c")])
    val = write_jsonl(tmp_path / "val.jsonl", [chat("held out", "a")])
    other = write_jsonl(tmp_path / "other.jsonl", [chat("free", "d")])
    built = build(sources=[{"path": train, "split": "train"}, {"path": val, "split": "val"}, other], val_fraction=1)
    assert [row["origin"] for row in built.rows] == [f"{train}:3", f"{other}:1", f"{val}:1"]
    assert len(built.val) == 1
    assert built.records.rejected == {"matches_validation": 2}


def test_empty_validation_is_a_warning_unless_none_was_asked_for(build):
    assert "validation split is empty" in build(chats(2), val_fraction=0.001).summary.warnings[0]
    assert build(chats(2), val_fraction=0).summary.warnings == []


def test_too_many_rejects_fail_the_run_with_reasons_and_publish_nothing(build, tmp_path):
    with pytest.raises(
        SftError, match=r"(?s)2 of the 10 records.*invalid_json \(2\).*jsonl:9: .*--max-reject-fraction"
    ):
        build([*chats(8), "{", "{{"], max_reject_fraction=0.1, out=tmp_path)
    assert not (tmp_path / "latest.json").exists()
    assert build([*chats(1) * 9, "{"], max_reject_fraction=0.1).records.rejected == {"duplicate": 8, "invalid_json": 1}


def test_pinning_a_validation_group_frees_no_place_for_a_training_row(build, tmp_path):
    def run(held):
        pinned = {"path": write_jsonl(tmp_path / "held", held), "split": "val"}
        return build(sources=[write_jsonl(tmp_path / "main", chats(200)), pinned], val_fraction=0.2, max_val=5)

    first = run([chat("x", "y")])
    line = int(first.val[0]["origin"].rpartition(":")[2])
    assert run([chat("x", "y"), chats(200)[line - 1]]).train == first.train


@pytest.mark.parametrize("dedup", [True, False])
def test_equal_records_in_different_named_groups_get_one_side_in_any_order(build, tmp_path, dedup):
    files = [write_jsonl(tmp_path / f, [r | {"id": f"{f}{n}"} for n, r in enumerate(chats(60))]) for f in "ab"]
    found = []
    for sources in (files, files[::-1]):
        built = build(sources=sources, columns={"group": "id"}, val_fraction=0.5, dedup=dedup)
        found.append({(tuple(row["input_ids"]), row["split"]) for row in built.rows})
    assert found[0] == found[1]
    assert len(found[0]) == 60


def test_a_record_that_is_sampled_out_displaces_no_duplicate(build, tmp_path):
    first, second = (write_jsonl(tmp_path / name, chats(50)) for name in "ab")
    assert len(build(sources=[{"path": first, "weight": 0.1}, second]).train) == 50
