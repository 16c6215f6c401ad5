"""JSON objects, bytes and Markdown texts that carry a checksum of their own content."""

from typing import Any

import orjson

from sft_core.data.hashing import checksum, sha256

_SIGNATURE = b"<!-- sft-core: "


def seal(values: dict[str, Any]) -> bytes:
    return orjson.dumps(values | {"checksum": checksum(orjson.dumps(values))})


def unseal(data: bytes, required: bool = True) -> dict[str, Any]:
    """Raises ValueError for damage. Files of earlier releases have no checksum, so one is not always `required`."""
    values = orjson.loads(data)
    if not isinstance(values, dict):
        raise ValueError("it is no JSON object")
    stated = values.pop("checksum", None)
    if (required or stated is not None) and stated != checksum(orjson.dumps(values)):
        raise ValueError("its checksum is wrong")
    return values


def seal_bytes(data: bytes) -> bytes:
    return data + checksum(data).encode()


def unseal_bytes(stored: bytes) -> bytes | None:
    """None if they are damaged."""
    data, stated = stored[:-16], stored[-16:]
    return data if checksum(data).encode() == stated else None


def sign_markdown(text: bytes) -> bytes:
    return text + _SIGNATURE + sha256(text)[:16].encode() + b" -->\n"


def is_signed_markdown(data: bytes) -> bool:
    """False once it has been edited."""
    return data == sign_markdown(data.rpartition(_SIGNATURE)[0])
