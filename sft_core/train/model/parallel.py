"""Spreads a model over the ranks: whole on each by DDP, or sharded by FSDP."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

from sft_core.train.batching import PackedBatch, idle_batch
from sft_core.train.distributed import Ranks, full_tensor
from sft_core.train.model.load import PretrainedModel, blocks
from sft_core.train.model.loss_module import LossModule
from sft_core.train.objectives.sft import SFT


def wrap_ddp(module: LossModule) -> DistributedDataParallel:
    """After one microbatch, each gradient is a view of DDP's buffer. Zeroed in place, it is held only once."""
    # An expert that is given no token may have no gradient.
    wrapped = DistributedDataParallel(module, gradient_as_bucket_view=True, find_unused_parameters=True)
    wrapped.broadcast_buffers = wrapped.forward_sync_buffers = False  # Ranks take unequal numbers of microbatches.
    with module.quick_products():
        wrapped(idle_batch(module.layout(), module.device), SFT).total.backward()
    wrapped.zero_grad(set_to_none=False)
    return wrapped


class ShardedLoad:
    """Loads a model for FSDP, with no more of it whole at any time than its embeddings and one block.

    peft must change a model before `fully_shard` does, and transformers reads a rank's share only into a model that is
    already sharded. So it loads one, whose weights then move, a block at a time, into a second that peft has changed.
    That `model` has its embeddings at once, and the weights of its blocks after `shard`.
    """

    def __init__(self, base: PretrainedModel, dtype: torch.dtype, ranks: Ranks) -> None:
        self.model, self._ranks = base.skeleton(dtype), ranks
        self._blocks = blocks(self.model)
        loaded = base.load(dtype, distributed_config=DistributedConfig(fsdp_size=ranks.count))
        self.model.generation_config = loaded.generation_config
        for name, buffer in loaded.named_buffers(remove_duplicate=False):
            replace_tensor(self.model, name, buffer)
        placeholders = {shard: _placeholder(shard) for shard in loaded.parameters()}
        for name, shard in loaded.named_parameters(remove_duplicate=False):
            replace_tensor(self.model, name, placeholders[shard])
        self._shards = {placeholder: shard for shard, placeholder in placeholders.items()}
        in_blocks = {parameter for block in self._blocks for parameter in block.parameters()}
        self._fill([parameter for parameter in self.model.parameters() if parameter not in in_blocks])

    def shard(self, root: LossModule) -> None:
        """`root` holds the model, and is what will be called."""
        mesh = init_device_mesh(self._ranks.device.type, (self._ranks.count,))
        dtype = None if root.dtype == torch.float32 else root.dtype
        for module in [*self._blocks, root]:
            self._fill([parameter for parameter in module.parameters() if parameter in self._shards])
            # The root is given the weights of the loss, which stay in fp32.
            policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=module is not root)
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        for block in self._blocks:  # FSDP cannot put off reducing for one that it has never gathered, as a tower's.
            assert isinstance(block, FSDPModule)
            block.unshard()
            block.reshard()

    def _fill(self, parameters: list[torch.nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = full_tensor(self._shards.pop(parameter)).to("cpu", parameter.dtype)


def _placeholder(like: torch.Tensor) -> torch.nn.Parameter:
    """A parameter whose elements all share one number. On the meta device, peft would leave its own empty too."""
    return torch.nn.Parameter(torch.zeros((), dtype=like.dtype).expand(like.shape), like.requires_grad)


def replace_tensor(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, own = name.rpartition(".")
    setattr(model.get_submodule(owner), own, tensor)


def is_sharded(module: object) -> bool:
    return isinstance(module, FSDPModule)


def in_step_with_others(batches: list[PackedBatch], module: LossModule, ranks: Ranks) -> list[PackedBatch]:
    """Every rank takes a microbatch, and sharded ranks take equally many."""
    count = max(ranks.max(len(batches)) if is_sharded(module) else len(batches), 1)
    return batches + [idle_batch(module.layout(), ranks.device) for _ in range(count - len(batches))]


def clear_gradients(wrapped: torch.nn.Module) -> None:
    wrapped.zero_grad(set_to_none=not isinstance(wrapped, DistributedDataParallel))


@contextlib.contextmanager
def accumulating(wrapped: Any, is_last: bool, reduce_once: bool, keep_gathered: bool) -> Iterator[None]:
    """For one forward and backward pass. DDP reduces after the last, and FSDP as the memory allows."""
    if isinstance(wrapped, DistributedDataParallel) and not is_last:
        with wrapped.no_sync():
            yield
    elif is_sharded(wrapped):
        wrapped.set_requires_gradient_sync(is_last or not reduce_once)
        wrapped.set_reshard_after_forward(not keep_gathered)
        wrapped.set_reshard_after_backward(is_last or not keep_gathered)
        try:
            yield
        finally:
            wrapped.set_requires_gradient_sync(True)
            wrapped.set_reshard_after_forward(True)
            wrapped.set_reshard_after_backward(True)
    else:
        yield


@contextlib.contextmanager
def in_isolation(wrapped: Any) -> Iterator[None]:
    """Microbatches take their usual memory and kernels, but talk to no other rank. Their results mean nothing.

    So a rank may fail in one, and still meet the others afterwards.
    """
    sharded = [module for module in wrapped.modules() if isinstance(module, FSDPModule)]
    for module in sharded:
        module.set_custom_all_gather(_GatherFromSelf())
        module.set_custom_reduce_scatter(_ScatterToSelf())
    try:
        with wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) else contextlib.nullcontext():
            yield
    finally:
        abandon_pass(wrapped)
        for module in sharded:
            module.set_custom_all_gather(DefaultAllGather())
            module.set_custom_reduce_scatter(DefaultReduceScatter())


def abandon_pass(wrapped: Any) -> None:
    """Go on from a microbatch that may have failed halfway, with no gradient left of it."""
    if is_sharded(wrapped) and (state := wrapped._get_fsdp_state())._is_root:
        state._root_post_backward_final_callback()  # It shards all weights again, and hands over what is accumulated.
        state._state_ctx.iter_forward_root = None
    clear_gradients(wrapped)


class _GatherFromSelf(DefaultAllGather):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *_: Any, **__: Any) -> None:
        output_tensor.view(-1, input_tensor.numel())[:] = input_tensor.clone()


class _ScatterToSelf(DefaultReduceScatter):
    def __call__(self, output_tensor: torch.Tensor, *_: Any, **__: Any) -> Any:
        output_tensor.zero_()
