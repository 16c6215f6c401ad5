"""Every piece of advice is applied as a user would paste it, and the rows that result are checked."""

import json
import re

import pytest
import yaml

from sft_core import SftError
from sft_core.data.advice import Advice
from tests.support import chat, shared, trl_template

_VALUE = r"""(?:\{.*?\}|\[.*?\]|"(?:[^"\\]|\\.)*"|[\w.*]+?)"""
_SETTINGS = re.compile(rf"(?:set|with) (\w+: {_VALUE}(?: and \w+: {_VALUE})*)\.(?= |$)", re.MULTILINE)


def advice_in(message):
    """As YAML reads what the message says."""
    return [yaml.safe_load(re.sub(r" and (?=\w+: )", "\n", found)) for found in _SETTINGS.findall(message)]


def stop_of(build, **settings):
    with pytest.raises(SftError) as stop:
        build(**settings, max_reject_fraction=0.1)
    return str(stop.value)


def numbered(record, count=8):
    return [json.loads(json.dumps(record).replace("#", str(n)).replace('"%"', str(n % 2))) for n in range(count)]


ARC = {
    "id": "x#",
    "question": {"stem": "q #", "choices": [{"text": t, "label": t.upper()} for t in "ab"]},
    "answerKey": "B",
}
UNKNOWN = {
    "source and target": ({"source": "Shorten it #", "target": "a #"}, ["Shorten it 0", "a 0"]),
    "a source that is metadata": ({"source": "web", "problem": "q #", "solution": "a #"}, ["q 0", "a 0"]),
    "an answer in fields": (
        {"prompt": "q #", "tool": "dig", "args": {"n": 2}},
        ["q 0", '{"tool": "dig", "args": {"n": 2}}'],
    ),
    "an intent and its slot": (
        {"text": "Fly to Rome#", "intent": "fly", "city": "Rome#"},
        ["Fly to Rome0", '{"intent": "fly", "city": "Rome0"}'],
    ),
    "nested options": (ARC, ["q 0\nA. a\nB. b", "B"]),
    "a pair of sentences": (
        {"premise": "p #", "hypothesis": "h #", "label": "%"},
        ["premise: p 0\nhypothesis: h 0", "0"],
    ),
    "a summary": ({"article": "Some words #", "highlights": "a #", "id": "#"}, ["Some words 0", "a 0"]),
    "several answers": ({"question": "q #", "answer": ["a #", "b"]}, ["q 0", "a 0"]),
    "sql": ({"query": "SELECT #", "query_toks": ["SELECT"], "question": "q #"}, ["q 0", "SELECT 0"]),
    "a comment and its reply": ({"Comment": "q #", "Response": "a #"}, ["q 0", "a 0"]),
    "a rendered copy": (
        {
            "Tweet text": "A long complaint, and then some more of it #",
            "Label": 2,
            "output": "T: A long complaint, and then some more of it # L: sad",
            "text_label": "sad",
        },
        ["A long complaint, and then some more of it 0", "sad"],
    ),
    "bare turns": ({"data": ["q #", "a", "r", "b"]}, ["q 0", "a", "r", "b"]),
    "the first speaker": (
        {"messages": [{"role": "Gast", "content": "q #"}, {"role": "Wirt", "content": "a"}]},
        ["q 0", "a"],
    ),
    "rules before two speakers": (
        {
            "messages": [
                {"role": role, "content": text} for role, text in (("Regeln", "s"), ("Gast", "q #"), ("Wirt", "a"))
            ]
        },
        ["s", "q 0", "a"],
    ),
    "an agent who greets": (
        {"dialog": [{"speaker": s, "text": t} for s, t in (("Agent", "Hi"), ("Kunde", "q #"), ("Agent", "a"))]},
        ["Hi", "q 0", "a"],
    ),
    "a system that answers": (
        {"messages": [chat("q #")["messages"][0], {"role": "SYSTEM", "content": "a"}]},
        ["q 0", "a"],
    ),
    "intents": ({"intents": [{"tag": "t", "patterns": ["q #", "r"], "responses": ["a", "b"]}]}, ["q 0", "a"]),
}


