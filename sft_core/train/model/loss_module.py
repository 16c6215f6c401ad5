"""From a batch to an objective's loss, by the plain path or by fast ones."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.distributed.fsdp import FSDPModule

from sft_core.data.rows import IGNORED
from sft_core.images.reader import ImageReader
from sft_core.train.batching import BatchLayout, PackedBatch
from sft_core.train.model import attention, experts, positions, precision, token_rows, vision
from sft_core.train.model.blocks import set_up_block
from sft_core.train.model.load import blocks, text_blocks
from sft_core.train.objectives import Objective
from sft_core.train.objectives.head import ChunkedHead, Head, LogitTransform, SharedHead, WholeLogitsHead
from sft_core.train.objectives.sft import SFT

CPU_TOKENS = 512
"""A CPU gains little from a larger microbatch."""
_GPU_TOKENS_BEHIND_A_MASK = 4096
"""Enough to keep it busy. More would only add to the attention mask, whose cost is the square."""
_GPU_MULTIPLE = 128


@dataclass(frozen=True)
class FastPaths:
    """All off is the plain path: padded rows, and the model's own attention, experts and loss."""

    use_chunked_loss: bool = False
    grouped_experts: bool = False
    supports_packing: bool = False
    varlen_attention: bool = False
    """Otherwise the model tells packed rows apart by their positions."""
    share_prefixes: bool = False
    can_recompute: bool = False
    compiled: bool = False


class Losses(NamedTuple):
    """Each is summed over a batch."""

    objective: torch.Tensor
    auxiliary: torch.Tensor
    """What the model adds to its own loss, such as for the balance of its experts."""
    tallies: torch.Tensor
    """The objective's."""

    @property
    def total(self) -> torch.Tensor:
        return self.objective + self.auxiliary


