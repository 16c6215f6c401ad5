"""FSDP, with no more of the model whole at any time than its embeddings and one block.

peft must change a model before `fully_shard` does, and transformers reads a rank's share only into a model that is
already sharded. So it loads one, whose weights then move, a block at a time, into a second that peft has changed.
"""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from sft_core.train.model import PretrainedModel, blocks
from sft_core.train.ranks import Ranks


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All ranks must call this together."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def replace_tensor(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, own = name.rpartition(".")
    setattr(model.get_submodule(owner), own, tensor)


class ShardedLoad:
    """`model` has its embeddings at once, and the weights of its blocks after `shard`."""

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

    def shard(self, root: torch.nn.Module, bf16: bool) -> None:
        """`root` holds the model, and is what will be called."""
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self._ranks.device.type, (self._ranks.count,)),
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32),
            "reshard_after_forward": True,
        }
        for block in self._blocks:
            self._fill([parameter for parameter in block.parameters() if parameter in self._shards])
            fully_shard(block, **options)
        fully_shard(root, **options)

    def _fill(self, parameters: list[torch.nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = whole(self._shards.pop(parameter)).cpu()


def _placeholder(like: torch.Tensor) -> torch.nn.Parameter:
    """One number of memory. On the meta device, peft would leave its own weights empty too."""
    return torch.nn.Parameter(torch.zeros((), dtype=like.dtype).expand(like.shape), like.requires_grad)
