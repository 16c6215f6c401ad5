"""Publishing: names the version, writes its manifest and makes it the latest."""

import time
from concurrent.futures import ThreadPoolExecutor

import orjson
from pydantic import BaseModel

from sft_core.build.plan import IO_THREADS, Plan
from sft_core.build.select import Selection
from sft_core.build.shard import Written
from sft_core.build.stages import TimedStage
from sft_core.hashing import key_of
from sft_core.store.manifest import FORMAT, Counts, Input, Manifest, write_version
from sft_core.store.upkeep import LAST_PARTITIONS

_NOT_DATA = {"out", "workers", "train", "max_reject_fraction"}


class PartitionCounts(BaseModel):
    encoded: int
    reused: int


class Summary(Counts):
    """What `prepare` returns."""

    version: str
    url: str
    published: bool
    """False if this version was the latest already."""
    partitions: PartitionCounts
    stage_seconds: dict[str, float]
    """Summed over the workers."""
    seconds: float


def publish(plan: Plan, selection: Selection, written: list[Written]) -> Summary:
    with ThreadPoolExecutor(IO_THREADS) as threads:
        list(threads.map(lambda planned: planned.file.check_unchanged(), plan.files))
    recipe = plan.recipe.model_dump(mode="json", exclude=_NOT_DATA)
    # Settings left at their default stay out of the hash, so that a release which adds one changes no version.
    chosen = plan.recipe.model_dump(mode="json", exclude={*_NOT_DATA, "tokenizer", "template"}, exclude_defaults=True)
    shard_keys = [job.key for job in selection.shards]
    version = key_of(FORMAT, chosen, plan.tokenizer.key, shard_keys, selection.rejects.sha256)[:16]
    inputs = [
        Input(
            source=str(plan.sources[planned.source].name),
            path=planned.file.name,
            size=planned.file.size,
            fingerprint=planned.fingerprint,
            partitions=[partition.key for partition in planned.partitions],
        )
        for planned in plan.files
    ]
    manifest = Manifest(
        **dict(selection.counts),
        version=version,
        recipe=recipe,
        max_length=plan.recipe.max_length,
        longest_row=max((int(part.rows["length"].max()) for job in selection.shards for part in job.slices), default=0),
        inputs=inputs,
        tokenizer=plan.tokenizer,
        shards=[item.shard for item in written],
        rejects=selection.rejects,
    )
    plan.store.ensure(LAST_PARTITIONS, orjson.dumps([key for file in inputs for key in file.partitions]))
    write_version(plan.store, manifest)
    stages = [*selection.stages, TimedStage(name="shard", seconds=sum(item.seconds for item in written))]
    return Summary(
        **dict(selection.counts),
        version=version,
        url=plan.store.root,
        published=version != plan.previous,
        partitions=PartitionCounts(encoded=selection.encoded, reused=selection.reused),
        stage_seconds={stage.name: round(stage.seconds, 3) for stage in stages},
        seconds=round(time.time() - plan.started, 3),
    )
