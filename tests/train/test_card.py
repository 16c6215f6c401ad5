"""The model card."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from sft_core.train import card
from tests.support import BYTES, chats, curve, write_jsonl
from tests.train.families import save_family
from tests.train.hub import serving_models


class Rendered(HTMLParser):
    """The tags and the table rows of some Markdown, as a page would show it."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.rows = [], []
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, _):
        self.tags.append(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, data):
        if self.tags[-1] in ("td", "th", "code") and self.rows and self.rows[-1] and data != "\n":
            self.rows[-1][-1] += data


def table_of(out):
    return {first: rest for first, *rest in Rendered(ModelCard.load(Path(out, "README.md")).text).rows}


def test_the_card_has_the_base_the_version_the_settings_and_each_sources_loss(
    tune, build, family, tmp_path, monkeypatch
):
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", chats(12, 20 * n)) for n, name in enumerate("ab")]
    data = build(tokenizer=BYTES, sources=sources, template="plain", val_fraction=0.4)
    with serving_models({"c" * 40: family("llama")}, tmp_path / "hub", monkeypatch) as hub:
        hub.branches["main"] = "c" * 40
        out = tune(url=data.url, model="maker/base", lora_rank=2, max_steps=2).out
    front, table = ModelCard.load(Path(out, "README.md")).data, table_of(out)
    assert (front.base_model, front.library_name) == ("maker/base", "transformers")
    assert (table["Base"], table["Dataset"]) == ([f"maker/base at {'c' * 40}"], [data.url])
    assert table["Version"][0].startswith(data.summary.version)
    assert (table["lora_rank"], table["learning_rate"]) == (["2"], ["0.01"])
    for label, metric in (("a", "val_loss/a"), ("b", "val_loss/b"), ("All", "val_loss")):
        assert table[label] == [f"{loss:.4f}" for loss in curve(out, metric)]


def test_the_card_has_the_loss_of_the_saved_step(tune):
    result = tune(keep_best=True, eval_every=1, learning_rate=1.0, max_loss_increase=10**6, schedule="constant")
    assert result.saved_step < result.steps
    assert [f"{result.val_loss_before:.4f}", f"{result.val_loss:.4f}"] in table_of(result.out).values()


def test_the_name_of_a_folder_stays_text_and_is_no_base_for_the_hub(tune, build, tmp_path):
    base = save_family("llama", tmp_path / "<img src=x> | `[a](b)` *c*")
    out = tune(url=build(chats(4), BYTES, template="plain").url, model=base, max_steps=1).out
    page = ModelCard.load(Path(out, "README.md"))
    assert (page.data.base_model, table_of(out)["Base"]) == (None, [base])
    assert not {"img", "a", "em"} & set(Rendered(page.text).tags)
    assert "no validation rows" in page.text


@given(st.text([*"a `|<>&;#*_~[]()!\\:/.\n", "é"], min_size=1).filter(str.strip))
def test_any_text_fills_one_cell_as_it_is(text):
    page = Rendered(card._table(("a", "b"), [(card._code(text), "end")]))
    assert page.tags == ["table", "thead", "tr", "th", "th", "tbody", "tr", "td", "code", "td"]
    assert [cell.strip() for cell in page.rows[1]] == [text.replace("\n", "\\n").strip(), "end"]


def test_a_longer_run_writes_its_card_anew(tune):
    tune(max_steps=1)
    assert table_of(tune(max_steps=2).out)["Saved step"] == ["2 of 2"]


@pytest.mark.parametrize("edit", [lambda ours: "Mine.", lambda ours: "", lambda ours: re.sub("# A", "# My", ours)])
def test_a_readme_that_the_user_wrote_or_edited_stays(tune, edit):
    path = Path(tune(max_steps=1).out, "README.md")
    path.write_text(mine := edit(path.read_text()))
    tune(max_steps=2)
    assert path.read_text() == mine


def test_a_readme_of_the_users_stops_no_run(tune, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_bytes(b"Mine \xff.")
    assert Path(tune(max_steps=1).out, "README.md").read_bytes() == b"Mine \xff."
