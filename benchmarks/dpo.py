"""DPO of SmolLM2-135M on the CPU: an epoch against TRL's, and what it learns."""

import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpus
from benchmarks.measure import measure
from benchmarks.train import make_dataset
from sft_core import open_dataset, train_model
from tests.support import SHARED, SMOL, curve, stored_rows

_TRL = {
    "1 pair a pass": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
        "gradient_checkpointing": False,
    },
    "defaults": {},
}


def _pairs(count: int) -> list[object]:
    if SHARED.is_dir():
        return json.loads(gzip.decompress((SHARED / "data" / "preference_sharegpt_en.json.gz").read_bytes()))[:count]
    texts = [" ".join(corpus.english_sentences()[n : n + 2 + n % 7]) for n in range(0, 30 * count, 10)]
    return [dict(zip(("prompt", "chosen", "rejected"), texts[n::count], strict=True)) for n in range(count)]


def run(folder: Path, count: int) -> Iterator[str]:
    """Both sides get the same tokens, and are timed from a loaded model to the end of the last step."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        url = make_dataset(Path(scratch), _pairs(count), SMOL, kind="pairs", max_reject_fraction=1)
        files = open_dataset(url).files()

        def epoch(side: str, *arguments: object) -> tuple[float, str]:
            took = measure(sys.executable, "-m", "benchmarks.dpo_epoch", side, *arguments)
            figures = json.loads(took.output.splitlines()[-1])
            return figures.pop("seconds"), f"{took.largest_mb / 1e3:.1f} GB, {figures}"

        ours, details = epoch("sft", url)
        yield f"a DPO epoch of SmolLM2-135M in full, with its reference\n  sft: {ours:.0f} s, {details}"
        for case, settings in _TRL.items():
            theirs, details = epoch("trl", json.dumps(settings), *files)
            yield f"  TRL, {case}: {theirs:.0f} s, {details}: sft is {theirs / ours:.2f} times as fast"


def run_accuracy(folder: Path, steps: int) -> Iterator[str]:
    """This needs the public pairs."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        records = json.loads((SHARED / "gold" / "polite_pairs.json").read_text("utf-8"))
        url = make_dataset(Path(scratch), records, SMOL, kind="pairs", val_fraction=0.15, ignore=["output"])
        out = train_model(url, model=SMOL, out=f"{scratch}/tuned", max_steps=steps, learning_rate=2e-5).out
        losses, accuracy = curve(out, "val_loss"), curve(out, "val_reward_accuracy")[-1]
        yield (
            f"DPO on polite pairs, {steps} steps of 8: validation loss {losses[0]:.4f} to {losses[-1]:.4f}, "
            f"and a reward accuracy of {accuracy:.3f} on {len(stored_rows(url, 'val'))} pairs"
        )
