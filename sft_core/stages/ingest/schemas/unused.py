"""Lists the fields that no schema used, and tells those that may be content or a label from mere metadata."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from sft_core.config.fields import HINTS
from sft_core.data.advice import Advice
from sft_core.data.ledger import Ledger, UnusedField, storable
from sft_core.stages.ingest.values import MAX_DEPTH, plain_name

_MOST_FIELDS = 1000
_EXAMPLE_CHARACTERS = 60


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BOOKKEEPING = _words(
    "id ids idx uid uuid guid qid pid index key no hash md5 sha sha256 checksum signature timestamp time date datetime "
    "created updated modified at ts version url uri link offset start end length len count tokens size seed "
    "annotations logprobs control point toks parse"
)
"""A field whose name ends in one of these is an id, a time or a measure, wherever it stands."""
_DESCRIPTIONS = _words(
    "meta metadata source sources origin dataset subset split file filename fname path category categories subcategory "
    "topic topics subject domain task type kind tag tags lang language languages locale license licence author authors "
    "annotator model generator teacher difficulty level grade year country name state status usage config params"
)
"""These say where a record came from, or what kind it is. They are no news on a record, but are on a message."""
_MACHINE_TEXT = re.compile(r"[\d\s.:/TZ+-]{8,}|(?=.*\d)[0-9a-fA-F-]{16,}|\w+://\S+|[A-Za-z]*[-_#][\w-]*\d")
"""A date, a hash, a URL, or an id such as T-1042."""


def words_of(name: str) -> list[str]:
    """Of a name in snake_case, camelCase or plain words."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*", name)]


@lru_cache(maxsize=4096)
def may_be_called(path: str, *fields: str) -> bool:
    """Whether a name has a word that hints at one of these fields. CoT is one word, and answerKey is two."""
    words = {plain_name(path), *words_of(path), *words_of(path.lower())}
    words -= {"a", "q"} if len(words_of(path.rpartition(".")[2])) > 1 else set()
    return any(not words.isdisjoint(HINTS[field]) for field in fields)


@lru_cache(maxsize=4096)
def is_bookkeeping(name: str) -> bool:
    words = words_of(name)
    if not words or (words[-1] in ("key", "index", "idx") and words[0] in ("answer", "correct", "label", "gold")):
        return False
    return words[-1] in _BOOKKEEPING or words[0] in ("id", "num", "n")


@lru_cache(maxsize=4096)
def is_metadata(name: str) -> bool:
    return is_bookkeeping(name) or not _DESCRIPTIONS.isdisjoint(words_of(name)[-1:])


