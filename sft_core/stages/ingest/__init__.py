"""The ingest stage: from a piece of a file to records.

`files` finds the files, `formats` streams their objects, `objects` and `where` choose among those, and `schemas` maps
them. `advice` says what to set where that fails.
"""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from sft_core import progress
from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.ledger import Ledger, Place
from sft_core.data.records import EQUAL_ANSWERS, Pin, Record
from sft_core.errors import RecordError, SftError
from sft_core.stages.base import FILTERED, RecordStage
from sft_core.stages.ingest import languages
from sft_core.stages.ingest.advice import SAMPLE_OBJECTS, Advisor
from sft_core.stages.ingest.advice.columns import field_paths
from sft_core.stages.ingest.files.inputs import Piece
from sft_core.stages.ingest.files.marked_splits import HELD_OUT
from sft_core.stages.ingest.formats.readers import Reader, ReadOptions
from sft_core.stages.ingest.objects import Found, Objects
from sft_core.stages.ingest.paths import has_path, value_at
from sft_core.stages.ingest.schemas import choices, media, rendered, unused_content, weights
from sft_core.stages.ingest.schemas.labels import UNDESIRABLE, labels_that_are_classes
from sft_core.stages.ingest.schemas.mapper import Mapper
from sft_core.stages.ingest.schemas.options import MapOptions
from sft_core.stages.ingest.schemas.unused import UnusedFields
from sft_core.stages.ingest.transform import Transform, UserFunction
from sft_core.stages.ingest.values import ShapeError, SpellingLostError, as_cell

if TYPE_CHECKING:
    from sft_core.config.condition import Condition

BATCH_BYTES = 2 << 20
_OBJECTS_FOR_A_TYPO = 10_000
_PASSED, _HAS_COLUMN = "passed where", "has the column "


@dataclass(slots=True)
class _Object:
    line: int
    value: Found
    item: Any
    place: int
    """With `item`, how to find it again."""
    size: int


