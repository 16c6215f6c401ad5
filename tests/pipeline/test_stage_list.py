"""A stage is one class and one line, and its cache key follows from its fields."""

import dataclasses
import datetime
import shutil

import polars as pl
import pytest

from sft_core import Recipe, SftError, Source
from sft_core.errors import RecordError
from sft_core.pipeline.stage_list import STAGES
from sft_core.stages.base import RecordStage
from sft_core.stages.clean import Clean
from sft_core.stages.frames import FrameStage, reject
from tests.support import chat, chats, sft, write_jsonl


class WiderRecipe(Recipe):
    banned_word: str = "spam"
    min_tokens: int = 0


@dataclasses.dataclass(frozen=True)
class BanWord(RecordStage):
    name = "ban"

    banned_word: str

    def run(self, batches, ledger):
        for records in batches:
            kept = []
            for record in records:
                record.columns = {"turns": str(len(record.messages))}
                if self.banned_word in record.messages[0].content:
                    ledger.reject(record, RecordError("banned", f"it says {self.banned_word}."))
                else:
                    kept.append(record)
            yield kept


@dataclasses.dataclass(frozen=True)
class DropShort(FrameStage):
    name = "short"
    expected_reasons = ("too_short",)

    min_tokens: int

    def run(self, records, build):
        is_short = pl.col("tokens") < self.min_tokens
        return records.update(lambda own: reject(own, is_short, "too_short", pl.format("it has {} tokens.", "tokens")))


WIDER = [*STAGES, DropShort]
WIDER.insert(WIDER.index(Clean) + 1, BanWord)


@pytest.fixture
def widely(build, tmp_path):
    records = [chat("spam", "a b c d"), chat("eggs", "a b c d", "and", "e"), chat("ham", "a"), chat("tea", "a b c d")]
    fixed = {"sources": [write_jsonl(tmp_path / "a.jsonl", records)], "out": tmp_path / "out", "template": "plain"}
    return lambda **settings: build(stages=WIDER, recipe_type=WiderRecipe, **fixed | settings)


def test_stages_from_outside_reach_the_stage_table_the_ledger_the_shards_and_the_report(widely, tmp_path):
    built = widely(min_tokens=5)
    table = [(stage.name, stage.rows_in, stage.rejected, stage.rows_out) for stage in built.summary.stages]
    assert table[table.index(("clean", 4, 0, 4)) + 1] == ("ban", 4, 1, 3)
    assert table[-2:] == [("short", 3, 1, 2), ("shard", 2, 0, 2)]
    assert list(built.summary.stage_seconds) == [name for name, *_ in table]
    assert built.losses == [(1, "banned"), (3, "too_short")]
    assert [reject["detail"] for reject in built.rejects] == ["it says spam.", "it has 4 tokens."]
    assert [row["turns"] for row in built.rows] == ["4", "2"]
    sft("inspect", built.url, "--report", tmp_path / "report.html")
    assert all(
        f">{word}<" in (tmp_path / "report.html").read_text() for word in ("ban", "short", "banned", "too_short")
    )


def test_a_record_stages_setting_encodes_again_and_a_frame_stages_does_not(widely):
    runs = [widely(), widely(min_tokens=5), widely(min_tokens=5, banned_word="tea"), widely()]
    assert [run.summary.partitions.encoded for run in runs] == [1, 0, 1, 0]
    assert [[line for line, _ in run.losses] for run in runs] == [[1], [1, 3], [3, 4], [1]]


def test_only_reasons_that_a_stage_declares_by_design_escape_the_limit_on_rejects(widely):
    assert widely(min_tokens=5, banned_word="none", max_reject_fraction=0).records.rejected == {"too_short": 1}
    with pytest.raises(SftError, match="banned"):
        widely(max_reject_fraction=0)


def test_a_saved_template_is_not_served_the_rows_of_the_builtin_that_it_came_from(build, tmp_path):
    settings = {"sources": [write_jsonl(tmp_path / "a.jsonl", chats(3))], "out": tmp_path / "out"}
    first = build(**settings, template="vicuna")
    saved = shutil.copy(next(tmp_path.glob("out/tokenizers/*/chat_template.jinja")), tmp_path)
    warm, clean = (build(**settings | {"out": tmp_path / out}, template=saved) for out in ("out", "clean"))
    assert warm.rows == clean.rows != first.rows


