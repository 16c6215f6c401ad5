"""Finds the copies among records: MinHash bands give the candidates, and each pair is then compared exactly.

A copy may be removed, so `copies.py` judges it strictly, and by what is boilerplate in these records. Each record is
compared with earlier ones that were kept, so records that shared bands connect go to one task, which takes them in
order. No other record can affect them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from sft_core.data.rows import Int64
from sft_core.data.words import Hashes, Words
from sft_core.stages.frames import Part, Records
from sft_core.stages.similar.copies import Candidates, Compared, similarity
from sft_core.stages.similar.shingles import Keys, band_shape, copy_sketch, distinct_shingles
from sft_core.store.tables import Table

_SAMPLE, _BOILERPLATE_SHARE, _FEWEST_HOLDERS = 1000, 0.2, 5
_BUCKET_SIZE, _MOST_TRIES = 48, 16
"""They cap the search for a copy, so that a huge group of like records takes time in proportion to its size."""
_BATCH_RECORDS = 1000
_MATCHES = {"id": pl.Int64, "line": pl.Int64, "twin": pl.Int64, "twin_line": pl.Int64, "similarity": pl.Float64}


def find_copies(records: Records, all_records: Records, threshold: float) -> Table:
    """The `id` and `line` of each copy, the `twin` that is kept with its `twin_line`, their `similarity`, and the
    `size` of that twin's group. Boilerplate is learned from `all_records`."""
    boilerplate, count = _boilerplate(all_records), records.count()
    buckets = records.buckets_for(count * (1 + band_shape(threshold)[0]))
    bands = records.shuffle(partial(_band_keys, boilerplate, threshold), on="key", buckets=buckets, heavy=True)
    components = _components(records, bands.decide(_links))
    if not components.rows:
        return records.scatter(_with_sizes([]))
    buckets = math.ceil(len(records.parts) * components.rows / count)  # Each gets about the words of a part.
    candidates = records.shuffle(_with_words, components, on="component", buckets=buckets, heavy=True)
    return candidates.decide(partial(_copies, boilerplate, threshold), heavy=True)


def words_of(part: Part, ids: pl.Series) -> Iterator[Words]:
    """The words of these records, bound to their images: the same words about another picture are no copy."""
    return (words.bound_to_images() for words in part.words(ids))


def band_keys(part: Part, ids: pl.Series, sketch: Callable[[Words], Keys]) -> pl.DataFrame:
    """The `id` and `key` of each band of these records."""
    found = [pl.DataFrame(schema={"id": pl.Int64, "key": pl.UInt64})]
    for words in words_of(part, ids):
        keys = sketch(words)
        found.append(pl.DataFrame({"id": np.tile(words.ids, len(keys)), "key": keys.ravel()}))
    return pl.concat(found, rechunk=True).filter(pl.col("key") != 0)


def shared_buckets(keys: Keys) -> tuple[Int64, Int64]:
    """The places of the records that share a key with any other, and their buckets: [records, bands], or -1.

    `keys` is [bands, records]. The key 0 is none.
    """
    shared = []
    for band, own in enumerate(map(pl.Series, np.ascontiguousarray(keys))):
        rows = (own.is_duplicated() & (own != 0)).arg_true()
        shared.append((rows.to_numpy(), own.gather(rows).rank("dense").to_numpy().astype(np.int64) * len(keys) + band))
    involved = np.unique(np.concatenate([rows for rows, _ in shared])).astype(np.int64)
    buckets = np.full((len(involved), len(keys)), -1, np.int64)
    for band, (rows_in_band, numbers) in enumerate(shared):
        buckets[np.searchsorted(involved, rows_in_band), band] = numbers
    return involved, buckets


def _boilerplate(records: Records) -> Hashes:
    """The shingles in over a fifth of any source, by a sample that the hashes of all its records choose."""
    sample = _sample(records.collect(lambda part: _sample(part.records())))

    def shingles_of(part: Part, own: pl.DataFrame) -> list[tuple[int, Hashes]]:
        return [pair for words in words_of(part, own["id"]) for pair in distinct_shingles(words)]

    shingles = dict(chain.from_iterable(records.map(shingles_of, records.scatter(sample), heavy=True)))
    found = [np.zeros(0, np.uint32)]
    for _, own in sample.group_by("source"):
        values, holders = np.unique(np.concatenate([shingles[number] for number in own["id"]]), return_counts=True)
        found.append(values[(holders > _BOILERPLATE_SHARE * len(own)) & (holders >= _FEWEST_HOLDERS)])
    return np.unique(np.concatenate(found))


