"""Whether a new version may take the place of the latest: the recipe's gates, and the hold of a rollback."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sft_core.config.recipe import Gates
from sft_core.data.schema import examples_of
from sft_core.errors import DamagedError
from sft_core.stages.shard import ShardJob, read_slice
from sft_core.store import holds
from sft_core.store.diff import gains, settings_of, trained_tokens
from sft_core.store.manifest import Counts, Latest, Manifest, read_manifest
from sft_core.store.row_hashes import NONE, Hashes, hash_rows, read_hashes
from sft_core.store.storage import Store

DEFAULT_MAX_SHRINK = 0.5
"""Under an unchanged recipe, where only the input can be the cause."""


@dataclass(frozen=True)
class Candidate:
    version: str
    recipe: dict[str, Any]
    """As a manifest has it."""
    counts: Counts
    shards: list[ShardJob]

    def row_hashes(self, store: Store, split: str) -> Iterator[Hashes]:
        """From the cache, since a dry run writes no shard."""
        pieces = (piece for job in self.shards if job.split == split for piece in job.slices)
        return (hash_rows(examples_of(table)) for piece in pieces for table in read_slice(store, piece))


def gate_failures(store: Store, gates: Gates | None, latest: Latest | None, new: Candidate) -> list[str]:
    if latest is None or latest.version == new.version:
        return []
    if new.version in latest.rolled_back:
        return [f"rollback: the dataset was rolled back from this very version, and is held at {latest.version}."]
    try:
        old = read_manifest(store, latest.version)
        return [
            *_on_held_rows(store, latest, old, new),
            *_on_changes(store, gates or Gates.model_validate({}), old, new),
        ]
    except DamagedError as error:  # With no gate, a build is how a damaged dataset is repaired.
        return [f"gates: the latest version cannot be compared. {error}"] if gates else []


def _on_held_rows(store: Store, latest: Latest, old: Manifest, new: Candidate) -> Iterator[str]:
    alike = {name: rows for name, rows in holds.held_rows(store, latest).items() if rows.splits == new.counts.splits}
    if not alike:
        return
    own = holds.describe_rows(new.counts, lambda split: new.row_hashes(store, split))
    if own in alike.values() and own != holds.rows_of_version(store, old):
        version = next(name for name, rows in alike.items() if rows == own)
        yield f"rollback: it has the rows of {version}, which was rolled back. The dataset is held at {latest.version}."


def _on_changes(store: Store, gates: Gates, old: Manifest, new: Candidate) -> Iterator[str]:
    is_same_recipe = settings_of(old.recipe, old.sources) == settings_of(new.recipe, new.counts.sources)
    if is_same_recipe and gates.max_shrink is None:
        gates = gates.model_copy(update={"max_shrink": DEFAULT_MAX_SHRINK})
    failures = list(_on_tokens(gates, old, new.counts))
    if is_same_recipe and not failures:
        failures += _on_records(max(gates.max_shrink or 0, DEFAULT_MAX_SHRINK), old, new.counts)
    yield from failures
    yield from _on_validation(store, gates, old, new)


def _on_tokens(gates: Gates, old: Manifest, new: Counts) -> Iterator[str]:
    pairs = {"overall": (old.splits["train"].trained_tokens, new.splits["train"].trained_tokens)}
    if len(old.sources | new.sources) > 1:
        pairs |= {f"in {name}": (trained_tokens(old, name), trained_tokens(new, name)) for name in old.sources}
    for where, (before, after) in pairs.items():
        gate = "max_shrink" if after < before else "max_growth"
        yield from _on_change(gate, getattr(gates, gate), f"the trained tokens {where}", before, after)


def _on_records(limit: float, old: Manifest, new: Counts) -> Iterator[str]:
    """Trained tokens hide the fall of a source that is pinned to val, or that a mix repeats to fill its share."""
    for name in old.sources:
        counts = (version.sources[name].records for version in (old, new))
        before, after = (records.kept + records.rejected.get("sampled_out", 0) for records in counts)
        if after < before:
            yield from _on_change("max_shrink", limit, f"the usable records of {name}", before, after)


def _on_change(gate: str, limit: float | None, what: str, before: int, after: int) -> Iterator[str]:
    if limit is not None and before and abs(after - before) > limit * before:
        change = f"{'shrank' if after < before else 'grew'} by {abs(after - before) / before:.1%}"
        yield f"{gate}: {what} {change}, from {before:,} to {after:,}. The most is {limit * 100:g}%."


def _on_validation(store: Store, gates: Gates, old: Manifest, new: Candidate) -> Iterator[str]:
    if gates.max_val_change is None or not old.splits["val"].rows:
        return
    before = np.concatenate([read_hashes(store, shard) for shard in old.shards if shard.split == "val"])
    after = np.concatenate([NONE, *new.row_hashes(store, "val")])
    gained = gains(np.union1d(before, after), before, after)
    came, went = int(gained[gained > 0].sum()), -int(gained[gained < 0].sum())
    if max(came, went) > gates.max_val_change * len(before):
        change = f"by {max(came, went) / len(before):.1%}: of {len(before):,} rows {went:,} went, and {came:,} came"
        yield f"max_val_change: validation changed {change}. The most is {gates.max_val_change * 100:g}%."
