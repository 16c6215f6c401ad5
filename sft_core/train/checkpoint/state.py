"""What a checkpoint holds: its record, and the tensors of the weights, the optimizer and the random generators."""

import io
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, JsonValue

from sft_core.train.checkpoint.tensor_files import Index
from sft_core.train.memory import MemoryPlan
from sft_core.train.model.spec import ModelSpec

CHECKPOINT_FILE, CHECKPOINT_FORMAT = "checkpoint.json", 3
Parameters = Mapping[str, torch.nn.Parameter]


class BaseWeights(BaseModel):
    """Which weights a run began with."""

    commit: str | None = None
    """On the Hub."""
    fingerprint: str | None = None
    """In a folder."""


class Choices(BaseModel):
    """What `auto` came to. They change the rounding, so a run keeps them as long as it has the same hardware."""

    hardware: str
    plan: MemoryPlan
    compiled: bool


class Checkpoint(BaseModel):
    format: int = CHECKPOINT_FORMAT
    step: int
    settings: dict[str, Any]
    loader: dict[str, Any]
    metrics: list[dict[str, int | float]]
    """Every line of the metrics file so far."""
    model: ModelSpec
    base: BaseWeights = BaseWeights()
    teacher: BaseWeights | None = None
    choices: Choices | None = None
    plain_state: dict[str, JsonValue] = {}
    """The part of the optimizer's state that is no tensor, under names like those of `tensors`."""
    tensors: Index = {}
    """`model/NAME` is a trained parameter, and `KIND/NAME` is a part of the optimizer's state for it."""


def random_key(rank: int, ranks: int) -> str:
    return f"random/{rank}-of-{ranks}"


def random_state() -> torch.Tensor:
    _, keys, position, *gaussian = np.random.get_state()
    return as_tensor(
        {
            "python": random.getstate(),
            "numpy": ["MT19937", np.asarray(keys).tolist(), position, *gaussian],
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
        }
    )


def as_tensor(values: dict[str, Any]) -> torch.Tensor:
    file = io.BytesIO()
    torch.save(values, file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def set_random_state(tensor: torch.Tensor) -> None:
    state = torch.load(io.BytesIO(tensor.numpy().tobytes()), weights_only=True)
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"].clone())
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].clone())
