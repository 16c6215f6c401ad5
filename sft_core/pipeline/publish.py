"""A selection becomes a version: its shards are planned, and once they are written its manifest makes it the latest."""

import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sft_core import progress
from sft_core.config.recipe import Recipe, validation_cap
from sft_core.data.hashing import key_of
from sft_core.errors import SftError
from sft_core.escapes import escaped
from sft_core.pipeline import accounts, gates
from sft_core.pipeline.archives import Archives
from sft_core.pipeline.plan import IO_THREADS, Plan
from sft_core.pipeline.rejects import Tally, store_ledger, write_ledger
from sft_core.pipeline.selection import Selection
from sft_core.pipeline.slices import chosen_rows
from sft_core.pipeline.transforms import advice_on_slow_transforms
from sft_core.stages.shard import ShardJob, Slice, Written, plan_shards
from sft_core.store import versions
from sft_core.store.cache import LAST_PARTITIONS, LastPartitions, StaleCacheError, write_json
from sft_core.store.ledgers import UNPUBLISHED, StoredLedger, Unpublished
from sft_core.store.manifest import (
    FORMAT,
    FORMAT_WITH_COLUMNS,
    LATEST,
    Counts,
    File,
    Input,
    Latest,
    Manifest,
    SplitCounts,
    manifest_path,
    read_if_whole,
)
from sft_core.store.sealed import seal

_WAY_OF_READING = {"anonymous": True, "profile": True, "transform_cache": True}
_NOT_DATA: dict[str, Any] = {
    **dict.fromkeys(("out", "workers", "train", "max_reject_fraction", "gates"), True),
    **dict.fromkeys(("sources", "decontaminate"), {"__all__": _WAY_OF_READING}),  # noqa: RUF024
    **_WAY_OF_READING,
}


class PartitionCounts(BaseModel):
    encoded: int
    reused: int


class Summary(Counts):
    """What `prepare` returns."""

    version: str
    url: str
    published: bool
    """False if this version was the latest already, if it was superseded, and in a dry run."""
    superseded_by: str | None = None
    """The version of a build that began later and ended sooner, and so stays the latest."""
    partitions: PartitionCounts
    stage_seconds: dict[str, float]
    """Summed over the workers."""
    seconds: float


@dataclass(frozen=True)
class Draft:
    """A version whose shards are still to be written."""

    version: str
    shards: list[ShardJob]
    archives: Archives
    counts: Counts
    shown_warnings: list[str]
    """Those of the counts, with the values of unused fields."""
    ledger: StoredLedger
    partitions: PartitionCounts
    stage_seconds: dict[str, float]


def draft_version(plan: Plan, selection: Selection) -> Draft:
    """Whatever it refuses, its ledger is kept."""
    setup, store = plan.setup, plan.setup.store
    keys = [key for planned in plan.files for partition in planned.partitions for key in partition.cache_keys]
    write_json(store, LAST_PARTITIONS, LastPartitions(keys=[*keys, *plan.inputs.transform_keys]))
    with tempfile.TemporaryDirectory() as scratch:
        tally = write_ledger(selection, Path(scratch, "ledger"))
        rejects = store_ledger(store, Path(scratch, "ledger"))
    ledger = StoredLedger(rejects=rejects, sources=accounts.lines_of_sources(setup, tally))
    latest = read_if_whole(store, manifest_path(plan.previous), Manifest) if plan.previous else None
    try:
        accounts.check_rejects(setup, selection, tally, latest)
    except SftError as error:
        _keep_unpublished(plan, ledger)
        raise SftError(
            f"{error}\n`sft rejects {shlex.quote(setup.recipe.out)} --unpublished` lists them all."
        ) from None
    return _draft(plan, selection, tally, ledger)


def _draft(plan: Plan, selection: Selection, tally: Tally, ledger: StoredLedger) -> Draft:
    setup = plan.setup
    archives = Archives(setup.store, selection, plan.inputs.rebuild)
    if archives.jobs and "images" in setup.recipe.keep:
        raise SftError('keep: the shards have "images" of their own. Copy yours to another name in a transform.')
    chosen = [
        {side: list(map(archives.placed, slices)) for side, slices in sides.items()}
        for sides in chosen_rows(selection, selection.build.trained_targets)
    ]
    splits = [{side: SplitCounts.total([p.counts for p in slices]) for side, slices in s.items()} for s in chosen]
    columns = _optional_columns([piece for sides in chosen for slices in sides.values() for piece in slices])
    shards: list[ShardJob] = []
    for source, sides in zip(setup.sources, chosen, strict=True):
        for side, slices in sides.items():
            shards += plan_shards(setup.store.root, side, source.name, setup.recipe.max_length, slices, columns)
    shards = [replace(job, rebuild=plan.inputs.rebuild) for job in shards]
    transforming = sum(cost.seconds for cost in plan.inputs.transform_costs)
    counts, shown = accounts.count(setup, selection, tally, splits), accounts.warnings(setup, selection, tally)
    counts.images = archives.counts
    processor = setup.saved_tokenizer.chat_format.processor
    tokenizer_key = key_of(setup.tokenizer.key, processor.key) if archives.jobs and processor else setup.tokenizer.key
    is_fresh = [partition.is_fresh for partition in selection.partitions if not partition.is_idle]
    progress.report(progress.Event("shard", total=len(shards) + len(archives.jobs)))
    return Draft(
        version=_version(setup.recipe, tokenizer_key, shards, ledger),
        shards=shards,
        archives=archives,
        counts=counts,
        shown_warnings=[*shown, *counts.warnings[len(shown) :]],
        ledger=ledger,
        partitions=PartitionCounts(encoded=is_fresh.count(True), reused=is_fresh.count(False)),
        stage_seconds={
            stage.name: stage.seconds + transforming * (stage.name == "ingest") for stage in selection.stages
        },
    )


