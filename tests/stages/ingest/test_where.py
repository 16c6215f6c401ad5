import json
import operator

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from sft_core import Recipe, SftError
from tests.support import chats, write_jsonl

COLUMNS = ("code", "score", "votes", "lang", "ok", "tags", "Checked by")
ROWS = [
    ("007", 10, 9, "en", True, ["a", "b"], "Ann"),
    ("7", 4, 30, "fr", False, ["b"], None),
    ("x1", 3.5, 3, "en", True, [], None),
    ("x2", None, 0, "it's", False, ["c"], "Bo"),
]
RECORDS = [
    {"question": f"q{n}", "answer": "a" * n, "meta": {"rank": n}, "big": 2**62 + n, "day": f"202{n}-06-01T10:00:00Z"}
    | dict(zip(COLUMNS, row, strict=True))
    for n, row in enumerate(ROWS, 1)
]
FORMS = {
    "a.jsonl": lambda: "\n".join(map(json.dumps, RECORDS)),
    "a.json": lambda: json.dumps({"data": RECORDS}),
    "a.csv": lambda: pd.DataFrame(RECORDS).to_csv(index=False),
    "a.parquet": lambda: pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("score >= 4", "12"),
        ("SCORE > 3.75 and lang = 'en'", "1"),
        ("4 <= score", "12"),
        ("score between 3 and votes", "2"),
        ("score > votes", "13"),
        ("code = '007'", "1"),
        ("code = 7", "12"),
        ("code like 'x%' and score is null", "4"),
        ("votes in (0, 3) and lang not in ('en')", "4"),
        ("lang = 'it''s' or lang = 'score'", "4"),
        ("ok", "13"),
        ("not ok or (ok = true and votes < 5)", "234"),
        ("meta.rank % 2 = 0", "24"),
        ('"Checked by" is not null', "14"),
        ("length(answer) > 2", "34"),
        ("coalesce(score, 99) > 9.5", "14"),
        ("array_contains(tags, 'b')", "12"),
        ("tags.0 = 'a'", "1"),
        (f"big = {2**62 + 2} or big in (5, {2**62 + 3})", "23"),
        ("day > '2022-06-01 12:00:00'", "34"),
        ("day between '2022-01-01' and '2024-01-01'", "23"),
        ("day >= date '2023-01-01' or score > 9", "134"),
        ("day::date = '2022-06-01'::date or year(day) = 2024 or extract(year from day) = 2021", "124"),
        ("substr(day, 1, 10) = '2021-06-01'", "1"),
    ],
)
def test_a_condition_keeps_the_same_records_of_any_format(read, name, condition, kept):
    found = read(FORMS[name](), name, where=condition)
    assert "".join(question[1] for question, _ in found.texts) == kept
    assert [reason for _, reason in found.losses] == ["filtered"] * (4 - len(kept))


values = (
    st.none() | st.integers(-9, 20) | st.floats(-9, 20) | st.integers(0, 20).map(str) | st.sampled_from(["", "n/a"])
)


@given(
    scores=st.lists(values, min_size=1, max_size=8), sign=st.sampled_from(["<", ">=", "="]), bound=st.integers(0, 12)
)
def test_a_number_compares_as_python_compares_it_whatever_else_is_in_the_batch(read, scores, sign, bound):
    lines = "\n".join(json.dumps({"text": "t", "score": score}) for score in scores)
    compare = {"<": operator.lt, ">=": operator.ge, "=": operator.eq}[sign]
    expected = [
        n for n, score in enumerate(scores, 1) if score not in (None, "", "n/a") and compare(float(score), bound)
    ]
    assert read(lines, "a.jsonl", where=f"score {sign} {bound}").lines == expected


def test_its_columns_are_used_and_the_ledger_has_their_values(read):
    found = read(FORMS["a.jsonl"](), where="score >= 4 and meta.rank > 0")
    assert not {"score", "meta"} & found.unused.keys()
    assert [loss.detail for loss in found.ledger.losses] == [
        "where: score is 3.5, meta.rank is 3.",
        "where: score is missing, meta.rank is 4.",
    ]


def test_a_value_that_a_cast_fails_on_costs_only_its_record(read):
    found = read(FORMS["a.jsonl"](), where="cast(lower(code) as int) = 7")
    assert (found.lines, found.losses) == ([1, 2], [(3, "invalid_field"), (4, "invalid_field")])


@pytest.mark.parametrize("condition", ["score >=", "score >= 4 lang", "score > avg(score)", "1 = 1", "score + 1"])
def test_a_bad_condition_is_refused_with_the_recipe(condition):
    with pytest.raises(ValidationError, match="where"):
        Recipe(sources=["a"], out="o", tokenizer="t", where=condition)


def test_a_misspelt_column_stops_the_build_before_it_encodes_and_a_rare_one_does_not(build, tmp_path):
    with pytest.raises(SftError, match=r'no column "scroe".*Did you mean "score"'):
        build(RECORDS, where="scroe > 1", out=tmp_path / "out")
    assert not list(tmp_path.glob("out/cache/*"))
    assert build([*chats(50), chats(1, 50)[0] | {"flagged": True}], where="flagged is null").losses == [
        (51, "filtered")
    ]


def test_a_condition_that_keeps_nothing_says_so(build, tmp_path):
    source = {
        "path": write_jsonl(tmp_path / "a.jsonl", RECORDS),
        "where": "score > 99",
        "ignore": [c for c in COLUMNS if c != "score"] + ["meta"],
    }
    source["columns"] = {"prompt": "question", "completion": "answer"}
    with pytest.raises(SftError, match=r"keep none(?s:.*)score is 10"):
        build(sources=[source])
    built = build(sources=[source, write_jsonl(tmp_path / "b.jsonl", chats(1))], max_reject_fraction=0)
    assert "keeps no record" in built.summary.warnings[0]


def test_kept_columns_reach_the_shards_as_text(build):
    records = [json.dumps(RECORDS[0]).replace("10", "1.50"), {"text": "word " * 200, "tokens": 5}]
    names = ["score", "ok", "tags", "meta", "meta.rank", "tokens", "nowhere"]
    built = build(records, keep=names, max_length=128)
    assert [[row[name] for name in names] for row in built.rows] == [
        ["1.50", "true", "a\nb", '{"rank": 1}', "1", None, None],
        *[[None] * 5 + ["5", None]] * 2,
    ]
    assert 'no record has a value for "nowhere"' in built.summary.warnings[-1]
    with pytest.raises(ValidationError, match="of their own"):
        build(records, keep=["source"])
