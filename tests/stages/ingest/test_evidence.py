"""What only a whole source can show: a field that is content, a label that is a class, a language, a leftover."""

import io
import json
import re
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sft_core import SftError
from sft_core.data.advice import AmbiguousError
from sft_core.data.evidence import Evidence
from tests.support import BYTES, chat, sft, tokenizer_path, write_jsonl


def lines(records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)


def sums(name, count=2):
    return [
        {name: f"Mia has {n} hats and buys one.", "question": "How many now?", "answer": n + 1} for n in range(count)
    ]


REVIEWS = [("It broke at once", "poor"), ("Works a treat", "fine"), ("Never again", "poor"), ("Does the job", "fine")]
NEEDED = {
    "tells apart": (sums("Setup"), "Setup"),
    "tells apart, and named like metadata": (
        [
            {"source": f"A long report, number {n}. " * 4, "prompt": "Sum it up.", "completion": f"No. {n}"}
            for n in (1, 2)
        ],
        "source",
    ),
    "one word each": (
        [{"term": w, "prompt": "Define it.", "completion": w[::-1]} for w in ["ab", "cd", "ef", "gh", "ij"]],
        "term",
    ),
    "beside a chat": ([chat("Who are you?", name) | {"bio": f"Born as {name}."} for name in ("Ann", "Bo")], "bio"),
    "named as a passage": ([{"question": "Is it wet?", "passage": "It rains all day.", "answer": "yes"}], "passage"),
    "a task and no instruction": ([{"task": t, "input": f"word {t}", "output": "x"} for t in ("up", "down")], "task"),
    "a class of any name": ([{"text": text, "zq": mood} for text, mood in REVIEWS], "zq"),
    "classes that look like ids": (
        [{"text": text, "zq": f"K_{len(mood) + n % 2}"} for n, (text, mood) in enumerate(REVIEWS)],
        "zq",
    ),
    "a label beside long texts": ([{"text": "So good. " * 200, "label": 1}], "label"),
    "an object beside a text": ([{"text": "Fly to Rome.", "labels": {"city": "Rome"}}], "labels"),
}


@pytest.mark.parametrize(("records", "field"), NEEDED.values(), ids=NEEDED)
def test_a_field_that_the_records_need_stops_the_build_and_each_way_on_works(read, records, field):
    with pytest.raises(AmbiguousError, match=f'"{field}" is not used') as stop:
        read(lines(records), review=True)
    use, *_, ignore = stop.value.advice
    value = records[0][field]
    assert (json.dumps(value) if not isinstance(value, str) else value) in "".join(
        read(lines(records), review=True, **use.settings).texts[0]
    )
    assert ignore.settings == {"ignore": [field]}
    assert len(read(lines(records), review=True, **ignore.settings).records) == len(records)


@pytest.mark.parametrize(
    "records",
    [
        *(sums(name) for name in ("id", "category", "notes", "explanation", "rejected_answer", "critique")),
        [{"prompt": "A joke?", "completion": f"Joke {n}", "score": n, "sampler": "ab"[n % 2]} for n in range(9)],
        [{"question": f"Is it {n}?", "answer": "Yes", "options": {"top p": "very high"}} for n in range(9)],
        [{"text": f"Line {n}.", "license": "ab"[n % 2], "author": "xyz"[n % 3]} for n in range(9)],
        [{"question": "Is it wet?", "answer": "Yes, very.", "text": "Ask: Is it wet? Reply: Yes"}],
        [{"hint": f"Think of {n}.", "question": f"What is {n}?", "answer": "A number."} for n in range(9)],
        [{"text": f"Page {n}. " * 300, "site": "ab"[n % 2]} for n in range(9)],
        [{"text": f"Line {n}.", "title": f"Title {n}", "url": f"http://a.b/{n % 2}", "lang": "en"} for n in range(9)],
        [{"question": "Is it wet? It rains all day.", "passage": "It rains all day.", "answer": "yes"}],
    ],
)
def test_other_fields_stop_nothing(read, records):
    assert len(read(lines(records), review=True).records) == len(records)


