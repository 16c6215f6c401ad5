"""The validation loss, by the same paths as training."""

from collections.abc import Callable, Iterator

import torch

from sft_core.data.examples import Examples
from sft_core.data.rows import Int64
from sft_core.loader.batches import Items
from sft_core.loader.dataset import Dataset, example_loader
from sft_core.loader.loader import Loader
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store
from sft_core.train.batching import Layout, PackedBatch, lay_out, split
from sft_core.train.distributed import Ranks
from sft_core.train.model.loss_module import LossModule
from sft_core.train.objectives import Objective
from sft_core.train.objectives.sft import SFT_BY_EXAMPLE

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
    losses_of: Callable[[Items], torch.Tensor], objective: Objective, loader: Loader, ranks: Ranks
) -> tuple[float, float]:
    """The loss of all rows on all ranks, and the count that it is a mean over."""
    total, count = torch.zeros((), dtype=torch.float64, device=ranks.device), 0.0
    for items in loader:
        total += losses_of(items).double().sum()
        count += objective.count(items.examples)
    loss, count = ranks.sum(float(total), count)
    return loss, count


@torch.no_grad()
def losses(module: LossModule, objective: Objective, batches: list[PackedBatch]) -> torch.Tensor:
    """[batches], with no dropout, and without what a model adds to its loss."""
    was_training = module.training
    try:
        with module.eval().quick_products():
            return torch.stack([module(batch, objective).objective for batch in batches])
    finally:
        module.train(was_training)


def row_losses(module: LossModule, examples: Examples, layout: Layout) -> Iterator[tuple[Int64, list[float]]]:
    """For each pass, the places of its examples, and the summed loss of each."""
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        some = examples.take(range(start, min(start + _ROWS_AT_ONCE, len(examples))))
        for rows in split(Items(some, [1] * len(some)), layout):
            batch = lay_out(some.take(rows), layout).to(module.device)
            yield start + rows, losses(module, SFT_BY_EXAMPLE, [batch])[0].tolist()
