"""What spares a build its start-up, against the plain way."""

import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models

from sft_core import Recipe, Template
from sft_core.pipeline.tokenizer_cache import cached, compact_json
from sft_core.stages.encode.tokenizer import SavedTokenizer
from sft_core.stages.encode.tokens.resolve import TokenizerRequest, resolve
from tests.support import BYTES, SMOL, chats, trl_template, write_jsonl


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFT_CACHE_DIR", str(tmp_path / "cache"))


def request_for(tokenizer, **options):
    return TokenizerRequest.of(Recipe(sources=["a"], out="o", tokenizer=tokenizer, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokenizer", "options"),
    [
        (SMOL, {"template_kwargs": {"a": [1.5, None]}}),
        (BYTES, {"template": "llama2"}),
        (BYTES, {"template": Template(prompt=["Q{{idx}}: {{query}}\n", {"token": "<sep>"}])}),
        (BYTES, {"template": trl_template("qwen3")}),
    ],
)
def test_a_tokenizer_comes_back_from_the_cache_as_it_was_resolved(tokenizer, options):
    request = request_for(tokenizer, **options)
    assert cached(request, lambda: resolve(request)) == cached(request, pytest.fail)


def test_a_changed_file_or_setting_or_a_damaged_entry_is_resolved_again(tmp_path):
    folder, resolved, calls = shutil.copytree(BYTES, tmp_path / "t"), resolve(request_for(BYTES)), []

    def count(**options):
        cached(request_for(folder, **options), lambda: calls.append(1) or resolved)
        return len(calls)

    assert [count(), count(), count(template="plain"), count(template_date="2020-01-01")] == [1, 1, 2, 3]
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    assert [count(), count()] == [4, 4]
    for path in tmp_path.glob("cache/resolved/*"):
        path.write_bytes(path.read_bytes().replace(b'"pad_id":2', b'"pad_id":1'))
    assert [count(), count(trust_remote_code=True), count(trust_remote_code=True)] == [5, 6, 7]


@pytest.mark.parametrize(("first", "is_compact"), [("a", True), ("a ", False), ("#version", False)])
def test_the_compact_form_of_a_tokenizer_is_the_same_tokenizer_also_after_damage(tmp_path, first, is_compact):
    published = Tokenizer(models.BPE({first: 0, "b": 1, f"{first}b": 2}, [(first, "b")])).to_str(pretty=True)
    (tmp_path / "tokenizer.json").write_text(published)
    saved = SavedTokenizer.model_construct(url=str(tmp_path / "tokenizer.json"), sha256="0")
    compact = compact_json(saved)
    assert (len(compact) < len(published)) == is_compact
    assert Tokenizer.from_buffer(compact).to_str(pretty=True) == published
    (entry,) = tmp_path.glob("cache/compact/*")
    entry.write_bytes(entry.read_bytes().replace(b'"b"', b'"c"'))
    assert compact_json(saved) == compact
    (tmp_path / "tokenizer.json").unlink()
    assert compact_json(saved) == compact


@pytest.mark.slow
def test_a_second_small_build_imports_no_transformers_and_starts_no_worker(tmp_path):
    code = (
        "import sys, sft_core as s; from sft_core.pipeline import workers; workers._start = sys.argv[3] == 'first' and "
        "workers._start or (lambda *_: 1 / 0); "
        "s.prepare(s.Recipe(sources=[sys.argv[1]], out=sys.argv[3], tokenizer=sys.argv[2], template='plain')); "
        "print('transformers' in sys.modules)"
    )
    command = [sys.executable, "-c", code, write_jsonl(tmp_path / "a", chats(9)), BYTES]
    assert [subprocess.check_output([*command, out], cwd=tmp_path) for out in ("first", "second")] == [b"False\n"] * 2
