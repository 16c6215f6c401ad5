"""Checkpoints under `<out>/checkpoints/step-N/`. `checkpoint.json` is written last: without it there is none."""

import io
import random
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch.distributed.tensor import DTensor, distribute_tensor

from sft_core.errors import SftError, check_format, first_line
from sft_core.store.sealed import seal, unseal
from sft_core.store.storage import Store
from sft_core.train import tensor_files
from sft_core.train.out_folder import CHECKPOINT_FOLDER, checkpoint_steps
from sft_core.train.ranks import Ranks

CHECKPOINT_FORMAT = 2
Parameters = dict[str, torch.nn.Parameter]


class Checkpoint(BaseModel):
    format: int = CHECKPOINT_FORMAT
    step: int
    settings: dict[str, Any]
    loader: dict[str, Any]
    metrics: list[dict[str, float]]
    """Every line of the metrics file so far."""
    began_in_format_1: bool = True
    """Such a run keeps the class of model, and the layers and tokens under LoRA, that it began with."""
    tensors: tensor_files.Index = {}


def _folder(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def find_latest(store: Store) -> Checkpoint | None:
    steps = checkpoint_steps(store)
    if not steps:
        return None
    name = f"{_folder(steps[-1])}/checkpoint.json"
    try:
        data = store.read(name)
        values = unseal(data, required=False)
        check_format(values.get("format"), CHECKPOINT_FORMAT, store.url(name))
        return Checkpoint.model_validate(values if values["format"] == 1 else unseal(data))
    except ValueError as error:
        raise _damaged(store, steps[-1], error) from None


def save(
    store: Store, checkpoint: Checkpoint, trained: Parameters, optimizer: torch.optim.Optimizer, ranks: Ranks, keep: int
) -> None:
    """All ranks call this."""
    folder = _folder(checkpoint.step)
    tensors = {f"model/{name}": parameter.detach() for name, parameter in trained.items()}
    for name, parameter in trained.items():
        tensors |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
    tensors[_random_key(ranks)] = _random_state()
    index = tensor_files.save(store, folder, tensors, ranks.index)
    if ranks.is_first:
        store.write(f"{folder}/checkpoint.json", seal(checkpoint.model_copy(update={"tensors": index}).model_dump()))
        kept = checkpoint_steps(store)[-keep:]
        matches = (re.match(CHECKPOINT_FOLDER, name) for name in store.list("checkpoints"))
        old = [match.string for match in matches if match and int(match[1]) not in kept]
        store.remove(sorted(old, key=lambda name: not name.endswith("checkpoint.json")))


def restore(
    store: Store, checkpoint: Checkpoint, trained: Parameters, optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    """All ranks call this. The random state comes back only for the same number of ranks."""
    try:
        stored = _read_format_1(store, checkpoint.step) if checkpoint.format == 1 else None
        names = (stored or checkpoint.tensors).keys()
        if missing := [name for name in trained if f"model/{name}" not in names]:
            raise SftError(
                f"The checkpoint in {store.root} has no {missing[0]}: the model has changed. Use a new --out."
            )
        tensors = {f"model/{name}": parameter.detach() for name, parameter in trained.items()}
        for name, parameter in trained.items():
            if f"step/{name}" in names:  # A parameter that has had no gradient has no state.
                state = {kind: torch.empty_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = state | {"step": torch.zeros((), device=ranks.device)}
                tensors |= {f"{kind}/{name}": value for kind, value in optimizer.state[parameter].items()}
        if (key := _random_key(ranks)) in names:
            tensors[key] = stored[key] if stored else checkpoint.tensors[key].empty()
        if stored:
            _copy_into(tensors, stored)
        else:
            tensor_files.load(store, _folder(checkpoint.step), checkpoint.tensors, tensors)
    except (ValueError, FileNotFoundError) as error:
        raise _damaged(store, checkpoint.step, error) from None
    if key in tensors:
        _restore_random_state(tensors[key])


def _read_format_1(store: Store, step: int) -> dict[str, torch.Tensor]:
    """One `torch.save` file, under the names of format 2. It is a zip file, whose checksums torch does not check."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "state.pt")
        store.download(f"{_folder(step)}/state.pt", path)
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("it has a wrong checksum")
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # Both raise a dozen kinds, by where the damage is.
            raise ValueError(f"state.pt: {first_line(error)}") from None
    tensors = {f"model/{name}": value for name, value in state["model"].items()}
    numbered = sorted(state["model"], key=lambda name: state["model"][name].ndim <= 1)  # Those that decay came first.
    for number, values in state["optimizer"]["state"].items():
        tensors |= {f"{kind}/{numbered[number]}": value for kind, value in values.items()}
    for index, values in enumerate(state["random"]):
        tensors[f"random/{index}-of-{len(state['random'])}"] = _as_tensor(values)
    return tensors


def _copy_into(tensors: dict[str, torch.Tensor], stored: dict[str, torch.Tensor]) -> None:
    for name, target in tensors.items():
        if isinstance(target, DTensor):
            target.copy_(distribute_tensor(stored[name], target.device_mesh, target.placements, src_data_rank=None))
        else:
            target.copy_(stored[name])


def _random_key(ranks: Ranks) -> str:
    return f"random/{ranks.index}-of-{ranks.count}"


def _random_state() -> torch.Tensor:
    _, keys, position, *gaussian = np.random.get_state()
    return _as_tensor(
        {
            "python": random.getstate(),
            "numpy": ["MT19937", np.asarray(keys).tolist(), position, *gaussian],
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
        }
    )


def _as_tensor(values: dict[str, Any]) -> torch.Tensor:
    file = io.BytesIO()
    torch.save(values, file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _restore_random_state(tensor: torch.Tensor) -> None:
    state = torch.load(io.BytesIO(tensor.numpy().tobytes()), weights_only=True)
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"].clone())
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].clone())


def _damaged(store: Store, step: int, error: Exception) -> SftError:
    where = store.url(_folder(step))
    return SftError(f"The checkpoint {where} is damaged: {first_line(error)}. Remove it to resume from the one before.")
