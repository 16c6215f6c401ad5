"""Training with shared prefixes against training without. The two take turns at each step, so drift hits both."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import corpus
from benchmarks.train import make_dataset
from sft_core import Training
from sft_core.train.distributed import Ranks
from sft_core.train.job import plan_job
from sft_core.train.run import set_up
from tests.support import SHARED, SMOL, chat, read_jsonl, trl_template


def _cases() -> Iterator[tuple[str, list[object], dict[str, object]]]:
    sentences = corpus.english_sentences()
    if SHARED.is_dir():
        records = read_jsonl(SHARED / "data" / "messages_tools_stock.jsonl")
        yield "tool calls", records, {"template": str(trl_template("qwen2_5")), "max_length": 4096}
    else:
        system = " ".join(sentences[:30])
        yield "a long system prompt", [chat(*sentences[n : n + 2], system=system) for n in range(30, 230, 2)], {}
    yield "nothing shared", [{"text": f"{n}. " + " ".join(sentences[7 * n : 7 * n + 6])} for n in range(100)], {}


def run(folder: Path, steps: int) -> Iterator[str]:
    yield f"share_prefixes: a full tune of SmolLM2-135M, {steps} steps of 8 rows"
    for name, records, settings in _cases():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            url = make_dataset(Path(scratch), records, SMOL, **settings)
            shared, apart = _take_turns(url, Path(scratch), steps)
        saved, gained = apart["tokens"] / shared["tokens"], apart["seconds"] / shared["seconds"]
        yield (
            f"  {name}: {shared['seconds']:.1f} s against {apart['seconds']:.1f} s, {gained:.2f} times as fast. "
            f"{saved:.2f} times fewer tokens, of which factor that is {gained / saved:.0%}. "
            f"Last loss {shared['loss']:.5f} and {apart['loss']:.5f}."
        )


def _take_turns(url: str, scratch: Path, steps: int) -> list[dict[str, float]]:
    """With sharing, and without. Laying out is timed too. One row comes first, to make the optimizer's state."""
    sides = []
    for shares in (True, False):
        settings = Training(model=SMOL, out=scratch / str(shares), max_steps=steps + 1, share_prefixes=shares)
        job = plan_job(url, None, settings, Ranks())
        _, trainer = set_up(job)
        examples, _ = first = job.data.train.dataset[0, steps]
        trainer.step(trainer.lay_out(first._replace(examples=examples.take([0]), sizes=[1])))
        sides.append((trainer, {"seconds": 0.0, "tokens": 0.0}))
    for step in range(steps):
        items = job.data.train.dataset[0, step]
        for trainer, totals in sides[:: -1 if step % 2 else 1]:
            started = time.perf_counter()
            figures = trainer.step(trainer.lay_out(items))
            totals["loss"] = figures.results[0].item()
            totals["seconds"] += time.perf_counter() - started
            totals["tokens"] += figures.computed_tokens
    return [totals for _, totals in sides]
