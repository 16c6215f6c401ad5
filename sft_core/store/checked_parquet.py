"""Parquet files that carry their format's number, and a checksum on each page."""

import pyarrow as pa
import pyarrow.parquet as pq

from sft_core.errors import DamagedError, check_format, first_line

_FORMAT_KEY = b"sft_core.format"


def serialize_table(table: pa.Table, format_number: int) -> bytes:
    file, table = pa.BufferOutputStream(), table.replace_schema_metadata({_FORMAT_KEY: str(format_number)})
    pq.write_table(table, file, compression="zstd", use_dictionary=False, write_page_checksum=True)
    return bytes(file.getvalue().to_pybytes())


def parse_table(file: object, url: str, format_number: int, remedy: str, columns: list[str] | None = None) -> pa.Table:
    """Raises DamagedError, with the remedy, for damage. `file` is a local path, or is open."""
    try:
        table = pq.ParquetFile(file, page_checksum_verification=True).read(columns, use_threads=False)
        check_format(int((table.schema.metadata or {})[_FORMAT_KEY]), format_number, url)
        return table.replace_schema_metadata(None)
    except (OSError, ValueError, KeyError) as error:
        raise DamagedError(f"{url} is damaged: {first_line(error)}. {remedy}") from None
