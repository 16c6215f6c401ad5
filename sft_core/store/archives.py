"""Archives: the plain tar files under `images/` that hold a dataset's images, each as it came and named by its hash.

A shard says where in which archive an image lies. That follows from the sizes of the images before it, so shards and
archives can be written at the same time.
"""

import io
import tarfile
from collections.abc import Iterable

from pydantic import BaseModel

from sft_core.data.hashing import sha256
from sft_core.data.images import StoredImage
from sft_core.data.rows import Int64, offsets_of
from sft_core.errors import DamagedError
from sft_core.store.manifest import File
from sft_core.store.storage import Store


class ArchiveNote(BaseModel):
    """In the cache, under the archive's key."""

    file: File
    fingerprint: str


def hash_image(data: bytes) -> str:
    return sha256(data)[:32]


def offsets_in_archive(sizes: Int64) -> Int64:
    """Each image has a block for its header, and is padded to whole blocks."""
    return offsets_of(tarfile.BLOCKSIZE + sizes + -sizes % tarfile.BLOCKSIZE)[:-1] + tarfile.BLOCKSIZE


def serialize(images: Iterable[tuple[str, bytes]]) -> bytes:
    """From the name and the bytes of each."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in images:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def read_image(store: Store, image: StoredImage) -> bytes:
    try:
        data = store.read(image.file, image.offset, image.offset + image.size)
        if hash_image(data) == image.hash:
            return data
        problem = f"is damaged at bytes {image.offset} to {image.offset + image.size}"
    except FileNotFoundError:
        problem = "is missing"
    raise DamagedError(f"The archive {store.url(image.file)} {problem}. Run `sft prepare` again to repair it.")
