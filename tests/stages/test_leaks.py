import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stages.overlaps import jaccard, prose, shingles_of
from tests.support import chat, chats, write_jsonl

ANSWERS = [prose(random.Random(n), 60) for n in range(3)]
exchanges = st.tuples(st.sampled_from("abcdef"), st.integers(0, 2), st.sampled_from(["", " too"]))
records = st.tuples(st.lists(exchanges, min_size=1, max_size=2).map(tuple), st.integers(0, 9))
files = st.lists(st.lists(records, min_size=1, max_size=6), min_size=2, max_size=3)


def as_record(turns, number):
    texts = (text for question, answer, edit in turns for text in (question, f"{question} {ANSWERS[answer]}{edit}"))
    return chat(*texts) | {"id": number}


def are_twins(first, second, near):
    shorter, longer = sorted((first, second), key=len)
    has_same_questions = [turn[0] for turn in first] == [turn[0] for turn in second]
    is_near = near and jaccard(*(shingles_of(as_record(turns, 0)) for turns in (first, second))) >= 0.9
    return has_same_questions or longer[: len(shorter)] == shorter or is_near


@pytest.mark.slow
@settings(max_examples=25)
@given(
    files=files,
    added=st.lists(records, max_size=4),
    pin=st.sampled_from([None, "val", "train"]),
    mapped=st.booleans(),
    near=st.booleans(),
    seed=st.integers(0, 9),
)
def test_no_twins_lie_on_both_sides_and_appending_moves_no_training_row(
    build, tmp_path_factory, files, added, pin, mapped, near, seed
):
    folder = tmp_path_factory.mktemp("leaks")

    def sides(contents, order=1):
        paths = [write_jsonl(folder / str(n), [as_record(*r) for r in found]) for n, found in enumerate(contents)]
        sources = [{"path": path, "split": None if n else pin} for n, path in enumerate(paths)]
        options = {"columns": {"group": "id"} if mapped else {}, "near_dedup": 0.8 if near else None, "seed": seed}
        built = build(sources=sources[::order], val_fraction=0.5, max_val=2, template="plain", **options)
        places = [(row["split"], *map(int, row["origin"].rpartition("/")[2].split(":"))) for row in built.rows]
        return [{contents[n][line - 1][0] for split, n, line in places if split == side} for side in ("train", "val")]

    before, backwards, after = sides(files), sides(files, -1), sides([*files[:-1], files[-1] + added])
    for train, val in (before, backwards, after):
        assert not any(are_twins(first, second, near) for first, second in itertools.product(train, val))
    assert not before[0] & (after[1] | backwards[1])


def test_a_chat_that_was_exported_after_each_turn_lies_on_one_side(build):
    whole = [[text for turn in range(4) for text in (f"Q{n}.{turn}", f"A{n}.{turn}")] for n in range(200)]
    built = build([chat(*texts[:end]) for texts in whole for end in (2, 4, 6, 8)], val_fraction=0.6, max_val=0)
    sides = [{(int(row["origin"].rpartition(":")[2]) - 1) // 4 for row in rows} for rows in (built.train, built.val)]
    assert (bool(sides[1]), sides[0] & sides[1]) == (True, set())
    assert 200 < built.summary.moved_to_training < 480


def test_chats_that_only_begin_alike_are_no_twins(build):
    records = [chat("Hi", "Hello", f"Q{n}", f"A{n}") for n in range(40)]
    assert build(records, val_fraction=0.5).summary.moved_to_training == 0


def test_a_document_and_its_reverse_lie_on_one_side(build, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"src": f"あ{n}", "trg": f"a{n}"} for n in range(60)])
    built = build(sources=[path, {"path": path, "columns": {"src": "trg", "trg": "src"}}], val_fraction=0.5)
    assert built.val
    assert not {row["origin"] for row in built.train} & {row["origin"] for row in built.val}


def test_a_near_duplicate_of_a_pinned_record_is_dropped_from_training_though_it_comes_first(build, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [chat("Say.", ANSWERS[0]), chat("a", "b")])
    pinned = {"path": write_jsonl(tmp_path / "b.jsonl", [chat("Tell.", ANSWERS[0])]), "split": "val"}
    built = build(sources=[first, pinned], near_dedup=0.8)
    assert (built.losses, len(built.val)) == ([(1, "matches_validation")], 1)


def test_a_pinned_sources_questions_leave_training_whatever_the_group_and_shared_ids_get_a_warning(build, tmp_path):
    main = [record | {"id": n} for n, record in enumerate(chats(6))]
    held = [chat("What is 5 plus 5?", "Ten.") | {"id": "x"}, chat("Unrelated?", "Yes.") | {"id": 0}]
    sources = [write_jsonl(tmp_path / "main", main), {"path": write_jsonl(tmp_path / "held", held), "split": "val"}]
    built = build(sources=sources, columns={"group": "id"})
    assert built.losses == [(1, "matches_validation"), (6, "matches_validation")]
    (warning,) = built.summary.warnings
    assert warning.startswith("main: 1 record(s) were dropped that share only their group")
