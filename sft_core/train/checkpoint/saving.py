"""Writes checkpoints while training goes on."""

import contextvars
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from sft_core.store.sealed import seal
from sft_core.store.storage import Store
from sft_core.train.checkpoint import tensor_files
from sft_core.train.checkpoint.formats import folder_of
from sft_core.train.checkpoint.state import CHECKPOINT_FILE, Checkpoint, Parameters, random_key, random_state
from sft_core.train.distributed import Ranks, local_tensor
from sft_core.train.memory import free_memory
from sft_core.train.metrics import write_metrics
from sft_core.train.out_folder import CHECKPOINT_FOLDER, checkpoint_steps


class Saver:
    """A checkpoint is copied to main memory, and written from there in a thread. One is under way at a time."""

    def __init__(self, store: Store, ranks: Ranks, keep: int) -> None:
        self._store, self._ranks, self._keep = store, ranks, keep
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(
        self,
        checkpoint: Checkpoint,
        trained: Parameters,
        optimizer: torch.optim.Optimizer,
        wait: bool,
        spared: int | None = None,
    ) -> None:
        """All ranks call this. With `wait`, or with no room for a copy, it returns once the checkpoint is whole.

        Older checkpoints then go, but for that of the step `spared`.
        """
        self.wait()
        state: dict[str, Any] = {f"model/{name}": parameter.detach() for name, parameter in trained.items()}
        for name, parameter in trained.items():
            state |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
        plain = {name: value for name, value in state.items() if not torch.is_tensor(value)}
        checkpoint = checkpoint.model_copy(update={"plain_state": plain}, deep=True)
        tensors = self._own_share({name: value for name, value in state.items() if name not in plain})
        tensors[random_key(self._ranks.index, self._ranks.count)] = random_state()
        lacks_room = not wait and self._ranks.any(not _has_room_for(tensors))
        if lacks_room:
            self._ranks.report(message="Training waits for this checkpoint, since main memory has no room for a copy.")
        if wait or lacks_room:
            self._write(checkpoint, tensors, spared)
        else:
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            self._writing = self._thread.submit(contextvars.copy_context().run, self._write, checkpoint, copies, spared)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Let a write that is under way end, so that a run that fails still has it."""
        self._thread.shutdown()

    def _own_share(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Its shards, and its turn of the tensors that every rank has."""
        replicated = sorted(name for name, tensor in tensors.items() if not isinstance(tensor, DTensor))
        others = set(replicated) - set(replicated[self._ranks.share])
        return {name: tensor for name, tensor in tensors.items() if name not in others}

    def _write(self, checkpoint: Checkpoint, tensors: dict[str, torch.Tensor], spared: int | None) -> None:
        store, folder = self._store, folder_of(self._store, checkpoint.step)

        def commit(index: tensor_files.Index) -> None:
            folder.write(CHECKPOINT_FILE, seal(checkpoint.model_copy(update={"tensors": index}).model_dump()))
            kept = [*checkpoint_steps(store)[-self._keep :], spared]
            matches = (re.match(CHECKPOINT_FOLDER, name) for name in store.list("checkpoints"))
            old = [match.string for match in matches if match and int(match[1]) not in kept]
            store.remove(sorted(old, key=lambda name: not name.endswith(CHECKPOINT_FILE)))
            write_metrics(store, checkpoint.metrics)

        tensor_files.save(folder, tensors, self._ranks.index, self._ranks.checkpoint_group, commit)


def _has_room_for(tensors: dict[str, torch.Tensor]) -> bool:
    """The copies of all processes on this machine may take half of what is free."""
    size = sum(local_tensor(tensor).nbytes for tensor in tensors.values())
    return size * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) < free_memory(torch.device("cpu")) / 2
