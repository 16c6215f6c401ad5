"""Records that lie inside another object: at the path in `records`, or in the one list that holds any."""

from collections.abc import Callable, Iterator
from typing import Any

from sft_core.stages.ingest.paths import beside, first_step, rows_of_columns
from sft_core.stages.ingest.schemas.messages import is_chat
from sft_core.stages.ingest.schemas.unused import may_be_content
from sft_core.stages.ingest.values import plain_name, structure_in

_DEEPEST = 4
_TRIED = 5
"""So that a bad first item costs only itself."""


def records_at(value: Any, path: str) -> Iterator[Any]:
    """Each also has the fields of the objects around it."""
    return _descend(value, path, {}, "outer")


def wrapped_path(value: Any, is_record: Callable[[Any], bool]) -> str | None:
    """The path to the only list whose own items are records."""
    lists = [(path, items) for path, items in _lists(value, "", 0, deep=False) if any(map(is_record, items[:_TRIED]))]
    lists = [(path, items) for path, items in lists if not is_chat(items)]
    if len(lists) != 1:
        return None
    path, first = lists[0][0], next(filter(is_record, lists[0][1]))
    # Options, answers and passages have a `text` too. Beside other content, they are parts of one record.
    is_bare_text = isinstance(first, dict) and not is_record(
        {key: first[key] for key in first if plain_name(key) != "text"}
    )
    has_other_content = any(may_be_content({name: item}) for name, item in beside(value, [path], ""))
    return None if is_bare_text and has_other_content else path


def lists_of_objects(value: Any) -> list[str]:
    """The paths that `records` could name, the longest list first."""
    lists = sorted(_lists(value, "", 0, deep=True), key=lambda found: -len(found[1]))
    is_keyed_by_id = len(value) > 1 and all(isinstance(item, dict) for item in value.values())
    if is_keyed_by_id and len({tuple(item) for item in value.values()}) == 1:
        return ["*"]
    return [path for path, items in lists if not is_chat(items)]


def _lists(value: Any, path: str, depth: int, deep: bool) -> Iterator[tuple[str, list[Any]]]:
    """With `deep`, also those inside other lists."""
    if isinstance(value, list) and value and isinstance(value[0], dict | list) and path:
        yield path, value
        value = value[0] if deep else None
    if isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            yield from _lists(item, f"{path}.{key}" if path else key, depth + 1, deep)


def _descend(value: Any, path: str, around: dict[str, Any], name: str) -> Iterator[Any]:
    """`name` is the key that `value` lies under."""
    value, (step, _, rest) = structure_in(value), path.partition(".")
    if not path:
        yield from _with_surroundings(value, around, name)
    elif isinstance(value, list):
        items = value[int(step) : int(step) + 1] if step.isdecimal() else value
        for item in items:
            yield from _descend(item, rest if step.isdecimal() or step == "*" else path, around, name)
    elif isinstance(value, dict):
        key, after_key = first_step(value, path)
        if key is not None:
            others = {other: item for other, item in value.items() if other != key}
            yield from _descend(value[key], after_key, _merge(around, others), key)
        for item in value.values() if key is None and step == "*" else ():
            yield from _descend(item, rest, around, name)


def _with_surroundings(value: Any, around: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and len(value) > 1 and not any(map(is_chat, value.values())):
        value = rows_of_columns(value) or value
    for item in value if isinstance(value, list) and not is_chat(value) else [value]:
        if item is not None:
            own = item if isinstance(item, dict) else {"messages" if is_chat(item) else name: item}
            yield _merge(around, own)


def _merge(outer: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    """The nearer of two fields of one name wins, and the other is kept as `outer.NAME`."""
    merged = {}
    for key, item in outer.items():
        while key in inner or key in merged:
            key = f"outer.{key}"
        merged[key] = item
    return merged | inner
