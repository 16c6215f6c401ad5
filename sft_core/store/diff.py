"""What differs between two versions. Rows are the same if their source and all their declared columns are."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from sft_core.config.recipe import Recipe, Source
from sft_core.data.rows import Int64, offsets_of
from sft_core.store.edits import Aspect, Changed, Edits, find_edits, occurrences
from sft_core.store.manifest import FORMAT, Counts, Manifest, Shard
from sft_core.store.row_hashes import NONE, Hashes, read_hashes
from sft_core.store.shards import read_block, read_footer
from sft_core.store.storage import Store

_EXAMPLES, _THREADS = 3, 4


class Changes(BaseModel):
    added: int
    removed: int
    moved: int
    """To the other split."""

    @property
    def total(self) -> int:
        return self.added + self.removed + self.moved


class SourceChanges(Changes):
    trained_tokens: tuple[int, int]
    """In training, before and after."""
    examples: dict[str, list[str]]
    """Origins, for each kind of change. Those of removed rows are the old version's."""
    edits: dict[Aspect, Edits] = Field(default={}, exclude_if=lambda edits: not edits)
    """The rows that count as removed and as added, and differ only in these ways."""


class Diff(Changes):
    old: str
    new: str
    sources: dict[str, SourceChanges]
    settings: dict[str, tuple[Any, Any]]


def diff(store: Store, old: Manifest, new: Manifest) -> Diff:
    sources = {name: _compare_source(store, name, old, new) for name in new.sources | old.sources}
    totals = {kind: sum(getattr(source, kind) for source in sources.values()) for kind in Changes.model_fields}
    before, after = (settings_of(m.recipe, m.sources) | {"tokenizer files": m.tokenizer.key} for m in (old, new))
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    settings = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    return Diff(old=old.version, new=new.version, sources=sources, settings=settings, **totals)


def trained_tokens(counts: Counts, source: str) -> int:
    return counts.sources[source].splits["train"].trained_tokens if source in counts.sources else 0


def gains(distinct: Hashes, old: Hashes, new: Hashes) -> Int64:
    """How many more of each of the sorted `distinct` there are in `new`."""
    before, after = (
        np.bincount(np.searchsorted(distinct, np.sort(side)), minlength=len(distinct)) for side in (old, new)
    )
    return after - before


class _Rows(NamedTuple):
    """Those of one source that lie in shards which the other version lacks."""

    shards: list[Shard]
    hashes: list[Hashes]

    @classmethod
    def of(cls, store: Store, source: str, manifest: Manifest, other: Manifest) -> "_Rows":
        shared = {shard.path for shard in other.shards}
        shards = [shard for shard in manifest.shards if shard.source == source and shard.path not in shared]
        with ThreadPoolExecutor(_THREADS) as threads:
            return cls(shards, list(threads.map(partial(read_hashes, store), shards)))

    def side(self, split: str) -> Hashes:
        return np.concatenate([NONE, *(hashes for shard, hashes in zip(*self, strict=True) if shard.split == split)])

    def changed(self, distinct: Hashes, times: Int64) -> Changed:
        """That many of the rows with each of the sorted `distinct` hashes."""
        hashes = np.concatenate(self.hashes)
        is_changed = occurrences(hashes) < times[np.searchsorted(distinct, hashes)]
        return Changed(self.shards, np.split(is_changed, np.cumsum(list(map(len, self.hashes)))[:-1]))

    def origins(self, store: Store, wanted: Hashes) -> Iterator[str]:
        for shard, hashes in zip(*self, strict=True):
            starts = offsets_of([block.rows for block in shard.blocks])
            for row in np.flatnonzero(np.isin(hashes, wanted)).tolist():
                index = int(np.searchsorted(starts, row, "right")) - 1
                origins = read_block(store, shard, read_footer(store, shard), index, ["origin"])["origin"]
                yield origins[row - int(starts[index])].as_py()


def _compare_source(store: Store, source: str, old: Manifest, new: Manifest) -> SourceChanges:
    before, after = _Rows.of(store, source, old, new), _Rows.of(store, source, new, old)
    distinct = np.unique(np.concatenate([NONE, *before.hashes, *after.hashes]))
    train, val = (gains(distinct, before.side(split), after.side(split)) for split in ("train", "val"))
    counts = {
        "added": np.maximum(train + val, 0),
        "removed": np.maximum(-train - val, 0),
        "moved": np.where(train * val < 0, np.minimum(abs(train), abs(val)), 0),
    }
    examples = {}
    for kind, times in counts.items():
        if times.any():
            origins = (before if kind == "removed" else after).origins(store, distinct[times > 0])
            examples[kind] = list(dict.fromkeys(islice(origins, _EXAMPLES)))
    edits = {}
    if max(old.format, new.format) > FORMAT and counts["removed"].any() and counts["added"].any():
        edits = find_edits(store, before.changed(distinct, counts["removed"]), after.changed(distinct, counts["added"]))
    return SourceChanges(
        trained_tokens=(trained_tokens(old, source), trained_tokens(new, source)),
        examples=examples,
        edits=edits,
        **{kind: int(times.sum()) for kind, times in counts.items()},
    )


def settings_of(recipe: dict[str, Any], sources: Iterable[str]) -> dict[str, Any]:
    """A manifest's recipe, by flat names. It lacks the settings of later releases, which are at their defaults."""
    settings: dict[str, Any] = _defaults(Recipe) | recipe
    for name, source in zip(sources, settings.pop("sources"), strict=True):
        settings |= {f"sources.{name}.{key}": value for key, value in _chosen(source).items()}
    return settings | {"decontaminate": list(map(_chosen, settings["decontaminate"]))}


def _chosen(source: dict[str, Any]) -> dict[str, Any]:
    defaults = _defaults(Source)
    return {key: value for key, value in source.items() if value != defaults.get(key)}


def _defaults(model: type[BaseModel]) -> dict[str, Any]:
    return {name: field.default for name, field in model.model_fields.items() if not field.is_required()}
