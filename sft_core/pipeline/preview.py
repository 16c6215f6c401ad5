"""`sft preview`: the record stages run in this process, and stop after the first rows of each source."""

import tempfile
from dataclasses import dataclass, field

import pyarrow as pa
import tokenizers

from sft_core.config.recipe import Recipe
from sft_core.data.ledger import Ledger, Loss
from sft_core.data.rows import Row
from sft_core.data.schema import examples_of
from sft_core.pipeline.partition import PartitionRun
from sft_core.pipeline.setup import SourceSetup, set_up
from sft_core.pipeline.stage_list import STAGES
from sft_core.pipeline.survey import survey
from sft_core.pipeline.tokenizer_cache import compact_json
from sft_core.stages.clean import Clean
from sft_core.stages.encode.pretokenized import Decode
from sft_core.stages.encode.tokenizer import load_engine
from sft_core.stages.exclude import read_exclusions
from sft_core.stages.images import Images
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.inputs import Piece
from sft_core.store.identities import hash_ids
from sft_core.store.storage import Store

_MOST_RECORDS = 1000
"""A preview judges a source by this many records, and gives up after as many without enough rows."""
Exclusions = dict[str, str]
"""By the identity of a record: the file under `exclude` that lists it."""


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
    exclusions = {each.identity: each.file for url in recipe.exclude for each in read_exclusions(url)}
    with tempfile.TemporaryDirectory() as folder:
        bare = recipe.model_copy(update={"decontaminate": [], "exclude": []})
        setup = set_up(bare, Store(folder), STAGES, fast_tokenizer=False)
        decoder = load_engine(setup.saved_tokenizer, compact_json).decoder  # The stages then find it loaded.
        sources = [_preview_source(source, count, setup.warnings, exclusions) for source in setup.sources]
    return Preview(sources, decoder, setup.tokenizer.template_ids)


def _preview_source(source: SourceSetup, count: int, warnings: list[str], exclusions: Exclusions) -> SourcePreview:
    """More records are judged than shown, unless each takes a call of the user's transform."""
    if source.settings.transform is None:
        source = survey(source, _MOST_RECORDS, (Ingest, Decode, Clean)).source
        found = _first_rows(source, count, warnings, exclusions)
        for stage in (stage for stage in source.stages if isinstance(stage, Images)):
            stage.revised(found.ledger)  # The survey decodes none.
        return found
    found = _first_rows(source, count, warnings, exclusions)
    revised = source.revised(found.ledger)
    return found if revised is source else _preview_source(revised, count, warnings, exclusions)


def _first_rows(source: SourceSetup, count: int, warnings: list[str], exclusions: Exclusions) -> SourcePreview:
    source = source.prepared([Piece(file, 0, file.size) for file in source.files])
    found = SourcePreview(source.name, source.settings.path, Ledger(warnings=source.warnings + warnings))

    def has_seen_enough(read: int) -> bool:
        return len(found.rows) >= count or found.ledger.read + read >= _MOST_RECORDS

    for file in source.files:
        if has_seen_enough(0):
            break
        run = PartitionRun(source.stages, Piece(file, 0, file.size, batch_records=1))
        excluded: dict[int, Loss] = {}
        for table in run:
            excluded |= _excluded(table, exclusions)
            examples, places = (
                examples_of(table),
                zip(table["line"].to_pylist(), table["number"].to_pylist(), strict=True),
            )
            found.rows += [
                (f"{file.name}:{line}", examples.row(index))
                for index, (line, number) in enumerate(places)
                if number not in excluded
            ]
            if has_seen_enough(run.ledger().read):
                break
        ledger = run.ledger()
        ledger.losses += excluded.values()
        found.ledger.add(ledger)
        found.losses += [
            (f"{file.name}:{loss.line}", loss) for loss in sorted(ledger.losses, key=lambda loss: loss.number)
        ]
    del found.rows[count:]
    found.warnings = source.warnings_from(found.ledger)
    return found


def _excluded(table: pa.Table, exclusions: Exclusions) -> dict[int, Loss]:
    """By their numbers, the rejects of the records that are listed by their content or by the ids of any row."""
    if not (exclusions and len(table)):
        return {}
    found = {}
    keys = table.select(["line", "number", "content_hash_hi", "content_hash_lo"]).to_pylist()
    for key, ids_hash in zip(keys, hash_ids(examples_of(table)).tolist(), strict=True):
        content = f"{key['content_hash_hi']:016x}{key['content_hash_lo']:016x}"
        if file := exclusions.get(content) or exclusions.get(f"{ids_hash:016x}"):
            found[key["number"]] = Loss(key["line"], key["number"], "excluded", f"it is listed in {file}.", True, 1.0)
    return found