@pytest.mark.parametrize("workers", [1, 2])
def test_two_records_far_apart_stop_a_build_from_the_cache_too(build, tmp_path, monkeypatch, workers):
    monkeypatch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", 2000)
    first, last = sums("Setup")
    others = [{"Setup": f"Filler text {n}", "question": f"Is it {n}?", "answer": "Yes"} for n in range(90)]
    source = write_jsonl(tmp_path / "a.jsonl", [first, *others, last])
    for _ in range(2):
        with pytest.raises(SftError, match=r"a\.jsonl: \"Setup\" .* tells apart 2 records") as stop:
            build(sources=[source], out=tmp_path / "out", workers=workers)
        assert "Mia" not in str(stop.value)
    assert not (tmp_path / "out" / "latest.json").exists()


def test_parquet_gives_the_same_evidence(build, tmp_path):
    pq.write_table(pa.Table.from_pylist(sums("Setup")), tmp_path / "a.parquet")
    with pytest.raises(SftError, match="tells apart"):
        build(sources=[tmp_path / "a.parquet"])


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), sink := io.BytesIO(), row_group_size=20)
    return sink.getvalue()


def as_arrow(records):
    table, sink = pa.Table.from_pylist(records), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 20)
    return sink.getvalue()


def stop_of(read, content):
    """The evidence that stops the build, and whether the stop has a way to use the field."""
    try:
        read(content, review=True)
    except AmbiguousError as stop:
        return re.findall(r'"\w+" is not used, though [^.]*', str(stop)), len(stop.advice) > 1
    return None


def reports(name):
    return [{name: f"A long report, number {n}. " * 4, "prompt": "Sum up.", "completion": f"No. {n}"} for n in (1, 2)]


def after(first, name, records):
    """More records than any sample has, whose field shows nothing, and then those that need it."""
    others = [{**records[0], name: first, next(k for k in records[0] if k != name): f"Say {n}."} for n in range(30)]
    return others + records


LETTERED = [{"answers": ["Moss", "Tin"], "question": f"Metal {n}?", "answer": "B"} for n in range(31)]
LATE_EVIDENCE = {
    "a short source": ("source", "web", reports("source")),
    "a source of two short words": ("source", "the web", reports("source")),
    "no source": ("source", None, reports("source")),
    "a null": ("Setup", None, sums("Setup")),
    "a huge value": ("Setup", "So long. " * 8000, sums("Setup")),
    "a lone candidate": ("answers", ["Tin"], LETTERED),
}


@pytest.mark.parametrize("write", [lines, as_parquet, as_arrow])
@pytest.mark.parametrize(("name", "first", "records"), LATE_EVIDENCE.values(), ids=LATE_EVIDENCE)
def test_first_values_that_show_nothing_hide_no_later_evidence(read, write, name, first, records):
    (reason,), has_a_way = stop_of(read, write(after(first, name, records)))
    assert reason.startswith(f'"{name}"')
    assert has_a_way == (first is not None)  # No prompt can name a column that most records lack.


@pytest.mark.parametrize("write", [lines, as_parquet])
def test_short_descriptions_stop_nothing_though_another_record_has_a_long_one(read, write):
    records = [{"source": f"the web, part {n}", "prompt": "A joke?", "completion": f"Joke {n}"} for n in range(4)]
    records = [record | {"document_type": "short joke"} for record in [reports("source")[0], *records]]
    assert stop_of(read, write(records)) is None


def test_one_long_value_beside_a_short_one_stops_in_either_order(read):
    first, second = reports("source")
    records = [first, second | {"source": "A short report."}]
    assert stop_of(read, lines(records)) == stop_of(read, lines(records[::-1])) is not None


@pytest.mark.parametrize("name", ["Setup", "passage"])
def test_a_column_that_fills_a_large_row_group_is_evidence(read, monkeypatch, name):
    monkeypatch.setattr("sft_core.stages.ingest.formats.columnar._SAMPLE_BYTES", 10)
    assert stop_of(read, as_parquet(sums(name)))


VALUES = [None, "", 7, 0.5, "web", "K_1", "two words", ["Moss", "Tin"], {"a": "b c"}, "Tin", "A long one. " * 6]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(["source", "task", "Setup", "passage", "answers", "score", "id", "zq"]),
    is_chat=st.booleans(),
    cells=st.lists(st.tuples(st.sampled_from(VALUES), st.sampled_from("AB")), min_size=2, max_size=7),
    random=st.randoms(),
)
def test_whether_a_build_stops_does_not_depend_on_the_order_of_its_records(read, name, is_chat, cells, random):
    records = [{name: v} | ({"question": "Which?", "answer": a} if is_chat else {"text": a}) for v, a in cells]
    stops = [stop_of(read, lines(order)) for order in (records, records[::-1], random.sample(records, len(records)))]
    assert len({stop and tuple(sorted(stop[0])) for stop in stops}) == 1


