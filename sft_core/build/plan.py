"""Planning: finds the inputs, settles the tokenizer, and works out which partitions are not encoded yet."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sft_core import progress
from sft_core.build import workers
from sft_core.build.cache import Receipt, read_note, receipt_path
from sft_core.build.partition import Job, Partition, Workload
from sft_core.build.stages import Rules
from sft_core.hashing import key_of, sha256
from sft_core.ingest.inputs import InputFile, find_files
from sft_core.recipe import Reading, Recipe, Source, complete_sources
from sft_core.store import remote
from sft_core.store.manifest import LATEST, File, Latest, TokenizerInfo, read_if_whole
from sft_core.store.storage import Store
from sft_core.tokens.resolve import Request, resolve

ALGORITHM = 2
"""Raise this when a change to the code alters what any partition holds, or how the cache stores it."""
PARTITION_BYTES = 16 << 20
FILES_PER_WORKLOAD = 200
IO_THREADS = 16


@dataclass(frozen=True)
class PlannedFile:
    source: int
    file: InputFile
    fingerprint: str
    partitions: list[Partition]


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    sources: list[Source]
    files: list[PlannedFile]
    tokenizer: TokenizerInfo
    workloads: list[Workload]
    """What is left to encode."""
    previous: str | None
    """The latest version when the build began."""
    warnings: list[str]
    started: float

    @property
    def store(self) -> Store:
        return Store(self.recipe.out)


def check_reachable(recipe: Recipe) -> None:
    """Fail at once on the commonest mistakes, before anything is started or written."""
    Request.of(recipe)
    read_if_whole(Store(recipe.out), LATEST, Latest)
    for source in complete_sources(recipe):
        find_files(source)


def make_plan(recipe: Recipe) -> Plan:
    progress.report(progress.Event("plan", total=0))
    started, store, sources = time.time(), Store(recipe.out), complete_sources(recipe)
    latest = read_if_whole(store, LATEST, Latest)
    resolving = workers.submit(resolve, Request.of(recipe))
    found = [find_files(source, recipe.out) for source in sources]
    inputs = [(index, file) for index, (files, _) in enumerate(found) for file in files]
    with ThreadPoolExecutor(4) as threads:
        fingerprints = list(threads.map(_fingerprint, [file for _, file in inputs]))

    bundle = resolving()
    folder = f"tokenizers/{bundle.key}"
    saved = [File(path=f"{folder}/{name}", size=len(data), sha256=sha256(data)) for name, data in bundle.files.items()]
    for file, data in zip(saved, bundle.files.values(), strict=True):
        store.ensure(file.path, data)
    job = Job(store.root, bundle.key, bundle.dialect, Rules.of(recipe))
    encoding = key_of(ALGORITHM, bundle.key, recipe.template_kwargs, recipe.template_date, job.rules)

    files = [
        PlannedFile(index, file, fingerprint, list(_cut(file, sources[index], fingerprint, encoding)))
        for (index, file), fingerprint in zip(inputs, fingerprints, strict=True)
    ]
    pending = _unfinished(store, {partition.key: partition for file in files for partition in file.partitions})
    tokenizer = TokenizerInfo(
        key=bundle.key,
        files=saved,
        pad_id=bundle.pad_id,
        stop_ids=bundle.stop_ids,
        template_ids=bundle.template_ids,
        added_tokens=bundle.added_tokens,
    )
    warnings = [f"{source.name}: {text}" for source, (_, texts) in zip(sources, found, strict=True) for text in texts]
    warnings += bundle.warnings
    progress.report(progress.Event("encode", total=sum(partition.size for partition in pending)))
    return Plan(
        recipe,
        sources,
        files,
        tokenizer,
        list(_share(job, pending)),
        latest.version if latest else None,
        warnings,
        started,
    )


def _fingerprint(file: InputFile) -> str:
    try:
        return remote.fingerprint(file.url, file.stamp) + (_fingerprint(file.partner) if file.partner else "")
    except FileNotFoundError:
        file.check_unchanged()
        raise


def _cut(file: InputFile, source: Source, fingerprint: str, encoding: str) -> Iterator[Partition]:
    reading = source.model_dump(include=set(Reading.model_fields))
    for start in range(0, max(file.size, 1), PARTITION_BYTES):
        end = min(start + PARTITION_BYTES, file.size)
        # The name is in the key because its extension can settle the format, and warnings quote it.
        yield Partition(key_of(encoding, reading, file.name, fingerprint, start, end), file, source, start, end)


def _unfinished(store: Store, partitions: dict[str, Partition]) -> list[Partition]:
    cached = store.list("cache")

    def is_finished(key: str) -> bool:
        receipt = read_note(store, receipt_path(key), Receipt) if receipt_path(key) in cached else None
        return receipt is not None and receipt.paths() <= cached.keys()

    with ThreadPoolExecutor(IO_THREADS) as threads:
        finished = list(threads.map(is_finished, partitions))
    return [partition for partition, done in zip(partitions.values(), finished, strict=True) if not done]


def _share(job: Job, partitions: list[Partition]) -> Iterator[Workload]:
    """Bundle small files, for which a task each would cost more than the work."""
    enough = min(PARTITION_BYTES, max(1 << 20, sum(partition.size for partition in partitions) // 128))
    bundled: list[Partition] = []
    for partition in partitions:
        bundled.append(partition)
        if sum(part.size for part in bundled) >= enough or len(bundled) == FILES_PER_WORKLOAD:
            yield Workload(job, bundled)
            bundled = []
    if bundled:
        yield Workload(job, bundled)
