"""The processes of a run, as torchrun started them. One process alone needs no process group."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.distributed.tensor import DTensor

from sft_core import progress
from sft_core.errors import SftError

T = TypeVar("T")
TIMEOUT = datetime.timedelta(hours=6)
"""Ranks wait for one another's downloads and uploads, for which NCCL's own ten minutes are too few."""


def find_device() -> torch.device:
    """This process's GPU, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if processes > gpus:
        raise SftError(f"{processes} processes need a GPU each, and this machine has {gpus}. Use --nproc {gpus}.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


@dataclass(frozen=True)
class Ranks:
    """This process among those of a run. Numbers on the host travel over gloo, so that no GPU is waited for."""

    index: int = 0
    count: int = 1
    device: torch.device = field(default_factory=find_device)
    host_group: Any = None
    """None where there are no others to talk to, as in a dry run."""
    checkpoint_group: Any = None
    """For the thread that writes checkpoints, whose collectives must not mix with those of the steps."""

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def share(self) -> slice:
        """This rank's part of a list that all have."""
        return slice(self.index, None, self.count) if self.host_group else slice(None)

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, distributed.ReduceOp.SUM)

    def max(self, value: int) -> int:
        return int(self._reduce((value,), distributed.ReduceOp.MAX)[0])

    def any(self, value: bool) -> bool:
        return bool(self.max(value))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.host_group:
            distributed.all_gather_object(values, value, self.host_group)
        return values

    def from_first(self, value: T) -> T:
        """The first rank's value, on all."""
        values = [value]
        if self.host_group:
            distributed.broadcast_object_list(values, src=0, group=self.host_group)
        return values[0]

    def barrier(self) -> None:
        self.sum(0)

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.host_group:
            distributed.all_reduce(tensor)
        return tensor

    def report(self, **fields: Any) -> None:
        if self.is_first:
            progress.report(progress.Event("train", **fields))

    def _reduce(self, values: tuple[float, ...], operation: Any) -> list[float]:
        if not self.host_group:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(tensor, operation, self.host_group)
        return tensor.tolist()


@contextlib.contextmanager
def joining_ranks() -> Iterator[Ranks]:
    """Join the other processes. A process group that the caller made is used, and left as it is."""
    device = find_device()
    is_ours = "LOCAL_RANK" in os.environ and not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group(distributed.get_default_backend_for_device(device), timeout=TIMEOUT)
    if distributed.is_initialized():
        groups = [distributed.new_group(backend="gloo", timeout=TIMEOUT) for _ in range(2)]
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), device, *groups)
    else:
        yield Ranks(device=device)
    if is_ours:  # Not after an error, when it would wait for ranks that are in the middle of a step.
        distributed.destroy_process_group()


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A sharded tensor, gathered. All ranks must call this together."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a tensor, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
