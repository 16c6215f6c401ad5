"""The output of `sft export`: the kept records go to train.jsonl and val.jsonl."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from sft_core.config.recipe import Recipe
from sft_core.data.images import PLACEHOLDER
from sft_core.errors import SftError
from sft_core.images.decoding import data_url
from sft_core.pipeline import accounts
from sft_core.pipeline.as_text import Kept, KeptRecord, kept_as_text
from sft_core.pipeline.encoded import findings
from sft_core.pipeline.export_forms import WEIGHT_COLUMN, AsJson, dumps
from sft_core.pipeline.image_cache import read_sources
from sft_core.store.manifest import RecordCounts
from sft_core.store.storage import Store

REJECTS = "export.rejects"
_FILES = {"train": "train.jsonl", "val": "val.jsonl"}


@dataclass(frozen=True)
class ExportSummary:
    lines: dict[str, int]
    """Of each side."""
    records: RecordCounts
    warnings: list[str]


def export(recipe: Recipe, force: bool = False) -> ExportSummary:
    lines = dict.fromkeys(_FILES, 0)
    with kept_as_text(recipe, AsJson, Store(recipe.out), [*_FILES.values(), REJECTS], force) as kept:
        accounts.check_rejects(kept.plan.setup, kept.selection, kept.ledger)
        has_weight_column = bool(findings(kept.selection.partitions).counts[WEIGHT_COLUMN])
        with_images = _image_filler(kept)
        for side, name in _FILES.items():
            with kept.files[name].open("wb") as file:
                for record in kept.records(val=side == "val"):
                    for line in _with_context(record).split(b"\n"):
                        file.write(with_images(_with_weight(line) if has_weight_column else line) + b"\n")
                        lines[side] += 1
    warnings = accounts.warnings(kept.plan.setup, kept.selection, kept.ledger)
    if has_weight_column:
        warnings.append(f"The records have a column of weights. To build them, set loss_weight: {WEIGHT_COLUMN}.")
    return ExportSummary(lines, accounts.record_counts(kept.selection, kept.ledger), warnings)


def _image_filler(kept: Kept) -> Callable[[bytes], bytes]:
    """Gives a function that puts a data URL in the place of each image of a line."""
    store = kept.plan.setup.store
    sources = {
        name: (source, partition.access)
        for partition in kept.selection.partitions
        for name, source in read_sources(store, partition.entry.image_sources).items()
    }

    def as_url(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in sources:
            return placeholder[0]
        source, access = sources[placeholder[1]]
        if (data := source.read(access)) is None:
            raise SftError(f"{source.url} changed while it was being read. Run this again once it is complete.")
        return data_url(data)

    return lambda line: PLACEHOLDER.sub(as_url, line.decode()).encode() if sources else line


def _with_weight(line: bytes) -> bytes:
    """A build that reads weights from a column wants one in each record. A text there is from `keep`."""
    fields = json.loads(line)
    return line if isinstance(fields.get(WEIGHT_COLUMN), float) else dumps(fields | {WEIGHT_COLUMN: 1.0}).encode()


def _with_context(record: KeptRecord) -> bytes:
    """Answers that training has get the weight 0, as in the shards."""
    if not record.shared_answers:
        return record.json
    fields = json.loads(record.json)
    answers = [m for m in fields.get("messages", [])[:-1] if m["role"] == "assistant" and m.get("weight") != 0]
    for answer in answers[: record.shared_answers]:
        answer["weight"] = 0
    return dumps(fields).encode()
