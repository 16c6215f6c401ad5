"""Trains an adapter for each fold, and judges the fold's rows with it.

A fold that is done stays in this machine's cache for a week. So a search that was killed goes on, and one with
another `top` trains nothing.
"""

import time
from collections.abc import Iterator
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from sft_core import progress
from sft_core.data.examples import Examples
from sft_core.data.hashing import key_of
from sft_core.data.rows import Float32, Int32
from sft_core.data.schema import examples_of
from sft_core.loader.cache import default_folder, using_folder
from sft_core.scoring.adapters import Adapters, Weights
from sft_core.scoring.empty_prompt import empty_prompt
from sft_core.scoring.evidence import Suspicion, weigh
from sft_core.scoring.folds import Folds, fold_of
from sft_core.store.sealed import seal_bytes, unseal_bytes
from sft_core.store.storage import Store
from sft_core.train.scorer import chunks

_FOLDER, _KEPT_SECONDS = "suspects", 7 * 24 * 3600
_EVIDENCE = "evidence"


class JudgedFold(NamedTuple):
    adapter: Weights
    evidence: Float32
    """[rows, the fields of `Suspicion`], in the order of the dataset."""


def judge_folds(adapters: Adapters, folds: Folds, sample: pa.Table) -> Iterator[JudgedFold]:
    with using_folder(default_folder()):
        default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    cache = Store(default_folder())
    cache.remove(name for name, entry in cache.list(_FOLDER).items() if time.time() - entry.modified > _KEPT_SECONDS)
    rows, fold_of_row = examples_of(sample), fold_of(sample, folds.count, folds.seed)
    prompt = empty_prompt(rows)
    for fold in range(folds.count):
        name = f"{_FOLDER}/{key_of(version('sft-core'), adapters.key, fold)}"
        if (data := unseal_bytes(cache.read_if_present(name) or b"")) is None:
            progress.report(progress.Event("adapter", message=f"Training adapter {fold + 1} of {folds.count}."))
            adapters.train(rows.take(np.flatnonzero(fold_of_row != fold)), prompt)
            evidence = torch.from_numpy(_judge(adapters, folds, fold, prompt))
            data = safetensors.torch.save(adapters.weights() | {_EVIDENCE: evidence})
            cache.write(name, seal_bytes(data))
        tensors = safetensors.torch.load(data)
        yield JudgedFold(evidence=tensors.pop(_EVIDENCE).numpy(), adapter=tensors)


def _judge(adapters: Adapters, folds: Folds, fold: int, prompt: Int32) -> Float32:
    def rows_of_fold() -> Iterator[Examples]:
        return (part.rows.take(np.flatnonzero(part.fold == fold)) for part in folds.parts())

    scorer, found = adapters.scorer(), [np.zeros((0, len(Suspicion._fields)), np.float32)]
    progress.report(progress.Event("score", total=sum(map(len, rows_of_fold()))))
    for chunk in (chunk for rows in rows_of_fold() for chunk in chunks(rows, adapters.job.ranks)):
        found.append(weigh(chunk, scorer, prompt))
        progress.report(progress.Event("score", len(chunk)))
    return np.concatenate(found)
