"""Runs a transform over a piece of a file, and stores what it gives. The other stages read that, and not the file.

So they are cached by the transform's output, which cannot go stale whatever the function imports or reads. Under
`transform_cache`, the output of the last build answers for each record that it has.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_128, xxh3_128_digest

from sft_core import progress
from sft_core.data.ledger import Ledger
from sft_core.errors import RecordError
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files import spool
from sft_core.stages.ingest.files.inputs import Piece, SpooledPiece, SpoolPlace, TransformOutput
from sft_core.stages.ingest.transform import TRANSFORM_ERROR, Transform
from sft_core.stages.ingest.values import Item, Outputs
from sft_core.store.cache import Blob, StaleCacheError


class Transformed(NamedTuple):
    output: TransformOutput
    calls: int
    seconds: float
    """Of those calls."""


def transform_piece(ingest: Ingest, piece: Piece, out: str, key: str, earlier: list[Blob] | None) -> Transformed:
    """`earlier` are the batches of the last build's output, or None without `transform_cache`."""
    assert ingest.transform
    call = _Caller(Transform(ingest.transform), None if earlier is None else _known_outputs(out, earlier))
    ledger, digest = Ledger(), xxh3_128()
    objects, reader = ingest.open(piece, ledger)

    def items() -> Iterator[Item]:
        for line, item, size in reader.items():
            outputs = Outputs(map(call, objects.raw_records(item)))
            digest.update(spool.dumps((line, size, [output for _, output in outputs])))
            if fetched := reader.newly_fetched():
                progress.report(progress.Event("transform", fetched))
            yield line, outputs, size

    ((_, batches),) = spool.write_batches(SpoolPlace(out, key, 1), 1, items(), 0)
    piece.file.check_unchanged()
    part = SpooledPiece(
        batches=batches, counts_objects=reader.counts_objects, warnings=ledger.warnings, lines=ledger.lines
    )
    digest.update(part.model_dump_json(exclude={"batches"}).encode())
    return Transformed(TransformOutput(out, part, digest.hexdigest()), call.calls, call.seconds)


class _Caller:
    def __init__(self, transform: Transform, known: dict[bytes, bytes] | None) -> None:
        self._transform, self._known = transform, known
        self.calls, self.seconds = 0, 0.0

    def __call__(self, record: Any) -> tuple[bytes, bytes]:
        """An item of `Outputs`. An error has no hash, so that the next build tries again."""
        key = b"" if self._known is None else _hash_of(record)
        if key and self._known and key in self._known:
            return key, self._known[key]
        started = time.perf_counter()
        results = self._transform(record)
        self.calls, self.seconds = self.calls + 1, self.seconds + time.perf_counter() - started
        has_failed = isinstance(results[0], RecordError) and results[0].reason == TRANSFORM_ERROR
        return b"" if has_failed else key, spool.dumps(results)


def _hash_of(record: Any) -> bytes:
    try:
        return xxh3_128_digest(spool.dumps(record))
    except RecursionError:
        return b""


def _known_outputs(out: str, batches: list[Blob]) -> dict[bytes, bytes]:
    known: dict[bytes, bytes] = {}
    for blob in batches:
        with contextlib.suppress(StaleCacheError):  # Then its records are transformed again.
            known.update(output for _, outputs, _ in spool.read_batches(out, [blob]) for output in outputs)
    return known
