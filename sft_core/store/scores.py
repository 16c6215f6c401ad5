"""A model's scores of rows, as Parquet: each under the hash of its row, and all under the model's fingerprint."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sft_core.errors import DamagedError, check_format, first_line

_FORMAT_KEY, _FORMAT = b"sft_core.format", 1
_MODEL_KEY = b"sft_core.model"


class RowScores(NamedTuple):
    model: str
    """A fingerprint of the weights, and of the precision that they were run in."""
    log_probs: dict[int, float]
    """The sum over a row's targets, by the hash of its ids and labels."""

    def serialize(self) -> bytes:
        columns = {
            "hash": np.fromiter(self.log_probs, np.uint64),
            "log_prob": np.fromiter(self.log_probs.values(), np.float32),
        }
        table = pa.table(columns, metadata={_FORMAT_KEY: str(_FORMAT), _MODEL_KEY: self.model})
        file = pa.BufferOutputStream()
        pq.write_table(table.sort_by("hash"), file, use_dictionary=False, write_page_checksum=True)
        return bytes(file.getvalue().to_pybytes())

    @classmethod
    def parse(cls, data: bytes, url: str, remedy: str) -> "RowScores":
        try:
            table = pq.read_table(pa.BufferReader(data), page_checksum_verification=True)
            metadata = table.schema.metadata or {}
            check_format(int(metadata[_FORMAT_KEY]), _FORMAT, url)
            log_probs = zip(table["hash"].to_pylist(), table["log_prob"].to_pylist(), strict=True)
            return cls(metadata[_MODEL_KEY].decode(), dict(log_probs))
        except (OSError, ValueError, KeyError) as error:
            raise DamagedError(f"{url} is not as training wrote it: {first_line(error)}. {remedy}") from None
