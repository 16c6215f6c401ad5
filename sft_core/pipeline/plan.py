"""Planning: gives each piece of the inputs its cache keys, and works out which of them are not encoded yet."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from sft_core import progress
from sft_core.data.hashing import key_of
from sft_core.pipeline import inputs as cutting
from sft_core.pipeline.executor import Executor
from sft_core.pipeline.image_cache import has_same_images
from sft_core.pipeline.inputs import CutFile, Inputs
from sft_core.pipeline.partition import Partition, Workload, hash_of_output, up_to_words
from sft_core.pipeline.setup import Setup
from sft_core.pipeline.stage_list import cache_key
from sft_core.stages.base import RecordStage
from sft_core.stages.ingest.files.inputs import InputFile, Piece
from sft_core.store.cache import CacheEntry, PartitionEntry, WordsEntry, entry_path, read_json
from sft_core.store.storage import Store

SMALL_BYTES = 2 << 20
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
    inputs: Inputs
    files: list[PlannedFile]
    workloads: list[Workload]
    """What is left to encode."""

    @property
    def setup(self) -> Setup:
        return self.inputs.setup

    @property
    def previous(self) -> str | None:
        """The latest version when the build began."""
        return self.inputs.start.latest.version if self.inputs.start.latest else None

    @property
    def is_small(self) -> bool:
        """Whether workers would gain nothing."""
        most = cutting.PARTITION_BYTES if len(self.workloads) <= 1 else SMALL_BYTES
        return sum(p.piece.size * p.piece.cost for planned in self.files for p in planned.partitions) <= most


def make_plan(inputs: Inputs, executor: Executor) -> Plan:
    setup, sources, files = inputs.setup, [], list[PlannedFile]()
    needs_words = any(stage.needs_words for stage in setup.frame_stages)
    for number, source in enumerate(setup.sources):
        own = [cut for cut in inputs.files if cut.source == number]
        sources.append(source.prepared([piece for cut in own for piece in _in_one_go(cut)]))
        files += _plan_source(own, sources[-1].stages, needs_words, executor)
    pending = _not_cached(setup.store, [partition for file in files for partition in file.partitions], inputs.rebuild)
    progress.report(progress.Event("encode", total=sum(partition.piece.size for partition in pending)))
    return Plan(replace(inputs, setup=replace(setup, sources=sources)), files, list(bundle(setup.store, pending)))


def _in_one_go(cut: CutFile) -> list[Piece]:
    """A file as it can be read before its spool is written."""
    return cut.pieces if cut.pieces[0].transformed else [Piece(cut.file, 0, cut.file.size)]


def _plan_source(
    files: list[CutFile], stages: list[RecordStage], needs_words: bool, executor: Executor
) -> Iterator[PlannedFile]:
    rows_key, words_key = cache_key(stages), cache_key(up_to_words(stages)) if needs_words else None
    for cut, from_users_stages in zip(files, _outputs_of_users_stages(files, stages, executor), strict=True):
        # The names are in the key because an extension can settle the format, and warnings quote them.
        names, partitions = (cut.file.name, cut.file.partner and cut.file.partner.name, cut.file.pin), []
        for piece in cut.pieces:
            content = piece.transformed.digest if piece.transformed else (cut.fingerprint, piece.end)
            place = *names, piece.start, content, from_users_stages
            partitions.append(
                Partition(key_of(rows_key, *place), words_key and key_of(words_key, *place), piece, stages)
            )
        yield PlannedFile(cut.source, cut.file, cut.fingerprint, partitions)


def _outputs_of_users_stages(files: list[CutFile], stages: list[RecordStage], executor: Executor) -> list[str]:
    """A stage from outside the package may read anything. So it runs in every build, and its output is in the keys."""
    last = max((n for n, stage in enumerate(stages, 1) if not stage.__module__.startswith("sft_core.")), default=0)
    return executor.map(partial(hash_of_output, stages[:last]), map(_in_one_go, files)) if last else [""] * len(files)


def _not_cached(store: Store, partitions: list[Partition], rebuild: bool) -> list[Partition]:
    """Each with only the keys of what is missing. Two sources can share a key, and the first then writes it."""
    cached = {} if rebuild else store.list("cache")
    kinds: dict[str, tuple[type[PartitionEntry], Partition]] = {p.key: (CacheEntry, p) for p in partitions if p.key}
    kinds |= {p.words_key: (WordsEntry, p) for p in partitions if p.words_key}

    def is_cached(key: str) -> bool:
        kind, partition = kinds[key]
        entry = read_json(store, entry_path(key), kind) if entry_path(key) in cached else None
        if entry is None or not entry.paths() <= cached.keys():
            return False
        return has_same_images(store, entry, partition.stages, partition.piece.file)

    with ThreadPoolExecutor(IO_THREADS) as threads:
        missing = {key: key for key, done in zip(kinds, threads.map(is_cached, kinds), strict=True) if not done}
    pending = [
        replace(p, key=missing.pop(p.key or "", None), words_key=missing.pop(p.words_key or "", None))
        for p in partitions
    ]
    return [partition for partition in pending if partition.cache_keys]


def bundle(store: Store, partitions: list[Partition]) -> Iterator[Workload]:
    """Small files share a task, since a task each would cost more than the work."""
    total = Workload(store.root, partitions).work
    enough = min(cutting.PARTITION_BYTES, max(1 << 20, total // 128))
    workload = Workload(store.root, [])
    for partition in partitions:
        workload.partitions.append(partition)
        if workload.work >= enough or len(workload.partitions) == FILES_PER_WORKLOAD:
            yield workload
            workload = Workload(store.root, [])
    if workload.partitions:
        yield workload
