"""Encodes partitions into the cache. This is what workers spend their time on."""

import threading
from dataclasses import dataclass

import numpy as np
import orjson

from sft_core import progress
from sft_core.build.cache import INDEX, Blob, BlobWriter, Receipt, receipt_path
from sft_core.build.stages import Pipeline, Rules
from sft_core.encode import Encoded, Encoder
from sft_core.ingest.inputs import InputFile
from sft_core.ingest.readers import Reader
from sft_core.recipe import Source
from sft_core.store.storage import Store
from sft_core.tokens.engine import Engine
from sft_core.tokens.resolve import Dialect


@dataclass(frozen=True)
class Job:
    out: str
    tokenizer_key: str
    dialect: Dialect
    rules: Rules


@dataclass(frozen=True)
class Partition:
    key: str
    file: InputFile
    source: Source
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Workload:
    job: Job
    partitions: list[Partition]

    @property
    def size(self) -> int:
        return sum(partition.size for partition in self.partitions)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(partition.key for partition in self.partitions)


_loading = threading.Lock()
_engines: dict[str, Engine] = {}
_encoders: dict[str, Encoder] = {}
_KEPT = 6


def encode_partitions(workload: Workload) -> None:
    store, encoder = Store(workload.job.out), _encoder(workload.job)
    for partition in workload.partitions:
        _encode(partition, store, encoder, workload.job.rules)


def _encoder(job: Job) -> Encoder:
    """Loading a tokenizer takes longer than encoding a partition, so a process keeps its last few."""
    key = job.tokenizer_key
    with _loading:
        if key not in _engines:
            if len(_engines) >= _KEPT:
                _engines.clear()
                _encoders.clear()
            _engines[key] = Engine(Store(job.out).read(f"tokenizers/{key}/tokenizer.json").decode())
        name = repr((key, job.dialect, job.rules.limits))
        return _encoders.setdefault(name, Encoder(_engines[key], job.dialect, job.rules.limits))


def _encode(partition: Partition, store: Store, encoder: Encoder, rules: Rules) -> None:
    reader = Reader(partition.file, partition.source, partition.start, partition.end)
    pipeline, writer = Pipeline(reader, partition.source, rules, encoder), BlobWriter(store, partition.key)
    tokens: list[Blob] = []
    index, seams, reported = bytearray(), 0, 0
    for encoded in pipeline.encoded():
        if len(encoded.rows):
            index += _index(encoded, len(tokens))
            tokens.append(writer.add_tokens(encoded.rows.tokens))
            seams += int(encoded.rows.seams.sum())
        progress.report(progress.Event("encode", reader.fetched - reported))
        reported = reader.fetched
    partition.file.check_unchanged()
    ledger = pipeline.ledger
    receipt = Receipt(
        read=reader.read,
        lines=reader.lines,
        seams=seams,
        tokens=tokens,
        index=writer.add(bytes(index)),
        losses=writer.add(orjson.dumps([tuple(loss) for loss in ledger.losses])),
        schemas=ledger.schemas,
        warnings=ledger.warnings,
        stages=list(pipeline.stages.values()),
    )
    writer.flush()
    store.write(receipt_path(partition.key), receipt.model_dump_json().encode())


def _index(encoded: Encoded, blob: int) -> bytes:
    rows, index = encoded.rows, np.zeros(len(encoded.rows), INDEX)
    digests = np.frombuffer(b"".join([record.digest for record in encoded.records]), ">u8").reshape(-1, 3)
    index["high"], index["low"], index["group"] = digests.T
    index["line"] = [record.line for record in encoded.records]
    index["blob"], index["start"], index["length"], index["trained"] = (
        blob,
        rows.offsets[:-1],
        rows.lengths,
        rows.trained,
    )
    return index.tobytes()
