"""Preview, inspect, the report and diff show both sides of a pair, a row's label, and weights."""

import html
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core.report.changes import describe_diff
from sft_core.store.diff import diff
from sft_core.store.storage import Store
from tests.cli.test_looking import COLOUR, ESCAPES, SCRIPT
from tests.support import BYTES, chat, sft, write_jsonl

PAIRS = [
    {"prompt": "A fruit?", "chosen": "A ripe pear.", "rejected": "Leek.", "w": 2},
    {"prompt": "A nut?", "chosen": "Pecan.", "rejected": "I would rather not say.", "w": 1},
    {"prompt": "A tree?", "chosen": "An old oak.", "rejected": "Rose.", "w": 1},
]
OPTIONS = "--tokenizer", BYTES, "--template", "plain"


@pytest.fixture(scope="module")
def versions(build, tmp_path_factory):
    """Builds each list of records in turn, from one file into one dataset."""

    def run(*lists, **more):
        folder = tmp_path_factory.mktemp("versions")
        fixed = {"tokenizer": BYTES, "template": "plain", "out": folder / "out", "loss_weight": "w", "force": True}
        return [build(sources=[write_jsonl(folder / "a.jsonl", records)], **fixed | more) for records in lists]

    return run


def report_of(built, tmp_path):
    sft("inspect", built.url, "--report", tmp_path / "report.html")
    return (tmp_path / "report.html").read_text("utf-8")


def text_of(page):
    return html.unescape(re.sub(r"<[^>]*>", "", page))


def test_preview_and_inspect_show_a_pairs_history_once_and_both_answers(versions):
    (built,) = versions(PAIRS, kind="pairs")
    path, row = built.manifest.inputs[0].path, built.rows[0]
    for done in (
        sft("preview", path, *OPTIONS, "--kind", "pairs", "--loss-weight", "w", "--rows", 1),
        sft("inspect", built.url, "--origin", "a.jsonl:1"),
    ):
        assert f"chosen · {row['length']} tokens, 13 trained, weight 2\n" in done.stdout
        assert f"rejected · {len(row['rejected_labels'])} tokens, 6 trained\n" in done.stdout
        assert f"the same first {row['labels'].count(-100)} tokens" in done.stdout
        assert re.findall("⟦(.*)‹", done.stdout)[1:] == ["A ripe pear.", "Leek."]
        assert done.stdout.count("A fruit?") == 1
    (shown,) = json.loads(sft("inspect", built.url, "--origin", "a.jsonl:1", "--json").stdout)["rows"]
    assert all(shown[name] == row[name] for name in ("rejected_input_ids", "rejected_labels", "loss_weights"))


def test_each_labelled_row_is_shown_with_its_label(tmp_path):
    command = "preview", write_jsonl(tmp_path / "a.jsonl", PAIRS), *OPTIONS, "--kind", "labelled", "--rows", 2
    shown = re.findall(r"· (\w+) · .*?⟦(.*?)‹", sft(*command).stdout, re.DOTALL)
    assert shown == [("desirable", "A ripe pear."), ("undesirable", "Leek.")]
    assert [row["desirable"] for row in json.loads(sft(*command, "--json").stdout)["rows"]] == [True, False]


def test_answers_of_different_weights_each_show_their_own(versions, tmp_path):
    record = chat("a", "One.", "b", "Two.") | {"w": 2}
    record["messages"][1]["weight"] = 0.25
    (built,) = versions([record])
    shown = sft("inspect", built.url, "--origin", "a.jsonl:1").stdout
    assert "weights 0.5 then 2" in shown
    assert re.findall("⟦(.*?)‹.*?⟧×([.0-9]+)", shown)[-2:] == [("One.", "0.5"), ("Two.", "2")]
    assert "×0.5" in sft("inspect", built.url, "--origin", "a.jsonl:1", env=COLOUR).stdout
    page = report_of(built, tmp_path)
    assert re.findall("<mark>(.*?)</mark>", page) == ["×0.5", "×2"]
    for summary in (text_of(page), sft("inspect", built.url).stdout):
        assert 'The loss is weighted: a by its column "w".' in summary


