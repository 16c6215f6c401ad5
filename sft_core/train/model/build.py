"""Builds the model that a run trains. It needs no dataset."""

import gc
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import set_seed
from transformers import BitsAndBytesConfig

from sft_core.errors import require_extra
from sft_core.images.reader import ImageReader
from sft_core.train.distributed import Ranks
from sft_core.train.model import vision
from sft_core.train.model.load import PretrainedModel, text_modules
from sft_core.train.model.lora import add_lora
from sft_core.train.model.loss_module import FastPaths, LossModule
from sft_core.train.model.parallel import ShardedLoad, wrap_ddp
from sft_core.train.model.positions import forget_earlier_passes
from sft_core.train.model.probes import choose_fast_paths
from sft_core.train.model.spec import ModelSpec
from sft_core.train.model.vocabulary import resize_embeddings

_WRAPPERS = ("base_layer", "token_adapter", "lora_A", "lora_B", "default", "weight", "bias")


@dataclass(frozen=True)
class TrainableModel:
    """A transformers model, changed in place so that only what is to be trained has gradients."""

    model: Any
    adapter: Any
    """peft's wrapper of it, or None."""
    owners: dict[str, torch.nn.Module]
    """The module that holds each tensor to save, by the name that it has without peft. Tied ones come once."""
    projectors: dict[str, torch.nn.Module]
    """Those that are trained, by their names."""

    def for_images(self) -> list[torch.nn.Parameter]:
        """The trained parameters that text alone does not reach."""
        return [parameter for parameter in _in_towers(self.model) if parameter.requires_grad]

    def trained(self) -> dict[str, torch.nn.Parameter]:
        named = (self.adapter or self.model).named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def describe(self) -> str:
        """What is trained and what is frozen, by kind of layer."""
        trained, frozen, towers = Counter[str](), Counter[str](), _in_towers(self.model)
        projecting = {parameter for projector in self.projectors.values() for parameter in projector.parameters()}
        for name, parameter in self.model.named_parameters():
            shape = (getattr(parameter, "quant_state", None) or parameter).shape
            kind = "the projector" if parameter in projecting else "towers" if parameter in towers else _kind(name)
            (trained if parameter.requires_grad else frozen)[kind] += shape.numel()
        if not frozen:
            return f"Trains all {trained.total():,} parameters."
        adapted = f", in LoRA on {', '.join(kind for kind in trained if kind != 'the projector')}" * bool(self.adapter)
        adapted += ", and all of the projector" * bool(self.projectors)
        untouched = ", ".join(kind for kind in frozen if kind not in trained)
        return f"Trains {trained.total():,} parameters{adapted}. {frozen.total():,} are frozen. Untouched: {untouched}."


@dataclass(frozen=True)
class BuiltModel:
    trainable: TrainableModel
    module: LossModule
    wrapped: torch.nn.Module
    """What a training pass calls: the module, or DDP's wrapper of it."""
    notes: list[str]
    """One for each fast path that is off."""


def build_model(
    base: PretrainedModel,
    spec: ModelSpec,
    ranks: Ranks,
    dtype: torch.dtype = torch.float32,
    wanted: FastPaths | None = None,
    sharded: bool = False,
    seed: int = 0,
    frozen: bool = False,
    own_dropout: bool = True,
    images: ImageReader | None = None,
) -> BuiltModel:
    """Every change to the model, in order. `dtype` is what it computes in. All ranks call this together.

    A `frozen` model is for scoring, and has no gradients of its own.
    """
    load = ShardedLoad(base, spec.base_dtype(dtype), ranks) if sharded else None
    model = load.model if load else _load_whole(base, spec, spec.base_dtype(dtype), ranks.device)

    set_seed(seed)  # New embeddings and adapters start the same on every rank.
    trainable = make_trainable(model.requires_grad_(False) if frozen else model, base, spec)
    forget_earlier_passes(model)
    model.get_input_embeddings().register_forward_hook(_with_gradient)

    module = LossModule(model, dtype, ranks.device, own_dropout, images)
    if load:
        gc.collect()  # The model that was loaded first is held in reference cycles.
        load.shard(module)
    else:
        module.to(ranks.device)

    wanted = wanted or usual_paths(base, dtype, ranks.device)
    notes = [] if wanted == FastPaths() else choose_fast_paths(module, wanted, ranks)
    module.train()
    wrapped = wrap_ddp(module) if ranks.count > 1 and not (sharded or frozen) else module
    return BuiltModel(trainable, module, wrapped, notes)


