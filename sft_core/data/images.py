"""An image in a record, and in a row.

In a message an image is a placeholder that spells the hash of its bytes. So every hash of the text counts the image,
and no stage that handles text needs to know of it. In a row it is a value of the column `images`.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

IMAGE_FILES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif"),
    *(".heic", ".heif", ".jxl", ".jp2", ".dcm", ".ppm", ".pgm"),  # These cannot be decoded, and reject their record.
)
INVALID_IMAGE = "invalid_image"
NO_PROCESSOR = "The tokenizer has no image processor. To train on images, name a model that has one."
WITH_PATHS = "records with paths of images"
"""A count in the evidence of a source."""
MARK = "\udfff"
"""Stands for an image before it is read, and while a template is rendered. No valid text holds a lone surrogate."""
PLACEHOLDER = re.compile("\ufdd0([0-9a-f]{32})\ufdd1")
Reference = str | bytes
"""How a record gives an image: as a path or a URL, or as its bytes."""


class Image(NamedTuple):
    """One that has been read and checked."""

    hash: str
    size: int
    """In bytes."""
    source: Reference
    """The URL of its file, or its bytes."""
    text: str
    """What the processor writes in place of the template's image token."""
    slots: int
    """How many tokens of that the model fills with the image's features."""

    @property
    def placeholder(self) -> str:
        return placeholder_of(self.hash)


def placeholder_of(image_hash: str) -> str:
    return f"\ufdd0{image_hash}\ufdd1"


def replace_placeholders(text: str, images: Iterable[Image], by: str) -> str:
    for image in images:
        text = text.replace(image.placeholder, by)
    return text


ImageValues = NDArray[np.uint64]
"""[images, WIDTH]: some values of the column. A hash and the name of an archive each take two numbers."""
HASH, POSITION, ARCHIVE, OFFSET, SIZE, WIDTH = slice(0, 2), 2, slice(3, 5), 5, 6, 7
CONTENT, PLACE = slice(0, 3), slice(3, 6)
"""Which image it is, and where its first slot lies in the row; and where it is stored, which only a shard says."""
NO_IMAGES: ImageValues = np.zeros((0, WIDTH), np.uint64)


def as_numbers(keys: Iterable[str]) -> NDArray[np.uint64]:
    """From hashes of 32 hex digits, to [hashes, 2]."""
    return np.frombuffer(bytes.fromhex("".join(keys)), ">u8").astype(np.uint64).reshape(-1, 2)


def as_keys(numbers: NDArray[np.uint64]) -> list[str]:
    """The inverse of `as_numbers`."""
    return numbers.astype(">u8").tobytes().hex(" ", 16).split()


class StoredImage(NamedTuple):
    """A value of the column, as a shard has it."""

    hash: str
    position: int
    file: str
    offset: int
    size: int


def archive_path(key: str) -> str:
    return f"images/{key}.tar"


def stored_images(values: ImageValues) -> list[StoredImage]:
    files = map(archive_path, as_keys(values[:, ARCHIVE]))
    position, offset, size = values[:, [POSITION, OFFSET, SIZE]].T.tolist()
    return list(map(StoredImage, as_keys(values[:, HASH]), position, files, offset, size))


def image_values(images: list[StoredImage]) -> ImageValues:
    """The inverse of `stored_images`."""
    values = np.zeros((len(images), WIDTH), np.uint64)
    values[:, HASH] = as_numbers(image.hash for image in images)
    values[:, ARCHIVE] = as_numbers(image.file.removeprefix("images/").removesuffix(".tar") for image in images)
    values[:, [POSITION, OFFSET, SIZE]] = np.reshape([(i.position, i.offset, i.size) for i in images], (-1, 3))
    return values
