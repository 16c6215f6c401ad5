"""The decode stage: checks rows of token ids against the vocabulary, and gives each its text for the later checks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from sft_core.data.ledger import Ledger
from sft_core.data.records import Message, Record
from sft_core.errors import RecordError
from sft_core.stages.base import RecordStage
from sft_core.stages.encode.masks import text_by_mask
from sft_core.stages.encode.tokenizer import SavedTokenizer, load_engine


@dataclass(frozen=True)
class Decode(RecordStage):
    name = "decode"

    tokenizer: SavedTokenizer

    def run(self, batches: Iterable[list[Record]], ledger: Ledger) -> Iterator[list[Record]]:
        for records in batches:
            yield [record for record in records if record.kind != "tokens" or self._decoded(record, ledger)]

    def _decoded(self, record: Record, ledger: Ledger) -> bool:
        decoder = load_engine(self.tokenizer).decoder
        ids = {max(token, ~token) for token in record.tokens}
        if unknown := sorted(token for token in ids if token >= 2**31 or decoder.id_to_token(token) is None):
            detail = f"the id {unknown[-1]} is not in the vocabulary. Name the tokenizer that made these ids."
            ledger.reject(record, RecordError("invalid_field", detail))
            return False
        if max(record.tokens[1:], default=-1) < 0:
            ledger.reject(record, RecordError("no_answer", "no token after the first is trained. Check its labels."))
            return False
        parts = text_by_mask(np.array(record.tokens, np.int32), decoder, with_control_tokens=False)
        turns = zip(parts[::2], parts[1::2], strict=False)
        record.messages = [
            m for asked, said in turns for m in (Message("user", asked), Message("assistant", said, True))
        ]
        record.messages = record.messages if parts[0] or record.tokens[0] < 0 else record.messages[1:]
        return True
