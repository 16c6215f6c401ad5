"""Turns raw fine-tuning data into versioned Parquet shards, and streams them into training.

The names below, `sft_core.flows` and the command line are public. Every other module may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sft_core.config.recipe import Recipe, Source
    from sft_core.config.template import Template
    from sft_core.config.training import Training
    from sft_core.errors import SftError
    from sft_core.evaluation.evaluator import evaluate
    from sft_core.loader.collate import Collator
    from sft_core.loader.dataset import Dataset, open_dataset
    from sft_core.pipeline.prepare import prepare
    from sft_core.pipeline.publish import Summary
    from sft_core.scoring.launch import score_dataset
    from sft_core.scoring.suspects import find_suspects
    from sft_core.stages.encode.templates.builtin import get_template, register_template
    from sft_core.train.launch import train_model
    from sft_core.train.with_loader import with_loader

__all__ = [
    "Collator",
    "Dataset",
    "Recipe",
    "SftError",
    "Source",
    "Summary",
    "Template",
    "Training",
    "evaluate",
    "find_suspects",
    "get_template",
    "open_dataset",
    "prepare",
    "register_template",
    "score_dataset",
    "train_model",
    "with_loader",
]

# Imported on first use, so that reading a dataset does not load what building one needs, nor the reverse.
_HOMES = {
    "Collator": "loader.collate",
    "Dataset": "loader.dataset",
    "Recipe": "config.recipe",
    "SftError": "errors",
    "Source": "config.recipe",
    "Summary": "pipeline.publish",
    "Template": "config.template",
    "Training": "config.training",
    "evaluate": "evaluation.evaluator",
    "find_suspects": "scoring.suspects",
    "get_template": "stages.encode.templates.builtin",
    "open_dataset": "loader.dataset",
    "prepare": "pipeline.prepare",
    "register_template": "stages.encode.templates.builtin",
    "score_dataset": "scoring.launch",
    "train_model": "train.launch",
    "with_loader": "train.with_loader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sft_core' has no attribute {name!r}")
    return getattr(import_module(f"sft_core.{_HOMES[name]}"), name)
