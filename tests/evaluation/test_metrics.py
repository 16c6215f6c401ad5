"""Which metrics a source gets, and what each counts as right."""

import csv
import functools
import gzip
import json
import random
import re
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from sft_core import SftError
from sft_core.config.metric_names import BUILT_IN, OF_LIKELIHOODS
from sft_core.evaluation.answers import Answer, Call
from sft_core.evaluation.metric import Case
from sft_core.evaluation.metrics import check_metrics, choose_metrics
from tests.support import read_jsonl, shared

ALWAYS = ["stop_rate", "exact_match", "chrf"]
LABEL, JSON = ["label", "label_f1"], ["json_valid", "json_match"]
ROW = {"origin": "a.jsonl:7", "prompt": "Why?"}


def answer(value):
    if isinstance(value, str):
        return Answer(value, value)
    return value if isinstance(value, Answer) else Answer("", "", calls=tuple(value))


def picked(references, named=(), **options):
    names = [metric.name for metric in choose_metrics(list(map(answer, references)), named, **options)]
    assert names[:3] == ALWAYS
    return names[3:]


def tallies(name, generated, references, among=(), named=()):
    metrics = choose_metrics(list(map(answer, [*references, *among])), named)
    (metric,) = [metric for metric in metrics if metric.name == name]
    return metric, [metric.tally(Case(answer(a), answer(b), ROW)) for a, b in zip(generated, references, strict=True)]


def score(name, generated, references, **options):
    metric, found = tallies(name, generated, references, **options)
    sums = Counter()
    for tally in filter(None, found):
        sums.update(tally)
    return metric.score({key: np.array([value], float) for key, value in sums.items()})[0]


def verdicts(name, generated, references):
    return [bool(tally["total"]) for tally in tallies(name, generated, references)[1]]


def answers_in(value):
    """The reference answers of a public file, found without the package's readers."""
    if isinstance(value, list):
        return [found for item in value for found in answers_in(item)]
    if not isinstance(value, dict):
        return []
    if value.get("tool_calls") or value.get("from") == "function_call":
        calls = [call["function"] for call in value.get("tool_calls", ())] or [json.loads(value["value"])]
        parsed = [json.loads(each) if isinstance(each := call["arguments"], str) else each for call in calls]
        return [answer([Call(call["name"], arguments) for call, arguments in zip(calls, parsed, strict=True)])]
    keys = ["assistant", "output", "response", "summary", "trg", "bot"]
    keys += ["content", "value"] if value.get("role", value.get("from")) in ("assistant", "gpt") else []
    own = [answer(value[key].strip()) for key in keys if isinstance(value.get(key), str)]
    return own + answers_in(list(value.values()))


@functools.cache
def public_answers(name):
    path = shared(f"data/{name}")
    if ".jsonl" in name:
        return answers_in(read_jsonl(path))
    text = (gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()).decode()
    return answers_in(list(csv.DictReader(text.splitlines(True))) if name.endswith(".csv") else json.loads(text))


@functools.cache
def banking():
    with shared("gold/banking77_train.csv").open(encoding="utf-8") as file:
        return [row["category"] for row in csv.DictReader(file)]


def test_each_public_file_gets_the_metrics_that_suit_it_and_no_others():
    names = [path.name for path in shared("data").iterdir() if not path.name.startswith(("SOURCES", "text_"))]
    for name in names:
        references = public_answers(name)
        expected = ["tool_calls"] if "_tools_" in name else ["number"] if "gsm8k" in name else []
        assert len(references) >= 10, name
        for count in (5, 20, 2000):
            drawn = random.Random(0).sample(references, min(count, len(references)))
            assert picked(drawn, offers_tools="_tools_" in name) == expected, (name, count)