def is_row_number(name: str, value: Any) -> bool:
    """pandas writes its index as a column with no name."""
    return name.startswith("Unnamed: ") and str(value).strip().isdecimal()


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The texts, numbers and flags in a value, but for those that their names show to be metadata."""
    if isinstance(value, dict) and depth < MAX_DEPTH:
        for key, item in value.items():
            yield from () if is_metadata(str(key)) else leaves(item, depth + 1)
    elif isinstance(value, list) and depth < MAX_DEPTH:
        for item in value:
            yield from leaves(item, depth + 1)
    elif value is not None and not (isinstance(value, str) and not value.strip()):
        yield value


def may_be_content(value: Any) -> bool:
    return any(not (isinstance(leaf, str) and _MACHINE_TEXT.fullmatch(leaf[:500])) for leaf in leaves(value))


class UnusedFields:
    def __init__(self, ignore: Iterable[str], ledger: Ledger) -> None:
        self._patterns = [plain_name(name).replace("[", "[[]") for name in ignore]
        self._ledger = ledger
        self._settled: set[str] = set()
        self._advised: set[str] = set()
        """Paths that have had a value which is evidence."""
        self.is_ignored = lru_cache(maxsize=4096)(self._is_ignored)

    def _is_ignored(self, path: str) -> bool:
        """`ignore` may name a field, an object around it, or its last step."""
        path = plain_name(path)
        forms = ("{}", "{}.*", "*.{}")
        return any(fnmatchcase(path, form.format(pattern)) for pattern in self._patterns for form in forms)

    def are_settled(self, paths: Iterable[str]) -> bool:
        """Whether no further value could change how these fields are listed, unless that value is evidence."""
        return self._settled.issuperset(paths)

    def settle(self, path: str) -> None:
        """For a field that no schema uses but a setting does, and that is therefore not listed."""
        self._settled.add(path)

    def note(
        self, path: str, value: Any, advise: Callable[[], list[Advice]] | None = None, is_evidence: bool = False
    ) -> None:
        """With nothing to `advise`, the field is listed and never warned of. No value of an ignored one is kept.

        `is_evidence`: a stop may call for the advice, even if this value looks like an id or its name like metadata.
        """
        if path in (self._advised if is_evidence else self._settled):
            return
        found, name = self._ledger.unused_fields, storable(path)
        if len(found) >= _MOST_FIELDS and name not in found:
            self._ledger.warn(f"over {_MOST_FIELDS} fields are unused. If its keys are ids, set records: '*'.")
            return
        if self.is_ignored(path):
            found[name] = UnusedField("")
            self._settled.add(path)
            return
        example = _example(self._without_ignored(value, path) if self._patterns else value)
        is_content = advise is not None and may_be_content(value)
        is_warned = is_content and not (is_evidence and is_metadata(path.rpartition(".")[2]))
        unused = UnusedField(example, advise() if advise and (is_content or is_evidence) else None, is_warned)
        if unused.tells_more_than(found.get(name)):
            found[name] = unused
        if is_content or (unused.example and (is_evidence or not advise)):
            self._settled.add(path)
        if is_evidence:
            self._advised.add(path)

    def note_repeat(self, path: str, value: Any) -> None:
        """Of a value that only says again what its record has. A later one may say more."""
        if path not in self._ledger.unused_fields:
            self.note(path, value)
            self._settled.discard(path)

    def _without_ignored(self, value: Any, path: str, depth: int = 0) -> Any:
        """An unused object may hold a field that is ignored."""
        if depth > _EXAMPLE_CHARACTERS:
            return None
        if isinstance(value, list):
            return [self._without_ignored(item, path, depth + 1) for item in value[:_EXAMPLE_CHARACTERS]]
        if not isinstance(value, dict):
            return value
        shown = [key for key in value if not self.is_ignored(f"{path}.{key}")]
        return {key: self._without_ignored(value[key], f"{path}.{key}", depth + 1) for key in shown}

    def note_all(self, fields: dict[str, Any], inside: str) -> None:
        """What is left of a message, a part or a call, once its known keys are taken."""
        for key, value in fields.items():
            self.note(f"{inside}.{key}", value, None if is_bookkeeping(key) else list)


class Keys:
    """The keys of an object, in any letter case. Those that are not taken are unused."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.left = dict(value)
        self._written = {plain_name(key): key for key in reversed(value) if value[key] is not None}

    def __contains__(self, name: str) -> bool:
        return self._written.get(name) in self.left

    def peek(self, *names: str) -> Any:
        return next((self.left[self._written[name]] for name in names if name in self), None)

    def take(self, *names: str) -> Any:
        """The first of these that is not empty, or else the first that is there."""
        keys = [self._written[name] for name in names if name in self]
        empty = [self.left.pop(key) for key in keys if self.left[key] in ("", [], {})]
        return next((self.left.pop(key) for key in keys if key in self.left), empty[0] if empty else None)

    def unused(self) -> dict[str, Any]:
        return {key: value for key, value in self.left.items() if value is not None}


def _example(value: Any) -> str:
    if value in (None, "", [], {}):
        return ""
    try:
        text = json.dumps(value[:200] if isinstance(value, str | list) else value, ensure_ascii=False)
    except RecursionError:
        text = "[…]"
    return storable(text if len(text) <= _EXAMPLE_CHARACTERS else text[:_EXAMPLE_CHARACTERS] + "…")
