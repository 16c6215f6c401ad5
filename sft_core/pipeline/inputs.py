"""The first step of a build: lists its input files, and cuts them into pieces at fixed byte offsets."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sft_core import progress
from sft_core.config.recipe import Recipe
from sft_core.pipeline.setup import Setup, set_up
from sft_core.pipeline.stage_list import STAGES, StageList
from sft_core.stages.ingest.files.inputs import InputFile, Piece, SpoolPlace
from sft_core.store.manifest import LATEST, Latest, read_if_whole
from sft_core.store.storage import Store

PARTITION_BYTES = 16 << 20
_COMPRESSED, _USUAL_RATIO = (".gz", ".bz2", ".xz", ".zst", ".zstd"), 5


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


def _cut_source(setup: Setup, number: int) -> Iterator[CutFile]:
    files = setup.sources[number].files
    with ThreadPoolExecutor(4) as threads:
        fingerprints = list(threads.map(InputFile.fingerprint, files))
    for file, fingerprint in zip(files, fingerprints, strict=True):
        step = PARTITION_BYTES // _USUAL_RATIO if file.name.endswith(_COMPRESSED) else PARTITION_BYTES
        spool = SpoolPlace(setup.store.root, uuid.uuid4().hex, step) if file.size > step else None
        starts = range(0, max(file.size, 1), step)
        pieces = [Piece(file, start, min(start + step, file.size), spool=spool) for start in starts]
        yield CutFile(number, file, fingerprint, pieces)