def end_dry_run(plan: Plan, draft: Draft) -> Summary:
    _keep_unpublished(plan, draft.ledger, is_dry_run=True)
    failures = _gate_failures(plan, draft, read_if_whole(plan.setup.store, LATEST, Latest))
    return _summary(plan, draft, [], [f"This would not be published, by {failure}" for failure in failures])


def publish(
    plan: Plan, draft: Draft, written: list[Written], archived: list[File | None], force: bool = False
) -> Summary:
    setup = plan.setup
    with ThreadPoolExecutor(IO_THREADS) as threads:
        list(threads.map(lambda planned: planned.file.check_unchanged(), plan.files))
    manifest = Manifest(
        **dict(draft.counts),
        format=FORMAT_WITH_COLUMNS if any(job.optional_columns for job in draft.shards) else FORMAT,
        version=draft.version,
        kind=setup.recipe.kind,
        recipe=_stored_recipe(setup.recipe),
        max_length=setup.recipe.max_length,
        longest_row=max((piece.longest_row for job in draft.shards for piece in job.slices), default=0),
        inputs=_inputs(plan),
        tokenizer=setup.tokenizer,
        shards=[item.shard for item in written],
        rejects=draft.ledger.rejects,
        processor=setup.saved_tokenizer.chat_format.processor if archived else None,
        archives=draft.archives.finish(archived),
    )

    def admit(latest: Latest | None) -> bool:
        if _is_superseded(plan, latest):
            return False
        if failures := [] if force else _gate_failures(plan, draft, latest):
            _keep_unpublished(plan, draft.ledger, manifest=manifest)
            look = f"sft diff {shlex.quote(setup.recipe.out)} latest {draft.version}"
            lines = [f"Version {draft.version} was not published:", *(f"  {failure}" for failure in failures)]
            raise SftError("\n".join([*lines, f"`{look}` shows what changed. --force publishes it all the same."]))
        return True

    latest = versions.publish(setup.store, manifest, plan.inputs.start.time, admit).version
    if latest != draft.version:
        note = f"A build that began after this one has published {latest}, which stays the latest version."
        return _summary(plan, draft, written, [note]).model_copy(update={"superseded_by": latest})
    setup.store.remove([UNPUBLISHED])
    return _summary(plan, draft, written, []).model_copy(update={"published": latest != plan.previous})


def _is_superseded(plan: Plan, latest: Latest | None) -> bool:
    """Only a build that published during this one can be newer, so no clock that once ran ahead holds builds up."""
    at_the_start = plan.inputs.start.latest.started if plan.inputs.start.latest else None
    return latest is not None and latest.started != at_the_start and latest.started > plan.inputs.start.time


def _gate_failures(plan: Plan, draft: Draft, latest: Latest | None) -> list[str]:
    setup = plan.setup
    candidate = gates.Candidate(draft.version, _stored_recipe(setup.recipe), draft.counts, draft.shards)
    try:
        return gates.gate_failures(setup.store, setup.recipe.gates, latest, candidate)
    except SftError:
        if read_if_whole(setup.store, LATEST, Latest) == latest:
            raise
        raise StaleCacheError(
            "The latest version was replaced and collected during the build. Run this again."
        ) from None


def _stored_recipe(recipe: Recipe) -> dict[str, Any]:
    cap = validation_cap(recipe.val_fraction, recipe.max_val)
    return recipe.model_dump(mode="json", exclude=_NOT_DATA) | {"max_val": cap}


def _keep_unpublished(plan: Plan, ledger: StoredLedger, **more: Any) -> None:
    plan.setup.store.write(UNPUBLISHED, seal(Unpublished(**dict(ledger), **more).model_dump(mode="json")))


def _summary(plan: Plan, draft: Draft, written: list[Written], notes: list[str]) -> Summary:
    """`notes` are of this run, and not of its version."""
    stage_seconds = draft.stage_seconds | {"shard": sum(item.seconds for item in written)}
    warnings = [*draft.shown_warnings, *map(escaped, [*advice_on_slow_transforms(plan.inputs), *notes])]
    return Summary(
        **dict(draft.counts.model_copy(update={"warnings": warnings})),
        version=draft.version,
        url=plan.setup.store.root,
        published=False,
        partitions=draft.partitions,
        stage_seconds={name: round(seconds, 3) for name, seconds in stage_seconds.items()},
        seconds=round(time.time() - plan.inputs.start.time, 3),
    )


def _optional_columns(slices: list[Slice]) -> list[str]:
    """A cached batch may have its weights or its images for rows that were not chosen."""
    columns = {name for piece in slices for name in piece.batch.optional_columns}
    if not any(len(piece.images) for piece in slices):
        columns.discard("images")
    return sorted(columns if any(piece.has_weights for piece in slices) else columns - {"loss_weights"})


def _version(recipe: Recipe, tokenizer_key: str, shards: list[ShardJob], ledger: StoredLedger) -> str:
    # Settings left at their default stay out of the hash, so that a release which adds one changes no version.
    chosen = recipe.model_dump(
        mode="json", exclude=_NOT_DATA | {"tokenizer": True, "template": True}, exclude_defaults=True
    )
    return key_of(FORMAT, chosen, tokenizer_key, [job.key for job in shards], ledger.rejects.sha256)[:16]


def _inputs(plan: Plan) -> list[Input]:
    return [
        Input(
            source=plan.setup.sources[planned.source].name,
            path=planned.file.name,
            size=planned.file.size,
            fingerprint=planned.fingerprint,
            partitions=[key for partition in planned.partitions for key in partition.cache_keys],
        )
        for planned in plan.files
    ]
