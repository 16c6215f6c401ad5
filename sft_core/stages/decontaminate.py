"""The decontaminate stage: removes each record that holds an item of a benchmark."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from sft_core.config.recipe import Side
from sft_core.data.records import Benchmark
from sft_core.data.words import Words
from sft_core.stages.frames import Build, FrameStage, Part, Records, reject_each
from sft_core.stages.similar.comparison import compare
from sft_core.stages.similar.overlap import ItemIndex, find_overlaps
from sft_core.store.manifest import BenchmarkCounts, SimilarPair

_EXAMPLES = 6
_NOTABLE_SHARE = 0.1
_OVERLAPS = {"id": pl.Int64, "item": pl.Int64, "share": pl.Float64}
_Names = list[tuple[str, Sequence[str]]]
"""For each benchmark, its name and the origins of its items."""


@dataclass(frozen=True)
class Decontaminate(FrameStage):
    name = "decontaminate"
    expected_reasons = ("contaminated",)

    decontaminate: list[Benchmark]
    split: list[Side | None]

    @property
    def needs_words(self) -> bool:
        return bool(self.decontaminate)

    def run(self, records: Records, build: Build) -> Records:
        if not self.decontaminate:
            return records
        indexes = [ItemIndex.of(Words.of(benchmark.items)) for benchmark in self.decontaminate]
        # A source that is pinned to val is never trained, and may well be the benchmark.
        skipped = [source for source, pin in enumerate(self.split) if pin == "val"]
        found = records.table(partial(_overlaps, indexes, skipped), heavy=True)
        items = records.collect(lambda _, own: own.select("benchmark", "source", "item").unique(), found).unique()
        weakest = _weakest(records.collect(lambda _, own: _weakest(_best(own).with_columns(size=1)), found))
        counts = build.counts["benchmarks"] = {}
        for number, benchmark in enumerate(self.decontaminate):
            build.warnings += [*benchmark.warnings, *_short_items(benchmark, indexes[number])]
            examples = _examples(benchmark, weakest.filter(benchmark=number).head(_EXAMPLES), build)
            counts[benchmark.name] = _counts(benchmark, items.filter(benchmark=number), examples, build)
        names: _Names = [(benchmark.name, benchmark.origins) for benchmark in self.decontaminate]
        return records.update(partial(_rejected, names), found) if found.rows else records


def _overlaps(indexes: list[ItemIndex], skipped: list[int], part: Part) -> pl.DataFrame:
    """Each item of each benchmark that a record holds."""
    searched = part.records().select("id", "source", "line").filter(~pl.col("source").is_in(skipped))
    frames = [pl.DataFrame(schema=_OVERLAPS).with_columns(benchmark=0)]
    for words in part.words(searched["id"]):
        for number, overlaps in enumerate(find_overlaps(words, indexes)):
            if len(overlaps[0]):
                frame = pl.DataFrame(dict(zip(_OVERLAPS, overlaps, strict=True)), _OVERLAPS)
                frames.append(frame.with_columns(benchmark=number))
    return pl.concat(frames).join(searched, on="id")


def _best(found: pl.DataFrame) -> pl.DataFrame:
    """For each benchmark in turn, the item of which each record holds most."""
    ranked = found.sort("benchmark", "id", "share", "item", descending=[False, False, True, False])
    return ranked.unique(["benchmark", "id"], keep="first", maintain_order=True)


def _weakest(matches: pl.DataFrame) -> pl.DataFrame:
    """The weakest match of each item, which is the one to judge by, with the `size` of all its matches."""
    ranked = matches.with_columns(pl.col("size").sum().over("benchmark", "item")).sort("share", "id")
    return ranked.unique(["benchmark", "item"], keep="first", maintain_order=True)


def _rejected(names: _Names, records: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    best = _best(found).unique("id", keep="first")
    details = [
        f"it holds {share:.0%} of {names[number][1][item]}, an item of {names[number][0]}."
        for number, item, share in best["benchmark", "item", "share"].rows()
    ]
    return reject_each(records, best["id"], "contaminated", pl.Series(details, dtype=pl.String))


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


def _examples(benchmark: Benchmark, shown: pl.DataFrame, build: Build) -> list[SimilarPair]:
    texts = zip(build.origins(shown["id"], shown["line"]), build.contents.texts(shown["id"].to_list()), strict=True)
    return [
        SimilarPair(
            records=size,
            score=round(share, 3),
            sides=compare((benchmark.origins[item], benchmark.items[item].messages[0].content), record),
        )
        for (item, share, size), record in zip(shown["item", "share", "size"].rows(), texts, strict=True)
    ]