@pytest.mark.parametrize("count", [10, 40, 100, 200, 2000])
def test_banking77_is_seen_to_be_labels_however_few_rows_each_has(count):
    drawn = random.Random(count).sample(banking(), count)
    assert picked(drawn) == LABEL
    assert count < 100 or picked([label.replace("_", " ") for label in drawn]) == LABEL


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (["yes", "no", "Yes.", "no"], LABEL),
        (["积极", "消极"] * 3, LABEL),
        (["A", "B", "C", "D"] * 2, LABEL),
        (["positive", "negative"] * 10 + ["I cannot tell from this review, which is about something else."], LABEL),
        (["1", "2", "3", "4", "5"] * 3, [*LABEL, "number"]),
        ([str(n % 40) for n in range(400)], ["number"]),
        (["$18.00", "-3", "1/2", "12%", ".5", "1,000"], ["number"]),
        (["So it is $\\boxed{\\frac{1}{2}}$.", "We get \\boxed{7}, as was asked.", "\\boxed{x^2}"], ["number"]),
        (["3 + 4 = 7. The answer is 7.", "Half of 8.\n**Answer:** 4 apples", "<answer>3</answer>"], ["number"]),
        (['{"sentiment": "good"}', '{"sentiment": "bad"}'] * 5, JSON),
        (['```json\n[{"a": 1}]\n```', "[]"], JSON),
        (["Paris", "Oslo", "Marie Curie", "The Nile", "Paris", "Iron", "Mars", "Ada", "Bach"], []),
        ([f"The treaty was signed in {year}." for year in range(1900, 1930)], []),
        (["See page 12", "Call us on 555 0100", "It costs $5"], []),
        (["#### 1. Boil the water.\nThen wait.", "The answer is 3 things, which are these: a, b and c."], []),
        (["2024-01-05", "1.2.3", "12:30"], []),
        (["[1] Smith, 2020.", "{name} is here", "true"], []),
        (["Thanks."] * 9, []),
        ([], []),
    ],
)
def test_metrics_are_picked_by_the_kind_of_the_references(references, expected):
    assert picked(references) == expected


def test_a_named_metric_applies_where_it_would_not_be_picked_and_only_once():
    prose, names = (
        ["It was signed in 1905.", "It has 3 parts."],
        [name for name in BUILT_IN if name not in OF_LIKELIHOODS],
    )
    assert picked(prose, [*BUILT_IN, "number"]) == names[3:]
    assert picked(["#### 1", "Two.\n#### 2"], ["number"]) == ["number"]
    assert score("number", ["In 1905", "4"], prose, named=["number"]) == 0.5
    assert score("label", ["it was signed in 1905", "No."], prose, named=["label"]) == 0.5
    assert score("json_valid", ["{}", "{"], prose, named=["json_valid"]) == 0.5
    assert tallies("json_match", ["{}", "{"], prose, named=["json_match"])[1] == [None, None]


def test_an_answer_whose_reference_is_of_another_kind_is_left_out():
    references = ["#### 5", "#### 6", "Sorry, I have only 2 hands.", [Call("f", {})]]
    assert [tally and tally["total"] for tally in tallies("number", ["5", "5", "2", "5"], references)[1]] == [
        *(1, 0, None, None)
    ]


@pytest.mark.parametrize(
    ("name", "reference"),
    [("number", "7"), ("label", "no"), ("label_f1", "no"), ("json_valid", "{}"), ("json_match", "{}")]
    + [(name, "Hi.") for name in ("tool_calls", "exact_match", "stop_rate")],
)
def test_reasoning_does_not_count_and_an_answer_that_was_cut_off_is_wrong(name, reference):
    text = f"<think>yes, 8</think>{reference}"
    found = [Answer(text, reference, "yes, 8", stopped=stopped) for stopped in (True, False)]
    assert [score(name, [each], [reference], named=[name]) for each in found] == [1, 0]
    assert score("chrf", found[:1], [reference]) == 100


