"""The ending of `sft preview`: the record stages run in this process, and stop after the first rows of each source."""

import tempfile
from dataclasses import dataclass, field

import tokenizers

from sft_core.config.recipe import Recipe
from sft_core.data.ledger import Ledger, Loss
from sft_core.data.rows import Row
from sft_core.data.schema import examples_of
from sft_core.pipeline.partition import PartitionRun
from sft_core.pipeline.setup import SourceSetup, set_up
from sft_core.pipeline.stage_list import STAGES
from sft_core.pipeline.survey import survey
from sft_core.stages.clean import Clean
from sft_core.stages.encode.pretokenized import Decode
from sft_core.stages.encode.tokenizer import load_engine
from sft_core.stages.images import Images
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.inputs import Piece
from sft_core.store.storage import Store

_MOST_RECORDS = 1000
"""A preview judges a source by this many records, and gives up after as many without enough rows."""


@dataclass
class SourcePreview:
    name: str
    path: str
    ledger: Ledger
    rows: list[tuple[str, Row]] = field(default_factory=list)
    losses: list[tuple[str, Loss]] = field(default_factory=list)
    """With `rows`, each after its origin."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Preview:
    sources: list[SourcePreview]
    decoder: tokenizers.Tokenizer
    template_ids: list[int]


def preview(recipe: Recipe, count: int) -> Preview:
    with tempfile.TemporaryDirectory() as folder:
        setup = set_up(recipe.model_copy(update={"decontaminate": []}), Store(folder), STAGES, fast_tokenizer=False)
        sources = [_preview_source(source, count, setup.warnings) for source in setup.sources]
        decoder = load_engine(setup.saved_tokenizer).decoder
    return Preview(sources, decoder, setup.tokenizer.template_ids)


def _preview_source(source: SourceSetup, count: int, warnings: list[str]) -> SourcePreview:
    """More records are judged than shown, unless each takes a call of the user's transform."""
    if source.settings.transform is None:
        source = survey(source, _MOST_RECORDS, (Ingest, Decode, Clean)).source
        found = _first_rows(source, count, warnings)
        for stage in (stage for stage in source.stages if isinstance(stage, Images)):
            stage.revised(found.ledger)  # The survey decodes none.
        return found
    found = _first_rows(source, count, warnings)
    revised = source.revised(found.ledger)
    return found if revised is source else _preview_source(revised, count, warnings)


def _first_rows(source: SourceSetup, count: int, warnings: list[str]) -> SourcePreview:
    source = source.prepared([Piece(file, 0, file.size) for file in source.files])
    found = SourcePreview(source.name, source.settings.path, Ledger(warnings=source.warnings + warnings))

    def has_seen_enough(read: int) -> bool:
        return len(found.rows) >= count or found.ledger.read + read >= _MOST_RECORDS

    for file in source.files:
        if has_seen_enough(0):
            break
        run = PartitionRun(source.stages, Piece(file, 0, file.size, batch_records=1))
        for table in run:
            examples, lines = examples_of(table), table["line"].to_pylist()
            found.rows += [(f"{file.name}:{line}", examples.row(index)) for index, line in enumerate(lines)]
            if has_seen_enough(run.ledger().read):
                break
        ledger = run.ledger()
        found.ledger.add(ledger)
        found.losses += [
            (f"{file.name}:{loss.line}", loss) for loss in sorted(ledger.losses, key=lambda loss: loss.number)
        ]
    del found.rows[count:]
    found.warnings = source.warnings_from(found.ledger)
    return found
