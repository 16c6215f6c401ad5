"""The decontaminate stage: removes each record that holds an item of a benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.config.recipe import Side
from sft_core.data.records import Benchmark
from sft_core.data.words import Words
from sft_core.stages.frames import Build, FrameStage, origins, reject_each
from sft_core.stages.similar.comparison import compare
from sft_core.stages.similar.overlap import ItemIndex, find_overlaps
from sft_core.store.manifest import BenchmarkCounts, SimilarPair

_EXAMPLES = 6
_NOTABLE_SHARE = 0.1
_OVERLAPS = {"id": pl.Int64, "item": pl.Int64, "share": pl.Float64}


@dataclass(frozen=True)
class Decontaminate(FrameStage):
    name = "decontaminate"
    expected_reasons = ("contaminated",)

    decontaminate: list[Benchmark]
    split: list[Side | None]

    @property
    def needs_words(self) -> bool:
        return bool(self.decontaminate)

    def run(self, records: pl.DataFrame, build: Build) -> pl.DataFrame:
        if not self.decontaminate:
            return records
        # A source that is pinned to val is never trained, and may well be the benchmark.
        searched = records.filter(~pl.col("source").is_in([n for n, pin in enumerate(self.split) if pin == "val"]))
        indexes = [ItemIndex.of(Words.of(benchmark.items)) for benchmark in self.decontaminate]
        batches = build.contents.scan(partial(find_overlaps, indexes=indexes), searched["id"].to_numpy())
        counts = build.counts["benchmarks"] = {}
        for number, benchmark in enumerate(self.decontaminate):
            build.warnings += [*benchmark.warnings, *_short_items(benchmark, indexes[number])]
            frames = [pl.DataFrame(dict(zip(_OVERLAPS, batch[number], strict=True)), _OVERLAPS) for batch in batches]
            found = pl.concat([pl.DataFrame(schema=_OVERLAPS), *frames]).join(records["id", "source"], on="id")
            best = found.sort("id", "share", "item", descending=[False, True, False]).unique(
                "id", keep="first", maintain_order=True
            )
            counts[benchmark.name] = _counts(benchmark, found, _examples(benchmark, best, records, build), build)
            details = [
                f"it holds {share:.0%} of {benchmark.origins[item]}, an item of {benchmark.name}."
                for item, share in best["item", "share"].rows()
            ]
            records = reject_each(records, best["id"], "contaminated", pl.Series(details, dtype=pl.String))
        return records


def _short_items(benchmark: Benchmark, index: ItemIndex) -> Iterator[str]:
    short = sum(map(len, index.wholes.values()))
    if short > _NOTABLE_SHARE * len(benchmark.items):
        yield (
            f"{short:,} of the {len(benchmark.items):,} items of {benchmark.name} are so short that only an equal turn "
            'matches them. If they have more, such as options, add it with prompt: "{question} {choices}".'
        )


def _counts(benchmark: Benchmark, found: pl.DataFrame, examples: list[SimilarPair], build: Build) -> BenchmarkCounts:
    by_source = found.group_by("source").agg(pl.col("item").n_unique()).sort("source").rows()
    sources = {build.source_names[source]: count for source, count in by_source}
    return BenchmarkCounts(
        items=len(benchmark.items), found=found["item"].n_unique(), sources=sources, examples=examples
    )


def _examples(benchmark: Benchmark, best: pl.DataFrame, records: pl.DataFrame, build: Build) -> list[SimilarPair]:
    """The weakest matches, which are the ones to judge by."""
    shown = (
        best.with_columns(size=pl.len().over("item"))
        .sort("share", "id")
        .unique("item", keep="first", maintain_order=True)
    )
    shown = shown.head(_EXAMPLES)
    texts = zip(origins(records, shown["id"]), build.contents.texts(shown["id"].to_list()), strict=True)
    return [
        SimilarPair(
            records=size,
            score=round(share, 3),
            sides=compare((benchmark.origins[item], benchmark.items[item].messages[0].content), record),
        )
        for (item, share, size), record in zip(shown["item", "share", "size"].rows(), texts, strict=True)
    ]
