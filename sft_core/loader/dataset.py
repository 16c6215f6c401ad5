"""Reading a published dataset."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from sft_core.config.training import Batching
from sft_core.data.hashing import sha256
from sft_core.errors import DamagedError, SftError, require_extra
from sft_core.images.reader import ImageReader
from sft_core.store.lease import reading
from sft_core.store.manifest import File, Manifest, Shard, read_manifest
from sft_core.store.rows import has_weights
from sft_core.store.storage import Store

if TYPE_CHECKING:
    from sft_core.loader.batches import Items
    from sft_core.loader.loader import Loader


def open_dataset(url: str | os.PathLike[str], version: str | None = None) -> "Dataset":
    """Open the latest version, or a named one. Later builds do not change what it reads."""
    store = Store(url)
    return Dataset(store, read_manifest(store, version))


class Dataset:
    """One version of a dataset. Get it from `open_dataset`."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest

    def __repr__(self) -> str:
        return f"open_dataset({self._store.root!r}, version={self.version!r})"

    @property
    def version(self) -> str:
        return self._manifest.version

    def files(self, split: str = "train") -> list[str]:
        """The URLs of a split's Parquet shards."""
        return [self._store.url(shard.path) for shard in shards_of(self._manifest, split)]

    def tokenizer(self) -> Any:
        """The transformers tokenizer that made the ids, with the chat template and any tokens that were added."""
        from transformers import TokenizersBackend

        with tempfile.TemporaryDirectory() as folder:
            for file in self._manifest.tokenizer.files:
                path = Path(folder, *[step for step in file.path.split("/")[2:] if step != ".."])
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(read_file(self._store, file))
            return TokenizersBackend.from_pretrained(folder)  # Any other class would rebuild it from its vocabulary.

    def loader(
        self,
        split: str = "train",
        batch_size: int = 8,
        batching: Batching = "padding",
        seed: int = 0,
        num_workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        pad_to_max_length: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: Literal["right", "left"] = "right",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        pin_memory: bool = False,
        multiprocessing_context: Any = None,
    ) -> "Loader":
        """A resumable torch DataLoader of one rank's batches. docs/loading.md explains the options."""
        require_extra("train", "torch")
        from sft_core.loader.collate import Collator, packed_view, padded_view, view_with_images

        collator = Collator(
            self._manifest.tokenizer.pad_id,
            pad_to_length=self._manifest.max_length if pad_to_max_length or batching == "packing" else None,
            pad_to_multiple_of=pad_to_multiple_of,
            padding_side=padding_side,
        )
        view = partial(packed_view if batching == "packing" else padded_view, collator)
        if images := ImageReader.of(self._store, self._manifest):
            view = partial(view_with_images, images, collator, batching == "packing")
        return example_loader(
            self,
            split,
            batch_size=batch_size,
            batching=batching,
            seed=seed,
            rank=rank,
            world_size=world_size,
            view=view,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            num_workers=num_workers,
            pin_memory=pin_memory,
            multiprocessing_context=multiprocessing_context,
        )


def example_loader(
    dataset: Dataset,
    split: str,
    *,
    batch_size: int = 8,
    batching: Batching = "padding",
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    view: "Callable[[Items], Any] | None" = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    **options: Any,
) -> "Loader":
    """A loader of one rank's `Items`, or of what `view` makes of each. Further options go to the DataLoader."""
    from sft_core.loader.batches import Batches, Ordering
    from sft_core.loader.cache import default_folder
    from sft_core.loader.loader import Loader, find_rank

    if batching not in get_args(Batching):
        raise SftError(f'batching is "{batching}". Use one of: {", ".join(get_args(Batching))}.')
    if batch_size < 1:
        raise SftError(f"batch_size is {batch_size}. Use 1 or more.")
    rank, world_size = find_rank(rank, world_size)
    manifest = dataset._manifest
    if batching == "packing" and manifest.kind == "pairs":
        raise SftError('Pairs cannot be packed, since their two sides differ in length. Set batching to "bucketing".')
    batches = Batches(
        dataset._store,
        shards_of(manifest, split),
        manifest.max_length,
        Ordering(manifest.version, split, batching, int(seed), batch_size * world_size),
        first=rank * batch_size,
        last=(rank + 1) * batch_size,
        view=view,
        cache_dir=Path(cache_dir) if cache_dir else default_folder(),
        cache_bytes=cache_bytes,
    )
    return Loader(batches, **options)


def in_use(dataset: Dataset) -> AbstractContextManager[None]:
    """Keeps `sft gc` off the dataset's version."""
    return reading(dataset._store, dataset.version)


def meaning_beyond_labels(dataset: Dataset) -> str | None:
    """In words, what a loss of `input_ids` and `labels` alone would miss."""
    by_kind = {"pairs": "rejected answers", "labelled": "answers that are labelled good or bad"}
    manifest = dataset._manifest
    return by_kind.get(manifest.kind) or ("loss weights" if has_weights(dataset._store, manifest) else None)


def shards_of(manifest: Manifest, split: str) -> list[Shard]:
    if split not in manifest.splits:
        raise SftError(f'There is no split "{split}". Use {" or ".join(manifest.splits)}.')
    return [shard for shard in manifest.shards if shard.split == split]


def read_file(store: Store, file: File) -> bytes:
    data = store.read_if_present(file.path)
    if data is None or sha256(data) != file.sha256:
        raise DamagedError(f"{store.url(file.path)} is missing or damaged. Run `sft prepare` again to repair it.")
    return data
