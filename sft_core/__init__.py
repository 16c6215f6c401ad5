"""Turns raw fine-tuning data into versioned Parquet shards, and streams them into training.

The names below, `sft_core.flows` and the command line are public. Every other module may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sft_core.build.direct import prepare
    from sft_core.build.publish import Summary
    from sft_core.dataset import Dataset, open_dataset
    from sft_core.errors import SftError
    from sft_core.loader.collate import Collator
    from sft_core.recipe import Recipe, Source
    from sft_core.templates.builtin import get_template, register_template
    from sft_core.templates.pieces import Template
    from sft_core.train.settings import Training

__all__ = [
    "Collator",
    "Dataset",
    "Recipe",
    "SftError",
    "Source",
    "Summary",
    "Template",
    "Training",
    "get_template",
    "open_dataset",
    "prepare",
    "register_template",
]

# Imported on first use, so that reading a dataset does not load what building one needs, nor the reverse.
_HOMES = {
    "Collator": "loader.collate",
    "Dataset": "dataset",
    "Recipe": "recipe",
    "SftError": "errors",
    "Source": "recipe",
    "Summary": "build.publish",
    "Template": "templates.pieces",
    "Training": "train.settings",
    "get_template": "templates.builtin",
    "open_dataset": "dataset",
    "prepare": "build.direct",
    "register_template": "templates.builtin",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sft_core' has no attribute {name!r}")
    return getattr(import_module(f"sft_core.{_HOMES[name]}"), name)
