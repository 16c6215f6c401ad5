"""What is done to a pretrained model to train it."""

from typing import Literal

import torch
from pydantic import BaseModel

from sft_core.config.training import Training


class Lora(BaseModel):
    rank: int
    alpha: float | None = None
    """Default: twice the rank."""
    dropout: float = 0.0
    targets: list[str] | Literal["all-linear"] = []
    """The ends of layers' names. Default: the text model's linear layers and experts. Or peft's own choice."""
    token_ids: list[int] = []
    """Their embeddings are trained in full."""


class ModelSpec(BaseModel):
    """All that decides which tensors a model has, and which are trained. A checkpoint stores it."""

    master_weights: Literal["fp32", "bf16"] = "fp32"
    vocab_size: int | None = None
    """The size that the embeddings grow to."""
    lora: Lora | None = None
    load_in_4bit: bool = False
    vision: Literal["frozen", "projector", "all"] = "frozen"
    """What is trained of the parts that see."""
    as_causal_lm: bool = False
    """Load it through `AutoModelForCausalLM`, which may leave out a tower."""
    tied_as_in_config: bool = False
    """Believe a config that ties the head to the embeddings, even where the files have a head of its own."""

    @classmethod
    def of(
        cls, settings: Training, token_ids: list[int], vocab_size: int | None, has_images: bool = False
    ) -> "ModelSpec":
        """`master_weights: auto` is fp32 here, until the memory is planned."""
        lora = None
        if settings.lora_rank:
            lora = Lora(
                rank=settings.lora_rank,
                alpha=settings.lora_alpha,
                dropout=settings.lora_dropout,
                targets=[] if settings.lora_targets == ["all-linear"] else settings.lora_targets,  # peft's name.
                token_ids=token_ids,
            )
        has_bf16_masters = settings.master_weights == "bf16"
        return cls(
            master_weights="bf16" if has_bf16_masters else "fp32",
            vocab_size=vocab_size,
            lora=lora,
            load_in_4bit=settings.load_in_4bit,
            vision="all" if settings.train_vision else "projector" if has_images else "frozen",
        )

    @property
    def master_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.master_weights == "bf16" else torch.float32

    def base_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        """That of the pretrained weights. Frozen ones need no more precision than is computed with."""
        return compute_dtype if self.lora else self.master_dtype
