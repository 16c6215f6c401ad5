"""How many bytes each row of an Arrow batch takes once it is unpacked, found without unpacking it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sft_core.data.rows import Int64, offsets_of

_LISTS = (pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray, pa.FixedSizeListArray)
_TEXTS = (pa.StringArray, pa.LargeStringArray, pa.BinaryArray, pa.LargeBinaryArray, pa.FixedSizeBinaryArray)


def row_sizes(columns: list[pa.Array], rows: int) -> Int64:
    return sum(map(_sizes, columns), np.zeros(rows, np.int64))


def longest_entry(values: pa.Array) -> int:
    """The size of the longest value in any dictionary of the array, whether its rows use that value or not."""
    if isinstance(values, pa.DictionaryArray):
        return int(_sizes(values.dictionary).max(initial=0))
    if isinstance(values, pa.StructArray):
        return max(map(longest_entry, values.flatten()), default=0)
    return longest_entry(values.values) if isinstance(values, _LISTS) else 0


def _sizes(values: pa.Array) -> Int64:
    """Every value counts one byte more, as it does for its separator in a text file."""
    if isinstance(values, _TEXTS):
        return _numbers(pc.binary_length(values)) + 1
    if isinstance(values, pa.StringViewArray | pa.BinaryViewArray) and len(values):
        views = np.frombuffer(values.buffers()[1], np.int32, 4 * len(values), 16 * values.offset)
        return views[::4] * _numbers(values.is_valid()) + 1  # Each view starts with its length.
    if isinstance(values, pa.DictionaryArray) and len(values.dictionary):
        return _sizes(values.dictionary)[_numbers(values.indices)] * _numbers(values.is_valid())
    if isinstance(values, pa.ExtensionArray):
        return _sizes(values.storage)
    if isinstance(values, pa.StructArray):
        return row_sizes(values.flatten(), len(values))
    if isinstance(values, pa.MapArray):
        return np.diff(offsets_of(_sizes(values.values))[_numbers(values.offsets)]) + 1
    if isinstance(values, _LISTS):
        edges = offsets_of(_numbers(pc.list_value_length(values)))
        return np.diff(offsets_of(_sizes(values.flatten()))[edges]) + 1
    return np.full(len(values), 1 + values.nbytes // max(1, len(values)))


def _numbers(values: pa.Array) -> Int64:
    return np.asarray(values.cast(pa.int64()).fill_null(0).to_numpy())
