"""The encoded partitions of a build as the driver sees them, and the review of what their stages noted."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from sft_core.data.ledger import Ledger
from sft_core.pipeline.inputs import Inputs
from sft_core.pipeline.plan import IO_THREADS, Plan
from sft_core.store.cache import CacheEntry, read_entry
from sft_core.store.remote import Access


@dataclass(frozen=True)
class EncodedPartition:
    """A partition's counts, and where its rows are cached. It holds nothing by row."""

    source: int
    file: str
    lines_before: int
    records_before: int
    """In the whole build. With a record's own number, that gives its id."""
    is_fresh: bool
    """Encoded by this build, and not reused."""
    is_idle: bool
    """For the later partitions of a file that had to be read in one go."""
    key: str
    words_key: str | None
    access: Access
    entry: CacheEntry

    @property
    def size(self) -> int:
        """Its records or its rows, whichever are more."""
        return max(self.entry.ledger.read, sum(batch.rows for batch in self.entry.batches))


def review(inputs: Inputs, plan: Plan) -> tuple[list[EncodedPartition], Inputs | None]:
    """Let the record stages judge the evidence of each whole source. Raises AmbiguousError where no reading is sure.

    Returns the partitions, and the inputs to plan again if a source is to be read in another way.
    """
    partitions = _read_partitions(plan)
    sources = [source.revised(findings(partitions, number)) for number, source in enumerate(inputs.setup.sources)]
    if all(new is old for new, old in zip(sources, inputs.setup.sources, strict=True)):
        return partitions, None
    return partitions, replace(inputs, setup=replace(inputs.setup, sources=sources))


def findings(partitions: list[EncodedPartition], source: int | None = None) -> Ledger:
    """What the record stages noted of one source or of all, apart from the losses."""
    total = Ledger()
    for partition in partitions:
        if source in (None, partition.source):
            total.add(partition.entry.ledger)
    return total


def _read_partitions(plan: Plan) -> list[EncodedPartition]:
    fresh = {partition.key for workload in plan.workloads for partition in workload.partitions}
    keys = [str(partition.key) for planned in plan.files for partition in planned.partitions]
    found, records = [], 0
    with ThreadPoolExecutor(IO_THREADS) as threads:
        loaded = threads.map(lambda key: read_entry(plan.setup.store, key, CacheEntry), keys)
        for planned in plan.files:
            lines = 0
            for partition in planned.partitions:
                entry = next(loaded)
                encoded = EncodedPartition(
                    source=planned.source,
                    file=planned.file.name,
                    lines_before=lines,
                    records_before=records,
                    is_fresh=partition.key in fresh,
                    is_idle=partition.piece.start > 0 and entry.ledger.read == 0,
                    key=str(partition.key),
                    words_key=partition.words_key,
                    access=planned.file.access,
                    entry=entry,
                )
                found.append(encoded)
                lines += entry.ledger.lines
                records += entry.ledger.read
    return found
