"""Reads the start of a source in this process, and judges it as a build judges the whole."""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from sft_core.data.ledger import Ledger
from sft_core.data.schema import examples_of, frame_keys
from sft_core.pipeline.partition import PartitionRun
from sft_core.pipeline.setup import SourceSetup
from sft_core.stages.base import RecordStage
from sft_core.stages.ingest.files.inputs import Piece

_BATCH_RECORDS, _MOST_IMAGES = 250, 200


class Survey(NamedTuple):
    source: SourceSetup
    """As it is to be read."""
    totals: Ledger
    row_lengths: list[int]


def survey(source: SourceSetup, most_records: int, kinds: tuple[type[RecordStage], ...] = (RecordStage,)) -> Survey:
    """Only the stages of these kinds run."""
    running = replace(source, stages=[stage for stage in source.stages if isinstance(stage, kinds)])
    stages = running.prepared([Piece(file, 0, file.size) for file in source.files]).stages
    totals, lengths, images = Ledger(), list[int](), 0
    for file in source.files:
        run = PartitionRun(stages, Piece(file, 0, file.size, _BATCH_RECORDS))
        for batch in run:
            if isinstance(batch, pa.Table):
                keys = frame_keys(batch)
                lengths += map(max, keys["length"].to_pylist(), keys["rejected_length"].to_pylist())
                images += len(examples_of(batch).images.values)
            if totals.read + run.records_read >= most_records or images >= _MOST_IMAGES:
                break
        totals.add(run.ledger())
        if totals.read >= most_records or images >= _MOST_IMAGES:
            break
    revised = source.revised(totals)
    return Survey(source, totals, lengths) if revised is source else survey(revised, most_records, kinds)
