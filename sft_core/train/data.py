"""The data of a run: its loaders, and which of their batches each step takes."""

import contextlib
import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sft_core.config.training import Training
from sft_core.data.model_rows import chosen_sides
from sft_core.errors import SftError
from sft_core.images.reader import ImageReader
from sft_core.loader.batches import Batches, Items
from sft_core.loader.cache import ExtraColumns
from sft_core.loader.dataset import Dataset, example_loader
from sft_core.loader.loader import Loader, differences
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks
from sft_core.train.missing_scores import Wanted
from sft_core.train.validation import validation_loaders


@dataclass(frozen=True)
class TrainingData:
    store: Store
    manifest: Manifest
    train: Loader
    val: dict[str, Loader]
    global_batch_size: int
    steps: int
    dropped_steps: int
    """Earlier releases dropped an epoch's last, smaller step. Epochs that ended in that way are done."""

    def position(self, step: int) -> tuple[int, int]:
        """The loader's epoch and step for the batch that follows `step` others."""
        return divmod(step + self.dropped_steps, len(self.train))

    def loader_state(self, step: int) -> dict[str, Any]:
        """After `step` steps. The loader itself has read further."""
        epoch, place = self.position(step)
        return self.train.state_dict() | {"epoch": epoch, "step": place}

    @property
    def images(self) -> ImageReader | None:
        return ImageReader.of(self.store, self.manifest)

    @property
    def epochs(self) -> float:
        """How many times the run reads the training rows."""
        assert isinstance(self.train.dataset, Batches)
        whole, steps = self.position(self.steps)
        with contextlib.closing(self.train.dataset) as batches:
            return whole + steps * self.global_batch_size / batches.item_count

    def rows_of_the_run(self) -> Wanted:
        """The validation rows, and those training rows that its steps read."""
        assert isinstance(self.train.dataset, Batches)
        is_short = self.steps < len(self.train)
        return Wanted(self.store, self.manifest.shards, self.train.dataset.rows_in(self.steps) if is_short else {})

    def add_columns(self, columns: ExtraColumns) -> None:
        for loader in (self.train, *self.val.values()):
            assert isinstance(loader.dataset, Batches)
            loader.dataset.close()
            loader.dataset.extra = columns


def open_data(
    store: Store, manifest: Manifest, settings: Training, ranks: Ranks, steps_done: int, place: Mapping[str, Any] | None
) -> TrainingData:
    """`place` is the loader's state after the steps that are done."""
    global_batch_size = settings.rows_per_step(ranks.count)
    size, rest = divmod(global_batch_size, ranks.count)
    if rest:
        raise SftError(
            f"--global-batch-size {global_batch_size} cannot be shared by {ranks.count} processes. "
            "Use a multiple of that."
        )
    images = ImageReader.of(store, manifest)
    view = partial(_view, manifest.kind == "pairs" and settings.objective == "sft", images)
    train = example_loader(
        Dataset(store, manifest),
        "train",
        batch_size=size,
        batching=settings.batching,
        seed=settings.seed,
        rank=ranks.index,
        world_size=ranks.count,
        view=view,
        num_workers=settings.loader_workers,
        worker_init_fn=_ignore_sigterm,
    )
    if not len(train):
        raise SftError(f"{store.root} has no training rows. Run `sft prepare` with a source that is trained.")
    dropped = 0
    if place and not differences(place, train.state_dict()):
        dropped = place["epoch"] * len(train) + place["step"] - steps_done
        train.load_state_dict(place)
    epochs = settings.epochs or (math.inf if settings.max_steps else 1)
    steps = int(min(epochs * len(train) - dropped, settings.max_steps or math.inf))
    val = validation_loaders(store, manifest, ranks, view)
    return TrainingData(store, manifest, train, val, global_batch_size, steps, dropped)


def _view(only_chosen: bool, images: ImageReader | None, items: Items) -> Items:
    """This runs in the loader's workers, or else in the thread that reads ahead of the step."""
    examples = chosen_sides(items.examples) if only_chosen else items.examples
    return Items(examples, items.sizes, images.decode_each(examples.images.values, {}) if images else {})


def _ignore_sigterm(worker: int) -> None:
    """Schedulers signal a job's every process. Loader workers must live until the step is done and saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
