"""Keeps resolved tokenizers in the user's cache, so that a second run needs no transformers."""

import contextlib
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_json

from sft_core.data.hashing import checksum, key_of, sha256
from sft_core.errors import SftError
from sft_core.pipeline.stage_list import code_key
from sft_core.stages.encode.tokens.pretrained import Pretrained
from sft_core.stages.encode.tokens.resolve import ResolvedTokenizer, TokenizerRequest
from sft_core.store.cache import read_json, write_json
from sft_core.store.storage import Store

_KEPT = 20
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".jsonl", ".parquet")
_LARGEST_FILE = 200 << 20


class _Entry(BaseModel):
    resolved: ResolvedTokenizer


def cached(request: TokenizerRequest, resolve: Callable[[], ResolvedTokenizer]) -> ResolvedTokenizer:
    key = _key(request)
    if key is None:
        return resolve()
    store, name = _store(), f"resolved/{key}.json"
    with contextlib.suppress(SftError):  # A home folder may be read-only, or full.
        if entry := read_json(store, name, _Entry):
            return entry.resolved
    resolved = resolve()
    with contextlib.suppress(SftError):
        if _key(request) == key:  # Or it changed meanwhile.
            write_json(store, name, _Entry(resolved=resolved))
        entries = store.list("resolved")
        store.remove(sorted(entries, key=lambda name: entries[name].modified)[:-_KEPT])
    return resolved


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