@pytest.mark.parametrize(("record", "texts"), UNKNOWN.values(), ids=UNKNOWN)
def test_the_first_advice_gives_the_right_chat_and_all_give_some(read, record, texts):
    content = "\n".join(map(json.dumps, numbered(record)))
    try:
        message = read(content, review=True).ledger.losses[0].detail
    except SftError as stop:
        message = str(stop)
    first, *others = advice_in(message)
    assert read(content, review=True, **first).texts[0] == texts
    assert all(read(content, review=True, **settings).records for settings in others)


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ([f"Is it {n}?\tIt is {n}." for n in range(4)], ["Is it 0?", "It is 0."]),
        ([f"{('ham', 'spam')[n % 2]}\tCall me at {n}" for n in range(6)], ["Call me at 0", "ham"]),
        ([f"Which is {n}?\tx{n}\ty{n}\t{'AB'[n % 2]}" for n in range(4)], ["Which is 0?\nA. x0\nB. y0", "A"]),
    ],
)
def test_the_advice_for_a_table_with_no_header_keeps_its_first_row(read, rows, texts):
    first, *_ = advice_in(read("\n".join(rows), "a.txt").ledger.losses[0].detail)
    found = read("\n".join(rows), "a.txt", review=True, **first)
    assert (found.texts[0], len(found.texts)) == (texts, len(rows))


def test_a_rendered_prompt_that_is_called_text_is_offered_as_the_prompt(read):
    record = json.dumps({"text": "[INST] q [/INST]", "completion": "a"})
    with pytest.raises(SftError) as stop:
        read(record, review=True)
    assert read(record, review=True, **advice_in(str(stop.value))[0]).texts == [["q", "a"]]


def test_advice_keeps_the_settings_that_the_user_has(read):
    record = {"ticket": "7", "body": "q r", "reply": "a"}
    (first, *_) = advice_in(read(json.dumps(record), columns={"group": "ticket"}).ledger.losses[0].detail)
    assert first == {"columns": {"group": "ticket", "prompt": "body", "completion": "reply"}}


@pytest.mark.parametrize("values", [(0, 5), (0.25, 0.5, 0.75), (False, True), ("bad", "bad", "good")])
def test_a_filter_is_offered_only_if_it_filters(read, values):
    records = [json.dumps({"prompt": f"q{n}", "completion": "a", "rating": value}) for n, value in enumerate(values)]
    condition, _ = advice_in(read("\n".join(records)).warnings[0])
    kept = read("\n".join(records), **condition).texts
    assert (["q0", "a"] in kept, [f"q{len(values) - 1}", "a"] in kept) == (False, True)
    assert "where" not in read(records[0]).warnings[0]


@pytest.mark.parametrize("name", ["no", "1", "a: b", "it's [x]", "é\u2028#", "null"])
def test_any_name_survives_being_pasted(name):
    settings = {"columns": {"prompt": name}, "ignore": [name]}
    text = str(Advice("If so", settings)).removeprefix("If so, set ").removesuffix(".")
    assert yaml.safe_load(text.replace(" and ignore", "\nignore")) == settings


STOPS = {
    "answer_in_fields": ("Plant three oaks.", '{"tool": "plant", "args": {"kind": "oak", "count": 3}}'),
    "own_roles": ("Ein Obst?", "Birne."),
    "source_target": ("Shorten: the pear", "Pears are sweet."),
    "story_and_question": ("two are eaten.\nHow many are left?", "4"),
    "table_in_txt": ("Ein Obst?", "Birne."),
    "text_and_class": ("My card has not come", "delivery"),
    "zh_en": ("from Chinese to English", "It rained today."),
}


@pytest.mark.parametrize("case", STOPS)
def test_each_way_on_from_a_public_case_builds_and_the_first_is_right(build, case):
    sources = [shared(f"cases/{case}.*")]
    ways = advice_in(stop_of(build, sources=sources))
    first, *others = (build(sources=sources, max_reject_fraction=0, **settings) for settings in ways)
    prompt, answer = STOPS[case]
    assert (prompt in first.texts[0], first.trained[0]) == (True, [f"{answer}<|im_end|>"])
    assert all(other.records.read == first.records.read and other.texts != first.texts for other in others)


@pytest.mark.slow
def test_the_advice_in_every_warning_on_the_public_files_does_what_it_says(build):
    paths = [path for folder in ("cases", "data") for path in sorted(shared(folder).iterdir()) if path.stem.islower()]
    paths = [path for path in paths if path.stem not in (*STOPS, "image_by_path")]
    options, applied = {"template": trl_template("qwen2_5"), "max_length": 8192, "read": False}, 0
    for path in paths:
        before = build(sources=[path], **options)
        for warning in before.warnings:
            for settings in advice_in(warning):
                after, applied = build(sources=[path], **options, **settings), applied + 1
                assert warning not in after.warnings
                assert (after.splits == before.splits) == ("ignore" in settings), (path, settings)
                assert after.records.kept
    assert applied >= 3
