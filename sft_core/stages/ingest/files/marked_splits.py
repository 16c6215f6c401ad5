"""The splits that an input has of its own: by a record's column, or by the names of files that lie side by side."""

import posixpath
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from sft_core.data.records import Pin
from sft_core.stages.ingest.files.layouts import SPLIT_WORDS

HELD_OUT = "held_out"
METADATA = ("meta", "metadata", "extra_info")
"""The objects in which a record's `split` may lie."""
_PINS = {Pin.TRAIN: SPLIT_WORDS["train"], Pin.VAL: SPLIT_WORDS["validation"], Pin.TEST: SPLIT_WORDS["test"]}


def pin_of(value: Any) -> Pin:
    """What the value of a `split` column says, such as test or train_sft."""
    return _said_by(value[:100]) if isinstance(value, str) else Pin.NONE


def pins_of_files(urls: Iterable[str]) -> dict[str, Pin]:
    """Beside a file or folder that is called train, the others are what they are called. Alone, any may be trained."""
    pins: dict[str, Pin] = {}
    urls = set(urls)
    for named in ({url: posixpath.dirname(url) for url in urls}, {url: url for url in urls}):
        said = {url: _said_by(posixpath.basename(path)) for url, path in named.items()}
        with_train = {posixpath.dirname(named[url]) for url in urls if said[url] == Pin.TRAIN}
        for url in urls:
            if said[url] and posixpath.dirname(named[url]) in with_train:
                pins[url] = max(said[url], pins.get(url, Pin.NONE))
    return pins


@lru_cache(maxsize=256)
def _said_by(name: str) -> Pin:
    """A name with several, such as train_val, says the first of train, validation and test that it has."""
    words = set(re.findall("[a-z]+", name.lower()))
    return next((pin for pin, names in _PINS.items() if words.intersection(names.split("|"))), Pin.NONE)
