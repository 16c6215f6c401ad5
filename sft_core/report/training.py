"""What `sft train` and `sft eval` print."""

from itertools import groupby, islice

from rich import box, filesize
from rich.console import Console
from rich.table import Table

from sft_core.data.results import Estimate, Evaluation, TrainResult
from sft_core.report.terminal import plain, say

_EXAMPLES = 2
_EXCERPT = 300


def show_result(console: Console, result: TrainResult, out: str, has_adapter: bool) -> None:
    say(console, f"Trained {result.steps:,} steps on version {result.dataset_version}.")
    if result.saved_step < result.steps:
        say(console, f"Saved the model of step {result.saved_step:,}, which had the lowest validation loss.")
    if result.val_loss is not None:
        say(console, f"Validation loss: {result.val_loss_before:.4f} before, {result.val_loss:.4f} after.")
    adapter = " The LoRA adapter alone is in adapter/." if has_adapter else ""
    say(console, f"The model, metrics.jsonl and loss.png are in {out}.{adapter}")


def show_estimate(console: Console, estimate: Estimate) -> None:
    for note in estimate.notes:
        say(console, note)
    tokens = f"about {estimate.tokens:,} tokens, of which {estimate.trained_tokens:,} are trained"
    say(console, f"{estimate.steps:,} steps on version {estimate.dataset_version}: {tokens}.")
    memory = f"about {estimate.memory_bytes / 1e9:.2f} GB for each of {estimate.processes} process(es)"
    say(console, f"Memory on the {'GPU' if estimate.device == 'cuda' else 'CPU'}: {memory}.")
    for name, size in estimate.memory_parts.items():
        say(console, f"  {name:12}{filesize.decimal(size):>10}")


def show_evaluation(console: Console, evaluation: Evaluation) -> None:
    for source, generations in groupby(evaluation.generations, key=lambda generation: generation.source):
        for each in islice(generations, _EXAMPLES):
            say(console, f"{source} · {each.origin}", "── ", "bold")
            say(console, each.prompt[-_EXCERPT:], "prompt ends: ", "dim")
            say(console, each.reference[:_EXCERPT], "reference:   ", "green")
            say(console, each.generated[:_EXCERPT] + ("" if each.stopped else " (no stop)"), "generated:   ", "cyan")
            console.print()
    table = Table("source", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in ("rows", "loss", "generated", "stop rate", "exact match", "chrF"):
        table.add_column(name, justify="right")
    for source, scores in evaluation.sources.items():
        rates = (
            [f"{scores.stop_rate:.0%}", f"{scores.exact_match:.0%}", f"{scores.chrf:.1f}"] if scores.generated else []
        )
        table.add_row(plain(source), f"{scores.rows:,}", f"{scores.loss:.4f}", f"{scores.generated:,}", *rates)
    console.print(table)
