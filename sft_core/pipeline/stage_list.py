"""The stages, in the order that data moves, and how each gets its settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from sft_core.config.recipe import Recipe, Source, with_names
from sft_core.data.hashing import key_of, sha256
from sft_core.images.paths import ImageRoot
from sft_core.images.processor import SavedProcessor
from sft_core.pipeline import workers
from sft_core.stages.base import KeepWords, RecordStage, Stage
from sft_core.stages.check import Check
from sft_core.stages.clean import Clean
from sft_core.stages.conflicts import Conflicts
from sft_core.stages.decontaminate import Decontaminate
from sft_core.stages.dedup import Dedup
from sft_core.stages.encode import Encode
from sft_core.stages.encode.pretokenized import Decode
from sft_core.stages.encode.tokenizer import SavedTokenizer
from sft_core.stages.exclude import Exclude, read_exclusions
from sft_core.stages.frames import FrameStage
from sft_core.stages.images import Images
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.benchmarks import read_benchmark
from sft_core.stages.ingest.transform import UserFunction
from sft_core.stages.leaks import Leaks
from sft_core.stages.mix import Mix
from sft_core.stages.near_dedup import NearDedup
from sft_core.stages.parallel.chunk import Chunk
from sft_core.stages.parallel.realign import Realign
from sft_core.stages.split import Split
from sft_core.stages.weight import Weight

StageList = Sequence[type[Stage]]
STAGES: StageList = (
    *(Ingest, Images, Decode, Realign, Clean, Check, KeepWords, Chunk, Encode),
    *(Split, Leaks, Exclude, Conflicts, Decontaminate, Weight, Dedup, NearDedup, Mix),
)


def record_stages(stages: StageList, recipe: Recipe, source: Source, tokenizer: SavedTokenizer) -> list[RecordStage]:
    """Some settings name files, and a stage gets each in a form that workers can load."""
    transform = None if source.transform is None else UserFunction.of(source.transform)
    settings = (
        dict(recipe)
        | dict(source)
        | {"tokenizer": tokenizer, "transform": transform}
        | _image_settings(source, tokenizer)
    )
    return [_configure(stage, settings) for stage in stages if issubclass(stage, RecordStage)]


def _image_settings(source: Source, tokenizer: SavedTokenizer) -> dict[str, Any]:
    info = tokenizer.chat_format.processor
    return {
        "processor": info and SavedProcessor(info=info, tokenizer_url=tokenizer.url),
        "image_refusal": tokenizer.chat_format.image_refusal,
        "image_root": ImageRoot(folder=source.image_root),
    }


def frame_stages(stages: StageList, recipe: Recipe, sources: list[Source], takes_images: bool) -> list[FrameStage]:
    by_source = {name: [getattr(source, name) for source in sources] for name in Source.model_fields}
    read = partial(read_benchmark, max_reject_fraction=recipe.max_reject_fraction, takes_images=takes_images)
    benchmarks = [
        workers.submit(read, source)() if source.transform else read(source)  # Users' code runs in workers alone.
        for source in with_names(recipe.decontaminate)
    ]
    exclusions = [exclusion for url in recipe.exclude for exclusion in read_exclusions(url)]
    settings = dict(recipe) | by_source | {"decontaminate": benchmarks, "exclude": exclusions}
    return [_configure(stage, settings) for stage in stages if issubclass(stage, FrameStage)]


def cache_key(stages: list[RecordStage]) -> str:
    """Covers the order of the stages, the settings of each, and the package's own code."""
    return key_of(code_key(), [(stage.name, sha256(to_json(stage))) for stage in stages])


def _configure(stage: Any, settings: Mapping[str, Any]) -> Any:
    return stage(**{field.name: settings[field.name] for field in dataclasses.fields(stage) if field.name in settings})


@cache
def code_key() -> str:
    """So that no release is served what another one encoded."""
    root = Path(__file__).parent.parent
    files = [
        file
        for layer in ("config", "data", "store", "images", "stages", "pipeline")
        for file in (root / layer).rglob("*.py")
    ]
    return key_of([sha256(file.read_bytes()) for file in sorted(files)])
