"""Keeps resolved tokenizers in the user's cache, so that a second run needs no transformers."""

import contextlib
import io
import os
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import orjson
from pydantic import BaseModel
from pydantic_core import to_json

from sft_core.data.hashing import checksum, key_of, sha256
from sft_core.errors import SftError
from sft_core.pipeline.stage_list import code_key
from sft_core.stages.encode.tokenizer import SavedTokenizer, read_json
from sft_core.stages.encode.tokens.pretrained import Pretrained
from sft_core.stages.encode.tokens.resolve import ResolvedTokenizer, TokenizerRequest
from sft_core.store.sealed import seal_bytes, unseal_bytes
from sft_core.store.storage import Store

_KEPT = 20
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".jsonl", ".parquet")
_LARGEST_FILE = 200 << 20


class _Header(BaseModel):
    """The first line of an entry. The files follow as they are, since a large one is slow to read out of JSON."""

    resolved: ResolvedTokenizer
    """Without its files."""
    sizes: dict[str, int]


def cached(request: TokenizerRequest, resolve: Callable[[], ResolvedTokenizer]) -> ResolvedTokenizer:
    key = _key(request)
    if key is None:
        return resolve()
    if entry := _read("resolved", key):
        return _deserialize(entry)
    resolved = resolve()
    if _key(request) == key:  # Or it changed meanwhile.
        _write("resolved", key, _serialize(resolved))
    return resolved


def compact_json(tokenizer: SavedTokenizer) -> bytes:
    """The tokenizer's tokenizer.json, in a form that loads in two thirds of the time."""
    key = key_of(tokenizer.sha256, code_key())
    if not (data := _read("compact", key)):
        _write("compact", key, data := _with_merges_as_strings(read_json(tokenizer)))
    return data


def _with_merges_as_strings(tokenizer_json: bytes) -> bytes:
    """`tokenizers` splits such a merge at its space, and skips one that opens like the header of a merges.txt."""
    described = orjson.loads(tokenizer_json)
    pairs = described["model"].get("merges")
    if not pairs or isinstance(pairs[0], str):
        return tokenizer_json
    described["model"]["merges"] = merges = list(map(" ".join, pairs))
    is_exact = all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in merges)
    return orjson.dumps(described) if is_exact else tokenizer_json


def _serialize(resolved: ResolvedTokenizer) -> bytes:
    sizes = {name: len(data) for name, data in resolved.files.items()}
    header = _Header(resolved=replace(resolved, files={}), sizes=sizes)
    return b"".join([orjson.dumps(header.model_dump(mode="json")), b"\n", *resolved.files.values()])


def _deserialize(entry: bytes) -> ResolvedTokenizer:
    stream = io.BytesIO(entry)
    header = _Header.model_validate(orjson.loads(stream.readline()))
    return replace(header.resolved, files={name: stream.read(size) for name, size in header.sizes.items()})


def _read(folder: str, key: str) -> bytes | None:
    """None for an entry that is missing or damaged."""
    with contextlib.suppress(SftError):
        return unseal_bytes(_store().read_if_present(f"{folder}/{key}") or b"")
    return None


def _write(folder: str, key: str, data: bytes) -> None:
    with contextlib.suppress(SftError):  # A home folder may be read-only, or full.
        store = _store()
        store.write(f"{folder}/{key}", seal_bytes(data))
        entries = store.list(folder)
        store.remove(sorted(entries, key=lambda name: entries[name].modified)[:-_KEPT])


def _store() -> Store:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Store(os.environ.get("SFT_CACHE_DIR") or f"{home}/sft-core")


def _key(request: TokenizerRequest) -> str | None:
    content = None if request.model.trust_remote_code else _content(request.model)  # Such code could read anything.
    libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2")]
    return content and key_of(content, sha256(to_json(request)), libraries, code_key())


def _content(model: Pretrained) -> str | None:
    """A hash of a folder's files, or the commit on the Hub. None leaves it to transformers to say what is wrong."""
    folder = Path(model.name).expanduser()
    try:
        if folder.is_dir():
            paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
            files = [path for path in paths if path.is_file() and path.suffix not in _WEIGHTS]
            small = [path for path in files if path.stat().st_size < _LARGEST_FILE]
            return key_of([(str(path.relative_to(folder)), checksum(path.read_bytes())) for path in small])
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model.name, "tokenizer_config.json", revision=model.revision)).parent.name
    except Exception:
        return None
