"""The books of a build: the counts that must balance, and the limit on rejects."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from sft_core.config.recipe import Recipe
from sft_core.data.ledger import FLAGS_SHOWN
from sft_core.errors import SftError
from sft_core.escapes import escaped
from sft_core.pipeline.encoded import findings
from sft_core.pipeline.rejects import Tally
from sft_core.pipeline.selection import Selection
from sft_core.pipeline.setup import Setup
from sft_core.store.manifest import (
    CheckCounts,
    Counts,
    Example,
    Manifest,
    RecordCounts,
    RepairedDocument,
    SourceCounts,
    SplitCounts,
    StageCounts,
)

Splits = dict[str, SplitCounts]
_FEWEST_TO_JUDGE = 20
_FEWEST_LINES = 10
"""Fewer over-long lines of parallel text are strays, and no sign that max_length is too low."""


def faults(setup: Setup, ledger: Tally) -> Tally:
    """The rejects and the lost answers that count towards `max_reject_fraction`."""
    stages = [*setup.sources[0].stages, *setup.frame_stages]
    expected_reasons = {reason for stage in stages for reason in stage.expected_reasons}
    if ledger.by_reason()["line_too_long"] < _FEWEST_LINES:
        expected_reasons.add("line_too_long")
    return ledger.where(lambda kind: ledger.shares[kind] > 0 and kind.reason not in expected_reasons)


def check_rejects(setup: Setup, selection: Selection, ledger: Tally, latest: Manifest | None = None) -> None:
    """The limit holds for each source, and for each file that the `latest` version lacks."""
    limit, all_faults = setup.recipe.max_reject_fraction, faults(setup, ledger)
    nothing_is_left = len(all_faults.where(lambda kind: kind.whole)) == records_read(selection)
    for number, source in enumerate(setup.sources):
        path, read = source.settings.path, records_read(selection, number)
        own = _of_source(all_faults, number)
        if read == 0:
            raise SftError(f"{path} is empty: it holds no records. Check the path, or export the data again.")
        if own.records_lost > limit * read or nothing_is_left:
            raise _too_many(own, read, path, limit)
    if latest:
        _check_new_files(selection, all_faults, {file.path for file in latest.inputs}, limit)
    if not selection.records.count():
        problem = f"The settings keep none of the {records_read(selection):,} records, so nothing was published."
        raise SftError("\n".join([problem, *describe_faults(ledger.where(lambda kind: kind.whole))]))


def _check_new_files(selection: Selection, all_faults: Tally, known: set[str], limit: float) -> None:
    read, lost = Counter[str](), defaultdict[str, float](float)
    for partition in selection.partitions:
        read[partition.file] += partition.entry.ledger.read
    for kind in all_faults.counts:
        lost[kind.file] += all_faults.shares[kind]
    judged = (file for file in lost if file not in known and read[file] >= _FEWEST_TO_JUDGE)
    if bad := next((file for file in judged if round(lost[file], 6) > limit * read[file]), None):
        raise _too_many(all_faults.where(lambda kind: kind.file == bad), read[bad], f"the new file {bad}", limit)


def _too_many(rejects: Tally, read: int, where: str, limit: float) -> SftError:
    whole = len(rejects.where(lambda kind: kind.whole))
    problem = f"{whole:,} of the {read:,} records in {where} were rejected"
    if whole < len(rejects):
        problem = f"{rejects.records_lost / read:.0%} of the answers in {where} were lost"
    lines = [f"{problem}, so nothing was published.", *describe_faults(rejects)]
    if whole < read:
        lines.append(f"Fix them, or raise --max-reject-fraction (now {limit:g}) to build without them.")
    return SftError("\n".join(lines))


def describe_faults(rejects: Tally) -> list[str]:
    """The commonest reasons, with examples."""
    lines = []
    for reason, times in rejects.by_reason().most_common(3):
        lines.append(f"  {reason} ({times:,}):")
        lines += [f"    {origin}: {detail}" for detail, origin in rejects.examples_of(reason)]
    return lines


def lines_of_sources(setup: Setup, ledger: Tally) -> dict[str, int]:
    return {source.name: len(_of_source(ledger, number)) for number, source in enumerate(setup.sources)}


def _of_source(ledger: Tally, source: int | None) -> Tally:
    return ledger.where(lambda kind: source in (None, kind.source))


def records_read(selection: Selection, source: int | None = None) -> int:
    return sum(partition.entry.ledger.read for partition in selection.partitions if source in (None, partition.source))


def record_counts(selection: Selection, ledger: Tally, source: int | None = None) -> RecordCounts:
    """Of one source, or of all."""
    kept = selection.records.count(source)
    own = _of_source(ledger, source)
    rejected = dict(sorted(own.where(lambda kind: kind.whole).by_reason().items()))
    dropped_parts = dict(sorted(own.where(lambda kind: not kind.whole).by_reason().items()))
    counts = RecordCounts(
        read=records_read(selection, source), kept=kept, rejected=rejected, dropped_parts=dropped_parts
    )
    if counts.read != counts.kept + sum(rejected.values()):
        raise AssertionError(f"The counts do not balance, which is a fault in sft-core: {counts}")
    return counts


def warnings(setup: Setup, selection: Selection, ledger: Tally, with_values: bool = True) -> list[str]:
    found = [f"{source.name}: {text}" for source in setup.sources for text in source.warnings] + setup.warnings
    dropped = ledger.where(lambda kind: not kind.whole and kind.reason.endswith("_dropped"))
    for number, source in enumerate(setup.sources):
        texts = source.warnings_from(findings(selection.partitions, number), with_values)
        own = _of_source(dropped, number)
        texts += [f"{reason}: {own.examples_of(reason)[0][0]}" for reason in own.by_reason()]
        found += [f"{source.name}: {text}" for text in texts]
    totals = findings(selection.partitions)
    found += [text for stage in setup.sources[0].stages for text in stage.warnings_for_all(totals)]
    return list(map(escaped, found + selection.build.warnings))


def count(setup: Setup, selection: Selection, ledger: Tally, splits: list[Splits]) -> Counts:
    """`splits` has an item for each source. The warnings are for storing, and so quote no unused field."""
    sources = {
        source.name: _source_counts(selection, ledger, number, splits[number])
        for number, source in enumerate(setup.sources)
    }
    totals = {side: SplitCounts.total([of_source[side] for of_source in splits]) for side in ("train", "val")}
    rows = totals["train"].rows + totals["val"].rows
    stages = [StageCounts(**stage.model_dump()) for stage in selection.stages]
    return Counts(
        records=record_counts(selection, ledger),
        splits=totals,
        sources=sources,
        stages=[*stages, StageCounts(name="shard", rows_in=rows, rows_out=rows)],
        warnings=warnings(setup, selection, ledger, with_values=False) + _empty_splits(totals, setup.recipe),
        **selection.build.counts,
    )


def _source_counts(selection: Selection, ledger: Tally, source: int, splits: Splits) -> SourceCounts:
    noted = findings(selection.partitions, source)
    checks = {name: _check_counts(selection, source, name, count) for name, count in sorted(noted.flagged.items())}
    return SourceCounts(
        records=record_counts(selection, ledger, source),
        splits=splits,
        schemas=noted.schemas,
        unused_fields={path: unused.example for path, unused in noted.unused_fields.items()},
        stripped=noted.stripped,
        checks=checks | selection.build.checks.get(source, {}),
        repaired=next(_repaired(selection, source), None),
        **selection.build.source_counts.get(source, {}),
    )


def _check_counts(selection: Selection, source: int, check: str, count: int) -> CheckCounts:
    examples = (
        Example(origin=f"{partition.file}:{partition.lines_before + flag.line}", excerpt=flag.excerpt)
        for partition in selection.partitions
        for flag in partition.entry.ledger.flags
        if (partition.source, flag.check) == (source, check)
    )
    return CheckCounts(records=count, examples=list(islice(examples, FLAGS_SHOWN)))


def _repaired(selection: Selection, source: int) -> Iterator[RepairedDocument]:
    for partition in selection.partitions:
        if partition.source == source and (repair := partition.entry.ledger.repair):
            yield RepairedDocument(origin=f"{partition.file}:{partition.lines_before + repair.line}", rows=repair.rows)


def _empty_splits(totals: Splits, recipe: Recipe) -> list[str]:
    found = []
    if not totals["val"].rows and recipe.val_fraction > 0:
        found.append("The validation split is empty. Raise --val-fraction, or pin a source with split: val.")
    if not totals["train"].rows and not recipe.is_benchmark:
        found.append("The training split is empty. Lower --val-fraction, or add a source that is not pinned to val.")
    return found
