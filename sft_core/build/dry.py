"""The early stages alone, in this process, for `sft preview` and `sft chunk`. They touch no dataset."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from sft_core.build.stages import Pipeline, Rules
from sft_core.encode import Encoder
from sft_core.errors import RecordError, SftError
from sft_core.hashing import permutation
from sft_core.ingest.inputs import InputFile, find_files
from sft_core.ingest.readers import Reader
from sft_core.recipe import Recipe, Source, complete_sources
from sft_core.records import Loss
from sft_core.rows import Int32
from sft_core.split import DUPLICATE
from sft_core.store.storage import Store
from sft_core.tokens.engine import Engine
from sft_core.tokens.resolve import Request, resolve

_PREVIEW_RECORDS = 1000
"""A preview gives up on a source after this many records without enough rows."""


@dataclass
class Findings:
    read: int = 0
    schemas: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    losses: list[tuple[str, Loss]] = field(default_factory=list)
    """Each with its origin."""
    rows: list[tuple[str, Int32]] = field(default_factory=list)

    def add(self, pipeline: Pipeline, file: InputFile) -> None:
        ledger = pipeline.ledger
        self.read += pipeline.reader.read
        self.schemas += ledger.schemas
        self.warnings += [warning for warning in ledger.warnings if warning not in self.warnings]
        self.losses += [
            (f"{file.name}:{loss.line}", loss) for loss in sorted(ledger.losses, key=lambda loss: loss.line)
        ]


class DryRun:
    def __init__(self, recipe: Recipe, fast: bool) -> None:
        """The fast engine takes up to two seconds to load, which a few rows do not repay."""
        self._recipe, self._rules = recipe, Rules.of(recipe)
        self._inputs = [(source, *find_files(source)) for source in complete_sources(recipe)]
        self.bundle = resolve(Request.of(recipe))
        engine = Engine(self.bundle.files["tokenizer.json"].decode(), fast)
        self._encoder = Encoder(engine, self.bundle.dialect, self._rules.limits)

    def preview(self, count: int) -> Iterator[tuple[Source, Findings]]:
        """The first rows of each source."""
        for source, files, warnings in self._inputs:
            found = Findings(warnings=warnings + self.bundle.warnings)
            for file in files:
                if len(found.rows) >= count or found.read >= _PREVIEW_RECORDS:
                    break
                pipeline = self._pipeline(file, source)
                for rows, records in pipeline.encoded(batch_records=1):
                    found.rows += [(f"{file.name}:{record.line}", rows[n]) for n, record in enumerate(records)]
                    if len(found.rows) >= count or pipeline.reader.read >= _PREVIEW_RECORDS:
                        break
                found.add(pipeline, file)
            del found.rows[count:]
            yield source, found

    def write_chunks(self, with_origin: bool) -> tuple[int, Findings]:
        """Write the chunks to `recipe.out`, shuffled, and what was lost beside them. Returns their number."""
        found, folder_name = Findings(), self._recipe.out.rpartition("/")
        store, name = Store(folder_name[0] + folder_name[1] or "."), folder_name[2]
        inputs = [read for _, files, _ in self._inputs for file in files for read in (file, file.partner) if read]
        if store.url(name) in {file.url for file in inputs}:
            raise SftError(f"{self._recipe.out} is one of the inputs. Give --out another name.")
        with tempfile.TemporaryDirectory() as folder, Path(folder, "in order").open("w+b") as spool:
            offsets = [0]
            for chunk in self._chunks(found, with_origin):
                offsets.append(offsets[-1] + spool.write(orjson.dumps(chunk, option=orjson.OPT_APPEND_NEWLINE)))
            faults = [(origin, loss) for origin, loss in found.losses if loss.whole and loss.reason != DUPLICATE]
            if len(offsets) == 1 or len(faults) > self._recipe.max_reject_fraction * found.read:
                examples = "".join(f"\n  {origin}: {loss.reason}: {loss.detail}" for origin, loss in faults[:3])
                raise SftError(
                    f"{len(faults):,} of {found.read:,} records were rejected, so nothing was written.{examples}\n"
                    "Give it parallel text with src and trg, or raise --max-reject-fraction."
                )
            with Path(folder, "shuffled").open("wb") as shuffled:
                for index in permutation(len(offsets) - 1, "chunks", self._recipe.seed).tolist():
                    spool.seek(offsets[index])
                    shuffled.write(spool.read(offsets[index + 1] - offsets[index]))
            store.upload(name, Path(folder, "shuffled"))
        lines = [{"origin": origin, "reason": loss.reason, "detail": loss.detail} for origin, loss in found.losses]
        store.remove([rejects_name(name)])
        if lines:
            store.write(rejects_name(name), b"".join(orjson.dumps(line) + b"\n" for line in lines))
        return len(offsets) - 1, found

    def _chunks(self, found: Findings, with_origin: bool) -> Iterator[dict[str, str]]:
        seen: dict[bytes, str] = {}
        for source, files, warnings in self._inputs:
            found.warnings += warnings
            for file in files:
                pipeline = self._pipeline(file, source)
                for record in (record for batch in pipeline.cleaned() for record in batch):
                    origin = f"{file.name}:{record.line}"
                    if record.kind != "parallel":
                        pipeline.ledger.reject(record.line, RecordError("not_parallel", "it has no src and trg."))
                    elif self._recipe.dedup and record.digest in seen:
                        pipeline.ledger.reject(
                            record.line, RecordError(DUPLICATE, f"the same as {seen[record.digest]}.")
                        )
                    else:
                        seen[record.digest] = origin
                        for src, trg in pipeline.chunker.cut(record, pipeline.ledger):
                            yield {"src": src, "trg": trg} | ({"origin": origin} if with_origin else {})
                found.add(pipeline, file)

    def _pipeline(self, file: InputFile, source: Source) -> Pipeline:
        return Pipeline(Reader(file, source), source, self._rules, self._encoder)


def rejects_name(chunks: str) -> str:
    return f"{chunks}.rejects"
