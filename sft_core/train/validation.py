"""The validation loss, by the same paths as training."""

from collections.abc import Callable

import torch

from sft_core.loader.batches import Items
from sft_core.loader.dataset import Dataset, example_loader
from sft_core.loader.loader import Loader
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store
from sft_core.train.batching import PackedBatch
from sft_core.train.distributed import Ranks
from sft_core.train.model.loss_module import Losses, LossModule
from sft_core.train.objectives import Objective

_ROWS_AT_ONCE, _ROWS_WITH_IMAGES_AT_ONCE = 64, 8


def validation_loaders(
    store: Store, manifest: Manifest, ranks: Ranks, view: Callable[[Items], Items]
) -> dict[str, Loader]:
    """One for each source that has validation rows."""
    loaders, size = {}, _ROWS_WITH_IMAGES_AT_ONCE if manifest.processor else _ROWS_AT_ONCE
    for source in manifest.sources:
        if shards := [shard for shard in manifest.shards if (shard.source, shard.split) == (source, "val")]:
            dataset = Dataset(store, manifest.model_copy(update={"shards": shards}))
            loaders[source] = example_loader(
                dataset, "val", batch_size=size, rank=ranks.index, world_size=ranks.count, view=view
            )
    return loaders


@torch.no_grad()
def without_gradients(module: LossModule, objective: Objective, batches: list[PackedBatch]) -> list[Losses]:
    """For each batch, with no dropout."""
    was_training = module.training
    try:
        with module.eval().quick_products():
            return [module(batch, objective) for batch in batches]
    finally:
        module.train(was_training)
