"""Storage for `torch.distributed.checkpoint`, on a disk or S3, with checksums.

torch's own storage has no checksums, reads a whole chunk for any part of it, and keeps its index in a pickle, which
runs code when it is loaded. Here a file is raw tensors end to end, and the index is plain data.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from pydantic import BaseModel
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from sft_core.data.hashing import checksum
from sft_core.store.storage import Store

FILE_BYTES = 64 << 20
PIECE_BYTES = 4 << 20


class TensorPiece(BaseModel):
    """Whole rows of a tensor, as one rank held them."""

    offsets: list[int]
    sizes: list[int]
    file: str
    start: int
    checksums: list[str]
    """One for each piece."""


class StoredTensor(BaseModel):
    dtype: str
    shape: list[int]
    chunks: list[TensorPiece]

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="meta")


Index = dict[str, StoredTensor]


def save(
    folder: Store, tensors: dict[str, torch.Tensor], rank: int, group: Any, commit: Callable[[Index], None]
) -> None:
    """All ranks call this, and each writes what it holds. Once all have, the first commits the index."""
    with _plain_errors():
        dcp.save(tensors, storage_writer=_Writer(folder, rank, commit), process_group=group, no_dist=not group)


def load(folder: Store, index: Index, tensors: dict[str, torch.Tensor]) -> None:
    """Fills `tensors`, however they are sharded now. Damage raises ValueError or FileNotFoundError."""
    with _plain_errors():
        dcp.load(tensors, storage_reader=_Reader(folder, index))


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # `catch_warnings` is not safe in a thread.
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _WithoutPlanning:
    """The steps of torch's protocol that this storage has no use for."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, *_: Any, **__: Any) -> None: ...

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_WithoutPlanning, dcp.StorageWriter):
    def __init__(self, folder: Store, rank: int, commit: Callable[[Index], None]) -> None:
        self._folder, self._rank, self._commit = folder, rank, commit

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results, pending, size, files = [], [], 0, 0
        for item in plan.items:
            tensor = planner.resolve_data(item)
            assert isinstance(tensor, torch.Tensor)
            data = tensor.detach().cpu().flatten().view(torch.uint8).numpy().data
            chunk = TensorPiece(
                offsets=list(item.index.offset or ()),
                sizes=list(tensor.shape),
                file=f"{self._rank}-{files}.bin",
                start=size,
                checksums=[checksum(data[start : start + PIECE_BYTES]) for start in range(0, len(data), PIECE_BYTES)],
            )
            results.append(WriteResult(item.index, len(data), chunk))
            pending.append(data)
            size += len(data)
            if size >= FILE_BYTES or item is plan.items[-1]:
                self._folder.write(chunk.file, b"".join(pending))
                pending, size, files = [], 0, files + 1
        return _done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        index: Index = {}
        for name, tensor in metadata.state_dict_metadata.items():
            assert isinstance(tensor, TensorStorageMetadata)
            dtype = str(tensor.properties.dtype).removeprefix("torch.")
            index[name] = StoredTensor(dtype=dtype, shape=list(tensor.size), chunks=[])
        for result in (result for of_rank in results for result in of_rank if result.size_in_bytes):
            index[result.index.fqn].chunks.append(result.storage_data)
        self._commit(index)


class _Reader(_WithoutPlanning, dcp.StorageReader):
    def __init__(self, folder: Store, index: Index) -> None:
        self._folder, self._index = folder, index

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return dcp.Metadata({name: _describe(tensor) for name, tensor in self._index.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            if not math.prod(item.lengths):
                continue
            stored = self._index[item.storage_index.fqn]
            (chunk,) = (chunk for chunk in stored.chunks if chunk.offsets == list(item.storage_index.offset or ()))
            dtype = getattr(torch, stored.dtype)
            # Tensors are sharded by rows, so the part that is wanted is one range of bytes.
            start = item.storage_offsets[0] * math.prod(chunk.sizes[1:]) * dtype.itemsize if chunk.sizes else 0
            end = start + math.prod(item.lengths) * dtype.itemsize
            data = self._read(chunk, start, end, math.prod(chunk.sizes) * dtype.itemsize)
            target = planner.resolve_tensor(item).detach()
            target.copy_(torch.frombuffer(data, dtype=dtype).reshape(item.lengths))
            planner.commit_tensor(item, target)
        return _done(None)

    def _read(self, chunk: TensorPiece, start: int, end: int, size: int) -> bytearray:
        pieces = range(start // PIECE_BYTES, -(-end // PIECE_BYTES))
        first, last = pieces.start * PIECE_BYTES, min(pieces.stop * PIECE_BYTES, size)
        data = memoryview(self._folder.read(chunk.file, chunk.start + first, chunk.start + last))
        for piece in pieces:
            if checksum(data[piece * PIECE_BYTES - first :][:PIECE_BYTES]) != chunk.checksums[piece]:
                raise ValueError(f"{chunk.file} has a wrong checksum")
        return bytearray(data[start - first : end - first])


def _describe(tensor: StoredTensor) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes)) for chunk in tensor.chunks]
    return TensorStorageMetadata(TensorProperties(getattr(torch, tensor.dtype)), torch.Size(tensor.shape), chunks)
