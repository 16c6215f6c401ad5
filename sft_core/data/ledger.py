"""The ledger: what a stage read, what it lost, and what the user should know."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from sft_core.data.advice import Advice, as_yaml
from sft_core.data.evidence import Evidence
from sft_core.data.records import Record
from sft_core.data.secrets import masked
from sft_core.errors import RecordError

_MOST_WARNINGS, _FIELD_WARNINGS, _MOST_NAMES = 30, 8, 100
FLAGS_SHOWN = 3
MOST_CHARACTERS = 800
"""Of a detail or a warning."""


class Place(NamedTuple):
    """The `line` and `number` of a record that could not be read."""

    line: int
    number: int


class Loss(NamedTuple):
    line: int
    number: int
    reason: str
    detail: str
    whole: bool
    """True for a rejected record, False for a part dropped from a record."""
    share: float
    """How much of the record's answers is lost: 1 for a reject."""


class Flag(NamedTuple):
    check: str
    line: int
    excerpt: str


class Repair(NamedTuple):
    line: int
    rows: list[tuple[str, str, str]]
    """What was done, if anything, and the lines of each side."""


class UnusedField(NamedTuple):
    example: str
    advice: list[Advice] | None = None
    """For a field that may be content or a label: the ways to use it, if there are any."""
    is_warned: bool = False

    def tells_more_than(self, other: "UnusedField | None") -> bool:
        return other is None or self._rank > other._rank

    @property
    def _rank(self) -> tuple[bool, ...]:
        return self.is_warned, self.advice is not None, bool(self.advice), bool(self.example)


@dataclass
class Ledger:
    read: int = 0
    """Records that were read, rejected ones included."""
    lines: int = 0
    """What the later partitions of a file must add to their line numbers."""
    schemas: Counter[str] = field(default_factory=Counter)
    unused_fields: dict[str, UnusedField] = field(default_factory=dict)
    stripped: Counter[str] = field(default_factory=Counter)
    """How often each string was removed."""
    counts: Counter[str] = field(default_factory=Counter)
    """Whatever a stage counts for its own warnings."""
    flagged: Counter[str] = field(default_factory=Counter)
    """How many records each data check found."""
    flags: list[Flag] = field(default_factory=list)
    """The first few of each."""
    repair: Repair | None = None
    """The first document that was realigned."""
    evidence: Evidence = field(default_factory=Evidence)
    advice: dict[str, list[Advice]] = field(default_factory=dict)
    """The settings that the detail of a reject offers, by that detail."""
    image_stamps: dict[str, str] = field(default_factory=dict)
    """What each path of an image led to. The partition is cached for as long as all lead to the same."""
    losses: list[Loss] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def reject(self, record: Record | Place, error: RecordError) -> None:
        self.losses.append(Loss(record.line, record.number, error.reason, storable(error.detail), True, 1.0))

    def drop_part(self, record: Record, reason: str, detail: str, share: float = 0.0) -> None:
        """`share` is for answers that are lost without the user's asking. It counts towards the limit on rejects."""
        self.losses.append(Loss(record.line, record.number, reason, storable(detail), False, share))

    def flag(self, record: Record, check: str, excerpt: str) -> None:
        self.flagged[check] += 1
        if self.flagged[check] <= FLAGS_SHOWN:
            self.flags.append(Flag(check, record.line, storable(excerpt)))

    def warn(self, message: str) -> None:
        message = storable(message)
        if len(self.warnings) < _MOST_WARNINGS and message not in self.warnings:
            self.warnings.append(message)

    def add(self, other: "Ledger") -> None:
        self.read += other.read
        self.lines += other.lines
        self.schemas += other.schemas
        self.stripped += other.stripped
        self.counts += other.counts
        self.flagged += other.flagged
        self.flags += other.flags
        self.repair = self.repair or other.repair
        self.evidence.add(other.evidence)
        self.advice = other.advice | self.advice
        self.image_stamps |= other.image_stamps
        self.losses += other.losses
        for path, unused in other.unused_fields.items():
            if unused.tells_more_than(self.unused_fields.get(path)):
                self.unused_fields[path] = unused
        for message in other.warnings:
            self.warn(message)

    def all_warnings(self, with_values: bool = True) -> list[str]:
        """With those about unused fields, of which the first few have a warning each. Advice may quote a value too."""
        suspects = [(path, unused) for path, unused in self.unused_fields.items() if unused.is_warned]
        found = list(self.warnings)
        for path, unused in suspects[:_FIELD_WARNINGS]:
            advice = "`sft preview` has advice."
            if with_values:
                advice = " ".join([f"It holds {unused.example}.", *map(str, unused.advice or ())])
            silence = f"If it is not needed, say so with ignore: [{as_yaml(path)}]."
            found.append(f'"{path}" is not used. {advice} {silence}')
        if others := [as_yaml(path) for path, _ in suspects[_FIELD_WARNINGS:]]:
            names = ", ".join(others[:_MOST_NAMES])
            found.append(f"{len(others)} more field(s) are not used. Map them, or set ignore: [{names}].")
        return found


def storable(detail: str) -> str:
    """Details quote users' text, which can be huge, or hold secrets or lone surrogates."""
    return _storable(detail[: 2 * MOST_CHARACTERS])


@lru_cache(maxsize=1024)  # The rejects of a file repeat a few details, and a search for secrets is slow.
def _storable(start: str) -> str:
    return masked(start)[:MOST_CHARACTERS].encode(errors="backslashreplace").decode()
