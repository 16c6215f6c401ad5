"""What the records of a source show of how it should be read.

Each partition gathers its own, and a stage judges their sum. Every part adds up to the same however the source is
cut, so no decision depends on the workers or the cache.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from xxhash import xxh3_64_hexdigest

from sft_core.data.records import Record

MOST_VALUES = 200
_SAMPLE_CHARACTERS = 2000


@dataclass
class Evidence:
    records: Counter[str] = field(default_factory=Counter)
    """How many were read, by their kind."""
    text_characters: int = 0
    """Of those that are plain texts."""
    counts: Counter[str] = field(default_factory=Counter)
    tallies: dict[str, Counter[str] | None] = field(default_factory=dict)
    """How often each value occurs. None once there are over MOST_VALUES."""
    hashes: dict[str, list[str]] = field(default_factory=dict)
    """Some for each record, in hex."""
    samples: dict[str, str] = field(default_factory=dict)
    """The start of some text."""

    def count_records(self, records: Iterable[Record]) -> None:
        for record in records:
            self.records[record.kind] += 1
            if record.kind == "text":
                self.text_characters += len(record.messages[0].content)

    def tally(self, name: str, value: str) -> None:
        if name not in self.tallies:
            self.tallies[name] = Counter()
        if (found := self.tallies[name]) is not None:
            found[value] += 1
            if len(found) > MOST_VALUES:
                self.tallies[name] = None

    def sample(self, name: str, text: str) -> None:
        if (room := _SAMPLE_CHARACTERS - len(self.samples.get(name, ""))) > 0:
            self.samples[name] = self.samples.get(name, "") + text[:room].encode(errors="replace").decode()

    def add(self, other: "Evidence") -> None:
        self.records += other.records
        self.text_characters += other.text_characters
        self.counts += other.counts
        for name, theirs in other.tallies.items():
            ours = self.tallies.get(name, Counter())
            total = None if ours is None or theirs is None else ours + theirs
            self.tallies[name] = None if total is None or len(total) > MOST_VALUES else total
        for name, hashes in other.hashes.items():
            self.hashes.setdefault(name, []).extend(hashes)
        for name, text in other.samples.items():
            self.sample(name, text)


def hashed(text: str) -> str:
    """16 digits. Evidence is cached, and must hold no value of an unused field."""
    return xxh3_64_hexdigest(text.encode(errors="replace"))
