"""Finds near-duplicates: MinHash bands give the candidates, and each pair is then compared exactly.

A copy may be removed, so `copies.py` judges it strictly, and by what is boilerplate in these records. Twins only
have to lie on one side of the split. That depends on no third record, so appending never parts them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.data.rows import Int64, offsets_of
from sft_core.data.words import Hashes, Words
from sft_core.stages.frames import Build, Contents
from sft_core.stages.similar.copies import Candidates, Compared, similarity
from sft_core.stages.similar.shingles import Keys, copy_sketch, distinct_shingles, is_in, twin_shingles, twin_sketch

T = TypeVar("T")
_SAMPLE, _BOILERPLATE_SHARE, _FEWEST_HOLDERS = 1000, 0.2, 5
_BUCKET_SIZE, _MOST_TRIES = 48, 16
"""They cap the search for a copy, so that a huge group of like records takes time in proportion to its size."""
_MOST_AT_ONCE = 4096
_MATCHES = {"id": pl.Int64, "twin": pl.Int64, "similarity": pl.Float64}
_Match = tuple[int, int, float]


class NearDuplicates:
    def __init__(self, records: pl.DataFrame, contents: Contents, threshold: float) -> None:
        self._records, self._contents, self._threshold = (
            records.select("id", "source", "content_hash_hi"),
            contents,
            threshold,
        )

    @classmethod
    def of(cls, records: pl.DataFrame, build: Build, threshold: float) -> "NearDuplicates":
        """One for a build. The first stage to ask has the most records."""
        if "near" not in build.shared:
            build.shared["near"] = cls(records, build.contents, threshold)
        return build.shared["near"]  # type: ignore[no-any-return]

    def matches(self, ids: pl.Series, among: pl.Series | None = None) -> pl.DataFrame:
        """The id, twin and similarity of those with a twin `among` others, or else of the copies of an earlier one."""
        if among is None:
            found = list(_Copies(self._records, ids, self._contents, self._threshold).matches())
        else:
            found = list(self._twins.matches(ids, among)) if len(ids) and len(among) else []
        return pl.DataFrame(found, _MATCHES, orient="row")

    @cached_property
    def _twins(self) -> "_Twins":
        return _Twins(self._records["id"], self._contents, self._threshold)


class _Copies:
    def __init__(self, records: pl.DataFrame, ids: pl.Series, contents: Contents, threshold: float) -> None:
        self._threshold, boilerplate = threshold, _boilerplate(records, contents)
        sketch = partial(copy_sketch, boilerplate=boilerplate, threshold=threshold)
        self._ids, self._buckets = _shared_buckets(_scan(contents, sketch, ids.to_numpy()))
        batches = _scan(contents, partial(Candidates.of, boilerplate=boilerplate), self._ids)
        places = [(batch, row) for batch in batches for row in range(len(batch.words.ids))]
        self._record = lru_cache(maxsize=2048)(lambda row: Compared(*places[row]))

    def matches(self) -> Iterator[_Match]:
        kept: dict[int, list[int]] = defaultdict(list)
        for row, buckets in enumerate(map(np.ndarray.tolist, self._buckets)):
            votes = Counter(chain.from_iterable(kept.get(bucket, ()) for bucket in buckets))
            same_words = kept.get(buckets[0], [])[:1]  # However large the crowd around it.
            for other in (*same_words, *(other for other, _ in votes.most_common(_MOST_TRIES))):
                if found := similarity(self._record(row), self._record(other), self._threshold):
                    yield int(self._ids[row]), int(self._ids[other]), found
                    break
            else:
                for members in (kept[bucket] for bucket in buckets if bucket >= 0):
                    members.append(row)
                    if len(members) > _BUCKET_SIZE:  # The first and the latest stay.
                        del members[_BUCKET_SIZE // 2]


class _Twins:
    """Twins share a bucket, are similar enough, and their answers share twice as many shingles as they differ in."""

    def __init__(self, ids: pl.Series, contents: Contents, threshold: float) -> None:
        self._threshold = threshold
        sketch = partial(twin_sketch, threshold=threshold)
        self._ids, self._buckets = _shared_buckets(_scan(contents, sketch, ids.to_numpy()))
        self._shingles = list(chain.from_iterable(_scan(contents, twin_shingles, self._ids)))

    def matches(self, ids: pl.Series, among: pl.Series) -> Iterator[_Match]:
        members: dict[int, list[int]] = defaultdict(list)
        for row, buckets in self._rows(among):
            for bucket in buckets:
                members[bucket].append(row)
        for row, buckets in self._rows(ids):
            # There is no cap, under which new records could crowd out a twin. Mostly the first few hold one.
            for others in _in_growing_lists(chain.from_iterable(members.get(bucket, ()) for bucket in buckets)):
                scores = self._similarities(row, others)
                if scores.max() >= self._threshold:
                    yield int(self._ids[row]), int(self._ids[others[scores.argmax()]]), float(scores.max())
                    break

    def _rows(self, ids: pl.Series) -> Iterator[tuple[int, list[int]]]:
        for row in np.flatnonzero(np.isin(self._ids, ids.to_numpy())).tolist():
            yield row, [bucket for bucket in self._buckets[row].tolist() if bucket >= 0]

    def _similarities(self, row: int, others: list[int]) -> NDArray[np.float64]:
        whole, answers = self._shingles[row]
        wholes, their_answers = zip(*(self._shingles[other] for other in others), strict=True)
        shared = _shared_counts(whole, wholes)
        differing = len(whole) + np.array(list(map(len, wholes))) - 2 * shared
        return np.where(2 * differing <= _shared_counts(answers, their_answers), shared / (shared + differing), 0)


def _scan(contents: Contents, function: Callable[[Words], T], ids: Int64) -> list[T]:
    """The same words about another picture are no copy."""
    return contents.scan(partial(_bound_to_images, function), ids)


def _bound_to_images(function: Callable[[Words], T], words: Words) -> T:
    return function(words.bound_to_images())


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


def _boilerplate(records: pl.DataFrame, contents: Contents) -> Hashes:
    """The shingles in over a fifth of any source, by a sample that the hashes of all its records choose."""
    distinct = records.select("id", "source", "content_hash_hi").unique(["source", "content_hash_hi"], keep="first")
    sample = distinct.filter(pl.col("content_hash_hi").rank("ordinal").over("source") <= _SAMPLE).sort("id")
    shingles = dict(chain.from_iterable(_scan(contents, distinct_shingles, sample["id"].to_numpy())))
    found = [np.zeros(0, np.uint32)]
    for _, own in sample.group_by("source"):
        values, holders = np.unique(np.concatenate([shingles[number] for number in own["id"]]), return_counts=True)
        found.append(values[(holders > _BOILERPLATE_SHARE * len(own)) & (holders >= _FEWEST_HOLDERS)])
    return np.unique(np.concatenate(found))


def _shared_buckets(sketches: list[tuple[Int64, Keys]]) -> tuple[Int64, Int64]:
    """The ids of the records that share a key with any other, and their buckets: [records, bands], or -1.

    A sketch is the ids of some records, and their keys: [bands, records]. The key 0 is none.
    """
    if not sketches:
        return np.zeros(0, np.int64), np.zeros((0, 1), np.int64)
    ids, bands = np.concatenate([ids for ids, _ in sketches]), len(sketches[0][1])
    shared = []
    for band in range(bands):
        keys = pl.Series(np.concatenate([keys[band] for _, keys in sketches]))
        rows = (keys.is_duplicated() & (keys != 0)).arg_true()
        shared.append((rows.to_numpy(), keys.gather(rows).rank("dense").to_numpy().astype(np.int64) * bands + band))
    involved = np.unique(np.concatenate([rows for rows, _ in shared]))
    buckets = np.full((len(involved), bands), -1, np.int64)
    for band, (rows_in_band, numbers) in enumerate(shared):
        buckets[np.searchsorted(involved, rows_in_band), band] = numbers
    return ids[involved], buckets
