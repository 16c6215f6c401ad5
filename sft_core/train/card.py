"""The model card of a tuned folder: README.md, with the Hub's front matter.

Its last line is a hash of the rest. So a README.md that the user wrote or edited is told from ours, and left alone.
"""

import json
import re
from collections.abc import Sequence

import yaml

from sft_core.config.training import Training
from sft_core.data.results import TrainResult
from sft_core.escapes import escaped
from sft_core.store.manifest import Manifest
from sft_core.store.sealed import is_signed_markdown, sign_markdown
from sft_core.store.storage import Store
from sft_core.train.metrics import Metrics
from sft_core.train.objectives.choice import objective_name
from sft_core.train.out_folder import CARD


def write_card(
    result: TrainResult, settings: Training, manifest: Manifest, metrics: Metrics, commit: str | None, notes: list[str]
) -> None:
    """`commit` is that of a base on the Hub. `notes` are for those who will serve the model."""
    out = Store(settings.out)
    old = out.read_if_present(CARD)
    if old is not None and not is_signed_markdown(old):
        return
    counts, objective = manifest.splits["train"], objective_name(settings, manifest.kind)
    origin = [
        ("Base", _code(settings.model) + (f" at {_code(commit)}" if commit else "")),
        ("Objective", f"Distillation of {_code(settings.teacher)}" if settings.teacher else objective.upper()),
        ("Method", f"LoRA of rank {settings.lora_rank}, merged" if settings.lora_rank else "Full fine-tuning"),
        ("Dataset", _code(result.dataset)),
        ("Version", f"{_code(result.dataset_version)}, with {counts.rows:,} rows and {counts.tokens:,} tokens"),
        ("Saved step", f"{result.saved_step:,} of {result.steps:,}"),
    ]
    shown = settings.model_dump(mode="json", exclude={"model", "out", "teacher"}, exclude_none=True)
    sections = [
        _front_matter(settings.model if commit else None, objective, bool(settings.lora_rank)),
        f"# A fine-tune of {_code(settings.model)}",
        _table(("Trained", "with sft-core"), origin),
        *notes,
        "## Validation loss",
        _scores(result, manifest, metrics),
        "## Settings",
        _table(("Setting", "Value"), [(name, _code(json.dumps(value))) for name, value in shown.items()]),
    ]
    out.write(CARD, sign_markdown("".join(f"{section}\n\n" for section in sections).encode()))


def _front_matter(hub_name: str | None, objective: str, is_lora: bool) -> str:
    """The Hub refuses a `base_model` that is not one of its own, such as a folder."""
    base = {"base_model": hub_name, "base_model_relation": "finetune"} if hub_name else {}
    tags = [objective, "sft-core", *(["lora"] if is_lora else [])]
    values = {"library_name": "transformers", "pipeline_tag": "text-generation", **base, "tags": tags}
    return f"---\n{yaml.safe_dump(values, sort_keys=False)}---"


def _scores(result: TrainResult, manifest: Manifest, metrics: Metrics) -> str:
    scored = [line for line in metrics if "val_loss" in line and line["step"] <= result.saved_step]
    if not scored:
        return "The dataset has no validation rows."
    sources = list(dict.fromkeys(shard.source for shard in manifest.shards if shard.split == "val"))
    names = {_code(source): f"val_loss/{source}" for source in sources} | {"All": "val_loss"}
    if len(sources) == 1:
        names = {_code(sources[0]): "val_loss"}
    if "val_reward_accuracy" in scored[-1]:
        names["Reward accuracy"] = "val_reward_accuracy"
    rows = [
        (label, *(f"{line[name]:.4f}" if name in line else "" for line in (scored[0], scored[-1])))
        for label, name in names.items()
    ]
    return _table(("Source", "Before", "After"), rows)


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ("---",) * len(header), *rows])


def _code(text: str) -> str:
    """Users' text as a code span. One with a character that could end that, or its cell or line, is spelt in HTML."""
    text = escaped(text).replace("\n", "\\n")
    if not re.search(r"[`|<>]", text):
        return f"`{text}`"
    return "<code>" + re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", text) + "</code>"
