"""Every template that TRL ships, under the audit. `AUDIT_TEMPLATES=GLOB` puts those files under it too."""

import datetime
import glob
import os
import re
from pathlib import Path

import pytest

from sft_core.stages.encode.templates import checks, forms, turns
from tests.stages.encode.templates.audit import Audit, tokenizer_for
from tests.stages.encode.templates.audit_chats import CHATS
from tests.support import trl_template

pytestmark = pytest.mark.slow

ORIGINALS = sorted(path for path in trl_template("any").parent.glob("*.jinja") if "_training" not in path.stem)
TWINS = ["smollm2", "qwen2_5", "llama3", "llama3_1", "llama3_2", "gemma3", "mistral", "cohere", "phi4"]
OTHERS = sorted(map(Path, glob.glob(os.environ.get("AUDIT_TEMPLATES", ""))))


def test_trl_ships_the_expected_number_of_templates():
    assert len(ORIGINALS) >= 108


@pytest.mark.parametrize("path", ORIGINALS + OTHERS, ids=lambda path: path.stem)
def test_no_row_breaks_a_rule_and_no_refusal_is_unfair(build, tmp_path, path):
    assert Audit(path.read_text("utf-8"), tmp_path, build).faults() == []


def refuse(*_):
    raise checks.RecordError("template_error", "refused.")


def to_the_end(self, text, start, said):
    return [(start, len(text))]


def with_header(self, text, start, said, spans=turns.TurnFinder._spans):
    return spans(self, text, start - len(self.traits.prompt), said)


BREAKS = {
    "no checks": ("gptoss", checks, {"check_answer": lambda *_: None, "trace": lambda *_: {}}, "Arg2x is trained 0"),
    "no trace": ("deepseekv3", checks, {"trace": lambda *_: {}, "check_context": lambda *_: None}, "is not in the row"),
    "a trained header": ("qwen2_5", turns.TurnFinder, {"_spans": with_header}, "holds a header"),
    "no stop": ("qwen2_5", turns.TurnFinder, {"_spans": to_the_end}, "a target holds no answer"),
    "the chat and not the prompt": (
        "gptoss",
        turns.TurnFinder,
        {"in_row": lambda _, a, b: a._replace(text=b.text)},
        ".",
    ),
    "a refused call": ("qwen2_5", forms.Form, {"_call": refuse}, "unfair refusal"),
    "lost reasoning": (
        "qwen3",
        forms.EscapedMessage,
        {"of": lambda *a, of=forms.EscapedMessage.of: of(*a).without_thought()},
        "Think1x is",
    ),
}


@pytest.mark.parametrize("name", BREAKS)
def test_the_audit_finds_a_product_that_is_broken_on_purpose(build, tmp_path, monkeypatch, name):
    template, owner, replacements, fault = BREAKS[name]
    monkeypatch.setattr("sft_core.stages.encode.tokenizer._encoders", {})
    for attribute, replacement in replacements.items():
        monkeypatch.setattr(owner, attribute, replacement)
    assert re.search(fault, "\n".join(Audit(trl_template(template).read_text("utf-8"), tmp_path, build).faults()))


@pytest.mark.parametrize("name", TWINS)
def test_masks_agree_with_trls_hand_patched_twins(build, tmp_path, name):
    tokenizer, record = tokenizer_for(trl_template(name).read_text("utf-8")), CHATS["system"]
    tokenizer.save_pretrained(tmp_path)
    (row,) = build([record], tmp_path, template_date=datetime.date.today()).rows
    source = trl_template(f"{name}_training").read_text("utf-8")
    twin = tokenizer.apply_chat_template(record["messages"], chat_template=source, return_assistant_tokens_mask=True)
    assert row["input_ids"] == twin["input_ids"]
    for token, label, theirs in zip(row["input_ids"], row["labels"], twin["assistant_masks"], strict=True):
        is_trailing_space = tokenizer.decode([token]).isspace() and theirs
        assert (label != -100) == bool(theirs) or is_trailing_space
