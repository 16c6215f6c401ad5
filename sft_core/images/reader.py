"""Reads the images of a published version."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sft_core.data.images import ImageValues, StoredImage, stored_images
from sft_core.images.decoding import decode
from sft_core.images.processor import Arrays, Processor, SavedProcessor
from sft_core.store.archives import read_image
from sft_core.store.manifest import Manifest
from sft_core.store.storage import Store

Decoded = dict[str, Arrays]
"""The pixels of single images, by their hashes."""
_THREADS = 8


@dataclass(frozen=True)
class ImageReader:
    """It can be sent to a loader's workers, each of which loads the processor on first use."""

    store: Store
    saved: SavedProcessor

    @classmethod
    def of(cls, store: Store, manifest: Manifest) -> "ImageReader | None":
        """None for a version that has no image."""
        url = store.url(f"tokenizers/{manifest.tokenizer.key}/tokenizer.json")
        return cls(store, SavedProcessor(info=manifest.processor, tokenizer_url=url)) if manifest.processor else None

    @property
    def processor(self) -> Processor:
        return self.saved.load()

    def read(self, images: Sequence[StoredImage]) -> list[bytes]:
        with ThreadPoolExecutor(_THREADS) as threads:
            return list(threads.map(lambda image: read_image(self.store, image), images))

    def pixels(self, images: Sequence[StoredImage]) -> Arrays:
        """Of the images of one sequence."""
        return self.processor.pixels(list(map(decode, self.read(images))))

    def decode_each(self, values: ImageValues, known: Decoded) -> Decoded:
        """Those that are not `known`, each once."""
        images = {image.hash: image for image in stored_images(values) if image.hash not in known}
        found = zip(images, self.read(list(images.values())), strict=True)
        return {name: self.processor.pixels([decode(data)]) for name, data in found}