class LossModule(torch.nn.Module):
    """A module, so that DDP and FSDP see the output layer being used inside a forward pass."""

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        device: torch.device,
        own_dropout: bool = True,
        images: ImageReader | None = None,
    ) -> None:
        super().__init__()
        self._own_dropout = own_dropout
        self.model: Any = model
        self.images = images
        """What gives the pixels of a batch, if the dataset has images."""
        self.dtype, self.device = dtype, device
        self.paths = FastPaths()
        self._text = model.config.get_text_config()
        self._own_attention = self._text._attn_implementation
        self._balances_experts = balances_experts(model.config)
        self._transform: LogitTransform | None = None

    def train(self, mode: bool = True) -> Self:
        """Without `own_dropout`, only LoRA's is turned on."""
        super().train(mode)
        for name, module in () if self._own_dropout else self.model.named_modules():
            module.training = mode and "lora_dropout" in name
        return self

    def use(self, paths: FastPaths, recomputed_blocks: int = 0) -> None:
        self.paths = paths
        token_rows.look_up_rows_apart(self.model.get_input_embeddings(), paths.use_chunked_loss)
        self._text._attn_implementation = attention.VARLEN if paths.varlen_attention else self._own_attention
        for module in experts.fused_experts(self.model):
            experts.use_grouped_products(module, self.dtype if paths.grouped_experts else None)
        for number, block in enumerate(text_blocks(self.model)):
            set_up_block(block, paths.compiled, recomputed=number < recomputed_blocks)
        for block in blocks(vision.tower(self.model)) if self.images else ():
            set_up_block(block, compiled=False, recomputed=recomputed_blocks > 0)

    def layout(
        self, tokens: int | None = None, items: int | None = None, pad_id: int = 0, tree_tokens: int = 0
    ) -> BatchLayout:
        """How this module takes its batches. By default a microbatch has as many tokens as are of use."""
        is_padded_for_speed = self.paths.varlen_attention and self.device.type != "cpu" and not self._balances_experts
        tokens = tokens or useful_tokens(self.model.config, self.paths, self.device)
        return BatchLayout(
            packed=self.paths.supports_packing,
            tokens=tokens,
            items=items,
            multiple=_GPU_MULTIPLE if is_padded_for_speed else 1,
            pad_id=pad_id,
            length_class=functools.partial(positions.length_class, self.model.config),
            tree_tokens=max(tokens, tree_tokens) if self.paths.share_prefixes else None,
        )

    def quick_products(self) -> contextlib.AbstractContextManager[object]:
        """Forward and backward passes run inside this."""
        return precision.quick_products(self.dtype, self.device)

    def forward(self, batch: PackedBatch, objective: Objective) -> Losses:
        with contextlib.ExitStack() as stack:
            if self.images and isinstance(self, FSDPModule) and not len(batch.images):
                with precision.autocast(self.dtype, self.device):
                    stack.enter_context(vision.idle_image(self.model, self.images, self.device))
            head, added = self._in_chunks(batch) if self.paths.use_chunked_loss else self._from_whole_logits(batch)
        if batch.tree:
            head = SharedHead(head, batch.tree.prediction_of, len(batch.predicted))
        sums = (objective if batch.example_count else SFT).sums(head, batch)  # An idle batch has no pair or label.
        return Losses(sums.loss, added * sums.weight, sums.tallies)

    def _in_chunks(self, batch: PackedBatch) -> tuple[Head, torch.Tensor | float]:
        """The head, and what the model adds to its mean loss."""
        layer = self.model.get_output_embeddings()
        with _bypassing(layer) as received, precision.autocast(self.dtype, self.device):
            outputs = self.model(**self._inputs(batch))
        if self._transform is None:  # In the first probe, since reading it waits for the device.
            self._transform = LogitTransform.from_answer(outputs.logits)
        hidden = received[0].flatten(0, 1).index_select(0, batch.predictors)
        parameters = token_rows.output_layer(layer)
        head = ChunkedHead(hidden, parameters, batch.predicted, self._transform, self.dtype, self.paths.compiled)
        balance = getattr(outputs, "aux_loss", None) if self._balances_experts else None
        return head, 0.0 if balance is None else balance * getattr(self._text, "router_aux_loss_coef", 0)

    def _from_whole_logits(self, batch: PackedBatch) -> tuple[Head, torch.Tensor]:
        labels = torch.full_like(batch.input_ids, IGNORED)
        labels.view(-1)[batch.predictors + 1] = batch.predicted
        with precision.autocast(self.dtype, self.device):
            outputs = self.model(**self._inputs(batch), labels=labels)
        head = WholeLogitsHead(outputs.logits.flatten(0, 1).index_select(0, batch.predictors), batch.predicted)
        return head, outputs.loss.float() + head.log_probs().mean()

    def _inputs(self, batch: PackedBatch) -> dict[str, Any]:
        if self.images is None:
            return self._text_inputs(batch)
        inputs = self._text_inputs(batch) | vision.image_inputs(self.images, batch, self.device)
        is_packed_behind_a_mask = batch.attention_mask is None and not self.paths.varlen_attention
        if len(batch.images) and is_packed_behind_a_mask and self.images.processor.images_see_themselves:
            is_slot = inputs["token_type_ids"][0].bool()
            inputs["attention_mask"] = vision.masks_for_packed_rows(
                self.model.config, batch.position_ids[0], is_slot, self.dtype
            )
        return inputs

    def _text_inputs(self, batch: PackedBatch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.attention_mask is not None:
            return inputs | {"attention_mask": batch.attention_mask}
        inputs["position_ids"] = batch.position_ids
        if self.paths.varlen_attention or "flash" in (self._own_attention or ""):
            inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.bounds)
            inputs |= dict.fromkeys(("max_length_q", "max_length_k"), batch.longest)
        if batch.tree and (batch.shared.any() or self.paths.compiled):  # A compiled block has one graph for all.
            inputs |= {"cu_seq_lens_k": batch.tree.key_bounds, "key_places": batch.tree.key_places}
        return inputs


def useful_tokens(config: Any, paths: FastPaths, device: torch.device) -> int:
    """The most tokens that a microbatch should have, whatever the memory allows."""
    has_mask = not paths.varlen_attention and "flash" not in (config.get_text_config()._attn_implementation or "")
    if paths.supports_packing and has_mask:
        tokens = CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS_BEHIND_A_MASK
        return min(tokens, positions.max_positions(config) or sys.maxsize)
    # What a model adds to its loss is a mean over a microbatch, which should therefore hold all that it can.
    adds_to_loss = balances_experts(config) or not paths.use_chunked_loss
    return CPU_TOKENS if device.type == "cpu" and not adds_to_loss else sys.maxsize


def balances_experts(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


@contextlib.contextmanager
def _bypassing(head: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collects what the output layer is given. It answers with two known logits, to see what the model does to them."""
    received = []

    def take(hidden: torch.Tensor) -> torch.Tensor:
        received.append(hidden)
        return LogitTransform.question(hidden.device)

    head.forward = take
    try:
        yield received
    finally:
        del head.forward