def usual_paths(base: PretrainedModel, dtype: torch.dtype, device: torch.device) -> FastPaths:
    """The fast paths to try, other than those that cost time first: compiling and recomputing."""
    if base.quantization not in (
        None,
        "bitsandbytes",
    ):  # It can only be scored, and may have no backward pass to probe.
        return FastPaths()
    has_kernel = device.type == "cpu" or dtype == torch.bfloat16
    varlen = base.attention == "auto" and has_kernel
    return FastPaths(
        use_chunked_loss=True,
        grouped_experts=True,
        supports_packing=True,
        varlen_attention=varlen,
        share_prefixes=varlen,
    )


def make_trainable(model: Any, base: PretrainedModel, spec: ModelSpec) -> TrainableModel:
    """The changes that decide a model's tensors. A skeleton takes them too."""
    is_tied_in_config = not spec.tied_as_in_config and _untie_in_config(model)
    if spec.vocab_size:
        resize_embeddings(model, spec.vocab_size)
    stored, tensors = model.state_dict().keys(), [*model.named_parameters(), *model.named_buffers()]
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name, _ in tensors if name in stored}
    projectors = {} if spec.vision == "frozen" else vision.projectors(model)
    tower = set(vision.tower(model).modules()) if spec.vision == "all" else set()
    tower -= {module for projector in projectors.values() for module in projector.modules()}
    adapter = add_lora(model, spec.lora, base.revision, is_tied_in_config, tower) if spec.lora else None
    for parameter in _in_towers(model) - {parameter for module in tower for parameter in module.parameters()}:
        parameter.requires_grad_(False)
    for parameter in (parameter for projector in projectors.values() for parameter in projector.parameters()):
        parameter.requires_grad_(parameter.is_floating_point())  # In full, also beside an adapter.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(spec.master_dtype)
    return TrainableModel(model, adapter, owners, projectors)


def _load_whole(base: PretrainedModel, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Any:
    options: dict[str, Any] = {"device_map": {"": device}}
    if spec.load_in_4bit and not base.quantization:
        require_extra("train", "bitsandbytes")
        whole = None if spec.vision == "frozen" else ["lm_head", *vision.projectors(base.skeleton(dtype))]
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=whole,
        )
    return base.load(dtype, **options)


def _untie_in_config(model: Any) -> bool:
    """True if the config called a head tied that the files have apart. Resizing, peft and servers would tie it."""
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        return False
    tied = [c for c in (model.config, model.config.get_text_config()) if getattr(c, "tie_word_embeddings", False)]
    for config in tied:
        config.tie_word_embeddings = False
    return bool(tied)


def _with_gradient(_: torch.nn.Module, __: object, embeddings: torch.Tensor) -> torch.Tensor:
    """Under LoRA too, so that the first block is compiled as the others are. A model may change the copy in place."""
    if embeddings.requires_grad or not torch.is_grad_enabled():
        return embeddings
    return embeddings.requires_grad_().clone()


def _in_towers(model: Any) -> set[torch.nn.Parameter]:
    text = {parameter for part in text_modules(model) for parameter in part.parameters()}
    return set(model.parameters()) - text


def _kind(name: str) -> str:
    if "trainable_tokens" in name:
        return "special tokens"
    if ".experts." in name:
        return "experts"
    kind = [step for step in name.split(".") if step not in _WRAPPERS and not step.isdigit()][-1]
    return "norms" if "norm" in kind or kind.startswith("ln_") else kind
