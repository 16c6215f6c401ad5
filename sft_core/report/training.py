"""What `sft train` prints."""

from rich import filesize
from rich.console import Console

from sft_core.data.results import Estimate, TrainResult
from sft_core.report.terminal import say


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
