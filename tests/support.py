"""Helpers that tests share."""

import contextlib
import gzip
import io
import json
import os
import subprocess
import sys
from functools import cache
from itertools import groupby
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

from sft_core import cli, open_dataset, progress
from sft_core.store import remote
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store
from tests.vocabularies import download_tokenizer, make_tokenizer

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES = ROOT / "tests" / "stored" / "format-1" / "model"
"""A tokenizer with one token a byte, which loads at once."""
TOKENIZERS = ROOT / ".cache" / "published-tokenizers"
SFT = [sys.executable, "-m", "sft_core"]
_ON_THE_HUB = {"smol": SMOL, "gpt2": "openai-community/gpt2"}


def shared(name):
    """A file of the public data and reference scripts, which are kept beside the repository."""
    if not SHARED.is_dir():
        assert not os.environ.get("CI"), "CI needs ../shared"
        pytest.skip("needs ../shared, with its public data and reference scripts")
    (path,) = SHARED.glob(name)
    return path


@cache
def tokenizer_path(name):
    """smol, gpt2, sentencepiece, llama3 or qwen, with its tokenizer.json as published, in a folder that runs reuse."""
    folder = TOKENIZERS / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / f"{name}.lock"):
        if not (folder / "tokenizer.json").exists():
            if name in _ON_THE_HUB:
                download_tokenizer(_ON_THE_HUB[name], folder)
            else:
                make_tokenizer(name).save_pretrained(folder)
    return str(folder)


@cache
def load_tokenizer(name):
    """The oracle for ids. This class runs tokenizer.json as it is, which those that AutoTokenizer picks do not."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(tokenizer_path(name))


def trl_template(name):
    import trl

    return Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja"


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": ([] if system is None else [{"role": "system", "content": system}]) + messages}


def chats(count, start=0):
    return [
        chat(f"What is {n} plus {n}?", f"It is {2 * n}." + " Surely." * (n % 17)) for n in range(start, start + count)
    ]


def write_jsonl(path, records):
    lines = (record if isinstance(record, str) else json.dumps(record, ensure_ascii=False) for record in records)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def read_jsonl(path):
    data = Path(path).read_bytes()
    return [json.loads(line) for line in (gzip.decompress(data) if str(path).endswith(".gz") else data).splitlines()]


def curve(out, name="loss"):
    return [line[name] for line in read_jsonl(Path(out) / "metrics.jsonl") if name in line]


@contextlib.contextmanager
def messages_of():
    """Collects what is reported inside the block."""
    messages = []
    with progress.listening(lambda event: event.message and messages.append(event.message)):
        yield messages


def stored_rows(url, split, version=None):
    """Read with pyarrow alone."""
    tables = [pq.read_table(pa.BufferReader(remote.read(file))) for file in open_dataset(url, version).files(split)]
    return [row | {"split": split} for table in tables for row in table.to_pylist()]


def trained_texts(row, tokenizer):
    runs = groupby(row["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


class Built:
    """A finished build, with all that it stored."""

    def __init__(self, summary):
        self.summary, self.url, self.records = summary, summary.url, summary.records
        self.train, self.val = stored_rows(self.url, "train"), stored_rows(self.url, "val")
        self.rows = self.train + self.val
        self.manifest = read_manifest(Store(self.url))
        self.rejects = list(map(json.loads, Store(self.url).read(self.manifest.rejects.path).splitlines()))
        assert self.records.read == self.records.kept + sum(self.records.rejected.values())
        assert self.records.kept == len({(row["source"], row["origin"]) for row in self.rows})
        for row in self.rows:
            assert row["length"] == len(row["input_ids"]) == len(row["labels"]) <= self.manifest.max_length
            assert max(row["labels"][1:]) >= 0
            assert len(row.get("rejected_input_ids", ())) <= self.manifest.max_length

    @property
    def tokenizer(self):
        key = self.manifest.tokenizer.key
        if key not in _tokenizers:
            _tokenizers[key] = open_dataset(self.url).tokenizer()
        return _tokenizers[key]

    @property
    def _decoder(self):
        """Datasets that differ only in their template decode alike."""
        (core,) = (file.sha256 for file in self.manifest.tokenizer.files if file.path.endswith("/tokenizer.json"))
        if core not in _tokenizers:
            _tokenizers[core] = self.tokenizer
        return _tokenizers[core]

    @property
    def texts(self):
        return [self._decoder.decode(row["input_ids"]) for row in self.rows]

    @property
    def trained(self):
        return [trained_texts(row, self._decoder) for row in self.rows]

    @property
    def losses(self):
        return [(int(reject["origin"].rpartition(":")[2]), reject["reason"]) for reject in self.rejects]


_tokenizers = {}


def sft(*arguments, status=0, env=None, cwd=None, own_process=False):
    """Run the command line. Only a command that uses Prefect gets a process of its own, unless that is the point."""
    words = list(map(str, arguments))
    uses_prefect = words[0] in ("prepare", "train", "score", "serve", "deploy") and not {
        "--direct",
        "--help",
        "--list",
    } & set(words)
    if own_process or uses_prefect or any(name.startswith("PYTHON") for name in env or ()):
        environment = os.environ | (env or {})
        done = subprocess.run([*SFT, *words], capture_output=True, text=True, env=environment, cwd=cwd, timeout=600)
    else:
        done = _sft_in_this_process(words, env or {}, cwd or ".")
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def _sft_in_this_process(words, env, cwd):
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in env.items()}),
        mock.patch.object(sys, "argv", ["sft", *words]),
        mock.patch("sft_core.pipeline.workers.skip_slow_imports"),  # It would hide torch from all later tests.
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ending,
    ):
        cli.run()
    return subprocess.CompletedProcess(words, ending.value.code or 0, out.getvalue(), err.getvalue())


def tiny_model(folder, tokenizer="smol", **options):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(load_tokenizer(tokenizer)), initializer_range=0.2, **sizes, **options)
    LlamaForCausalLM(config).save_pretrained(folder)
    load_tokenizer(tokenizer).save_pretrained(folder)
    return str(folder)