def test_chrf_is_sacrebleus_on_real_summaries_and_translations():
    for name, count in (("summary_samsum_validation.jsonl", 150), ("parallel_ntrex_ja_en.jsonl", 4)):
        references = [each.content for each in public_answers(name)[:count]]
        generated = [text[: len(text) // 2] + references[place - 1][:40] for place, text in enumerate(references)]
        expected = sacrebleu.corpus_chrf(generated, [references]).score
        assert score("chrf", generated, references) == pytest.approx(expected)


@given(st.lists(st.tuples(*[st.text("ab日 \n", max_size=9)] * 2), min_size=1, max_size=4))
def test_chrf_is_sacrebleus_on_texts_that_are_shorter_than_its_ngrams(pairs):
    generated, references = map(list, zip(*pairs, strict=True))
    assert score("chrf", generated, references) == pytest.approx(sacrebleu.corpus_chrf(generated, [references]).score)


def test_label_accuracy_and_macro_f1_agree_with_pycm_on_banking77():
    from pycm import ConfusionMatrix

    draw, labels = random.Random(0), sorted(set(banking()))
    wanted = draw.sample(banking(), 300)
    given = [draw.choice([label, label, draw.choice(labels), "none"]) for label in wanted]
    forms = ["{}", "The intent is {}.", '"{}"', "**Category:** `{}`"]
    texts = ["I cannot tell." if label == "none" else draw.choice(forms).format(label) for label in given]
    oracle = ConfusionMatrix(wanted, given)
    f1 = [value for label, value in oracle.F1.items() if label != "none"]
    assert score("label", texts, wanted, among=labels) == pytest.approx(oracle.Overall_ACC)
    assert score("label_f1", texts, wanted, among=labels) == pytest.approx(sum(f1) / len(f1))


CARDS = ["card_not_working", "virtual_card_not_working", "card_arrival", "reverted_card_payment?"]
MOODS = ["positive", "negative", "very positive"]


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        (CARDS, "Card Arrival.", "card_arrival"),
        (CARDS, "I would say that this is card_arrival, yes: card arrival.", "card_arrival"),
        (CARDS, "It is reverted_card_payment.", "reverted_card_payment?"),
        (CARDS, "Either card_arrival or card_not_working.", None),
        (CARDS, "It is virtual card not working.", "virtual_card_not_working"),
        (CARDS, "contactless_card_not_working", None),
        (CARDS, "card_arrival_delay", None),
        (CARDS, "", None),
        (MOODS, "It is very positive!", "very positive"),
        (MOODS, "very positive, or just positive", None),
        (MOODS, "It is not positive.", None),
        (MOODS, "It isn't positive, but negative.", "negative"),
        (MOODS, "non-negative", None),
        (MOODS, "positively", None),
        (MOODS, "positive/negative", None),
        (["spam", "not spam"], "This is not spam.", "not spam"),
        (["spam", "not spam"], "This is spam.", "spam"),
        (["A", "B", "C"], "A good guess is (B), as it is a prime.", "B"),
        (["A", "B", "C"], "A is right.", "A"),
        (["A", "B", "C"], "A or B", None),
        (["(A)", "(B)"], "The answer is B", "(B)"),
        (["(A)", "(B)"], "(A) Paris", "(A)"),
        (["C", "C++", "C#"], "It is written in C++.", "C++"),
        (["C", "Go"], "It is written in C++.", None),
        (["1", "2", "-1"], "I give it -1.", "-1"),
        (["1", "2"], "I give it 1.5, or 12, or -1.", None),
        (["积极", "消极"], "这条评论是积极的。", "积极"),
        (["积极", "消极"], "不是积极的", None),
        (["+", "-"], "-", "-"),
    ],
)
def test_an_answer_has_a_label_if_it_names_just_one(labels, text, expected):
    found = verdicts("label", [text] * 2 * len(labels), labels * 2)
    assert [label for label, is_right in zip(labels, found, strict=False) if is_right] == [expected] * bool(expected)


