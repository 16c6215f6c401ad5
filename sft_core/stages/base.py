"""What all stages share, and record stages. `frames` has the other kind.

A stage is a frozen dataclass, and its fields are its settings. The pipeline fills each field from the setting of that
name, and a stage sees nothing else of the recipe. So a cache key that covers the fields covers all that it reads.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sft_core.data.ledger import Ledger
from sft_core.store.remote import Access

FILTERED = "filtered"
"""The reason of a record that the user asked to leave out."""


class Stage(ABC):
    name: ClassVar[str]
    expected_reasons: ClassVar[tuple[str, ...]] = ()
    """Its reasons that show no fault in the input, and so do not count towards `max_reject_fraction`."""


class RecordStage(Stage):
    """Works on one partition, in a worker. Its fields have the values of that partition's source."""

    @abstractmethod
    def run(self, batches: Iterable[Any], ledger: Ledger) -> Iterator[Any]:
        """Yield a batch for each that comes in. A record that is left out must be rejected in the ledger.

        A batch is a list of records. The first stage gets a piece of a file instead. From the encode stage on, a batch
        is a table of rows, to which `data.schema.with_examples` can add columns.
        """

    def prepared(self, batches: Iterable[Any]) -> Self:
        """Called once before any work, with what the whole source would give it, to read as much of as it needs.

        It raises SftError for a setting that does not suit the data. What it learns goes into a field of the result.
        """
        return self

    def for_file(self, url: str, access: Access) -> Self:
        """Called before `run`, for a stage that reads what lies beside the file."""
        return self

    def revised(self, totals: Ledger) -> Self:
        """Called after the work, with the sum of a source's partitions, to judge its evidence as a whole.

        It raises AmbiguousError where the source may have been misread. Where the evidence settles how to read it, the
        result has that in a field, and the source is read again.
        """
        return self

    def warnings(self, totals: Ledger) -> Iterable[str]:
        """Those that only the sum of a source's partitions can show, such as a count."""
        return ()

    def warnings_for_all(self, totals: Ledger) -> Iterable[str]:
        """Likewise, for the sum of all sources."""
        return ()


@dataclass(frozen=True)
class KeepWords(RecordStage):
    """Marks the place in the list where the records' words are cached, if a frame stage compares them.

    They have a cache key of their own, from the stages before this. So asking for them never encodes anything again.
    """

    name = "words"

    def run(self, batches: Iterable[Any], ledger: Ledger) -> Iterator[Any]:
        return iter(batches)


class RestartPartitionError(Exception):
    """A record stage no longer trusts the batches that it gave, and can do better. The message is a warning."""
