"""Ingest, clean, chunk and encode, fused over one partition so that no batch is ever stored between them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from sft_core.chunk import Chunker
from sft_core.clean import Cleaner
from sft_core.encode import Encoded, Encoder, Limits
from sft_core.hashing import key_of
from sft_core.ingest.readers import BATCH_RECORDS, Reader
from sft_core.recipe import Recipe, Source
from sft_core.records import Ledger, Record
from sft_core.store.manifest import Stage

T = TypeVar("T")


@dataclass(frozen=True)
class Rules:
    """The settings that decide what an encoded partition holds, apart from its source's and the tokenizer's."""

    limits: Limits
    strip: Sequence[str]
    max_chars: int | None
    chunk_margin: int

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        limits = Limits(recipe.max_length, recipe.overlong, recipe.train_on)
        return cls(limits, recipe.strip, recipe.max_chars, recipe.chunk_margin)


class TimedStage(Stage):
    seconds: float = 0.0
    """Summed over the workers."""


class Pipeline:
    def __init__(self, reader: Reader, source: Source, rules: Rules, encoder: Encoder) -> None:
        self.reader, self._encoder = reader, encoder
        salt = key_of(source.prompt, source.system, source.src_lang, source.trg_lang)
        self._clean = Cleaner(rules.strip, rules.max_chars, salt)
        self.chunker = Chunker(source, encoder, rules.limits.max_length - rules.chunk_margin)
        self.ledger = Ledger()
        self.stages = {name: TimedStage(name=name) for name in ("ingest", "clean", "chunk", "encode")}

    def cleaned(self, batch_records: int = BATCH_RECORDS) -> Iterator[list[Record]]:
        batches = self.reader.batches(self.ledger, batch_records)
        while (
            batch := self._run("ingest", [], lambda *_: next(batches, None), lambda got: len(got or ()))
        ) is not None:
            yield self._run("clean", batch, self._clean, len)
        self.stages["ingest"].rows_in = self.reader.read

    def encoded(self, batch_records: int = BATCH_RECORDS) -> Iterator[Encoded]:
        for batch in self.cleaned(batch_records):
            chunks = self._run("chunk", batch, self.chunker, len)
            yield self._run("encode", chunks, self._encoder, lambda encoded: len(encoded.rows))

    def _run(
        self, name: str, batch: list[Record], step: Callable[[list[Record], Ledger], T], size: Callable[[T], int]
    ) -> T:
        stage, losses, started = self.stages[name], len(self.ledger.losses), time.perf_counter()
        result = step(batch, self.ledger)
        stage.seconds += time.perf_counter() - started
        stage.rows_in += len(batch)
        stage.rows_out += size(result)
        stage.rejected += sum(loss.whole for loss in self.ledger.losses[losses:])
        return result