def test_a_preview_makes_the_stop_that_a_build_would(tmp_path):
    others = [{"Setup": f"Filler text {n}", "question": f"Is it {n}?", "answer": "Yes"} for n in range(50)]
    source = write_jsonl(tmp_path / "a.jsonl", others + sums("Setup"))
    assert "tells apart" in sft("preview", source, "--tokenizer", BYTES, "--template", "plain", status=2).stderr


@settings(max_examples=30)
@given(values=st.lists(st.integers(0, 300), max_size=400), cuts=st.lists(st.integers(0, 400), max_size=4))
def test_evidence_adds_up_to_the_same_however_a_source_is_cut(values, cuts):
    def of(part):
        evidence = Evidence()
        for value in part:
            evidence.tally("t", str(value))
            evidence.sample("s", f"{value:20}")
        return evidence

    total, edges = Evidence(), [0, *sorted(cuts), len(values) + 400]
    for start, end in pairwise(edges):
        total.add(of(values[start:end]))
    assert total == of(values)


def parity(label_of):
    return [{"question": f"Is {n} odd?", "answer": ("No", "Yes")[n % 2], "label": label_of(n)} for n in range(8)]


@pytest.mark.parametrize("label_of", [lambda n: n % 2 == 1, lambda n: n % 2, lambda n: str(n % 2), lambda n: n % 3])
def test_a_label_that_is_a_class_rejects_nothing(build, label_of):
    built = build(parity(label_of))
    assert (len(built.rows), built.losses) == (8, [])
    assert "columns: {desirable: label}" in built.summary.warnings[0]


def test_a_class_may_have_slips_and_answers_that_only_open_alike(read):
    records = [
        {"question": f"Is {n} odd?", "answer": f"{('No', 'Yes')[n % 2]}, {n}.", "label": n % 2} for n in range(99)
    ]
    records[0]["label"] = 1
    assert len(read(lines(records), review=True).records) == 99


@pytest.mark.parametrize("name", ["candidates", "answers"])
def test_a_bare_letter_needs_its_options_whatever_they_are_called(read, name):
    record = json.dumps({"question": "A metal?", name: ["Moss", "Tin"], "answer": "B"})
    with pytest.raises(AmbiguousError, match="by a letter") as stop:
        read(record, review=True)
    assert read(record, review=True, **stop.value.advice[0].settings).texts == [["A metal?\nA. Moss\nB. Tin", "B"]]


def test_a_class_beside_token_ids_stops(build):
    with pytest.raises(AmbiguousError, match='"label" is not used'):
        build([{"input_ids": [5, 6, 7 + n], "label": n % 2} for n in range(4)])


def test_a_source_that_mixes_languages_is_offered_neither(build):
    with pytest.raises(AmbiguousError, match="each language a source") as stop:
        build([{"src": src, "trg": ENGLISH} for src in ("電車が遅れています。", "火车今天晚点了。")])
    assert "Chinese" not in str(stop.value)


def test_a_label_is_a_verdict_if_the_user_says_so_or_an_answer_has_both(build):
    assert len(build(parity(lambda n: n % 2), columns={"desirable": "label"}).rows) == 4
    assert len(build(parity(lambda n: n < 4)).rows) == 4
    assert len(build(parity(lambda n: n % 2), where="label = 0").rows) == 4


@pytest.mark.parametrize("bad", [0, "0", 0.0, -1, False, "no", "Bad"])
def test_a_bad_answer_is_not_trained_even_if_it_comes_first(build, bad):
    records = [{"prompt": "A metal?", "completion": c, "label": v} for c, v in (("Moss.", bad), ("Tin.", 1))]
    assert build(records).trained == [["Tin.<|im_end|>"]]


