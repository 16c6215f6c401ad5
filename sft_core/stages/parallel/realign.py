"""The realign stage: pairs the lines of parallel documents, joins those that were split, and drops what is unsure."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, Self

from pydantic import BaseModel, Field

from sft_core.data.hashing import key_of
from sft_core.data.ledger import Ledger, Repair, storable
from sft_core.data.records import LINE_END, Message, Record
from sft_core.errors import RecordError
from sft_core.stages.base import RecordStage
from sft_core.stages.parallel.documents import align
from sft_core.stages.parallel.learning import Document, learn
from sft_core.stages.parallel.paths import Step, is_kept

_SAMPLE_LINES, _SAMPLE_RECORDS = 3000, 20_000
_LONG_GAP, _DOCUMENT_LINES = 3, 1000
_SHOWN_STEPS, _SHOWN_CHARACTERS = 12, 200
_NO_SPACES = re.compile("[\u3000-\u9fff\uff00-\uffef]")


class Learnt(BaseModel):
    """The sample decides the model, so its hash stands for that in cache keys."""

    sample: str
    model: Any = Field(exclude=True)


@dataclasses.dataclass(frozen=True)
class Realign(RecordStage):
    name = "realign"

    realign: bool | None
    learnt: Learnt | None = None

    def prepared(self, batches: Iterable[list[Record]]) -> Self:
        """Learns from the first lines of the source, so that appending to a large one changes no model."""
        records = islice(chain.from_iterable(batches), _SAMPLE_RECORDS if self.realign else 0)
        sample = sample_of(_lines(record) for record in records if record.kind == "parallel")
        return (
            dataclasses.replace(self, learnt=Learnt(sample=key_of(ascii(sample)), model=learn(sample)))
            if sample
            else self
        )

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            yield [new for record in records for new in self._realigned(record, ledger)] if self.realign else records

    def _realigned(self, record: Record, ledger: Ledger) -> list[Record]:
        if record.kind != "parallel" or not any(document := _lines(record)):
            return [record]
        try:
            if not all(document):
                raise RecordError("not_a_translation", "one of its sides is empty. Check what was paired.")
            steps = align(*document, self.learnt.model if self.learnt else learn([document]))
            if not any(map(is_kept, steps)):
                raise RecordError("not_a_translation", "no line of it has a sure partner. Check what was paired.")
        except RecordError as error:
            ledger.reject(record, error)
            return []
        _note_repair(record, document, steps, ledger)
        if not record.parallel.is_whole_file:
            return [_with_steps(record, document, steps, ledger)]
        parts = []
        for number, part in enumerate(_documents(document, steps)):
            first = next(filter(is_kept, part))
            own = dataclasses.replace(
                record, number=number, line=first.src.start + 1, group=document[0][first.src.start]
            )
            parts.append(_with_steps(own, document, part, ledger))
            as_read = _joined(document[0], first.src), _joined(document[1], first.trg)
            parts[-1].parallel = parts[-1].parallel._replace(as_read=as_read)
        ledger.read += len(parts) - 1
        return parts


def _lines(record: Record) -> Document:
    src, trg = (LINE_END.split(text) if (text := message.content.rstrip()) else [] for message in record.messages)
    return src, trg


def sample_of(documents: Iterable[Document]) -> list[Document]:
    sample, room = [], _SAMPLE_LINES
    for src, trg in documents:
        if src and trg:
            sample.append((src[:room], trg[:room]))
            room -= len(sample[-1][0])
        if room <= 0:
            break
    return sample


def _with_steps(record: Record, document: Document, steps: list[Step], ledger: Ledger) -> Record:
    pairs: list[tuple[str, str]] = []
    breaks, gap = [], [0, 0]
    for step in steps:
        if is_kept(step):
            breaks += [len(pairs)] if max(gap) >= _LONG_GAP else []
            pairs.append((_joined(document[0], step.src), _joined(document[1], step.trg)))
            gap = [0, 0]
            continue
        for side, (name, lines) in enumerate((("src", step.src), ("trg", step.trg))):
            gap[side] += len(lines)
            for line in lines:
                ledger.drop_part(record, "unaligned", f"{name} line {line + 1}: {document[side][line][:60]}")
    src, trg = ("\n".join(side) for side in zip(*pairs, strict=True))
    as_read = record.messages[0].content, record.messages[1].content
    is_changed = not all(is_kept(step) and step.is_one_to_one for step in steps)
    messages = [Message("user", src), Message("assistant", trg, True)]
    parallel = record.parallel._replace(breaks=breaks, as_read=as_read if is_changed else None)
    return dataclasses.replace(record, messages=messages, parallel=parallel)


def _joined(lines: list[str], span: range) -> str:
    text = lines[span.start]
    for line in (lines[number].strip() for number in span[1:]):
        text = text.rstrip() + ("" if _NO_SPACES.match(line) or not (text.strip() and line) else " ") + line
    return text


def _documents(document: Document, steps: list[Step]) -> list[list[Step]]:
    """Two files are cut as aligned ones are: after a pair of blank lines, or 1,000 lines. Each part has some text."""
    parts: list[list[Step]] = [[]]
    has_text, is_due, thousands = False, False, 0
    for step in steps:
        is_text = is_kept(step) and bool(_joined(document[0], step.src).strip())
        place = (step.src.start + step.trg.start) // (2 * _DOCUMENT_LINES)
        if is_text and has_text and (is_due or place > thousands):
            parts.append([])
        parts[-1].append(step)
        is_due = (is_due or is_kept(step)) and not is_text
        has_text, thousands = has_text or is_text, place if is_text else thousands
    return parts


def _note_repair(record: Record, document: Document, steps: list[Step], ledger: Ledger) -> None:
    """Of the first document that is changed, the steps around its first change."""
    first = next((number for number, step in enumerate(steps) if not (is_kept(step) and step.is_one_to_one)), None)
    if first is None or ledger.repair:
        return
    rows = []
    for step in steps[max(0, first - 2) :][:_SHOWN_STEPS]:
        sides = zip(document, (step.src, step.trg), strict=True)
        src, trg = (
            "\n".join(f"{n + 1}: {storable(lines[n])[:_SHOWN_CHARACTERS]}" for n in span) for lines, span in sides
        )
        rows.append(("dropped" if not is_kept(step) else "" if step.is_one_to_one else "joined", src, trg))
    ledger.repair = Repair(record.line, rows)
