"""How a worker gets the dataset's tokenizer. Loading one takes longer than a partition, so a process keeps a few."""

import threading
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

from sft_core.stages.encode.encoder import Encoder, Limits
from sft_core.stages.encode.tokens.engine import Engine
from sft_core.stages.encode.tokens.resolve import ChatFormat
from sft_core.store import remote

_KEPT = 6
_loading = threading.Lock()
_engines: dict[tuple[str, bool, tuple[str, ...]], Engine] = {}
_encoders: dict[str, Encoder] = {}


class SavedTokenizer(BaseModel):
    """What a stage gets for the setting `tokenizer`. The excluded fields change no id, and stay out of cache keys."""

    key: str
    """The hash of its files."""
    chat_format: ChatFormat
    url: str = Field(exclude=True)
    sha256: str = Field(exclude=True)
    """With `url`, of its tokenizer.json."""
    fast: bool = Field(exclude=True)
    """The fast engine takes up to two seconds to load, which a few rows do not repay."""


def read_json(tokenizer: SavedTokenizer) -> bytes:
    """The tokenizer's tokenizer.json."""
    return remote.read(tokenizer.url)


def load_engine(tokenizer: SavedTokenizer, read: Callable[[SavedTokenizer], bytes] = read_json) -> Engine:
    key = tokenizer.sha256, tokenizer.fast, tokenizer.chat_format.control_tokens
    with _loading:
        if key not in _engines:
            if len(_engines) >= _KEPT:
                _engines.clear()
                _encoders.clear()
            _engines[key] = Engine(read(tokenizer).decode(), *key[1:])
        return _engines[key]


def load_encoder(tokenizer: SavedTokenizer, limits: Limits, variables: dict[str, Any]) -> Encoder:
    engine, chat_format = load_engine(tokenizer), tokenizer.chat_format.with_variables(variables)
    return _encoders.setdefault(repr((id(engine), chat_format, limits)), Encoder(engine, chat_format, limits))


def warm_up(tokenizer: SavedTokenizer) -> None:
    """For a worker, which cannot send an engine back."""
    load_engine(tokenizer)
