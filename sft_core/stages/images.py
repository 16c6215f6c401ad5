"""The images stage: reads and checks each image of a record, and gives it its placeholder."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.images import INVALID_IMAGE, MARK, WITH_PATHS, Image, Reference
from sft_core.data.ledger import Ledger
from sft_core.data.records import Record
from sft_core.errors import RecordError
from sft_core.images import decoding
from sft_core.images.decoding import BadImageError
from sft_core.images.paths import ImageFolders, ImageRoot, OutsideRootError
from sft_core.images.processor import SavedProcessor
from sft_core.stages.base import RecordStage
from sft_core.store.archives import hash_image
from sft_core.store.remote import Access

_OUTSIDE = "records with an image outside the root"
_MANY, _FETCHED_AHEAD = 100, 8
_Known = dict[Reference, Image | BadImageError]


@dataclass(frozen=True)
class Images(RecordStage):
    name = "images"

    processor: SavedProcessor | None
    image_root: ImageRoot
    folders: ImageFolders | None = None
    """Set for each file."""

    def for_file(self, url: str, access: Access) -> Self:
        return replace(self, folders=self.image_root.for_file(url, access)) if self.processor else self

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        known: _Known = {}
        for records in batches:
            if self.processor and (given := [each for record in records for each in record.references]):
                known |= self._read([each for each in dict.fromkeys(given) if each not in known], ledger)
                records = [r for r in records if not r.references or _with_placeholders(r, known, ledger)]
                known = {path: found for path, found in known.items() if isinstance(path, str)}
            yield records

    def revised(self, totals: Ledger) -> Self:
        outside = totals.counts[_OUTSIDE]
        if outside > 1 and (outside >= _MANY or 2 * outside >= totals.evidence.counts[WITH_PATHS]):
            urls = totals.evidence.samples[_OUTSIDE].split("\n")[:-1] or ["/"]
            folder = os.path.commonprefix(urls).rpartition("/")[0] or "/"
            raise AmbiguousError(
                f"{outside:,} records name an image outside the folder that images are read from, such as {urls[0]}.",
                [Advice("If the records may name any file there", {"image_root": folder}, is_guess=False)],
            )
        return self

    def _read(self, references: list[Reference], ledger: Ledger) -> _Known:
        """Files are fetched a few at a time, and decoded one by one."""
        read: _Known = {}
        with ThreadPoolExecutor(_FETCHED_AHEAD) as threads:
            for first in range(0, len(references), _FETCHED_AHEAD):
                some = references[first : first + _FETCHED_AHEAD]
                for given, fetched in [(given, threads.submit(self._fetch, given, ledger)) for given in some]:
                    try:
                        read[given] = self._checked(*fetched.result(), ledger)
                    except BadImageError as error:
                        error.__context__ = None  # With the tracebacks, it would keep the bytes and the pixels.
                        read[given] = error.with_traceback(None)
        return read

    def _fetch(self, given: Reference, ledger: Ledger) -> tuple[Reference, bytes]:
        """Its source and its bytes."""
        if isinstance(given, bytes):
            return given, given
        assert self.folders
        found = self.folders.find(given)
        ledger.image_stamps[given] = str(found)
        if isinstance(found, BadImageError):
            raise found
        return found.url, self.folders.read(found)

    def _checked(self, source: Reference, data: bytes, ledger: Ledger) -> Image:
        assert self.processor
        size, processor = decoding.check(data), self.processor.load()
        text = processor.text_for(size)
        if not processor.knows_text_from_size:
            ledger.warn("this processor is run once for each size of image, to count its tokens, which is slow.")
        return Image(hash_image(data), len(data), source, text, processor.slots_in(text))


def _with_placeholders(record: Record, known: _Known, ledger: Ledger) -> bool:
    """False if the record is rejected. Its first image is its group, so that a picture stays on one side."""
    images = []
    for number, given in enumerate(record.references, 1):
        found = known[given]
        if isinstance(found, Image):
            images.append(found)
            continue
        if isinstance(found, OutsideRootError):
            ledger.counts[_OUTSIDE] += 1
            ledger.evidence.sample(_OUTSIDE, f"{found.url}\n")
        name = f'the image "{given[:200]}"' if isinstance(given, str) else f"image {number}"
        ledger.reject(record, RecordError(INVALID_IMAGE, f"{name} {found}"))
        return False
    for message in record.messages:
        text, *rest = message.content.split(MARK)
        message.images, images = tuple(images[: len(rest)]), images[len(rest) :]
        message.content = text + "".join(i.placeholder + after for i, after in zip(message.images, rest, strict=True))
    record.references, record.group = (), record.group or record.images[0].placeholder
    return True
