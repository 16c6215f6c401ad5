"""A diff of two versions, as lines of plain text."""

import json
import os
from collections.abc import Iterator

from sft_core.data.images import HASH, as_keys
from sft_core.data.secrets import masked
from sft_core.report.sides import sides_of
from sft_core.report.spans import Viewer
from sft_core.store.diff import Changes, Diff
from sft_core.store.edits import Aspect, Edit, Edits

_LONGEST_VALUE = 200
_EXCERPT, _LEAD = 80, 20


def describe_diff(diff: Diff, viewer: Viewer | None = None) -> list[str]:
    """Only with a viewer does it quote an answer."""
    lines = [f"From {diff.old} to {diff.new}: {_rows(diff)}"]
    for name, source in diff.sources.items():
        before, after = source.trained_tokens
        change = f" ({after / before - 1:+.1%})" if before else ""
        tokens = f" Trained tokens went from {before:,} to {after:,}{change}." if before != after else ""
        lines.append(f"{name}: {_rows(source)}{tokens}")
        lines += [f"  {kind}, such as {', '.join(origins)}" for kind, origins in source.examples.items()]
        lines += [line for aspect, edits in source.edits.items() for line in _edits(aspect, edits, viewer)]
    return lines + [f"Setting {name}: {_value(old)} → {_value(new)}" for name, (old, new) in diff.settings.items()]


def _rows(changes: Changes) -> str:
    if not changes.total:
        return "the same rows."
    return f"{changes.added:,} rows added, {changes.removed:,} removed, {changes.moved:,} moved to the other split."


def _edits(aspect: Aspect, edits: Edits, viewer: Viewer | None) -> Iterator[str]:
    what = "the opposite preference" if aspect == "preference" else f"another {aspect}"
    yield f"  {edits.rows:,} of the removed came back with {what}, such as"
    examples = [(edit.origin, " → ".join(_before_and_after(aspect, edit, viewer))) for edit in edits.examples]
    for origin, change in dict.fromkeys(examples):
        yield f"    {origin}: {change}" if change else f"    {origin}"


def _before_and_after(aspect: Aspect, edit: Edit, viewer: Viewer | None) -> list[str]:
    sides = [sides_of(row)[aspect == "rejected answer"] for row in (edit.old, edit.new)]
    if aspect == "label":
        return [side.name for side in sides]
    if aspect == "image":
        return [", ".join(name[:8] for name in as_keys(side.row["images"][:, HASH])) for side in sides]
    if aspect == "weight":
        return [side.weights_in_words for side in sides]
    return _excerpts([masked(" ".join(viewer.targets(side.row))) for side in sides]) if viewer else []


def _excerpts(texts: list[str]) -> list[str]:
    """Each from just before the place where they part."""
    start = max(0, len(os.path.commonprefix(texts)) - _LEAD)
    end = start + _EXCERPT
    return [_value("…" * (start > 0) + text[start:end] + "…" * (len(text) > end)) for text in texts]


def _value(value: object) -> str:
    return "default" if value is None else json.dumps(value, ensure_ascii=False)[:_LONGEST_VALUE]
