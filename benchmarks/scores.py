"""Stored scores: how scoring grows with the rows, and what distilling from them costs and gains."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from benchmarks import corpus
from benchmarks.measure import measure
from benchmarks.train import make_dataset
from sft_core import Training, score_dataset, train_model
from sft_core.train.distributed import Ranks
from sft_core.train.job import plan_job
from sft_core.train.run import set_up
from tests.support import BYTES, SFT, SHARED, SMOL, chat, stored_rows
from tests.train.families import save_family

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def run_scale(folder: Path, rows: int) -> Iterator[str]:
    """With a tiny model, so that the store and not the model takes the memory."""
    sentences = corpus.english_sentences()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model = save_family("llama", Path(scratch, "model"))
        for count in (1, rows, 10 * rows):
            (own := Path(scratch, str(count))).mkdir()
            records = [chat(f"Say sentence {n}.", sentences[n % len(sentences)][:100]) for n in range(count)]
            url = make_dataset(own, records, BYTES, template="plain")
            yield f"{count:,} rows, top 16: {measure(*SFT, 'score', url, '--model', model, '--top-k', 16, '--direct')}"


def _records(count: int) -> list[object]:
    if SHARED.is_dir():
        records = json.loads((SHARED / "data" / "alpaca_en.json").read_text("utf-8"))
        return [record for record in records if len(json.dumps(record)) < 600][:count]
    return [chat(*corpus.english_sentences()[n : n + 2]) for n in range(0, 2 * count, 2)]


def run_distill(folder: Path, count: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        url = make_dataset(Path(scratch), _records(count), SMOL, val_fraction=0.15)
        stored = Path(score_dataset(url, TEACHER, top_k=16).folder)
        training, validation = (stored_rows(url, split) for split in ("train", "val"))
        tokens = sum(label >= 0 for row in training + validation for label in row["labels"])
        size = sum(file.stat().st_size for file in stored.iterdir())
        yield f"the top 16 of {tokens:,} trained tokens take {size / tokens:.1f} bytes each"
        runs = {"SFT": {}, "distillation": {"teacher": TEACHER}}
        plain, taught = _seconds_by_turns(url, Path(scratch), list(runs.values()))
        yield f"steps take {taught:.1f} s under the teacher and {plain:.1f} s without: {taught / plain:.2f} times"
        models = {"the start": SMOL}
        for name, settings in runs.items():
            models[name] = train_model(url, model=SMOL, out=f"{scratch}/{name}", learning_rate=5e-5, **settings).out
        yield f"after an epoch of {len(training)} rows, on {len(validation)} others:"
        yield from _distances(models, validation)


def _seconds_by_turns(url: str, scratch: Path, runs: list[dict[str, str]], steps: int = 4) -> list[float]:
    """Reading and laying out are timed too. A first step, which makes the optimizer's state, is not."""
    jobs = [plan_job(url, None, Training(model=SMOL, out=scratch / "turns", **run), Ranks()) for run in runs]
    sides, seconds = [(number, job, set_up(job)[1]) for number, job in enumerate(jobs)], [0.0] * len(runs)
    for step in range(steps + 1):
        for number, job, trainer in sides[:: -1 if step % 2 else 1]:
            started = time.perf_counter()
            trainer.step(trainer.lay_out(job.data.train.dataset[0, step])).results[0].item()
            seconds[number] += (time.perf_counter() - started) * bool(step)
    return seconds


@torch.no_grad()
def _distances(models: dict[str, str], rows: list[dict[str, list[int]]]) -> Iterator[str]:
    """From the live teacher, over its whole vocabulary, by transformers alone."""

    def log_probs(name: str) -> torch.Tensor:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
        for row in rows:
            logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
            found.append(logits[torch.tensor(row["labels"][1:]) >= 0].log_softmax(-1))
        return torch.cat(found)

    teacher = log_probs(TEACHER)
    for name, model in models.items():
        student = log_probs(model)
        divergence = (teacher.exp() * (teacher - student)).sum(1).mean()
        agreement = (teacher.argmax(1) == student.argmax(1)).float().mean()
        yield f"  {name}: a KL of {divergence:.4f} a token, and the same likeliest token in {agreement:.1%}"
