"""Targets: the trained answers of a row, each known by a hash of the row's text up to its end.

Two rows share a target if they train the same answer after the same history, whatever its case and spacing. In a
validation row, all up to the last target that training shares becomes context.
"""

import re
import string
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sft_core.data.examples import Examples, Per
from sft_core.data.rows import IGNORED, Int32, Int64, offsets_of

NO_ANSWER = 0
"""Stands for the hash of what is trained before a row's first answer, as its prompt is under `train_on: everything`."""
_TO_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACES = string.whitespace.encode()
_SPLIT_AT = _SPACES + b"\x1c\x1d\x1e\x1f"
"""All of ASCII at which `str.split` splits."""
_ASCII = bytes(range(128))
ALREADY_FOLDED = re.compile(
    "[\xa1-\xb4\xb6-\xbf\xd7\xe0-\xff\u0430-\u045f\u2010-\u2027\u2030-\u205e\u20a0-\u20bf\u2190-\u22ff\u3001-\u3029"
    "\u3041-\u3096\u30a1-\u30ff\u4e00-\u9fff\uac00-\ud7a3\uff01-\uff20\U0001f300-\U0001faff]*+"
)
"""Common characters that are no spaces, and that neither NFC nor case folding changes, whatever stands beside them."""


class Targets(NamedTuple):
    """A list for each row."""

    hashes: list[list[int]]
    sizes: pa.Array
    """In tokens. A truncated row has fewer sizes than hashes."""


def folded(text: str) -> bytes:
    """Without its case, its white space and the way that its accents are encoded."""
    if text.isascii():
        return text.encode().translate(_TO_LOWER, _SPACES)
    data = text.encode("utf-8", "surrogatepass")
    if ALREADY_FOLDED.fullmatch(data.translate(None, _ASCII).decode("utf-8", "surrogatepass")):
        return data.translate(_TO_LOWER, _SPLIT_AT)
    return "".join(unicodedata.normalize("NFC", text).casefold().split()).encode("utf-8", "surrogatepass")


def count_shared(targets: pa.Array, trained: NDArray[np.uint64]) -> tuple[Int64, NDArray[np.bool_]]:
    """[rows]: how many of a row's targets become context, and whether those are all that it has."""
    counts = pc.list_value_length(targets).to_numpy()
    starts = offsets_of(counts)[:-1]
    hashes = pc.list_flatten(targets).to_numpy()
    places = np.arange(1, len(hashes) + 1) - np.repeat(starts, counts)
    shared = np.maximum.reduceat(np.where(np.isin(hashes, trained), places, 0), starts)
    return shared, shared == counts


def tokens_of_first(counts: Int64, sizes: pa.Array) -> Int32:
    """[rows]: the tokens in the first `counts` targets of each."""
    edges = offsets_of(pc.list_value_length(sizes).to_numpy())
    sums = offsets_of(pc.list_flatten(sizes).to_numpy())
    return np.asarray(sums[np.minimum(edges[:-1] + counts, edges[1:])] - sums[edges[:-1]], np.int32)


def with_context(examples: Examples, context: Int32) -> Examples:
    """The same examples, with the first `context` trained tokens of each untrained."""
    before = offsets_of(examples["labels"] != IGNORED)  # [tokens + 1]: how many are trained before each.
    limits = before[examples.offsets(Per.TOKEN)[:-1]] + context
    return examples.untrained(before[:-1] < np.repeat(limits, examples.lengths))