@pytest.mark.parametrize(
    ("answers", "first_line"), [((0, 1, 2), "0. red"), ((1, 2, 3), "1. red"), (("A", "C", "B"), "A. red")]
)
def test_options_have_the_marks_that_the_answers_use(read, answers, first_line):
    records = [{"question": f"Q{n}?", "options": ["red", "tan", "blue"], "answer": a} for n, a in enumerate(answers)]
    assert {texts[0].split("\n")[1] for texts in read(lines(records), review=True).texts} == {first_line}


GERMAN, ENGLISH = "Der Zug kommt heute leider viel zu spät.", "The train is very late today."


@pytest.mark.parametrize(
    ("src", "trg", "languages"),
    [
        ("火车今天晚点了。", ENGLISH, ("Chinese", "English")),
        ("기차가 오늘 늦습니다.", ENGLISH, ("Korean", "English")),
        (ENGLISH, GERMAN, ("English", "German")),
        ("電車が遅れています。", GERMAN, ("Japanese", "German")),
    ],
)
def test_parallel_text_in_other_languages_stops_and_names_them(build, src, trg, languages):
    with pytest.raises(AmbiguousError, match="src_lang") as stop:
        build([{"src": src, "trg": trg}])
    (text,) = build([{"src": src, "trg": trg}], **stop.value.advice[0].settings).texts
    assert "from {} to {}".format(*languages) in text


def test_japanese_stays_the_default_also_with_titles_in_kanji(build):
    records = [{"src": "電車が遅れています。", "trg": ENGLISH}, {"src": "目次", "trg": "Contents"}]
    built = build(records)
    assert (all("Japanese to English" in text for text in built.texts), built.summary.warnings) == (True, [])


def test_sides_in_one_language_are_offered_as_a_chat(read):
    record = json.dumps({"src": "What is the weather like in the north today?", "tgt": ENGLISH})
    with pytest.raises(AmbiguousError) as stop:
        read(record, review=True)
    assert read(record, review=True, **stop.value.advice[0].settings).records[0].kind == "chat"


@pytest.mark.parametrize("names", [("src_lang", "trg_lang"), ("source_language", "target_language")])
@pytest.mark.parametrize("codes", [("en", "de"), ("eng_Latn", "de-AT"), ("English", "German")])
def test_a_record_may_name_its_languages(build, names, codes):
    (text,) = build([{"src": ENGLISH, "trg": GERMAN} | dict(zip(names, codes, strict=True))]).texts
    assert "from English to German" in text


@pytest.mark.parametrize(
    ("prompt", "answer"), [("{} ->", " {} END"), ("{}\n\n###\n\n", " {}\n"), ("{}", " {}###"), ("{}", "{}<|eot_id|>\n")]
)
def test_what_all_records_have_left_over_is_removed_and_counted(build, prompt, answer):
    plain = [(f"Name {n}.", f"It is {n}.") for n in range(4)]
    records = [{"prompt": prompt.format(q), "completion": answer.format(a)} for q, a in plain]
    built = build(records)
    assert built.texts == build([chat(*pair) for pair in plain]).texts
    assert set(next(iter(built.summary.sources.values())).stripped.values()) == {4}
    assert build(records, pretemplated=False).texts != built.texts


def test_an_end_or_an_arrow_that_is_text_stays(read):
    code = [{"prompt": f"Case {n}", "completion": f"CASE WHEN {n} THEN 1 END"} for n in range(4)]
    arrows = [{"prompt": f"{n} ->", "completion": str(n + 1)} for n in range(4)]
    for records in (code, arrows):
        assert read(lines(records), review=True).texts == [list(record.values()) for record in records]


def test_text_in_an_unknown_layout_stops(build):
    records = [{"text": "<|ask|>A metal?<|say|>Tin."}]
    with pytest.raises(SftError, match="pretemplated: false"):
        build(records)
    assert build(records, pretemplated=False).texts == ["<|ask|>A metal?<|say|>Tin.<|im_end|>"]


def test_a_few_rows_in_a_legacy_encoding_are_named_in_the_summary(tmp_path):
    rows = [f"Q{n},{'Crème' if n % 15 == 0 else 'Milk'}" for n in range(30)]
    (tmp_path / "a.csv").write_text("\n".join(["question,answer", *rows]), "cp1252")
    done = sft(
        "prepare", tmp_path / "a.csv", "--tokenizer", tokenizer_path("smol"), "--out", tmp_path / "o", "--direct"
    )
    assert "2 record(s)" in done.stderr
    assert "encoding: cp1252" in done.stderr
