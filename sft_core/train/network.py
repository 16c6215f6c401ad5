"""The model as a run trains it: loaded, spread over the ranks, and ready for batches."""

import contextlib
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import BitsAndBytesConfig

from sft_core.errors import SftError, require_extra
from sft_core.loader.collate import Batch
from sft_core.train import passes, probes
from sft_core.train.loss import Scorer
from sft_core.train.plan import Plan
from sft_core.train.sharding import ShardedLoad
from sft_core.train.tunable import Tunable


class Network:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._ranks = plan, plan.ranks
        settings, device = plan.settings, plan.ranks.device
        self.is_sharded = settings.sharding == "fsdp"
        load = ShardedLoad(plan.base, plan.dtype, plan.ranks) if self.is_sharded else None
        self.tunable = Tunable(load.model if load else _load_whole(plan), plan)
        model = self.tunable.model
        if settings.gradient_checkpointing is True:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 5.17 lacks its newer name.
                model.gradient_checkpointing_enable()
        self._scorer = Scorer(model, plan.bf16)
        self._called: torch.nn.Module = self._scorer
        if load:
            gc.collect()  # The model that was loaded first is held in reference cycles.
            load.shard(self._scorer, plan.bf16)
        else:
            self._scorer.to(device)
        self.trained = self.tunable.trained()
        self._pass_tokens: int | None = None

    def choose_shortcuts(self) -> Iterator[str]:
        """Try them on the start of the first batch, and tell of those that this model cannot take."""
        settings, ranks = self._plan.settings, self._ranks
        # The first rank's, since the others may have no row.
        ids = ranks.gather(self._plan.first_row()[: probes.SAMPLE_TOKENS].clone())[0].to(ranks.device)
        self._scorer.eval()
        self._scorer.is_lean = not ranks.max(not probes.lean_loss_is_exact(self._scorer, ids))
        is_apart = not ranks.max(not probes.keeps_rows_apart(self._scorer, ids))
        if not self._scorer.is_lean:
            yield f"Warning: {settings.model} has a loss of its own. It is used, and its whole logits take more memory."
        if is_apart:
            self._pass_tokens = passes.pass_tokens(self.tunable.model.config, ranks.device)
        elif settings.batching == "packing":
            raise SftError(f"{settings.model} lets packed examples see each other. Use --batching bucketing.")
        else:
            yield f"{settings.model} does not keep rows apart, so padding costs time. Try --batching bucketing."

    def share_gradients(self) -> None:
        """From here on, ranks that each hold the whole model average its gradients."""
        if self._ranks.count > 1 and not self.is_sharded:
            # An expert that is given no token has no gradient.
            self._called = DistributedDataParallel(
                self._scorer, gradient_as_bucket_view=True, find_unused_parameters=True
            )

    def learn(self, batch: Batch, weight: float) -> float:
        """Gives the batch's summed loss, and adds the gradients of `weight` times that."""
        self._scorer.train()
        pieces, losses = self._passes(batch), []
        for number, piece in enumerate(pieces, 1):
            with self._syncing(number == len(pieces)):
                loss = self._called(piece).total
                (loss * weight).backward()
            losses.append(loss.detach())
        return float(torch.stack(losses).double().sum())

    @torch.no_grad()
    def score(self, batch: Batch) -> float:
        """The summed cross-entropy."""
        self._scorer.eval()
        return sum(float(self._scorer(piece).tokens.double().sum()) for piece in self._passes(batch))

    def _passes(self, batch: Batch) -> list[Batch]:
        pieces = list(passes.cut(batch, self._plan.settings.batch_size or 8, self._pass_tokens))
        count = self._ranks.max(len(pieces)) if self.is_sharded else len(pieces)
        pieces += [passes.empty_pass()] * (max(count, 1) - len(pieces))
        return [{name: values.to(self._ranks.device) for name, values in piece.items()} for piece in pieces]

    def _syncing(self, syncs: bool) -> contextlib.AbstractContextManager[object]:
        if isinstance(self._called, DistributedDataParallel) and not syncs:
            return self._called.no_sync()
        return contextlib.nullcontext()


def _load_whole(plan: Plan) -> Any:
    if not plan.settings.load_in_4bit or plan.base.quantization:
        return plan.base.load(plan.dtype)
    require_extra("train", "bitsandbytes")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=plan.dtype
    )
    return plan.base.load(plan.dtype, quantization_config=nf4, device_map={"": plan.ranks.device})