def _sample(records: pl.DataFrame) -> pl.DataFrame:
    distinct = records.select("id", "source", "content_hash_hi").unique(["source", "content_hash_hi"], keep="first")
    return distinct.filter(pl.col("content_hash_hi").rank("ordinal").over("source") <= _SAMPLE).sort("id")


def _band_keys(boilerplate: Hashes, threshold: float, part: Part) -> pl.DataFrame:
    """Equal keys of different bands only bring more records to one task."""
    return band_keys(part, part.records()["id"], lambda words: copy_sketch(words, boilerplate, threshold))


def _links(bands: pl.DataFrame) -> pl.DataFrame:
    """Each record that shares a key, with the `first` one that has it."""
    shared = bands.filter(pl.col("key").is_duplicated())
    return shared.select("id", first=pl.col("id").min().over("key")).unique()


def _components(records: Records, links: Table) -> Table:
    """The `id` of each linked record, with the first of all that it is connected to as its `component`.

    This is union-find in the driver, over one part's links at a time. The memory of records with no link stays unused.
    """
    links = records.table(lambda _, own: own.unique(), links) if links.rows else links
    to_parent = np.zeros(records.parts[-1].end_id if links.rows else 0, np.int64)  # [records]: 0 for a root.

    def roots(ids: Int64) -> Int64:
        found = ids
        while (steps := to_parent[found]).any():
            to_parent[found[steps > 0]] += to_parent[(found - steps)[steps > 0]]  # Halves the path.
            found = found - to_parent[found]
        return found

    for own in map(records.scratch.read, links.slots):
        ends = own["id"].to_numpy(), own["first"].to_numpy()
        while len(ends[0]):
            one, other = map(roots, ends)
            ends = later, earlier = np.maximum(one, other)[one != other], np.minimum(one, other)[one != other]
            np.maximum.at(to_parent, later, later - earlier)
    linked = (own["id"].unique().to_numpy() for own in map(records.scratch.read, links.slots))
    frames = (pl.DataFrame({"id": ids, "component": roots(ids)}) for ids in linked)
    return Table.of([records.scratch.cut(frame, records.to_parts) for frame in frames], len(records.parts))


def _with_words(part: Part, components: pl.DataFrame) -> pl.DataFrame:
    batches = [Words.of([]), *words_of(part, components["id"])]
    words = pl.concat([pl.DataFrame(batch.to_table()) for batch in batches], how="vertical_relaxed")
    lines = part.records()["id", "line"]
    return words.join(components, on="id", maintain_order="left").join(lines, on="id", maintain_order="left")


def _copies(boilerplate: Hashes, threshold: float, candidates: pl.DataFrame) -> pl.DataFrame:
    if not len(candidates):
        return _with_sizes([])
    batches = [Words.from_table(own.to_arrow(), 0) for own in candidates.iter_slices(_BATCH_RECORDS)]
    rows, buckets = shared_buckets(np.hstack([copy_sketch(words, boilerplate, threshold) for words in batches]))
    prepared, origins = [Candidates.of(words, boilerplate) for words in batches], candidates["id", "line"][rows].rows()

    @lru_cache(maxsize=2048)
    def record(row: int) -> Compared:
        batch, place = divmod(int(rows[row]), _BATCH_RECORDS)
        return Compared(prepared[batch], place)

    kept: dict[int, list[int]] = defaultdict(list)
    matches = []
    for row, own in enumerate(map(np.ndarray.tolist, buckets)):
        votes = Counter(chain.from_iterable(kept.get(bucket, ()) for bucket in own))
        same_words = kept.get(own[0], [])[:1]  # However large the crowd around it.
        for other in (*same_words, *(other for other, _ in votes.most_common(_MOST_TRIES))):
            if found := similarity(record(row), record(other), threshold):
                matches.append((*origins[row], *origins[other], found))
                break
        else:
            for members in (kept[bucket] for bucket in own if bucket >= 0):
                members.append(row)
                if len(members) > _BUCKET_SIZE:  # The first and the latest stay.
                    del members[_BUCKET_SIZE // 2]
    return _with_sizes(matches)


def _with_sizes(matches: list[tuple[Any, ...]]) -> pl.DataFrame:
    return pl.DataFrame(matches, _MATCHES, orient="row").with_columns(size=pl.len().over("twin"))
