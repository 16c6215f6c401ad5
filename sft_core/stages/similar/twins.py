"""Finds the near twins of validation records, which must lie on the same side of the split as they do.

Twins share a MinHash bucket, are similar enough, and their answers share twice as many shingles as they differ in.
That depends on no third record, so appending never parts them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from sft_core.data.rows import Int64, offsets_of
from sft_core.data.words import Hashes, Words
from sft_core.stages.frames import Part, Records
from sft_core.stages.similar.index import band_keys, shared_buckets, words_of
from sft_core.stages.similar.shingles import Keys, is_in, twin_shingles, twin_sketch
from sft_core.store.tables import Table

_MOST_AT_ONCE = 4096
_LISTS = {"keys": pl.List(pl.UInt64), "whole": pl.List(pl.UInt32), "answers": pl.List(pl.UInt32)}
NO_CANDIDATES = pl.DataFrame(schema={"id": pl.Int64, **_LISTS})
"""A candidate has the `keys` of its bands, and the distinct shingles of its `whole` text and of its `answers`."""


def find_candidates(records: Records, threshold: float) -> tuple[pl.DataFrame, Table]:
    """The validation records that share a key with any record, and by part the training records that they do with."""
    own = records.collect(partial(_keys_of_validation, threshold), heavy=True)
    training = records.table(partial(_of_training, threshold), records.broadcast(own.select("key")), heavy=True)
    met = records.collect(
        lambda _, found, keys: keys.filter(pl.col("key").is_in(found["keys"].explode().implode())),
        training,
        records.broadcast(own.select("key").unique()),
    )
    ids = own.filter(pl.col("key").is_duplicated() | pl.col("key").is_in(met["key"].implode())).select("id").unique()
    if not len(ids):
        return NO_CANDIDATES, training
    return records.collect(partial(_of_ids, threshold), records.scatter(ids), heavy=True), training


def _keys_of_validation(threshold: float, part: Part) -> pl.DataFrame:
    return band_keys(part, part.records().filter("val")["id"], lambda words: twin_sketch(words, threshold))


def _of_training(threshold: float, part: Part, validation: pl.DataFrame) -> pl.DataFrame:
    found, wanted = [NO_CANDIDATES], np.unique(_low_half(validation["key"].to_numpy()))
    for words in words_of(part, part.records().filter(~pl.col("val"))["id"]):
        keys = twin_sketch(words, threshold)
        # Half of a key lets a few more through, whose whole keys then meet none.
        is_met = (is_in(_low_half(keys.ravel()), wanted).reshape(keys.shape) & (keys != 0)).any(0)
        if is_met.any():
            found.append(_candidates(words.of_records(is_met), keys[:, is_met]))
    return pl.concat(found)


def _low_half(keys: Keys) -> Hashes:
    return keys.astype(np.uint32)


def _of_ids(threshold: float, part: Part, ids: pl.DataFrame) -> pl.DataFrame:
    found = (_candidates(words, twin_sketch(words, threshold)) for words in words_of(part, ids["id"]))
    return pl.concat([NO_CANDIDATES, *found])


def _candidates(words: Words, keys: Keys) -> pl.DataFrame:
    def as_lists(rows: Sequence[NDArray[np.unsignedinteger]]) -> pa.Array:
        return pa.LargeListArray.from_arrays(offsets_of(list(map(len, rows))), np.concatenate(rows))

    columns = map(as_lists, (list(keys.T), *zip(*twin_shingles(words), strict=True)))
    return pl.DataFrame(pa.table({"id": words.ids, **dict(zip(_LISTS, columns, strict=True))}))


class Twins:
    """Compares some candidates with each other."""

    def __init__(self, candidates: pl.DataFrame, threshold: float) -> None:
        keys = np.array(_arrays(candidates["keys"]) or np.zeros((0, 1)), np.uint64)
        rows, self._buckets = shared_buckets(keys.T)
        involved = candidates[rows]
        self._threshold, self._ids = threshold, involved["id"].to_numpy()
        self._shingles = list(zip(_arrays(involved["whole"]), _arrays(involved["answers"]), strict=True))

    def matches(self, ids: pl.Series, among: pl.Series) -> pl.Series:
        """Those of the ids that have a twin among the others."""
        members: dict[int, list[int]] = defaultdict(list)
        for row, buckets in self._rows(among):
            for bucket in buckets:
                members[bucket].append(row)
        found = []
        for row, buckets in self._rows(ids):
            # There is no cap, under which new records could crowd out a twin. Mostly the first few hold one.
            lists = _in_growing_lists(chain.from_iterable(members.get(bucket, ()) for bucket in buckets))
            if any(self._similarities(row, others).max() >= self._threshold for others in lists):
                found.append(int(self._ids[row]))
        return pl.Series("id", found, pl.Int64)

    def _rows(self, ids: pl.Series) -> Iterator[tuple[int, list[int]]]:
        for row in np.flatnonzero(np.isin(self._ids, ids.to_numpy())).tolist():
            yield row, [bucket for bucket in self._buckets[row].tolist() if bucket >= 0]

    def _similarities(self, row: int, others: list[int]) -> NDArray[np.float64]:
        whole, answers = self._shingles[row]
        wholes, their_answers = zip(*(self._shingles[other] for other in others), strict=True)
        shared = _shared_counts(whole, wholes)
        differing = len(whole) + np.array(list(map(len, wholes))) - 2 * shared
        return np.where(2 * differing <= _shared_counts(answers, their_answers), shared / (shared + differing), 0)


def _arrays(lists: pl.Series) -> list[NDArray[Any]]:
    values = lists.rechunk().to_arrow().flatten().to_numpy()
    return np.split(values, np.cumsum(lists.list.len().to_numpy()))[:-1]


def _in_growing_lists(rows: Iterator[int]) -> Iterator[list[int]]:
    """Each row once."""
    seen, size = set[int](), 4
    while taken := set(islice(rows, size)):
        if new := sorted(taken - seen):
            yield new
        seen |= taken
        size = min(4 * size, _MOST_AT_ONCE)


def _shared_counts(shingles: Hashes, others: Sequence[Hashes]) -> Int64:
    is_shared = is_in(np.concatenate(others), shingles)
    return np.diff(offsets_of(is_shared)[offsets_of(list(map(len, others)))])
