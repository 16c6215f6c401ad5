"""Training on the CPU: its speed against TRL, bf16 masters against fp32, and its memory against the dry run."""

import json
import random
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import corpus
from benchmarks.measure import measure
from benchmarks.prepare import real_chats
from sft_core import Recipe, open_dataset, prepare
from tests.support import SFT, SHARED, SMOL, read_jsonl, tiny_model, write_jsonl

MAX_LENGTH, ROWS = 1024, 48
_BASE = "HuggingFaceTB/SmolLM2-135M"


class Speed(NamedTuple):
    rate: float
    gigabytes: float
    figures: dict[str, Any]

    def __str__(self) -> str:
        first, *_, last = self.figures["losses"]
        return f"{self.rate:,.0f} tokens/s, {self.gigabytes:.1f} GB, loss {first:.2f} to {last:.2f}"


def _speed(module: str, *arguments: object) -> Speed:
    took = measure(sys.executable, "-m", f"benchmarks.{module}", *arguments)
    figures = json.loads(took.output.splitlines()[-1])
    assert figures["least_norm"] > 0, "a step had no gradient"
    return Speed(figures["rate"], figures["gpu_bytes"] / 1e9 or took.largest_mb / 1e3, figures)


def run_ours(url: str, model: object, *flags: str, **settings: object) -> Speed:
    with tempfile.TemporaryDirectory() as out:
        return _speed("own_train", url, json.dumps({"model": str(model), "out": out} | settings), *flags)


def run_trl(url: str, model: object, **settings: object) -> Speed:
    return _speed("peer_train", model, json.dumps(settings), *open_dataset(url).files())


def make_dataset(scratch: Path, records: list[object], tokenizer: object, **settings: object) -> str:
    source = write_jsonl(scratch / "chats.jsonl", records)
    options = {"val_fraction": 0, "max_length": MAX_LENGTH, "overlong": "truncate"} | settings
    return prepare(Recipe(sources=[source], out=scratch / "data", tokenizer=tokenizer, **options)).url


def _chats(folder: Path) -> list[object]:
    if SHARED.is_dir():
        return random.Random(0).sample(read_jsonl(real_chats(folder)), ROWS)
    return list(islice(corpus.chats(), ROWS))


def run(folder: Path) -> Iterator[str]:
    """Every run but the packed ones takes 8 rows a step."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        url = make_dataset(Path(name), _chats(folder), SMOL)
        one_at_a_time = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
        packed = {"per_device_train_batch_size": 1, "packing": True, "max_length": MAX_LENGTH}
        theirs = {"defaults": {}, "1 packed row": packed, "1 row a pass": one_at_a_time}
        ours = {"defaults": {}, "compiled": {"compile": True, "microbatch_tokens": MAX_LENGTH}}
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            theirs |= {f"{case}, bf16": theirs[case] | {"bf16": True} for case in ("1 packed row", "1 row a pass")}
            ours["compiled, bf16"] = ours["compiled"] | {"precision": "bf16"}
        yield "train SmolLM2-135M in full"
        rates = {}
        for side, cases, start in (("sft", ours, run_ours), ("TRL", theirs, run_trl)):
            for case, settings in cases.items():
                speed = start(url, SMOL, **settings)
                rates[side] = max(rates.get(side, 0), speed.rate)
                peak = f", {speed.figures['mfu']:.0%} of the peak" if side == "sft" else ""
                yield f"  {side}, {case:20}{speed}{peak}"
        yield f"  the best of each: sft is {rates['sft'] / rates['TRL']:.2f} times as fast"


def run_masters(folder: Path) -> Iterator[str]:
    """The base model learns ChatML and GSM8K, so that its loss has far to fall."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        records = (
            read_jsonl(SHARED / "data" / "messages_gsm8k_en.jsonl.gz")[:120] if SHARED.is_dir() else _chats(folder)
        )
        url = make_dataset(Path(name), records, _BASE, template="chatml", val_fraction=0.25)
        same, bf16 = {"max_steps": 40, "batch_size": 2, "learning_rate": 2e-5}, {"master_weights": "bf16"}
        yield "master weights of SmolLM2-135M, 40 steps at 2e-5"
        exact = None
        for case, flags, settings in (
            ("fp32", [], {}),
            ("bf16, stochastic", [], bf16),
            ("bf16, nearest", ["nearest"], bf16),
        ):
            figures = run_ours(url, _BASE, *flags, **same | settings).figures
            before, after = figures["val_losses"]
            exact = exact or after
            held = f"{figures['bytes_per_parameter']:.2f} bytes a parameter"
            yield f"  {case:18}validation loss {before:.4f} to {after:.4f}: {after / exact - 1:+.2%}, {held}"


def run_memory(folder: Path) -> Iterator[str]:
    """On the CPU. The peak is that of the largest process."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)

        def compare(label: str, url: str, *options: object) -> str:
            with tempfile.TemporaryDirectory(dir=scratch) as out:
                command = [*SFT, "train", url, "--out", out, "--max-steps", 2, "--direct", "--json", *options]
                estimate = json.loads(measure(*command, "--dry-run").output)["memory_bytes"] / 1e6
                peak = measure(*command).largest_mb
            return f"  {label:30}{peak:,.0f} MB, estimated {estimate:,.0f} MB: {estimate / peak - 1:+.0%}"

        yield "memory of training"
        texts = [{"text": " ".join(corpus.english_sentences()[200 * n :][:200])} for n in range(8)]
        url = make_dataset(scratch, texts, SMOL, max_length=2048)
        yield compare("8 × 2,048 tokens, tiny model", url, "--model", tiny_model(scratch / "tiny"))
        url = make_dataset(scratch, _chats(folder), SMOL)
        sharded = ["--nproc", 2, "--sharding", "fsdp"]
        ways = {"full": [], "LoRA": ["--lora-rank", 16], "full, on 2 sharded ranks": sharded}
        ways |= {
            "LoRA, on 2 sharded ranks": [*sharded, "--lora-rank", 16],
            "full, checkpointing": ["--gradient-checkpointing"],
        }
        for label, options in ways.items():
            yield compare(label, url, "--model", SMOL, "--batch-size", 2, *options)
