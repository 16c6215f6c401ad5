"""From what a reader yields to the objects that a schema gets: `records` finds them, and `transform` rewrites them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sft_core.errors import RecordError
from sft_core.stages.ingest.advice.columns import shape_of
from sft_core.stages.ingest.files import spool
from sft_core.stages.ingest.paths import value_at
from sft_core.stages.ingest.schemas.mapper import Mapper
from sft_core.stages.ingest.schemas.messages import is_chat
from sft_core.stages.ingest.schemas.nesting import records_at, wrapped_path
from sft_core.stages.ingest.transform import Transform
from sft_core.stages.ingest.values import Outputs, is_plain, parse_line

Found = dict[str, Any] | RecordError


@dataclass(frozen=True)
class Objects:
    mapper: Mapper
    records: str | None
    transform: Transform | None

    def of(self, item: Any, exactly: bool = False) -> list[list[Found]]:
        """For each raw record in the item, its objects. Only the slower parser keeps the spelling of numbers."""
        if type(item) is Outputs:
            return [self._all_unwrapped(spool.loads(output)) for _, output in item]
        values = self.raw_records(item, exactly)
        if len(values) == 1 and isinstance(values[0], RecordError) and not self.transform:
            return [values]
        if self.transform:
            return [self._all_unwrapped(self.transform(value)) for value in values]
        found = self._all_unwrapped(values)
        return [found] if len(found) == 1 else [[value] for value in found]

    def raw_records(self, item: Any, exactly: bool = False) -> list[Any]:
        """Each is an object or a RecordError, if there is a transform to give them to."""
        values = self._parse(item, exactly) if isinstance(item, (bytes, str)) else [item]
        if isinstance(values, RecordError):
            return [values]
        if self.records and not isinstance(item, RecordError):
            values = [inner for value in values for inner in _nested(value, self.records)]
        return list(map(_as_object, values)) if self.transform else values

    def _parse(self, line: bytes | str, exactly: bool) -> list[Any] | RecordError:
        """A transform must see the right numbers at once, since it is not called again."""
        values = parse_line(line, exactly)
        if not self.transform or exactly or isinstance(values, RecordError) or all(map(is_plain, values)):
            return values
        return parse_line(line, True)

    def _all_unwrapped(self, values: list[Any]) -> list[Found]:
        if len(values) == 1 and type(values[0]) is dict and self.mapper.accepts(values[0]):
            return values  # Nearly all lines end here.
        return [found for value in values for found in self._unwrapped(value)]

    def _unwrapped(self, value: Any) -> Iterator[Found]:
        is_open = not (self.records or isinstance(value, RecordError) or self.mapper.accepts(value))
        path = wrapped_path(value, self.mapper.accepts) if is_open else None
        return map(_as_object, records_at(value, path) if path else [value])


def _nested(value: Any, path: str) -> list[Any]:
    inner = list(records_at(value, path))
    if not inner and value_at(value, path) is None:
        return [RecordError("missing_field", f"there is nothing at {path} in {shape_of(value)}. Check `records`.")]
    return inner


def _as_object(value: Any) -> Found:
    if isinstance(value, dict | RecordError):
        return value
    if is_chat(value):
        return {"messages": value}
    return RecordError("not_an_object", f"it is a JSON {type(value).__name__}. Write one object for a record.")
