"""A dry run: the steps, the tokens and the memory of a run, without loading any weights."""

import itertools
import math
from typing import Any

import psutil
import torch

from sft_core.config.training import Training
from sft_core.data.results import Estimate
from sft_core.loader.collate import Batch
from sft_core.train import passes
from sft_core.train.loss import CHUNK_TOKENS
from sft_core.train.model import blocks
from sft_core.train.plan import Plan
from sft_core.train.ranks import Ranks, find_device
from sft_core.train.tunable import Tunable

Shape = tuple[int, int]
"""The sequences of a pass, and their length."""
_STEPS_READ = 200
_CUDA_BYTES = 10**9
"""The context, and the workspaces of cuBLAS and NCCL."""


def estimate(url: str, version: str | None, settings: Training) -> Estimate:
    plan = Plan(url, version, settings, Ranks(0, settings.nproc, find_device()))
    tunable = Tunable(plan.base.skeleton(plan.dtype), plan)
    state, (first, later) = _state_bytes(tunable, plan), _largest_passes(tunable.model, plan)
    # The optimizer has no state until the end of the first step, which tells in a run of a few steps.
    moments = [
        state | {"optimizer": 0} | _pass_bytes(tunable.model, plan, *first),
        state | _pass_bytes(tunable.model, plan, *later),
    ]
    parts = max(moments, key=lambda moment: sum(moment.values()))
    parts["program"] = _CUDA_BYTES if plan.ranks.device.type == "cuda" else psutil.Process().memory_info().rss
    counts, epochs = plan.manifest.splits["train"], plan.epochs
    return Estimate(
        dataset_version=plan.manifest.version,
        steps=plan.steps,
        processes=settings.nproc,
        tokens=round(counts.tokens * epochs),
        trained_tokens=round(counts.trained_tokens * epochs),
        device=plan.ranks.device.type,
        memory_bytes=sum(parts.values()),
        memory_parts=parts,
        notes=[*plan.notes(), tunable.describe()],
    )


def _state_bytes(tunable: Tunable, plan: Plan) -> dict[str, int]:
    model, settings = tunable.model, plan.settings
    layers = blocks(model)
    weights = _bytes(model.parameters())
    if settings.load_in_4bit or plan.base.quantization:
        linear = [module for layer in layers for module in layer.modules() if isinstance(module, torch.nn.Linear)]
        frozen = [module.weight for module in linear if not module.weight.requires_grad]
        weights -= _bytes(frozen) - round(0.52 * sum(weight.numel() for weight in frozen))
    trained = _bytes(tunable.trained().values())
    # The output layer's gradient is made whole for a chunk, and added to that of the pass.
    working = 2 * 4 * model.get_output_embeddings().weight.numel()
    if plan.bf16 and not settings.lora_rank and settings.sharding == "none" and not settings.gradient_checkpointing:
        working += weights // 2  # Autocast's copies.
    ranks = plan.ranks.count if settings.sharding == "fsdp" else 1
    if settings.sharding == "fsdp":  # What is gathered, with its gradients and the buffers that carry both.
        sizes = [_bytes(layer.parameters()) for layer in layers]
        working += 2 * (weights - sum(sizes)) + 4 * max(sizes, default=0)
    return {
        "weights": weights // ranks,
        "gradients": trained // ranks,
        "optimizer": 2 * trained // ranks,
        "working": working,
    }


def _pass_bytes(model: Any, plan: Plan, sequences: int, width: int) -> dict[str, int]:
    config = model.config.get_text_config()
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 0)
    attended = heads * (getattr(config, "head_dim", None) or hidden // max(heads, 1))
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * hidden
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    # What a layer keeps of a token for the backward pass: around two norms, in attention, and in a gated MLP.
    numbers = 6 * hidden + 4 * attended + 4 * inner
    if config._attn_implementation == "eager":
        numbers += 2 * heads * width
    if plan.settings.lora_rank:  # The adapters' outputs are freed, but leave gaps that the allocator seldom fills.
        numbers += numbers // 4
    layers = config.num_hidden_layers
    kept = layers * hidden + 2 * numbers if plan.settings.gradient_checkpointing else (layers + 1) * numbers
    size = 2.5 if plan.bf16 else 4  # Norms stay in fp32.
    logits = 3 * 4 * min(CHUNK_TOKENS, sequences * width) * config.vocab_size
    return {"activations": round(sequences * width * kept * size), "logits": logits}


def _largest_passes(model: Any, plan: Plan) -> tuple[Shape, Shape]:
    """Of the first step, and of the later ones. A long run, or another rank, is taken to meet the longest row."""
    is_recurrent = any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules())
    tokens = None if is_recurrent else passes.pass_tokens(model.config, plan.ranks.device)
    size = plan.settings.batch_size or 8

    def largest(batch: Batch) -> Shape:
        shapes = [(len(piece["labels"]), piece["labels"].shape[1]) for piece in passes.cut(batch, size, tokens)]
        return max(shapes, key=math.prod)

    first, *later = map(largest, itertools.islice(plan.train, min(plan.steps, _STEPS_READ)))
    if plan.steps > 1 + len(later) or plan.ranks.count > 1:
        later += [first, (1 if tokens else size, plan.manifest.longest_row)]
    return first, max(later, key=math.prod, default=(0, 0))


def _bytes(tensors: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