TEMPLATE = """{{ strftime_now('%Y') }}{{ mood }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}
{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"""
CARD = """---
configs: [{config_name: default, data_files: a.jsonl}, {config_name: other, data_files: other.jsonl}]
---"""
RECORDS = [
    *chats(30),
    *chats(1),
    chat("é</s>", "a", "b", "word " * 200),
    chat("one", "two <repo_name>", "three", "four"),
    chat(*["a long chat"] * 30),
    chat(*["a long chat"] * 28),
    {"messages": [{"role": "user", "content": "q"}, {"role": "bot", "content": "a"}]},
    {"question": "q", "answer": "a", "note": "n", "inner": [{"answer": "An inner answer."}]},
    {"text": "A plain text of some length."},
    {"text": "ghp_" + "Zk3Vq8LmT2xW9bNc4RfY7uHd1JsP6aGe0oKi"},
    {"src": "一 1\n二 2\n三 3", "trg": "One 1\nTwo 2"},
    {"src": "あ\n" * 39 + "い", "trg": "a\n" * 39 + "b"},
]
READING = {
    "format": "lines",
    "encoding": "latin-1",
    "columns": {"completion": "note"},
    "roles": {"bot": "assistant"},
    "system": "Be brief.",
    "prompt": "Say: {src}",
    "src_lang": "Korean",
    "trg_lang": "French",
    "realign": True,
    "both_directions": True,
    "chunk_lines": 3,
    "records": "inner",
    "transform": "tools.py:fix",
    "where": "note = 'n'",
    "config": "other",
    "header": False,
    "ignore": ["note"],
    "pretemplated": True,
    "keep_secrets": True,
    "loss_weight": 0.5,
    "train_on": "last-turn",
    "template_kwargs": {"mood": "calm"},
}
CHANGES = {
    Recipe: READING
    | {
        "sources": ["other.jsonl"],
        "tokenizer": "gpt2",
        "kind": "pairs",
        "template": "vicuna",
        "template_date": datetime.date(2030, 1, 1),
        "max_length": 100,
        "overlong": "drop",
        "max_history": 0,
        "control_tokens": ["<repo_name>"],
        "strip": ["plus"],
        "max_chars": 9,
        "chunk_margin": 50,
        "keep": ["note"],
        "reject_on": ["loop"],
        "near_dedup": 0.5,
        "decontaminate": ["a.csv"],
        "exclude": ["suspects.jsonl"],
        "tokens": 900,
        "mix_by": "trained-tokens",
        "dedup": False,
        "val_fraction": 0.01,
        "max_val": 1,
        "seed": 1,
    },
    Source: READING
    | {"path": "other.jsonl", "trg_path": "other.jsonl", "name": "other", "split": "val", "weight": 2, "share": 0.1},
}
WITHOUT_EFFECT_ON_ROWS = {
    "out": "out/",
    "max_reject_fraction": 0.99,
    "workers": 1,
    "train": {"model": "m", "out": "o"},
    "recipe_format": 1,
    "revision": "main",
    "trust_remote_code": True,
    "text_tokens": ["<repo_name>"],
    "anonymous": True,
    "profile": "other",
    "gates": {"max_shrink": 0.5},
    "transform_cache": "v1",
    "image_root": "set",  # With the next, it has its effect in tests/images.
    "image_kwargs": {},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "field"),
    [(model, field) for model in (Recipe, Source) for field in model.model_fields],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_changed_setting_gives_a_warm_build_the_result_of_a_clean_one(build, tmp_path, monkeypatch, model, field):
    """A new field fails here until it has a value in CHANGES, and RECORDS has a record that the value affects."""
    monkeypatch.chdir(tmp_path)
    pairs = [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(4)]
    write_jsonl("a.jsonl", pairs if field == "kind" else RECORDS)
    write_jsonl("other.jsonl", RECORDS[::-1])
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    (tmp_path / "a.csv").write_text("question,answer\nq,another\n")
    (tmp_path / "tools.py").write_text("def fix(record): return record | {'system': 'Be kind.'}")
    write_jsonl("suspects.jsonl", [{"content": "0" * 32}])
    (tmp_path / "set").mkdir()
    for name in ("a.jsonl", "other.jsonl"):
        shutil.copy(name, "set")
    (tmp_path / "set/README.md").write_text(CARD)
    path = {"header": "a.csv", "config": "set"}.get(field, "a.jsonl")
    others = {"header": ["a.jsonl"], "share": [{"path": "a.csv", "split": "train"}]}.get(
        field, []
    )  # Or no record, or no rest, would be left.
    base = {"sources": [path, *others], "out": "out", "template": "t.jinja", "max_length": 128, "val_fraction": 0.5}
    base |= {"tokens": 500} if field in ("mix_by", "share") else {}
    change = {field: (CHANGES[model] | WITHOUT_EFFECT_ON_ROWS)[field]}
    changed = base | (change if model is Recipe else {"sources": [{"path": path} | change, *others]})
    if field == "trg_path":
        changed["max_length"] = base["max_length"] = 512
        changed["keep_secrets"] = base["keep_secrets"] = True  # The two files are one document.

    def result(built):
        return built.rows, built.rejects, built.summary.warnings

    before, warm, clean = build(**base), build(**changed), build(**changed | {"out": "clean"})
    assert (result(warm), warm.summary.version) == (result(clean), clean.summary.version)
    assert (result(warm) == result(before)) == (field in WITHOUT_EFFECT_ON_ROWS)
