"""How much memory a run takes, and so how large its microbatches are and how much it recomputes.

The plan starts from an estimate. Where a microbatch still does not fit, `smaller` gives the next plan to try.
"""

import dataclasses
import gc
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from sft_core.config.training import Training
from sft_core.train.batching import PackedBatch
from sft_core.train.model.loss_module import CPU_TOKENS, FastPaths
from sft_core.train.model.size import ModelSize
from sft_core.train.objectives.head import chunk_targets

T = TypeVar("T")
_USABLE = 0.92
"""The rest is for the allocator's gaps, and for what the estimate misses."""
_ENOUGH_TOKENS = {"cpu": CPU_TOKENS, "cuda": 2048}
"""A smaller microbatch leaves the device idle, which costs more than recomputing does."""
_CUDA_BYTES = 10**9
"""The context, and the workspaces of cuBLAS and NCCL."""
_PYTHON_BYTES = 10**9
"""Main memory for the interpreter and its libraries."""
_BYTES_IN_4_BITS = 0.52
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryPlan:
    microbatch_tokens: int
    recomputed_blocks: int = 0
    reduce_once: bool = False
    """FSDP holds whole gradients until a step's last microbatch."""
    keep_gathered: bool = False
    """FSDP holds whole weights until then."""
    tree_tokens: int = 0
    """A microbatch may be so large, where that lets its rows share a prefix."""


