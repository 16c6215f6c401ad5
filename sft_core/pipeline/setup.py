"""What every build or preview starts from: the input files, the tokenizer, and the stages with their settings."""

import contextlib
import sys
from dataclasses import dataclass, replace

from sft_core.config.recipe import Recipe, Source, complete_sources
from sft_core.data.advice import AmbiguousError
from sft_core.data.hashing import sha256
from sft_core.data.ledger import Ledger
from sft_core.pipeline import workers
from sft_core.pipeline.partition import PartitionRun
from sft_core.pipeline.stage_list import StageList, frame_stages, record_stages
from sft_core.pipeline.tokenizer_cache import cached
from sft_core.stages.base import RecordStage
from sft_core.stages.encode.tokenizer import SavedTokenizer
from sft_core.stages.encode.tokens.resolve import ResolvedTokenizer, TokenizerRequest, resolve
from sft_core.stages.frames import FrameStage
from sft_core.stages.ingest.files.inputs import InputFile, Piece, find_all_files, find_files
from sft_core.store.manifest import File, TokenizerInfo
from sft_core.store.outputs import claim_dataset
from sft_core.store.storage import Store

FAST_FROM_BYTES = 200_000
"""Less is encoded before the fast engine would have loaded."""


@dataclass(frozen=True)
class SourceSetup:
    name: str
    settings: Source
    files: list[InputFile]
    stages: list[RecordStage]
    """They run only once they are `prepared`."""
    warnings: list[str]

    def prepared(self, pieces: list[Piece]) -> "SourceSetup":
        """With what its stages learn from the pieces, which together are the whole source."""
        ready: list[RecordStage] = []
        with contextlib.redirect_stdout(sys.stderr):  # The user's code may print.
            for stage in self.stages:
                ready.append(stage.prepared(batch for piece in pieces for batch in PartitionRun(ready, piece)))
        return replace(self, stages=ready)

    def revised(self, totals: Ledger) -> "SourceSetup":
        """Itself, unless the evidence makes a stage read it in another way. Later stages then have none yet."""
        for number, stage in enumerate(self.stages):
            try:
                revised = stage.revised(totals)
            except AmbiguousError as error:
                raise AmbiguousError(f"{self.settings.path}: {error.problem}", error.advice) from None
            if revised is not stage:
                return replace(self, stages=[*self.stages[:number], revised, *self.stages[number + 1 :]])
        return self

    def warnings_from(self, totals: Ledger, with_values: bool = True) -> list[str]:
        return totals.all_warnings(with_values) + [text for stage in self.stages for text in stage.warnings(totals)]


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    store: Store
    """Holds the tokenizer and the cache: the dataset's folder, or a temporary one."""
    sources: list[SourceSetup]
    frame_stages: list[FrameStage]
    tokenizer: TokenizerInfo
    saved_tokenizer: SavedTokenizer
    warnings: list[str]


def check_reachable(recipe: Recipe) -> None:
    """Fail at once on the commonest mistakes, before anything is started or written."""
    TokenizerRequest.of(recipe)
    claim_dataset(Store(recipe.out))
    for source in complete_sources(recipe):
        find_files(source, recipe.out)


def set_up(
    recipe: Recipe, store: Store, stages: StageList, fast_tokenizer: bool = True, rebuild: bool = False
) -> Setup:
    sources = complete_sources(recipe)
    request = TokenizerRequest.of(recipe)
    found = find_all_files(sources, recipe.out)

    def resolve_anew() -> ResolvedTokenizer:
        return workers.submit(resolve, request)()

    resolved = resolve_anew() if rebuild else cached(request, resolve_anew)
    info = _save_tokenizer(resolved, store)
    fast = fast_tokenizer and sum(file.size for files, _ in found for file in files) >= FAST_FROM_BYTES
    file = next(file for file in info.files if file.path.endswith("/tokenizer.json"))
    tokenizer = SavedTokenizer(
        key=info.key, chat_format=resolved.chat_format, url=store.url(file.path), sha256=file.sha256, fast=fast
    )
    own = [
        SourceSetup(str(source.name), source, files, record_stages(stages, recipe, source, tokenizer), warnings)
        for source, (files, warnings) in zip(sources, found, strict=True)
    ]
    later = frame_stages(stages, recipe, sources, takes_images=resolved.chat_format.processor is not None)
    return Setup(recipe, store, own, later, info, tokenizer, resolved.warnings)


def _save_tokenizer(resolved: ResolvedTokenizer, store: Store) -> TokenizerInfo:
    key, files = resolved.key, []
    for name, data in resolved.files.items():
        files.append(File(path=f"tokenizers/{key}/{name}", size=len(data), sha256=sha256(data)))
        store.ensure(files[-1].path, data)
    return TokenizerInfo(
        key=key,
        files=files,
        pad_id=resolved.pad_id,
        stop_ids=resolved.stop_ids,
        template_ids=resolved.template_ids,
        added_tokens=resolved.added_tokens,
    )
