"""Quick LoRA adapters on one loaded model. Each learns from some folds, so that it can judge another."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

from sft_core import progress
from sft_core.config.scoring import SuspectSearch
from sft_core.config.training import Training
from sft_core.data.examples import REQUIRED, Examples
from sft_core.data.hashing import key_of, permutation
from sft_core.data.rows import Int32
from sft_core.errors import SftError
from sft_core.loader.batches import Items
from sft_core.scoring.empty_prompt import without_prompts
from sft_core.train.distributed import Ranks
from sft_core.train.frozen import fingerprint_of
from sft_core.train.job import plan_job
from sft_core.train.objectives.sft import SFT
from sft_core.train.run import build_trained_model
from sft_core.train.scorer import Scorer
from sft_core.train.trainer import Trainer

Weights = dict[str, torch.Tensor]
_RANK, _BATCH = 16, 8
_MOST_INCREASE = 0.25
_WITHOUT_PROMPT = 10
"""One row in so many is also learnt without its prompt, so that an adapter knows how common each answer is."""


class Adapters:
    def __init__(self, url: str, version: str, settings: SuspectSearch, scratch: Path) -> None:
        self._epochs = settings.epochs
        training = Training(
            **settings.model_dump(exclude={"top", "folds", "epochs", "max_rows"}),
            out=str(scratch),
            lora_rank=_RANK,
            schedule="linear",
            warmup_fraction=0.05,
            compile=False,
        )
        self.job = job = plan_job(url, version, training, Ranks())
        base = fingerprint_of(job.base, job.base_weights, job.spec, job.memory.dtype, settings.seed, job.data.manifest)
        self.key = key_of(base, version, settings.model_dump(exclude={"model", "top"}))
        self._model = build_trained_model(job)
        self.module, self._trained = self._model.module, self._model.trainable.trained()
        self._untrained = self.weights()

    def weights(self) -> Weights:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self._trained.items()}

    def use(self, weights: Weights) -> None:
        for name, parameter in self._trained.items():
            parameter.detach().copy_(weights[name])

    def train(self, rows: Examples, empty_prompt: Int32) -> None:
        """From the start."""
        alone = without_prompts(rows.take(range(0, len(rows), _WITHOUT_PROMPT)), empty_prompt)
        columns = {name: np.append(rows[name], alone[name]) for name in REQUIRED}
        images, seed = [*rows.images_of_each(), *alone.images_of_each()], self.job.settings.seed
        rows = Examples.of(np.append(rows.lengths, alone.lengths), **columns).with_images(images)
        order = np.concatenate([permutation(len(rows), seed, epoch) for epoch in range(self._epochs)])
        steps = [order[first : first + _BATCH] for first in range(0, len(order), _BATCH)]
        self.use(self._untrained)
        data = dataclasses.replace(self.job.data, steps=len(steps))
        trainer = Trainer(dataclasses.replace(self.job, data=data), self._model, SFT)
        before = self._loss(first_rows := rows.take(order[:_BATCH]))
        progress.report(progress.Event("adapter", total=len(steps)))
        for places in steps:
            trainer.step(trainer.lay_out(Items(rows.take(places), [1] * len(places))))
            progress.report(progress.Event("adapter", 1))
        if (after := self._loss(first_rows)) > before + _MOST_INCREASE:
            raise SftError(
                f"An adapter's loss on rows that it was trained on rose from {before:.2f} to {after:.2f}, so it cannot "
                "judge others. Lower --learning-rate."
            )

    def scorer(self) -> Scorer:
        return Scorer(self.module, self.job.base.name, self.job.ranks, self.job.data.manifest.tokenizer.pad_id)

    def _loss(self, rows: Examples) -> float:
        return -float(self.scorer().score(rows).log_probs.mean()) if len(rows) else 0.0
