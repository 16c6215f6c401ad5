"""Excel, YAML, XML and Markdown, and tables that their names do not announce."""

import csv
import datetime
import io
import json
import resource
import subprocess
import zipfile

import openpyxl
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import SftError
from tests.support import BYTES, SFT

PAIRS = [["A metal?", "Tin."], ["Is it 1.50?", "No"]]
cells = st.text("ab é日,;\"'\n|<&", min_size=1, max_size=8).map("x{}x".format)


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@settings(max_examples=25)
@given(rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=4))
def test_a_workbook_and_yaml_are_read_as_their_csv_is(read, rows):
    table, text = [("question", "answer"), *rows], io.StringIO()
    csv.writer(text).writerows(table)
    expected = read(text.getvalue(), "a.csv").texts
    assert read(workbook(Data=table), "a.xlsx").texts == expected == list(map(list, rows))
    assert read(yaml.safe_dump([dict(zip(table[0], row, strict=True)) for row in rows]), "a.yaml").texts == expected


def test_a_sheet_may_have_a_title_gaps_and_its_header_twice(read):
    rows = [
        ["Quiz"],
        [],
        [None, "Question", "Answer"],
        [None, *PAIRS[0]],
        [],
        [None, "Question", "Answer"],
        [None, *PAIRS[1]],
    ]
    found = read(workbook(Empty=[], Data=rows))
    assert (found.texts, found.lines) == (PAIRS, [4, 7])
    assert read(workbook(Data=PAIRS), header=False, columns={"prompt": 1, "completion": 2}).texts == PAIRS


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (2.5, "0", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (0.125, "0.0%", "12.5%"),
        (1234567, "#,##0", "1,234,567"),
        (12345678901234, "General", "12345678901234"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        ("a_x000D_\nb", "General", "a\r\nb"),
    ],
)
def test_a_cell_is_read_as_excel_shows_it(read, value, form, shown):
    book, file = openpyxl.load_workbook(io.BytesIO(workbook(Data=[["question", "answer"], ["q", value]]))), io.BytesIO()
    book.active["B2"].number_format = form
    book.save(file)
    assert read(file.getvalue()).texts == [["q", shown]]


@pytest.mark.parametrize("value", ["#N/A", "=A2"])
def test_an_error_or_a_formula_with_no_value_is_not_trained(read, value):
    assert read(workbook(Data=[["question", "answer"], ["q", value]])).losses == [(2, "empty_answer")]


def test_config_picks_one_of_several_sheets(read):
    book = workbook(Notes=[["Read me"]], Data=[["question", "answer"], *PAIRS])
    with pytest.raises(SftError, match="several sheets") as stop:
        read(book)
    assert read(book, **stop.value.advice[0].settings).texts == PAIRS
    with pytest.raises(SftError, match="one of: Notes, Data"):
        read(book, config="data")