@dataclass(frozen=True, kw_only=True)
class Ingest(RecordStage, ReadOptions, MapOptions):
    name = "ingest"
    expected_reasons = (UNDESIRABLE, FILTERED, HELD_OUT, EQUAL_ANSWERS)

    records: str | None
    transform: UserFunction | None
    keep: Sequence[str]

    def run(self, batches: Iterable[Piece], ledger: Ledger) -> Iterator[list[Record]]:
        (piece,) = batches
        objects, reader = self.open(piece, ledger)
        if piece.file.pin == Pin.TEST:
            yield from _held_out(reader, replace(objects, transform=None), ledger)
            return
        batch: list[Record] = []
        filled, is_whole_file = 0, bool(piece.file.partner and self.realign)
        found = _numbered(reader, objects, ledger)
        found = self._filtered(found, piece.batch_records, ledger) if self.where else found
        # A preview calls a transform for no more records than it shows.
        first = next(_batched(found, min(SAMPLE_OBJECTS, piece.batch_records) if self.transform else SAMPLE_OBJECTS))
        sample = [entry.value for entry in first if isinstance(entry.value, dict)]
        advisor = Advisor(self, objects.mapper.named, sample, reader.has_header and not self.transform, ledger)
        objects.mapper.advise = advisor.for_unused
        for count, entry in enumerate(chain(first, found), 1):
            records = self._read(entry, objects, advisor)
            if isinstance(records, RecordError):
                ledger.reject(Place(entry.line, ledger.read), records)
                ledger.read += 1
            else:
                for record in records:
                    record.line, record.number = entry.line, ledger.read
                    if is_whole_file:
                        record.parallel = record.parallel._replace(is_whole_file=True)
                    record.pin = max(record.pin, piece.file.pin)
                    ledger.read += 1
                batch += records
                filled += entry.size
            if filled >= BATCH_BYTES or count % piece.batch_records == 0:
                yield self._counted(batch, reader, ledger)
                batch, filled = [], 0
        yield self._counted(batch, reader, ledger)

    def write_spool(self, piece: Piece) -> None:
        self.open(piece, Ledger())[1].write_spool()

    def prepared(self, batches: Iterable[Piece]) -> Self:
        if self.where:
            self._check_columns(piece for piece in batches if piece.file.pin != Pin.TEST)
        return self

    def _check_columns(self, pieces: Iterable[Piece]) -> None:
        """Reads until each column of `where` has been seen, which is mostly one record."""
        missing, seen, count = self._condition.paths, dict[str, None](), 0
        for piece in pieces:
            objects, reader = self.open(piece, Ledger())
            for entry in _numbered(reader, objects, Ledger()):
                if isinstance(entry.value, RecordError):
                    continue
                if not (missing := [path for path in missing if not has_path(entry.value, path)]):
                    return
                count += 1
                if count <= _OBJECTS_FOR_A_TYPO:
                    seen |= dict.fromkeys(field_paths(entry.value))
                if count == _OBJECTS_FOR_A_TYPO and difflib.get_close_matches(missing[0], seen, cutoff=0.8):
                    raise _no_such_column(missing[0], list(seen), f"the first {count:,} records of {piece.file.name}")
        if seen:
            raise _no_such_column(missing[0], list(seen), piece.file.name)

    def revised(self, totals: Ledger) -> Self:
        evidence = totals.evidence
        learnt = replace(
            self,
            class_labels=(*self.class_labels, *labels_that_are_classes(evidence)),
            image_columns=(*self.image_columns, *media.columns_of_images(evidence)),
            images_come_first=media.never_marks_images(evidence),
            options_from_one=choices.count_from_one(evidence),
            reads_transcripts=2 * evidence.counts[rendered.TRANSCRIPTS] > max(totals.read, 2),
        )
        if learnt != self:
            return learnt
        for key, count in weights.unnamed_weights(evidence):
            raise AmbiguousError(
                f'"{key}" is neither 0 nor 1 in {count:,} record(s), and no setting says what it weighs.',
                [
                    Advice("If it is each record's weight in the loss", {"loss_weight": key}),
                    Advice("If it is not", {"ignore": [*(self.ignore or ()), key]}),
                ],
            )
        if needed := dict(unused_content.needed_fields(evidence)):
            raise self._needs_fields(needed, totals)
        languages.check_turns(evidence)
        languages.check_languages(evidence, self)
        return self

    def _needs_fields(self, needed: dict[str, str], totals: Ledger) -> AmbiguousError:
        problems = [f'"{path}" is not used, though {evidence}.' for path, evidence in needed.items()]
        ways = [way for path in needed if (field := totals.unused_fields.get(path)) for way in field.advice or ()]
        ways = [way for number, way in enumerate(ways) if way not in ways[:number]]
        if not ways:
            problems.append("To use it, write it into the record with a transform.")
        ignore = Advice("If it is not needed", {"ignore": [*(self.ignore or ()), *needed]}, is_guess=bool(ways))
        is_about_texts = totals.schemas.keys() == {"text"} and all(map(unused_content.is_provenance, needed))
        return AmbiguousError(" ".join(problems), [ignore, *ways] if is_about_texts else [*ways, ignore])

    def warnings(self, totals: Ledger) -> Iterable[str]:
        if "src_lang" in languages.defaults_in_prompt(self) and languages.is_not_japanese(totals.evidence):
            yield "the prompt says Japanese, and the text is too short to check. Set --src-lang and --trg-lang."
        if choices.start_is_unknown(totals.evidence):
            yield "the options are numbered from 0, and no answer shows that they start there. Check a row."
        for key in self.class_labels:
            advice = Advice("If it says whether an answer is good", {"columns": self.columns | {"desirable": key}})
            yield f'"{key}" is read as a class, and rejects nothing. {advice}'
        if self.where and not totals.counts[_PASSED]:
            yield f"the condition keeps no record: {self.where}. The ledger has the values that it saw."

    def warnings_for_all(self, totals: Ledger) -> Iterable[str]:
        absent = [name for name in self.keep if not totals.counts[_HAS_COLUMN + name]]
        return (f'keep: no record has a value for "{name}", so that column is all null. Check it.' for name in absent)

    @cached_property
    def _condition(self) -> "Condition":
        from sft_core.config.condition import Condition  # Only a worker that filters loads polars.

        return Condition.parse(str(self.where))

    def open(self, piece: Piece, ledger: Ledger) -> tuple[Objects, Reader]:
        options = replace(self, columns={"src": "src", "trg": "trg", "group": "group"}) if piece.file.partner else self
        mapper = Mapper(options, ledger, self.keep, self._condition.paths if self.where else ())
        mapper.needs_all_columns = self.transform is not None
        objects = Objects(mapper, self.records, Transform(self.transform) if self.transform else None)
        return objects, Reader(piece, self, mapper, ledger)

    def _filtered(self, found: Iterator[_Object], most: int, ledger: Ledger) -> Iterator[_Object]:
        """An object that fails the condition has its reject in its place."""
        from sft_core.stages.ingest.where import apply_condition

        is_ignored = UnusedFields(self.ignore or (), ledger).is_ignored
        for batch in _batched(found, most):
            values = [entry.value for entry in batch if isinstance(entry.value, dict)]
            errors = apply_condition(self._condition, values, is_ignored)
            ledger.counts[_PASSED] += errors.count(None)
            if not any(errors):
                yield from batch
                continue
            remaining = iter(errors)
            for entry in batch:
                error = next(remaining) if isinstance(entry.value, dict) else None
                yield replace(entry, value=error) if error else entry

    def _read(self, entry: _Object, objects: Objects, advisor: Advisor) -> list[Record] | RecordError:
        """The object's records, or why it has none."""
        if isinstance(entry.value, RecordError):
            return entry.value
        try:
            try:
                return self._map(entry.value, objects.mapper)
            except SpellingLostError:
                return self._map(objects.of(entry.item, exactly=True)[entry.place][0], objects.mapper)
        except ShapeError as error:
            return advisor.explain(entry.value, error)
        except RecordError as error:
            return error

    def _map(self, value: Found, mapper: Mapper) -> list[Record]:
        if isinstance(value, RecordError):
            raise value.with_traceback(None)
        if not self.keep:
            return mapper(value)
        kept: dict[str, str | None] = {}
        for name in self.keep:
            item = value[name] if name in value else value_at(value, name)
            kept[name] = item if type(item) is str and item.isascii() else as_cell(item)
        records = mapper(value)
        for record in records:
            record.columns = kept
        return records

    def _counted(self, batch: list[Record], reader: Reader, ledger: Ledger) -> list[Record]:
        progress.report(progress.Event("encode", reader.newly_fetched()))
        ledger.evidence.count_records(batch)
        for name in self.keep:
            ledger.counts[_HAS_COLUMN + name] += any((record.columns or {})[name] is not None for record in batch)
        return batch