@pytest.mark.parametrize(
    ("kind", "records", "said"),
    [
        ("pairs", PAIRS, "The chosen answer is the longer in 2 of 3 pairs (67%)."),
        (
            "labelled",
            [PAIRS[0], *({"prompt": n, "completion": "No.", "label": False, "w": 1} for n in "ab")],
            "Labels: 1 desirable (25%) and 3 undesirable.",
        ),
    ],
)
def test_the_summary_and_the_report_say_what_a_model_could_learn_instead(versions, tmp_path, kind, records, said):
    (built,) = versions(records, kind=kind)
    page = text_of(report_of(built, tmp_path))
    assert said in sft("inspect", built.url).stdout
    assert said in page
    names = ["chosen", "rejected"] if kind == "pairs" else ["desirable", "undesirable"]
    assert re.findall(r"(\w+) · \d+ tokens", page) == names
    assert ("packing" in page.partition("positions filled")[2].partition("Cost is")[0]) == (kind != "pairs")


def test_the_report_measures_the_rejected_side_too(versions, tmp_path):
    (built,) = versions(PAIRS, kind="pairs")
    longest = max(len(row["rejected_labels"]) for row in built.rows)
    assert longest > max(row["length"] for row in built.rows)
    assert f"longest {longest}" in report_of(built, tmp_path)


def test_markup_in_a_rejected_answer_or_a_columns_name_stays_text(versions, tmp_path):
    column = "<script>w</script>"
    records = [[{"prompt": "Hm?", "chosen": "Yes.", "rejected": text, column: 2}] for text in ("No.", ESCAPES + SCRIPT)]
    old, new = versions(*records, kind="pairs", loss_weight=column)
    page = report_of(new, tmp_path)
    assert not re.search("<script|<img|\x1b", page)
    assert SCRIPT in text_of(page)
    assert column in text_of(page)
    for command in (("inspect", new.url, "--origin", "a.jsonl:1"), ("diff", new.url, old.summary.version, "latest")):
        shown = re.sub(r"\x1b\[[\d;]*m", "", sft(*command, env=COLOUR).stdout)
        assert "[bold red]markup[/]" in shown
        assert not re.search("[\x1b\x07\x9b]", shown)


def test_a_diff_shows_each_edit_before_and_after_and_quotes_answers_only_in_the_terminal(versions):
    edited = [PAIRS[0] | {"w": 0.5}, PAIRS[1] | {"rejected": "I would prefer not to."}, PAIRS[2]]
    old, new = versions(PAIRS, edited, kind="pairs")
    shown = sft("diff", new.url, old.summary.version, "latest").stdout
    assert re.search(r"another weight, such as\n.*a\.jsonl:1: 2 → 0\.5\n", shown)
    assert re.search(r'another rejected answer, such as\n.*a\.jsonl:2: "I would rather .* → "I would prefer', shown)
    stored = "\n".join(describe_diff(diff(Store(new.url), old.manifest, new.manifest)))
    as_json = sft("diff", new.url, old.summary.version, "latest", "--json").stdout
    assert "would" not in stored + as_json
    assert json.loads(as_json)["sources"]["a"]["edits"]["weight"]["rows"] == 1


def test_a_diff_shows_a_changed_label(versions):
    records = [[{"prompt": "A nut?", "completion": "Pecan.", "label": label, "w": 1}] for label in (True, False)]
    old, new = versions(*records, kind="labelled")
    assert "a.jsonl:1: desirable → undesirable" in sft("diff", new.url, old.summary.version, "latest").stdout


EDITS = {
    "weight": lambda pair: pair | {"w": 3},
    "rejected answer": lambda pair: pair | {"rejected": "Never."},
    "chosen answer": lambda pair: pair | {"chosen": "Always."},
    "preference": lambda pair: pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]},
    "another record": lambda pair: pair | {"prompt": pair["prompt"] + "?"},
    "nothing": lambda pair: pair,
}


@settings(max_examples=10)
@given(edits=st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=12), copies=st.integers(1, 2))
def test_a_diff_counts_each_kind_of_edit_wherever_the_records_have_moved(versions, edits, copies):
    before = [{"prompt": f"Q{n}", "chosen": "Yes.", "rejected": "No.", "w": 1} for n in range(len(edits))]
    after = [EDITS[edit](pair) for edit, pair in zip(edits, before, strict=True)][::-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_core.store.shards.block_tokens", lambda _: 80)
        old, new = versions(before * copies, after * copies, kind="pairs", dedup=False)
    found = diff(Store(new.url), old.manifest, new.manifest).sources["a"]
    expected = {edit: copies * edits.count(edit) for edit in set(edits) - {"another record", "nothing"}}
    assert {aspect: own.rows for aspect, own in found.edits.items()} == expected
    assert found.added == found.removed == copies * (len(edits) - edits.count("nothing"))
    for aspect, own in found.edits.items():
        assert all(edits[::-1][(int(e.origin.rpartition(":")[2]) - 1) % len(edits)] == aspect for e in own.examples)