def with_sheet(rows):
    """A workbook whose rows are this XML, given in pieces."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook(Data=[["x" * 30_000]]))) as old, zipfile.ZipFile(file, "w", 8) as new:
        for name in old.namelist():
            with new.open(name, "w") as member:
                start, _, rest = old.read(name).partition(b"<sheetData>")
                pieces = [start, b"<sheetData>", *rows, rest[rest.index(b"</sheetData>") :]] if rest else [start]
                member.writelines(pieces)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [
        [b" " * (1 << 20)] * 600,
        [b'<row r="%d"><c r="XFD%d"><v>1</v></c></row>' % (n, n) for n in range(1, 9000)],
        [b'<row r="2000000000"><c r="A1"><v>1</v></c></row>'],
    ],
    ids=["unpacks to much", "far-off columns", "a far-off row"],
)
def test_a_workbook_past_the_limits_is_refused_under_a_cap_on_memory(tmp_path, rows):
    (tmp_path / "a.xlsx").write_bytes(with_sheet(rows))
    done = subprocess.run(
        [*SFT, "preview", tmp_path / "a.xlsx", "--tokenizer", BYTES, "--template", "plain"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
    )
    assert (done.returncode, "the limit for a workbook" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yml", "- question: A metal?\n  answer: Tin.\n---\nquestion: Is it 1.50?\nanswer: No\n"),
        (
            "a.yaml",
            "version: 2\nitems:\n- {question: 'A metal?', answer: Tin.}\n- {question: 'Is it 1.50?', answer: No}",
        ),
        ("a.xml", '<r><i question="A metal?"><answer>Tin.</answer></i><i question="Is it 1.50?" answer="No"/></r>'),
        ("a.md", "# Quiz\n\n| Question | Answer |\n|:--|--:|\n| A metal? | Tin. |\n| Is it 1.50? | No |\n"),
        ("a.txt", "question|answer\n---|---\nA metal?|Tin.\nIs it 1.50?|No"),
        ("a.csv", "question,answer\nA metal?,Tin.\n\ufeffquestion,answer\nIs it 1.50?,No\n"),
        ("a.csv", "question,answer\nA metal?,Tin.\nAnswer,Question\nNo,Is it 1.50?\n"),
        ("a.xml", '<r><all><i question="A metal?" answer="Tin."/><i question="Is it 1.50?" answer="No"/></all></r>'),
    ],
)
def test_records_that_people_write_by_hand_are_read(read, name, text):
    assert read(text, name).texts == PAIRS


def test_records_whose_texts_hold_raw_line_breaks_are_read(read):
    assert read('{"prompt": "a\nb", "completion": "c"}\n' * 2, "a.jsonl").texts == [["a\nb", "c"]] * 2


def test_a_markdown_cell_may_hold_a_bar_and_a_line_break(read):
    found = read("| question | answer |\n|---|---|\n| a \\| b | c<br>d |\n| x | y | z |\n", "a.md")
    assert (found.texts, found.losses) == ([["a | b", "c\nd"]], [(4, "invalid_row")])


def test_tags_inside_a_text_of_xml_stay(read):
    assert read('<r><i question="q"><answer>10<sup>2</sup> m</answer></i></r>', "a.xml").texts == [
        ["q", "10<sup>2</sup> m"]
    ]


def test_messages_in_xml_are_a_chat(read):
    turns = '<m role="user">q</m><m role="assistant">a</m>'
    assert read(f"<chats><chat>{turns}</chat></chats>", "a.xml").texts == [["q", "a"]]


@pytest.mark.parametrize("mark", ";,|\t")
def test_a_table_of_unknown_columns_is_no_plain_text(read, mark):
    text = "\n".join(mark.join(row) for row in [["Vraag", "Antwoord"], *PAIRS])
    ((advice, *_),) = read(text, "a.txt").ledger.advice.values()
    assert read(text, "a.txt", **advice.settings).texts == PAIRS


@pytest.mark.parametrize(
    "text",
    ["Well, no.\nOh, yes.\nSo, then.\n", "# A page\n\nSome words.\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\nMore words."],
)
def test_prose_stays_plain_text(read, text):
    assert read(text, "a.md").texts == [[text.rstrip()]]


@pytest.mark.parametrize(
    ("name", "text"), [("a.toml", 'q = "a"'), ("a.html", "<html><p>Hi</p></html>"), ("a.txt", "['q', 'a']\n['r', 'b']")]
)
def test_a_structure_that_is_not_read_stops(read, name, text):
    with pytest.raises(SftError, match="format: text"):
        read(text, name)
    assert read(text, name, format="text").texts == [[text]]


def test_yaml_that_is_broken_or_explodes_is_refused(read):
    with pytest.raises(SftError, match=r"a\.yaml:3: not valid YAML"):
        read("- question: q\n  answer: a\n - x: y\n", "a.yaml")
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    with pytest.raises(SftError, match="aliases"):
        read(bomb, "a.yaml")
    with pytest.raises(SftError, match="not valid YAML"):
        read(json.dumps([[]]).replace("[]", "[" * 5000 + "]" * 5000), "a.yaml")
