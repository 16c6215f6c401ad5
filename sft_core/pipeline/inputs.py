"""The first step of a build: lists its input files, and cuts them into pieces at fixed byte offsets."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from sft_core import progress
from sft_core.config.recipe import Recipe
from sft_core.data.images import WITH_PATHS
from sft_core.data.ledger import Ledger
from sft_core.pipeline.setup import Setup, set_up
from sft_core.pipeline.stage_list import STAGES, StageList
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.inputs import InputFile, Piece, SpoolPlace
from sft_core.store.manifest import LATEST, Latest, read_if_whole
from sft_core.store.storage import Store

PARTITION_BYTES = 16 << 20
_COMPRESSED, _USUAL_RATIO = (".gz", ".bz2", ".xz", ".zst", ".zstd"), 5
_COST_OF_PATHS, _COST_OF_MANY_PATHS, _RECORDS_TO_TELL = 512, 32, 64


@dataclass(frozen=True)
class CutFile:
    source: int
    file: InputFile
    fingerprint: str
    pieces: list[Piece]


@dataclass(frozen=True)
class TransformCost:
    calls: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Start:
    """When a build began, and what it found. It keeps these if it has to start over."""

    time: float
    latest: Latest | None

    @classmethod
    def now(cls, store: Store) -> "Start":
        return cls(time.time(), read_if_whole(store, LATEST, Latest))


@dataclass(frozen=True)
class Inputs:
    setup: Setup
    files: list[CutFile]
    start: Start
    rebuild: bool
    """Whether the cache is to be passed over."""
    transform_costs: tuple[TransformCost, ...] = ()
    """Of each source, once the transforms have run."""
    transform_keys: tuple[str, ...] = ()
    """Of the files in the cache that hold outputs for the next build."""


def list_inputs(
    recipe: Recipe, store: Store, start: Start, stages: StageList = STAGES, rebuild: bool = False
) -> Inputs:
    progress.report(progress.Event("plan", total=0))
    setup = set_up(recipe, store, stages, rebuild=rebuild)
    files = [file for number in range(len(setup.sources)) for file in _cut_source(setup, number)]
    return Inputs(setup, files, start, rebuild)


def _names_images(setup: Setup, number: int) -> bool:
    """Whether a source's first records give images by their paths. Few of its bytes are then much work."""
    source, ledger = setup.sources[number], Ledger()
    if setup.saved_tokenizer.chat_format.processor and isinstance(ingest := source.stages[0], Ingest):
        piece = Piece(source.files[0], 0, source.files[0].size, batch_records=_RECORDS_TO_TELL)
        next(replace(ingest, transform=None, where=None, images_come_first=True).run([piece], ledger))
    return ledger.evidence.counts[WITH_PATHS] > 0


def _cut_source(setup: Setup, number: int) -> Iterator[CutFile]:
    files, names_images = setup.sources[number].files, _names_images(setup, number)
    with ThreadPoolExecutor(4) as threads:
        fingerprints = list(threads.map(InputFile.fingerprint, files))
    for file, fingerprint in zip(files, fingerprints, strict=True):
        step = PARTITION_BYTES // _USUAL_RATIO if file.name.endswith(_COMPRESSED) else PARTITION_BYTES
        cost = (_COST_OF_PATHS if file.size <= PARTITION_BYTES else _COST_OF_MANY_PATHS) if names_images else 1
        step = max(step // cost, 1)
        spool = SpoolPlace(setup.store.root, uuid.uuid4().hex, step) if file.size > step else None
        starts = range(0, max(file.size, 1), step)
        pieces = [Piece(file, start, min(start + step, file.size), spool=spool, cost=cost) for start in starts]
        yield CutFile(number, file, fingerprint, pieces)
