"""Decodes an image's bytes. A build checks each image in the way that training will decode it."""

import base64
import io
import warnings
from typing import NamedTuple

from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from sft_core.errors import first_line

MOST_PIXELS, MOST_BYTES = 64_000_000, 64 << 20
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Of Pillow's other formats, some would start a program."""
_SWAPS_SIDES = (5, 6, 7, 8)
_THUMBNAIL = 256, 256


class BadImageError(Exception):
    """Its message says what is wrong and what to do, to follow the image's name."""

    def __init__(self, problem: str, remedy: str = "Replace it, or remove the record.") -> None:
        super().__init__(f"{problem}. {remedy}")


class Size(NamedTuple):
    width: int
    height: int


def check(data: bytes) -> Size:
    """Decodes all of it, since a header does not show that a file is cut. Gives its size when it is upright."""
    if not data:
        raise BadImageError("is empty")
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # Scripts and libraries often turn this on, for the whole process.
    try:
        with warnings.catch_warnings(action="ignore"), _open(data) as image:
            size = Size(*image.size)
            if size.width * size.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            is_reduced = image.draft(None, (1, 1))  # A JPEG is then decoded to an eighth of its sides.
            image.load()
            size = size if is_reduced else Size(*image.size)
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _SWAPS_SIDES
            ImageOps.exif_transpose(image, in_place=True)
            is_deep = image.mode.startswith(("I", "F"))
    except Image.DecompressionBombError:
        raise BadImageError(f"has over {MOST_PIXELS:,} pixels", "Scale it down.") from None
    except UnidentifiedImageError:
        raise BadImageError(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise a dozen kinds.
        raise BadImageError(f"is cut short or damaged ({first_line(error)})") from None
    if is_deep:  # Processors convert these by clipping at 255, which leaves a white picture.
        raise BadImageError("has over 8 bits of grey a pixel, which the model would not see", "Save it with 8 bits.")
    return Size(size.height, size.width) if is_turned else size


def decode(data: bytes) -> Image.Image:
    """Upright, as transformers loads an image. Of several frames, it is the first."""
    image = _open(data)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def media_type(data: bytes) -> str:
    """Such as image/png. A camera's JPEG with further frames is a JPEG to all but Pillow."""
    with _open(data) as image:
        return f"image/{'jpeg' if image.format == 'MPO' else str(image.format).lower()}"


def data_url(data: bytes) -> str:
    return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"


def thumbnail_url(data: bytes) -> str:
    image, file = decode(data).convert("RGBA"), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB").save(file, "JPEG")
    return data_url(file.getvalue())


def _open(data: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(data), formats=_FORMATS)