@dataclass(frozen=True)
class MemoryModel:
    """The memory of one process of a run."""

    size: ModelSize
    settings: Training
    device: torch.device
    processes: int
    master_dtype: torch.dtype
    dtype: torch.dtype
    """What is computed in."""
    paths: FastPaths
    is_quantized: bool
    has_eager_attention: bool
    longest_row: int
    rows_per_example: int
    """They are in one microbatch."""
    step_tokens: int
    """The most that a microbatch could hold: this process's share of a step, or fewer if more are of no use."""
    step_tree_tokens: int = 0
    """The same for a microbatch that is one tree."""

    def plan(self, budget: float) -> MemoryPlan:
        """Recompute as little as lets a microbatch keep the device busy. Then make it as large as fits."""
        asked = self.settings.microbatch_tokens
        recompute = self.paths.can_recompute and self.settings.gradient_checkpointing
        enough = min(_ENOUGH_TOKENS[self.device.type], self.step_tokens) if asked == "auto" else asked
        counts = range(self.size.blocks + 1) if recompute == "auto" else [self.size.blocks * recompute]
        plans = [MemoryPlan(enough, count) for count in counts]
        plan = next((plan for plan in plans if self.fits(plan, budget)), plans[-1])
        for saving in ("reduce_once", "keep_gathered") if self._shards > 1 else ():
            if self.fits(quicker := dataclasses.replace(plan, **{saving: True}), budget):
                plan = quicker
        if asked != "auto":
            return plan
        low, high = min(self.longest_row, enough), max(self.step_tokens, self.step_tree_tokens)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.fits(self._with_tokens(plan, middle), budget) else (low, middle - 1)
        return self._with_tokens(plan, low)

    def _with_tokens(self, plan: MemoryPlan, tokens: int) -> MemoryPlan:
        limits = min(tokens, self.step_tokens), min(tokens, self.step_tree_tokens)
        return dataclasses.replace(plan, microbatch_tokens=limits[0], tree_tokens=limits[1])

    def largest_pass(self, plan: MemoryPlan) -> int:
        """In tokens."""
        return max(plan.microbatch_tokens, plan.tree_tokens, self.longest_row * self.rows_per_example)

    def smaller(self, plan: MemoryPlan, largest: PackedBatch) -> MemoryPlan | None:
        """The plan to try after the largest microbatch of a step did not fit. None if nothing is left to give up."""
        tokens = largest.input_ids.numel()
        fewer = min(tokens, max(plan.microbatch_tokens, plan.tree_tokens)) * 2 // 3
        fewer_tokens = dataclasses.replace(
            plan, microbatch_tokens=min(plan.microbatch_tokens, fewer), tree_tokens=min(plan.tree_tokens, fewer)
        )
        if largest.example_count > 1 and (self.device.type == "cpu" or tokens > _ENOUGH_TOKENS["cuda"]):
            return fewer_tokens
        if plan.keep_gathered:
            return dataclasses.replace(plan, keep_gathered=False)
        if plan.reduce_once:
            return dataclasses.replace(plan, reduce_once=False)
        if self.paths.can_recompute and plan.recomputed_blocks < self.size.blocks:
            more = plan.recomputed_blocks + -(-self.size.blocks // 4)
            return dataclasses.replace(plan, recomputed_blocks=min(more, self.size.blocks))
        return fewer_tokens if largest.example_count > 1 else None

    def fits(self, plan: MemoryPlan, budget: float) -> bool:
        return sum(self.parts(plan, self.largest_pass(plan)).values()) <= budget

    def parts(self, plan: MemoryPlan, tokens: int) -> dict[str, int]:
        """The bytes at the peak of a microbatch of this many tokens."""
        trained = self.size.trained * self.master_dtype.itemsize // self._shards
        parts = {
            "weights": trained + self._frozen_bytes / self._shards,
            "gradients": trained,
            "optimizer": 2 * trained,
            "working": self._working_bytes(plan),
            "activations": tokens * self._bytes_per_token(plan, min(tokens, self.longest_row)),
            "logits": self._logit_bytes(tokens),
            "program": _CUDA_BYTES if self.device.type == "cuda" else 0,
        }
        return {name: round(size) for name, size in parts.items()}

    def advice(self) -> str:
        """What is left to try for a run that does not fit."""
        settings, size = self.settings, self.size
        ways = {
            "--gradient-checkpointing": settings.gradient_checkpointing is False,
            "--master-weights bf16": self.master_dtype == torch.float32 and not settings.lora_rank,
            "--sharding fsdp on several GPUs": settings.sharding == "none" and not self.is_quantized,
            "a higher --nproc": settings.sharding == "fsdp",
            "--lora-rank": not settings.lora_rank,
            "--load-in-4bit": size.quantizable > size.frozen / 3 and not self.is_quantized and self._shards == 1,
        }
        named = "".join(f"{way}, " for way, helps in ways.items() if helps)
        return f"Try {named}{'or ' * bool(named)}a dataset with a lower --max-length. --dry-run shows what each needs."

    @property
    def _shards(self) -> int:
        return self.processes if self.settings.sharding == "fsdp" else 1

    @property
    def _frozen_bytes(self) -> float:
        quantized = self.size.quantizable * self.is_quantized
        dtype = self.dtype if self.settings.lora_rank else self.master_dtype
        return quantized * _BYTES_IN_4_BITS + (self.size.frozen - quantized) * dtype.itemsize

    def _working_bytes(self, plan: MemoryPlan) -> float:
        size, width = self.size, self.dtype.itemsize
        # The gradient of a trained output layer is summed in fp32, beside one more of its size.
        working: float = 0 if self.settings.lora_rank else 2 * 4 * size.head
        if self._shards > 1:  # What is gathered, with its gradients and the buffers that carry both.
            working += (4 + width) * (size.outside_blocks + 2 * size.largest_block)
            working += plan.reduce_once * 4 * size.trained + plan.keep_gathered * width * (size.trained + size.frozen)
        elif self.dtype != self.master_dtype:  # Autocast's copies, which a block keeps for its backward pass.
            working += width * size.trained * (1 - plan.recomputed_blocks / (size.blocks + 1))
        return working

    def _bytes_per_token(self, plan: MemoryPlan, row: int) -> float:
        size = self.size
        # What a block keeps of a token for the backward pass: around two norms, in attention, and in a gated MLP.
        numbers: float = 6 * size.hidden + 4 * size.attended + 4 * size.inner
        if self.paths.compiled:  # What is cheap to compute again is not kept.
            numbers *= 0.75
        if self.has_eager_attention and not self.paths.varlen_attention:
            numbers += 2 * size.heads * max(row, min(plan.microbatch_tokens, self.step_tokens))
        if self.settings.lora_rank and self.device.type == "cpu":  # The adapters' outputs leave gaps in the heap.
            numbers *= 1.25
        recomputed = plan.recomputed_blocks
        kept = (size.blocks - recomputed + 1 + bool(recomputed)) * numbers + recomputed * size.hidden
        # Any token may be an image's. A frozen tower keeps nothing, and a recomputed one about a block's input.
        kept += size.tower_block * (1 + self.settings.train_vision * size.tower_blocks / (16 if recomputed else 1))
        return kept * (4 if self.dtype == torch.float32 else 2.5)  # Norms stay in fp32.

    def _logit_bytes(self, tokens: int) -> int:
        vocab_size = self.size.head // self.size.hidden
        if not self.paths.use_chunked_loss:
            return 5 * 4 * tokens * vocab_size
        logits = min(tokens, chunk_targets(vocab_size, self.device, self.paths.compiled)) * vocab_size
        return logits * (2 * self.dtype.itemsize if self.paths.compiled else 3 * 4)


def memory_budget(device: torch.device, nproc: int) -> float:
    """The bytes that this process may plan with. On a CPU it does not vary with the load, so that runs repeat."""
    if device.type == "cuda":
        return _USABLE * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) + _CUDA_BYTES / 2
    return _USABLE * host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", nproc)) - _PYTHON_BYTES


def host_memory() -> int:
    """The machine's, or the container's if that is less."""
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory(device: torch.device) -> int:
    """The bytes that could be taken now."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    return int(min(psutil.virtual_memory().available, host_memory() - psutil.Process().memory_info().rss))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(re.search("out of memory|allocate memory|ALLOC_FAILED", str(error)))


def unless_out_of_memory(action: Callable[[], T]) -> T | None:
    """None if it ran out of memory. What it held is then free again."""
    try:
        return action()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # Only here has the error let go of its frames.
    return None
