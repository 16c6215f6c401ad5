"""The validation loss, by the same paths as training."""

import torch

from sft_core.loader.dataset import Dataset, example_loader
from sft_core.loader.loader import Loader
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store
from sft_core.train.batching import Layout, PackedBatch, microbatches
from sft_core.train.distributed import Ranks
from sft_core.train.model.loss_module import LossModule
from sft_core.train.model.parallel import in_step_with_others
from sft_core.train.objectives import Objective

_ROWS_AT_ONCE = 64


def validation_loaders(store: Store, manifest: Manifest, ranks: Ranks) -> dict[str, Loader]:
    """One for each source that has validation rows."""
    loaders = {}
    for source in manifest.sources:
        if shards := [shard for shard in manifest.shards if (shard.source, shard.split) == (source, "val")]:
            dataset = Dataset(store, manifest.model_copy(update={"shards": shards}))
            loaders[source] = example_loader(
                dataset, "val", batch_size=_ROWS_AT_ONCE, rank=ranks.index, world_size=ranks.count
            )
    return loaders


def summed_loss(
    module: LossModule, objective: Objective, loader: Loader, layout: Layout, ranks: Ranks
) -> tuple[float, float]:
    """The loss of all rows on all ranks, without what a model adds to it, and the count that it is a mean over."""
    total, count = torch.zeros((), dtype=torch.float64, device=ranks.device), 0.0
    for items in loader:
        total += losses(module, objective, microbatches(items, layout, ranks.device), ranks).double().sum()
        count += objective.count(items.examples)
    loss, count = ranks.sum(float(total), count)
    return loss, count


@torch.no_grad()
def losses(module: LossModule, objective: Objective, batches: list[PackedBatch], ranks: Ranks) -> torch.Tensor:
    """[batches], with no dropout. All ranks call this."""
    was_training, filled = module.training, in_step_with_others(batches, module, ranks)
    module.eval()
    with module.quick_products():
        found = torch.stack([module(batch, objective).objective for batch in filled])
    module.train(was_training)
    return found[: len(batches)]
