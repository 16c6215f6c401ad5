"""The output of `sft chunk`: the chunks of the documents that are kept go to one JSON Lines file, as text."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import orjson

from sft_core.config.fields import CHUNK_GROUP
from sft_core.config.recipe import Recipe
from sft_core.data.hashing import permutation
from sft_core.data.ledger import Ledger
from sft_core.data.records import Pin, Record
from sft_core.errors import RecordError, SftError
from sft_core.pipeline import accounts
from sft_core.pipeline.as_text import Kept, kept_as_text
from sft_core.stages.base import RecordStage
from sft_core.store.manifest import RecordCounts
from sft_core.store.outputs import folder_and_name


@dataclass(frozen=True)
class ChunkSummary:
    chunks: int
    records: RecordCounts
    warnings: list[str]


@dataclass(frozen=True)
class _KeepChunkText(RecordStage):
    name = "text"

    both_directions: bool | None
    loss_weight: float | str | None

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            for record in records:
                if record.parallel.chunk:
                    fields: dict[str, object] = dict(zip(("src", "trg"), record.parallel.chunk, strict=True))
                    if self.both_directions and record.parallel.languages:
                        fields |= zip(("src_lang", "trg_lang"), record.parallel.languages, strict=True)
                    if isinstance(self.loss_weight, str):
                        fields[self.loss_weight] = record.loss_weight
                    if record.pin:
                        fields["split"] = record.pin.name.lower()
                    record.pin, record.as_json = Pin.NONE, orjson.dumps((record.columns or {}) | fields)
                else:
                    ledger.reject(record, RecordError("not_parallel", "it has no src and trg."))
            yield [record for record in records if record.parallel.chunk]


def write_chunks(recipe: Recipe, with_origin: bool, force: bool = False) -> ChunkSummary:
    """Write the chunks to `recipe.out`, shuffled, and what was lost beside them."""
    out, name = folder_and_name(recipe.out)
    names = [name, rejects_name(name)]
    if recipe.kind != "sft":
        raise SftError(
            f"Chunks are parallel text, which has no rejected answer or label. Leave out kind: {recipe.kind}."
        )
    with kept_as_text(_without_sides_and_weights(recipe), _KeepChunkText, out, names, force) as kept:
        _check_rejects(kept)
        count = _shuffle(_lines(kept, with_origin), kept.files[name], recipe.seed)
    warnings = accounts.warnings(kept.plan.setup, kept.selection, kept.ledger)
    return ChunkSummary(count, accounts.record_counts(kept.selection, kept.ledger), warnings)


def rejects_name(chunks: str) -> str:
    return f"{chunks}.rejects"


def _without_sides_and_weights(recipe: Recipe) -> Recipe:
    """They apply when the chunks become a dataset."""
    sources = [source.model_copy(update={"split": None, "weight": 1.0, "share": None}) for source in recipe.sources]
    return recipe.model_copy(update={"sources": sources, "val_fraction": 0, "tokens": None})


def _check_rejects(kept: Kept) -> None:
    faults, read = accounts.faults(kept.plan.setup, kept.ledger), accounts.records_read(kept.selection)
    if not kept.selection.records.count() or faults.records_lost > kept.plan.setup.recipe.max_reject_fraction * read:
        rejects = faults if len(faults) else kept.ledger
        problem = f"{rejects.records_lost:,.0f} of {read:,} records were lost, so nothing was written."
        remedy = "Give it parallel text with src and trg, or raise --max-reject-fraction."
        raise SftError("\n".join([problem, *accounts.describe_faults(rejects), remedy]))


def _lines(kept: Kept, with_origin: bool) -> Iterator[bytes]:
    for record in kept.records(val=False):
        more = {CHUNK_GROUP: f"g{record.group:016x}"} | ({"origin": record.origin} if with_origin else {})
        yield orjson.dumps(orjson.loads(record.json) | more, option=orjson.OPT_APPEND_NEWLINE)


def _shuffle(lines: Iterable[bytes], path: Path, seed: int) -> int:
    """Write the lines in a seeded order, with only their offsets in memory. Returns their number."""
    with tempfile.TemporaryFile(dir=path.parent) as in_order, path.open("wb") as shuffled:
        offsets = [0]
        for line in lines:
            offsets.append(offsets[-1] + in_order.write(line))
        for index in permutation(len(offsets) - 1, "chunks", seed).tolist():
            in_order.seek(offsets[index])
            shuffled.write(in_order.read(offsets[index + 1] - offsets[index]))
    return len(offsets) - 1
