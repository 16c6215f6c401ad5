"""The spools of a build's large files. Their partitions are encoded while they are written, and then they go."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from sft_core.pipeline.partition import Partition, Workload
from sft_core.pipeline.workers import Wait
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.spool import written_part
from sft_core.store.cache import remove_keys
from sft_core.store.storage import Store

_POLL_SECONDS = 0.2


@contextlib.contextmanager
def spooling(
    store: Store, workloads: list[Workload], start: Callable[[Partition], Wait[None]]
) -> Iterator[Iterator[Workload]]:
    """Gives the workloads in order, each as soon as it can be encoded. `start` must begin `write_spool`."""
    partitions = (partition for workload in workloads for partition in workload.partitions)
    wanted = {partition.piece.spool.key: partition for partition in partitions if partition.piece.spool}
    try:
        yield _when_ready(workloads, {key: start(partition) for key, partition in wanted.items()})
    finally:
        remove_keys(store, wanted)


def _when_ready(workloads: list[Workload], running: dict[str, Wait[None]]) -> Iterator[Workload]:
    for workload in workloads:
        for piece in (partition.piece for partition in workload.partitions):
            while piece.spool and piece.spool.key in running and not written_part(piece.spool, piece.start):
                with contextlib.suppress(TimeoutError):
                    running[piece.spool.key](_POLL_SECONDS)
                    del running[piece.spool.key]
        yield workload
    for wait in running.values():
        wait()


def write_spool(partition: Partition) -> None:
    ingest = partition.stages[0]
    assert isinstance(ingest, Ingest)
    ingest.write_spool(replace(partition.piece, start=0, end=partition.piece.file.size))
