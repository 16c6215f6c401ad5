"""Frame stages. They have a module of their own so that workers, which run none, need not load polars."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sft_core.data.rows import Int64
from sft_core.data.words import Words
from sft_core.stages.base import Stage
from sft_core.store.manifest import CheckCounts

T = TypeVar("T")


class Contents(Protocol):
    """The cached records of a build, by their ids. The work on them is done in workers."""

    def scan(self, function: Callable[[Words], T], ids: Int64) -> list[T]:
        """Its results for the words of these records, a batch at a time and in order."""

    def texts(self, ids: list[int]) -> list[str]:
        """To show. Each is a record's longest row."""

    def with_rows(self, ids_hashes: list[int]) -> list[tuple[int, int]]:
        """Each record that has a row whose tokens have one of these hashes, with that hash."""


@dataclass
class Build:
    """What frame stages have of a build besides its keys, and what they tell its summary."""

    contents: Contents
    source_names: list[str]
    rows: pl.DataFrame
    """For each row, the `id` of its record and the hashes of its `targets`."""
    short_answers: pl.DataFrame
    """For each row that has one, the `id` of its record, and the hashes of the `question` and the `answer`."""
    images: pl.DataFrame
    """For each image of a row, the `id` of its record and half the hash of the `image`."""
    trained_targets: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Those that validation rows have as context only."""
    warnings: list[str] = field(default_factory=list)
    counts: dict[str, Any] = field(default_factory=dict)
    """Fields of `Counts`."""
    source_counts: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Fields of `SourceCounts`, by the index of the source."""
    checks: dict[int, dict[str, CheckCounts]] = field(default_factory=dict)
    """What the data checks that compare records found, by the index of the source."""
    shared: dict[str, Any] = field(default_factory=dict)
    """What one stage worked out and a later one needs too."""


class FrameStage(Stage):
    """Works on the keys of all records at once. A field that a source can set has a list, with an item a source."""

    @property
    def needs_words(self) -> bool:
        """Whether it will scan the contents."""
        return False

    @abstractmethod
    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        """Return the same records in the same order, with other values of `val` or `copies`, or some rejected.

        They are those that no stage has rejected so far, in input order, with these columns:

        id                    its place among all records that were read
        source                the index of its source
        file, line            its origin
        content_hash_hi, _lo  the hash of its content
        group, prompt_hash    the hashes of its group, and of its user turns
        messages_hash         the hash of its messages
        prefix_hashes         those of the shorter chats that open it
        rows, tokens          its size, with both sides of a pair, of which `trained` tokens are trained
        pin                   the `Pin` that it came with, and after the split the one that holds
        val                   whether it is on the validation side
        copies                how often it is written
        """


def reject(records: pl.DataFrame, where: pl.Expr, reason: str, detail: pl.Expr) -> pl.DataFrame:
    """How a frame stage rejects records. Where it calls this twice, a record keeps its first reason."""
    if "reason" not in records.columns:
        records = records.with_columns(reason=pl.lit(None, pl.String), detail=pl.lit(None, pl.String))
    return records.with_columns(
        reason=pl.col("reason").fill_null(pl.when(where).then(pl.lit(reason))),
        detail=pl.col("detail").fill_null(pl.when(where).then(detail)),
    )


def reject_each(records: pl.DataFrame, ids: pl.Series, reason: str, details: pl.Series) -> pl.DataFrame:
    detail = pl.col("id").replace_strict(ids, details, default=None, return_dtype=pl.String)
    return reject(records, detail.is_not_null(), reason, detail) if len(ids) else records


def origins(records: pl.DataFrame, ids: pl.Series) -> pl.Series:
    found = records["file", "line"][records["id"].search_sorted(ids)]
    return found.select(pl.format("{}:{}", "file", "line")).to_series()
