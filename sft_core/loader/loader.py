"""A DataLoader that knows its place. The place is counted here, in the main process, so workers hold no state."""

import dataclasses
import os
import traceback
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import torch

from sft_core.errors import SftError, check_format
from sft_core.loader.batches import Batches, Ordering

STATE_FORMAT = 1
_ORDERING = tuple(field.name for field in dataclasses.fields(Ordering))


class _Steps(torch.utils.data.Sampler[list[tuple[int, int]]]):
    """A batch sampler with `set_epoch`, because that is how `transformers.Trainer` skips to where it resumes."""

    def __init__(self, count: int) -> None:
        self.count, self.epoch, self.start = count, 0, 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        epoch = self.epoch
        return ([(epoch, step)] for step in range(self.start, self.count))

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.start = epoch, 0


class Loader(torch.utils.data.DataLoader[Any]):
    """A full pass moves on to the next epoch. A pass that is given up starts over, unless a state is loaded."""

    def __init__(self, batches: Batches, **options: Any) -> None:
        self._batches, self._steps = batches, _Steps(len(batches))
        self._epoch = self._step = self._resume_at = 0
        # With a generator of its own, starting a pass leaves the global random state alone.
        super().__init__(batches, batch_sampler=self._steps, collate_fn=_only, generator=torch.Generator(), **options)

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        epoch, start, self._resume_at = self._epoch, self._resume_at, 0
        self._steps.epoch, self._steps.start, self._step = epoch, start, start
        if self.num_workers or self.pin_memory:
            return self._count(super().__iter__(), epoch, start)
        # torch's own iterator adds a profiler's range to each batch, which takes a tenth of the time.
        batches = (self.collate_fn([self.dataset[position]]) for (position,) in self._steps)
        return self._count(batches, epoch, start)

    def _count(self, batches: Iterator[Any], epoch: int, start: int) -> Generator[Any, None, None]:
        try:
            for done, batch in enumerate(batches, start + 1):
                self._epoch, self._step = (epoch, done) if done < len(self) else (epoch + 1, 0)
                yield batch
        except SftError as error:  # From a worker, torch puts its whole traceback into the message.
            message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
            traceback.clear_frames(error.__traceback__)  # They would keep the workers alive.
            raise type(error)(message) from None
        finally:
            del batches
            self._batches.close()

    def set_epoch(self, epoch: int) -> None:
        """Naming the epoch of a loaded state keeps its place, so the usual training loop resumes correctly."""
        if epoch != self._epoch:
            self._epoch, self._step, self._resume_at = int(epoch), 0, 0

    def state_dict(self) -> dict[str, Any]:
        """The place of the next batch. It is plain JSON, and the same on every rank."""
        ordering = dataclasses.asdict(self._batches.ordering)
        return {"format": STATE_FORMAT, **ordering, "epoch": self._epoch, "step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state.get("format"), STATE_FORMAT, "The loader state")
        if changed := "; ".join(differences(state, self.state_dict())):
            raise SftError(f"The loader state is from another order: {changed}. Restore that, or start without it.")
        if not 0 <= state.get("step", -1) < max(len(self), 1) or "epoch" not in state:
            raise SftError("The loader state is damaged: it has no valid epoch and step. Start without it.")
        self._epoch, self._step, self._resume_at = state["epoch"], state["step"], state["step"]

    def origins(self, epoch: int, step: int) -> list[list[str]]:
        """For each sequence of this rank's batch at that place, the origins of its rows."""
        return self._batches.origins(epoch, step)


def drop_last_step(loader: Loader) -> Loader:
    """End each epoch one step early, for a run whose epochs have all been that long."""
    loader._steps.count -= 1
    return loader


def differences(before: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str] = _ORDERING) -> list[str]:
    return [
        f"{name} was {before.get(name)!r} and is now {now[name]!r}" for name in names if before.get(name) != now[name]
    ]


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        found = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    rank, world_size = found[0] if rank is None else rank, found[1] if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise SftError(f"rank is {rank} and world_size is {world_size}. Use a rank from 0 to world_size - 1.")
    return rank, world_size


def _only(batches: list[Any]) -> Any:
    return batches[0]
