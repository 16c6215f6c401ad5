"""Goes on from a checkpoint, if it is of the same run."""

from collections import defaultdict
from typing import Any

import torch

from sft_core.config.training import Training
from sft_core.errors import SftError
from sft_core.loader.loader import differences
from sft_core.store.storage import Store
from sft_core.train.checkpoint.formats import StoredTensors, open_tensors, reporting_damage
from sft_core.train.checkpoint.state import Checkpoint, Parameters, random_key, set_random_state
from sft_core.train.distributed import Ranks

_FIXED = (
    *("model", "revision", "config_overrides", "load_in_4bit", "train_vision"),
    *("lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    *("learning_rate", "schedule", "warmup_fraction", "weight_decay", "max_grad_norm"),
    *("beta", "sft_weight", "length_normalized", "teacher", "teacher_top_k", "teacher_weight"),
)
"""Settings that a resumed run must keep. The loader checks those of the order."""
_OF_THE_CHOICES = (
    *("microbatch_tokens", "gradient_checkpointing", "compile", "share_prefixes"),
    *("batch_size", "precision", "attention"),
)


def changed_settings(checkpoint: Checkpoint, settings: Training) -> list[str]:
    """The changes that make this another run."""
    changed = _changed(checkpoint, settings, _FIXED)
    if settings.master_weights not in ("auto", checkpoint.model.master_weights):
        changed.append(f"master_weights was {checkpoint.model.master_weights!r} and is now {settings.master_weights!r}")
    return changed


def keeps_choices(checkpoint: Checkpoint, settings: Training, hardware: str) -> bool:
    """Whether what `auto` chose still stands."""
    is_same_hardware = checkpoint.choices is not None and checkpoint.choices.hardware == hardware
    return is_same_hardware and not _changed(checkpoint, settings, (*_OF_THE_CHOICES, "sharding"))


def _changed(checkpoint: Checkpoint, settings: Training, names: tuple[str, ...]) -> list[str]:
    defaults = {name: field.default for name, field in Training.model_fields.items()}
    return differences(defaults | checkpoint.settings, settings.model_dump(), names)


def restore(
    folder: Store, checkpoint: Checkpoint, trained: Parameters, optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    """All ranks call this. The random state comes back only for the same number of ranks."""
    with reporting_damage(folder):
        stored = open_tensors(folder, checkpoint)
        tensors = _weights_to_fill(folder, stored, trained)
        states: dict[str, dict[str, Any]] = defaultdict(dict)  # A parameter that has had no gradient has none.
        for key, value in (checkpoint.plain_state | stored.like).items():
            kind, _, name = key.partition("/")
            if kind != "model" and name in trained:
                states[name][kind] = value
                if isinstance(value, torch.Tensor):
                    tensors[key] = states[name][kind] = _empty_state(value, trained[name])
        if (key := random_key(ranks.index, ranks.count)) in stored.like:
            tensors[key] = torch.empty_like(stored.like[key], device="cpu")
        stored.fill(tensors)
    order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = {parameter: number for number, parameter in enumerate(order)}
    by_number = {numbers[trained[name]]: state for name, state in states.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_number})
    if key in tensors:
        set_random_state(tensors[key])


def restore_weights(folder: Store, checkpoint: Checkpoint, trained: Parameters) -> None:
    """All ranks call this."""
    with reporting_damage(folder):
        stored = open_tensors(folder, checkpoint)
        stored.fill(_weights_to_fill(folder, stored, trained))


def _weights_to_fill(folder: Store, stored: StoredTensors, trained: Parameters) -> dict[str, torch.Tensor]:
    for name, parameter in trained.items():
        if (like := stored.like.get(f"model/{name}")) is None or like.shape != parameter.shape:
            raise SftError(
                f"The checkpoint {folder.root} has no {name} of shape {list(parameter.shape)}: "
                "the model has changed. Use a new --out."
            )
    return {f"model/{name}": parameter.detach() for name, parameter in trained.items()}


def _empty_state(like: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """State in a parameter's shape is sharded as that is. The optimizer moves any other to where it wants it."""
    if like.ndim and like.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=like.dtype)
    return torch.empty_like(like, device="cpu")
