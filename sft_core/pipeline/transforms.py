"""The step that runs the sources' transforms, before anything is planned. `ingest.transformed` has the workers' side.

An output lies in the cache until the build ends. Under `transform_cache` it stays, and an entry for its piece leads the
next build to it.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain

from sft_core import progress
from sft_core.data.hashing import key_of
from sft_core.data.records import Pin
from sft_core.pipeline.inputs import CutFile, Inputs, TransformCost
from sft_core.pipeline.partition import Partition, Workload
from sft_core.pipeline.plan import IO_THREADS, bundle
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.inputs import SpooledPiece
from sft_core.stages.ingest.transformed import Transformed, transform_piece
from sft_core.store.cache import Blob, entry_path, key_of_file, read_json, remove_keys, write_json
from sft_core.store.storage import Store

_OUTPUT_FORMAT = 1
"""It stands in the keys in place of the code, so that an upgrade alone runs no costly transform again."""


@dataclass(frozen=True)
class _Job(Partition):
    entry_key: str | None
    earlier: list[Blob]


@contextlib.contextmanager
def transforming(inputs: Inputs, run: Callable[[list[Workload]], list[list[Transformed]]]) -> Iterator[Inputs]:
    """Gives the inputs with each transform's output in place. `run` must map `transform_partitions`."""
    store = inputs.setup.store
    with ThreadPoolExecutor(IO_THREADS) as threads:
        jobs = list(threads.map(lambda file: _jobs_of(inputs, file), inputs.files))
    flat = [job for of_file in jobs for job in of_file]
    if not flat:
        yield inputs
        return
    progress.report(progress.Event("transform", total=sum(job.piece.size for job in flat)))
    obsolete = {str(job.key) for job in flat if job.entry_key is None}
    try:
        results = iter([result for found in run(list(bundle(store, list(flat)))) for result in found])
        obsolete |= {key_of_file(blob.path) for job in flat for blob in job.earlier}
        kept = tuple(key for job in flat if job.entry_key for key in (str(job.key), job.entry_key))
        yield _with_outputs(replace(inputs, transform_keys=kept), [[next(results) for _ in own] for own in jobs])
    finally:
        remove_keys(store, obsolete)


def transform_partitions(workload: Workload) -> list[Transformed]:
    results = []
    for job in workload.partitions:
        assert isinstance(job, _Job)
        assert isinstance(job.stages[0], Ingest)
        earlier = job.earlier if job.entry_key else None
        results.append(transform_piece(job.stages[0], job.piece, workload.out, str(job.key), earlier))
        if job.entry_key:
            write_json(Store(workload.out), entry_path(job.entry_key), results[-1].output.part)
    return results


def _jobs_of(inputs: Inputs, cut: CutFile) -> list[_Job]:
    """A piece looks for its records in what it gave last time, and in what its neighbours did, as edits shift lines."""
    source = inputs.setup.sources[cut.source]
    ingest, tag = source.stages[0], source.settings.transform_cache
    if not isinstance(ingest, Ingest) or ingest.transform is None or cut.file.pin == Pin.TEST:
        return []
    name = _OUTPUT_FORMAT, ingest.transform.name, tag, cut.file.name, ingest.records
    keys = [tag and key_of(*name, piece.start) for piece in cut.pieces]
    parts = [read_json(inputs.setup.store, entry_path(key), SpooledPiece) for key in keys if key and not inputs.rebuild]
    earlier = [(part.batches if part else None) or [] for part in parts]
    return [
        _Job(uuid.uuid4().hex, None, piece, [ingest], key, list(chain(*earlier[max(0, number - 1) : number + 2])))
        for number, (piece, key) in enumerate(zip(cut.pieces, keys, strict=True))
    ]


def _with_outputs(inputs: Inputs, results: list[list[Transformed]]) -> Inputs:
    files, costs = [], [TransformCost()] * len(inputs.setup.sources)
    for cut, own in zip(inputs.files, results, strict=True):
        pieces = [replace(p, spool=None, transformed=result.output) for p, result in zip(cut.pieces, own, strict=False)]
        files.append(replace(cut, pieces=pieces or cut.pieces))
        cost = costs[cut.source]
        costs[cut.source] = TransformCost(
            cost.calls + sum(result.calls for result in own), cost.seconds + sum(result.seconds for result in own)
        )
    return replace(inputs, files=files, transform_costs=tuple(costs))


def advice_on_slow_transforms(inputs: Inputs) -> Iterator[str]:
    for source, cost in zip(inputs.setup.sources, inputs.transform_costs, strict=False):
        if source.settings.transform_cache is None and cost.seconds > max(1, cost.calls / 1000):
            yield (
                f"{source.name}: the transform took {cost.seconds:,.0f} s, and runs in every build. If its output "
                "changes only when you say so, set transform_cache: v1, and raise that number then."
            )
