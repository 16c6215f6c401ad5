"""The encode stage: records in, tables of rows out. No row is too long, and none lacks a trained token."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from sft_core.config.recipe import Overlong, TrainOn
from sft_core.data.examples import Kind
from sft_core.data.ledger import Ledger
from sft_core.data.records import EQUAL_ANSWERS, Record
from sft_core.data.schema import row_table
from sft_core.data.targets import Targets
from sft_core.stages.base import RecordStage
from sft_core.stages.encode import findings
from sft_core.stages.encode.encoder import Encoder, Limits
from sft_core.stages.encode.preferences import preference_table
from sft_core.stages.encode.tokenizer import SavedTokenizer, load_encoder
from sft_core.stages.encode.tokens.controls import Controls
from sft_core.stages.encode.weights import with_weights


@dataclass(frozen=True)
class EncoderStage(RecordStage):
    """A stage that needs to know how a record is encoded."""

    tokenizer: SavedTokenizer
    max_length: int
    overlong: Overlong
    train_on: TrainOn
    max_history: int | None
    template_kwargs: dict[str, Any]

    @cached_property
    def encoder(self) -> Encoder:
        limits = Limits(self.max_length, self.overlong, self.train_on, self.max_history)
        return load_encoder(self.tokenizer, limits, self.template_kwargs)


@dataclass(frozen=True)
class Encode(EncoderStage):
    name = "encode"
    expected_reasons = (EQUAL_ANSWERS,)

    pretemplated: bool | None
    kind: Kind = "sft"

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[pa.Table]:
        engine = self.encoder.engine
        engine.audit_next_batch()
        spelled = Controls(() if self.pretemplated else self.tokenizer.chat_format.unused_tokens)
        for records in batches:
            writable = findings.writable(records, engine, self.train_on == "everything", ledger)
            if processor := self.tokenizer.chat_format.processor:
                writable = findings.without_stray_slots(writable, processor, bool(self.pretemplated), ledger)
            if spelled.tokens:
                findings.count_spelled_tokens(writable, spelled, ledger)
            if self.kind == "sft":
                yield self._table(writable, ledger)
            else:
                yield preference_table(self.encoder, self.kind, writable, ledger)

    def _table(self, records: list[Record], ledger: Ledger) -> pa.Table:
        rows, owners, hashes = self.encoder(records, ledger, bool(self.pretemplated))
        ledger.counts[findings.TOKENS] += len(rows.tokens)
        targets = Targets(hashes, self.encoder.targets.sizes(rows))
        return row_table(with_weights(rows, owners), owners, targets, rows.seams)

    def revised(self, totals: Ledger) -> Self:
        findings.check_spelled_tokens(totals, self.tokenizer.chat_format)
        return self

    def warnings(self, totals: Ledger) -> Iterable[str]:
        return [*findings.spelled_token_warnings(totals), *findings.warnings(totals.counts, self.max_history)]