def test_number_agrees_with_gsm8ks_own_rule_on_its_test_set():
    references = [record["answer"] for record in read_jsonl(shared("gold/gsm8k_test.jsonl"))]

    def gold(text):
        return Decimal(re.search(r"#### (-?[0-9.,]+)", text)[1].replace(",", ""))

    others = references[1:] + references[:1]
    expected = [gold(other) == gold(own) for other, own in zip(others, references, strict=True)]
    assert verdicts("number", others, references) == expected
    assert 0 < sum(expected) < 100
    forms = ["{:,}", "After 3 days she has ${:,.2f}.", "The answer is {}, after 3 days.", "\\boxed{{{}}} in 3 days"]
    for offset in (0, 1):
        texts = [forms[place % len(forms)].format(gold(text) + offset) for place, text in enumerate(references)]
        assert set(verdicts("number", texts, references)) == {not offset}


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("#### 1,000", ["1000", "1,000.00", "$1,000.", "\\boxed{1{,}000}", "1e3"], ["1.000", "100", "1,0000", "1"]),
        ("#### 18", ["9 * 2 = $18.00", "\\boxed{\\$18}", "\\boxed{18 \\text{ eggs}}"], ["180", "18.5", "-18", "", "x"]),
        ("#### 18", ["#### 18\nThat took 2 steps.", "#### 1. Add\nWe get 18."], ["18 at first, and then 19."]),
        ("18", ["The answer is 9 + 9 = 18.", "Answer: **18** (in 2 ways)"], ["The answer is 18 or 19.", "18 or 19"]),
        ("18", ["20-18", "答案是18。", "\\boxed{x = 18}"], ["\\boxed{18x}", "\\boxed{\\sqrt{18}}", "\\boxed{2^{18}}"]),
        ("18", ["Answer: She has 16.\nSo 18.", "The answer:\n\n1. Add 9.\nIt is 18."], ["Answer: Of 18, she keeps 9."]),
        ("18", ["The answer is 18, since x = 2", "The answer is, then, 18"], ["The answer is 2, as 9 * 2 = 18"]),
        ("18", ["The answer is not 17, but 18."], ["The answer is not 18. It is 17.", "The answer is 18, or 19."]),
        ("18", ["\\boxed{18 \\text{ km/h}}", "\\boxed{18\\,\\text{cm}^{2}}"], ["\\boxed{18 x^2}", "\\boxed{18/x}"]),
        ("1000", ["It is 1\u202f000.", "1\u00a0000"], ["1\u00a0000\u00a0000"]),
        ("-5", ["It is -5.", "−5", "-$5", "$-5", "x=-5", "\\boxed{-5}"], ["5", "10-5", "- 5"]),
        ("1/2", ["0.5", ".5", "2/4", "\\boxed{\\dfrac{1}{2}}", "$\\frac12$"], ["2", "1/0", "-\\frac{1}{2}", "50%"]),
        ("\\boxed{2.5}", ["2 1/2", "2\\frac{1}{2}", "5/2"], ["2", "25", "9" * 5000]),
        ("12345678901234567890", ["12,345,678,901,234,567,890"], ["12345678901234567891"]),
    ],
)
def test_the_final_number_is_compared_by_its_value(reference, right, wrong):
    found = verdicts("number", right + wrong, [reference] * len(right + wrong))
    assert [text for text, is_right in zip(right + wrong, found, strict=True) if is_right] == right


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(value[key]) for key in reversed(value)}
    return list(map(reordered, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    "name", ["messages_tools_stock.jsonl", "messages_tools_retail.jsonl", "sharegpt_tools_glaive_en.json"]
)
def test_json_and_calls_agree_with_json_schemas_equality_on_real_calls(name):
    from jsonschema import Draft202012Validator

    def equal(first, second):
        return Draft202012Validator({"const": first}).is_valid(second)

    draw, references = random.Random(0), public_answers(name)[:300]
    others = [
        draw.choice([own, references[place - 1], draw.choice(references)]) for place, own in enumerate(references)
    ]
    generated = [answer([Call(*reordered(list(call))) for call in reversed(other.calls)]) for other in others]
    wanted, given = ([sorted(map(list, each.calls), key=repr) for each in side] for side in (references, others))
    expected = list(map(equal, wanted, given))
    assert verdicts("tool_calls", generated, references) == expected
    assert 0 < sum(expected) < len(expected)

    texts = [json.dumps(reordered(value), indent=2) for value in given]
    assert verdicts("json_match", texts, list(map(json.dumps, wanted))) == expected
    assert all(verdicts("json_valid", texts, texts))
    assert not any(verdicts("json_valid", [text[:-1] for text in texts], texts))


@pytest.mark.parametrize(
    ("text", "is_valid", "matches"),
    [
        ('{"b": [1, "é"], "a": true}', True, True),
        ('{"a":true,"b":[1.0,"\\u00e9"]}', True, True),
        ('```json\n{"a": true, "b": [1, "é"]}\n```', True, True),
        ('```\n{"a": true, "b": [1, "é"]}\n```', True, True),
        ('{"a": 1, "b": [1, "é"]}', True, False),
        ('{"a": true, "b": [true, "é"]}', True, False),
        ('{"a": true, "b": ["1", "é"]}', True, False),
        ('{"a": true, "b": ["é", 1]}', True, False),
        ('{"a": true, "b": [1, "é"], "c": null}', True, False),
        ('Here it is: {"a": true, "b": [1, "é"]}', False, False),
        ('{"a": true, "b": [1, "é"]} Done.', False, False),
        ('{"a": true, "b": [1, "é"],}', False, False),
        ("{'a': True, 'b': [1, 'é']}", False, False),
        ('{"a": NaN}', False, False),
        ("42", False, False),
        pytest.param("[" * 100_000, False, False, id="deep"),
    ],
)
def test_json_is_compared_by_its_value(text, is_valid, matches):
    assert [verdicts(name, [text], ['{"a": true, "b": [1, "é"]}']) for name in JSON] == [[is_valid], [matches]]


def test_calls_match_by_name_and_arguments_and_none_is_right_only_where_none_is_wanted():
    first, second = Call("f", {"a": 1, "b": True}), Call("g", {})
    right = [[first, second], [second, Call("f", {"b": True, "a": 1.0})]]
    wrong = [[first], [first, second, second], [first, Call("h", {})], [first, Call("g", "{")], "I will not."]
    wrong += [[Call("f", {"a": 1, "b": 1}), second], [Call("f", {"a": "1", "b": True}), second]]
    assert verdicts("tool_calls", right + wrong, [[first, second]] * 9) == [True] * 2 + [False] * 7

    unwanted = ["Hello.", [second], [Call("", "<tool_call>{")], [second]]
    assert verdicts("tool_calls", unwanted, ["Hi."] * 3 + [[second]]) == [True, False, False, True]
    assert (picked(["Hi."]), picked(["Hi."], offers_tools=True)) == ([], ["tool_calls"])
    assert score("exact_match", [[first]], [[second]]) == 0


OWN = """\
open("loads", "a").write("x")

def longer(generated, reference, row):
    print("noise")
    return len(generated) - len(reference) + len(row.pop("prompt"))

def broken(generated, reference, row):
    return row["difficulty"]

def rows(generated, reference, row): ...
def chrf(generated, reference, row): ...
def by_metric(generated, reference, row): ...
def two(generated, reference): ...
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_metrics.py").write_text(OWN)
    (tmp_path / "other.py").write_text("def longer(generated, reference, row): ...")
    (tmp_path / "faulty.py").write_text("\nimport not_installed_here")
    return tmp_path


@pytest.mark.parametrize("name", ["own_metrics.py:longer", "own_metrics:longer"])
def test_a_users_function_is_loaded_once_and_gets_the_texts_without_reasoning(own, capsys, name):
    check_metrics([name])
    generated = [Answer("<think>Hm.</think>abc", "abc", "Hm."), Answer("abcde", "abcde", stopped=False)]
    assert score("longer", generated, ["a", "a"], named=[name, name]) == 7
    assert ((own / "loads").read_text(), capsys.readouterr().out) == ("x", "")


def test_a_users_function_may_be_any_callable_and_sees_calls_as_json():
    def has(generated, reference, row, text):
        return np.bool_(text in generated)

    function = functools.partial(has, text='{"arguments": {"a": 1}, "name": "f"}')
    assert score("has", [[Call("f", {"a": 1})], "No."], ["Hi.", "Hi."], named=[function]) == 0.5


@pytest.mark.parametrize(
    ("named", "message"),
    [
        (["absent.py:f"], "Cannot read the metric absent.py:f"),
        (["faulty.py:f"], "ModuleNotFoundError at faulty.py:2"),
        (["own_metrics.py:shorter"], 'has no function "shorter". It defines: longer, broken'),
        (["own_metrics.py:two"], "must take three arguments"),
        (["accuracy"], 'there is no metric "accuracy"'),
        (["own_metrics.py:longer", "other.py:longer"], '"longer" of the metric other.py:longer is taken'),
        *(([f"own_metrics.py:{name}"], f'"{name}" .* is taken') for name in ("rows", "chrf", "by_metric")),
    ],
)
def test_a_function_that_cannot_be_used_fails_before_any_work(own, named, message):
    with pytest.raises(SftError, match=message):
        check_metrics(named)


def test_an_exception_names_the_row_and_the_line_of_the_users_file(own):
    with pytest.raises(SftError, match=r"a.jsonl:7: the metric broken failed with KeyError at own_metrics.py:8"):
        score("broken", ["a"], ["a"], named=["own_metrics.py:broken"])


@pytest.mark.parametrize("result", [None, "1", float("nan"), float("inf"), [1], 10**400, 1j], ids="{!r:.9}".format)
def test_a_result_that_is_no_finite_number_is_an_error(result):
    def odd(generated, reference, row):
        return result

    with pytest.raises(SftError, match=r"(?s)a.jsonl:7: the metric odd gave .* Return a finite number"):
        score("odd", ["a"], ["a"], named=[odd])
