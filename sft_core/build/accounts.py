"""The books of a build: the ledger of losses, the counts that must balance, and the limit on rejects."""

import io
from collections import Counter
from typing import Any, NamedTuple

import polars as pl
from numpy.typing import NDArray

from sft_core.build.cache import Receipt
from sft_core.build.plan import Plan
from sft_core.build.stages import TimedStage
from sft_core.errors import SftError
from sft_core.hashing import sha256
from sft_core.split import CHOSEN_LOSSES, DUPLICATE, LEAK
from sft_core.store.manifest import Counts, File, RecordCounts, SourceCounts, SplitCounts, Stage
from sft_core.store.storage import Store

_LOSS = {"part": pl.UInt32, "line": pl.Int64, "reason": pl.String, "detail": pl.String, "whole": pl.Boolean}
_MOST_WARNINGS = 30


class Part(NamedTuple):
    """An encoded partition, at its place in this build."""

    key: str
    source: int
    file: str
    lines_before: int
    is_used: bool
    """False for the idle partitions of a file that had to be read in one go."""
    receipt: Receipt
    rows: NDArray[Any]
    losses: list[Any]


def ledger(parts: list[Part], records: pl.DataFrame) -> pl.DataFrame:
    """Every loss in input order, as source, origin, reason, detail and whole."""

    def origin(part: pl.Expr, line: pl.Expr) -> pl.Expr:
        files, before = pl.Series([p.file for p in parts]), pl.Series([p.lines_before for p in parts])
        return pl.format("{}:{}", pl.lit(files).gather(part), line + pl.lit(before).gather(part))

    early = pl.DataFrame([(n, *loss) for n, part in enumerate(parts) for loss in part.losses], _LOSS, orient="row")
    kept = records.filter(pl.col("reason").is_null())
    dropped_parts = early.filter(~pl.col("whole")).join(kept, on=["part", "line"], how="semi", maintain_order="left")
    twin = origin(pl.lit(records["part"]).gather("twin"), pl.lit(records["line"]).gather("twin"))
    detail = (
        pl.when(pl.col("reason") == DUPLICATE)
        .then(pl.format("the same as {}.", twin))
        .when(pl.col("reason") == LEAK)
        .then(pl.lit("a source pinned to val has the same prompt, document or group."))
        .otherwise(pl.lit("left out by the source's weight."))
    )
    late = records.filter(pl.col("reason").is_not_null()).select(
        "part", "line", pl.col("reason").cast(pl.String), detail=detail, whole=True
    )
    losses = pl.concat([early.filter("whole"), dropped_parts, late]).sort("part", "line", maintain_order=True)
    source = pl.lit(pl.Series([part.source for part in parts])).gather("part")
    return losses.select("reason", "detail", "whole", source=source, origin=origin(pl.col("part"), pl.col("line")))


def check_losses(plan: Plan, parts: list[Part], losses: pl.DataFrame) -> None:
    limit = plan.recipe.max_reject_fraction
    faults = losses.filter(pl.col("whole") & ~pl.col("reason").is_in(CHOSEN_LOSSES))
    for number, source in enumerate(plan.sources):
        read = sum(part.receipt.read for part in parts if part.source == number)
        own = faults.filter(pl.col("source") == number)
        if read == 0:
            raise SftError(f"{source.path} is empty: it holds no records. Check the path, or export the data again.")
        if len(own) > limit * read or len(faults) == sum(part.receipt.read for part in parts):
            lines = [f"{len(own):,} of the {read:,} records in {source.path} were rejected, so nothing was published."]
            for reason, times in Counter(own["reason"]).most_common(3):
                lines.append(f"  {reason} ({times:,}):")
                examples = own.filter(pl.col("reason") == reason).unique("detail", keep="first", maintain_order=True)
                lines += [f"    {origin}: {detail}" for origin, detail in examples["origin", "detail"][:2].iter_rows()]
            if len(own) < read:
                lines.append(f"Mend them, or raise --max-reject-fraction (now {limit:g}) to build without them.")
                lines.append("`sft rejects` then lists them all.")
            raise SftError("\n".join(lines))


def write_ledger(store: Store, losses: pl.DataFrame) -> File:
    buffer = io.BytesIO()
    losses.select("origin", "reason", "detail").write_ndjson(buffer)
    data = buffer.getvalue()
    file = File(path=f"rejects/{sha256(data)[:32]}.jsonl", size=len(data), sha256=sha256(data))
    store.ensure(file.path, data)
    return file


def add_stages(parts: list[Part], fresh: set[str]) -> list[TimedStage]:
    totals = [TimedStage(name=stage.name) for stage in parts[0].receipt.stages]
    for part in parts:
        for total, stage in zip(totals, part.receipt.stages, strict=True):
            total.rows_in += stage.rows_in
            total.rows_out += stage.rows_out
            total.rejected += stage.rejected
            total.seconds += stage.seconds if part.key in fresh else 0
    return totals


def count(
    plan: Plan,
    parts: list[Part],
    records: pl.DataFrame,
    losses: pl.DataFrame,
    splits: list[dict[str, SplitCounts]],
    stages: list[TimedStage],
) -> Counts:
    kept = records.filter(pl.col("reason").is_null())["source"]
    sources, warnings = {}, list(plan.warnings)
    for number, source in enumerate(plan.sources):
        receipts = [part.receipt for part in parts if part.source == number]
        own = losses.filter(pl.col("source") == number)
        sources[str(source.name)] = SourceCounts(
            records=_record_counts(sum(receipt.read for receipt in receipts), int((kept == number).sum()), own),
            splits=splits[number],
            schemas=sum((Counter(receipt.schemas) for receipt in receipts), Counter()),
        )
        texts = dict.fromkeys(text for receipt in receipts for text in receipt.warnings)
        warnings += [f"{source.name}: {text}" for text in list(texts)[:_MOST_WARNINGS]]
        for reason, detail in (
            own.filter(pl.col("reason").str.ends_with("_dropped") & ~pl.col("whole"))
            .unique("reason", keep="first", maintain_order=True)["reason", "detail"]
            .iter_rows()
        ):
            warnings.append(f"{source.name}: {reason}: {detail}")
    totals = {
        side: SplitCounts(**{name: sum(getattr(s[side], name) for s in splits) for name in SplitCounts.model_fields})
        for side in ("train", "val")
    }
    if not totals["val"].rows and plan.recipe.val_fraction > 0:
        warnings.append("The validation split is empty. Raise --val-fraction, or pin a source with split: val.")
    if not totals["train"].rows:
        warnings.append("The training split is empty. Lower --val-fraction, or add a source that is not pinned to val.")
    rows = totals["train"].rows + totals["val"].rows
    return Counts(
        records=_record_counts(sum(part.receipt.read for part in parts), len(kept), losses),
        splits=totals,
        sources=sources,
        stages=[*(Stage(**stage.model_dump()) for stage in stages), Stage(name="shard", rows_in=rows, rows_out=rows)],
        seams=sum(part.receipt.seams for part in parts),
        warnings=warnings,
    )


def _record_counts(read: int, kept: int, losses: pl.DataFrame) -> RecordCounts:
    def by_reason(whole: bool) -> dict[str, int]:
        return dict(losses.filter(pl.col("whole") == whole)["reason"].value_counts().sort("reason").iter_rows())

    counts = RecordCounts(read=read, kept=kept, rejected=by_reason(True), dropped_parts=by_reason(False))
    if read != kept + sum(counts.rejected.values()):
        raise AssertionError(f"The counts do not balance, which is a fault in sft-core: {counts}")
    return counts
