"""A model's numbers, counted on its skeleton: what its memory and its operations are worked out from."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from sft_core.data.rows import Int32, Int64
from sft_core.train.model.load import blocks, text_blocks, text_modules
from sft_core.train.model.vision import tower


@dataclass(frozen=True)
class ModelSize:
    """Each is a count of numbers."""

    trained: int
    frozen: int
    quantizable: int
    """The frozen ones that bitsandbytes can hold in 4 bits: those of linear layers, and none of fused experts."""
    head: int
    outside_blocks: int
    largest_block: int
    blocks: int
    hidden: int
    attended: int
    """Of a token's queries, in all heads."""
    inner: int
    """Of a token inside an MLP, or inside the experts that it is sent to."""
    heads: int
    operations_per_token: float
    """Of the products in the blocks, forward and backward."""
    operations_per_target: float
    tower_block: int = 0
    """What a block of the image tower holds for the patches of one token. 0 with no images."""
    tower_blocks: int = 0

    @classmethod
    def of(cls, model: Any, has_images: bool = False) -> "ModelSize":
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 0)
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None) or chosen
        linear = [module for module in model.modules() if isinstance(module, torch.nn.Linear | Conv1D)]
        in_blocks = [_count(block.parameters()) for block in blocks(model)]
        head_weight = next(parameter for parameter in head.parameters() if parameter.shape == head.weight.shape)
        outer = {*head.parameters(), *model.get_input_embeddings().parameters()}
        return cls(
            trained=_count(parameter for parameter in model.parameters() if parameter.requires_grad),
            frozen=_count(parameter for parameter in model.parameters() if not parameter.requires_grad),
            quantizable=_count(m.weight for m in linear if not m.weight.requires_grad and m.weight not in outer),
            head=head_weight.numel(),
            outside_blocks=_count(model.parameters()) - sum(in_blocks),
            largest_block=max(in_blocks, default=0),
            blocks=len(text_blocks(model)),
            hidden=hidden,
            attended=heads * (getattr(config, "head_dim", None) or hidden // max(heads, 1)),
            inner=int(np.max(inner or 4 * hidden)) * chosen,
            heads=heads,
            operations_per_token=sum(
                _operations(parameter) * (chosen / experts if ".experts." in name else 1)
                for name, parameter in text_modules(model)[0].named_parameters()
                if parameter not in outer
            ),
            operations_per_target=_operations(head_weight),
            tower_block=_tower_block(model.config) if has_images else 0,
            tower_blocks=len(blocks(tower(model))) if has_images else 0,
        )

    def flops(self, lengths: Int32, targets: float, shared: Int64 | int = 0) -> float:
        """What training on these rows takes at least: with causal attention, and with nothing padded or recomputed.

        The first `shared` tokens of each are computed for another row.
        """
        squares = np.square(lengths, dtype=np.float64) - np.square(shared, dtype=np.float64)
        attention, tokens = 6 * self.blocks * self.attended * float(squares.sum()), int((lengths - shared).sum())
        return self.operations_per_token * tokens + self.operations_per_target * targets + attention


def _tower_block(config: Any) -> int:
    """Each family has its own way to say how many patches make a token."""
    vision = getattr(config, "vision_config", config)
    side = getattr(config, "scale_factor", None) or getattr(vision, "spatial_merge_size", None) or 1
    if tokens := getattr(config, "mm_tokens_per_image", None):
        side = vision.image_size // vision.patch_size / tokens**0.5
    hidden = getattr(vision, "hidden_size", 0)
    return int(side**2 * (10 * hidden + 2 * getattr(vision, "intermediate_size", 4 * hidden)))


def _count(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _operations(weight: torch.Tensor) -> int:
    """A product forward, one for its input's gradient, and one for its own if it is trained."""
    return weight.numel() * (6 if weight.requires_grad else 4)
