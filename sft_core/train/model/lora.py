"""Chooses what LoRA adapts, and adds the adapter."""

from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.pytorch_utils import Conv1D

from sft_core.errors import SftError
from sft_core.train.model.load import text_modules
from sft_core.train.model.spec import Lora

_ROUTERS = ("router", "gate")


def add_lora(model: Any, lora: Lora, revision: str | None, is_tied_in_config: bool, also: set[torch.nn.Module]) -> Any:
    """Changes `model` in place, and gives peft's wrapper of it. It may adapt the text's modules, and `also` those."""
    layers, experts = ("all-linear", []) if lora.targets == "all-linear" else _targets(model, lora.targets, also)
    if experts and lora.dropout:
        raise SftError(
            f"peft has no dropout for the fused experts of {model.name_or_path}. "
            "Leave out lora_dropout, or name other layers in lora_targets."
        )
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=layers,
        target_parameters=experts or None,
        task_type="CAUSAL_LM",
        revision=revision,
        trainable_token_indices=_token_rows(model, lora.token_ids, is_tied_in_config) or None,
    )
    adapted = peft.get_peft_model(model, config)
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):  # Or each adapter copies its input to fp32, for autocast to round again.
            module.cast_input_dtype_enabled = False  # type: ignore[attr-defined]
    return adapted


def _token_rows(model: Any, token_ids: list[int], is_tied_in_config: bool) -> dict[str, list[int]]:
    """The rows to train of the embeddings, and of a head that is its own. A head may be the shorter."""
    names = {module: name for name, module in model.named_modules()}
    inputs, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = {layer: [number for number in token_ids if number < len(layer.weight)] for layer in (inputs, head)}
    if head.weight is inputs.weight:
        del rows[head]
    elif is_tied_in_config and rows[head] == rows[inputs] != []:
        # Where the adapter is loaded, peft believes the config, and ties the two unless their rows differ.
        rows[head].append(next(number for number in range(len(head.weight)) if number not in token_ids))
    return {names[layer]: numbers for layer, numbers in rows.items() if numbers}


def _targets(model: Any, targets: list[str], also: set[torch.nn.Module]) -> tuple[list[str], list[str]]:
    """The names of linear layers, and of the tensors in which experts are fused."""
    layers, experts = _adaptable(model, also)
    if not targets:
        return [name for name in layers if not _matches(name, list(_ROUTERS))], experts
    for target in targets:
        if not any(_matches(name, [target]) for name in layers + experts):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers + experts}))
            raise SftError(f'{model.name_or_path} has no layer "{target}" for LoRA. Choose lora_targets from: {known}.')
    return [name for name in layers if _matches(name, targets)], [name for name in experts if _matches(name, targets)]


def _adaptable(model: Any, also: set[torch.nn.Module]) -> tuple[list[str], list[str]]:
    text = {module for part in text_modules(model) for module in part.modules()} - {model.get_output_embeddings()}
    layers, experts = [], []
    for name, module in model.named_modules():
        if module not in text and module not in also:
            continue
        if isinstance(module, torch.nn.Linear | Conv1D) and not _is_read_by_a_kernel(model, name):
            layers.append(name)
        elif "experts" in name:
            experts += [f"{name}.{own}" for own, tensor in module.named_parameters(recurse=False) if tensor.ndim == 3]
    return layers, experts


def _is_read_by_a_kernel(model: Any, name: str) -> bool:
    """Mamba's mixers hand these weights to a kernel, which would pass an adapter by."""
    parent, _, own = name.rpartition(".")
    return own in ("out_proj", "dt_proj") and "Mixer" in type(model.get_submodule(parent)).__name__


def _matches(name: str, targets: list[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)