def _numbered(reader: Reader, objects: Objects, ledger: Ledger) -> Iterator[_Object]:
    """In a JSON file a record's origin is its number, also where one object wraps them all."""
    count = 0
    for line, item, size in reader.items():
        found = objects.of(item)
        for place, values in enumerate(found):
            count += 1
            for value in values:
                yield _Object(count if reader.counts_objects else line, value, item, place, size // len(found))
    if reader.counts_objects:
        ledger.lines = count


def _held_out(reader: Reader, objects: Objects, ledger: Ledger) -> Iterator[list[Record]]:
    """A test file need not have answers, so its records are counted and never mapped."""
    error = RecordError(HELD_OUT, "its file is called test. To train it, give its source split: train.")
    for entry in _numbered(reader, objects, ledger):
        ledger.reject(Place(entry.line, ledger.read), error)
        ledger.read += 1
    yield []


def _batched(found: Iterator[_Object], most: int) -> Iterator[list[_Object]]:
    batch, size = [], 0
    for entry in found:
        batch.append(entry)
        size += entry.size
        if size >= BATCH_BYTES or len(batch) == most:
            yield batch
            batch, size = [], 0
    yield batch


def _no_such_column(path: str, seen: list[str], where: str) -> SftError:
    close = difflib.get_close_matches(path, seen, n=1)
    remedy = (
        f'Did you mean "{close[0]}"?' if close else f"Its columns: {', '.join(seen[:30])}. Text goes in single quotes."
    )
    return SftError(f'where: there is no column "{path}" in {where}. {remedy}')
