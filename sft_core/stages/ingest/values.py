"""Values as they were written: JSON without type inference, and the limits on a record."""

import ast
import json
import re
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import orjson

from sft_core.errors import RecordError

MAX_RECORD_BYTES = 64 << 20
MAX_DEPTH = 100
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*|....ftypavi", re.DOTALL
)
_GAP = re.compile(r"[\s,\ufeff]*")
_MORE_AFTER_A_VALUE = "Extra data"
"""As the json module says it."""

Item = tuple[int, Any, int]
"""What a reader yields: a line or record number, a value, and roughly its size.

The value is a dict, JSON that is still to be parsed, `Outputs`, or a RecordError.
"""


class Number(float):
    """A decimal that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Number, (self.text,)


class ImageBytes(str):
    """An image in a table. Whatever handles text sees a short description, and so pays nothing for its size."""

    data: bytes

    def __new__(cls, data: bytes) -> "ImageBytes":
        described = super().__new__(cls, f"(an image of {len(data):,} bytes)" if data else "")
        described.data = data
        return described

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return ImageBytes, (self.data,)


class Unread(NamedTuple):
    """Stands for the values of a column that nothing uses, and that is therefore not read."""

    example: Any


class Translation(dict[str, Any]):
    """The fields of a TMX unit, which also knows its languages."""

    def __init__(self, fields: dict[str, Any], languages: tuple[str, str]) -> None:
        super().__init__(fields)
        self.languages = languages


class Outputs(list[tuple[bytes, bytes]]):
    """Stands for an item that is transformed already. For each of its records: a hash, and the pickled results."""


class ShapeError(RecordError):
    """A record that other settings may read. The advisor looks for them, and adds them to the detail."""


class SpellingLostError(Exception):
    """A number is used as text, but the fast parser did not keep its spelling."""


EXACT = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None, strict=False)
"""Also takes what Python and pandas write but JSON forbids: NaN, as null, and raw tabs."""


def parse_exactly(data: bytes | str) -> Any:
    value = _value_or_error(data if isinstance(data, str) else data.decode(errors="surrogateescape"))
    if isinstance(value, RecordError):
        raise value
    return value


def _value_or_error(text: str) -> Any:
    try:
        return EXACT.decode(text.strip().lstrip("\ufeff").removesuffix(","))
    except RecursionError:
        return too_deep()
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        problem = str(error)
    return RecordError("invalid_json", f"not valid JSON ({problem}). Fix the line.")


def parse_line(data: bytes | str, exactly: bool = False) -> list[Any] | RecordError:
    """The values of a line, which holds several where files were joined without a line break.

    An error is returned, since raising one for each line of a broken file is slow.
    """
    if not (exactly or _is_cut_short(data)):
        try:
            return [orjson.loads(data)]
        except orjson.JSONDecodeError:
            pass
    text = data if isinstance(data, str) else data.decode("utf-8", "surrogateescape")
    value = _value_or_error(text)
    if not isinstance(value, RecordError):
        return [value]
    first_is_broken = text.startswith(("{", "[")) and _MORE_AFTER_A_VALUE not in value.detail
    return value if first_is_broken else _objects_in(text) or value


def _is_cut_short(data: bytes | str) -> bool:
    """An object that is never closed, as most broken lines are. A parser takes far longer to fail than to succeed."""
    if isinstance(data, str) or data.endswith(b"}\n"):
        return False
    return data.startswith(b"{") and not data.rstrip().endswith(b"}")


def _objects_in(text: str) -> list[Any] | None:
    values, position = [], 0
    while (gap := _GAP.match(text, position)) and gap.end() < len(text):
        try:
            value, position = EXACT.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return None
        values.append(value)
    return values if all(isinstance(value, dict | list) for value in values) else None


def text_of(value: Any, name: str) -> str:
    if type(value) is str:
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, float):
        raise SpellingLostError
    if isinstance(value, int):
        return json.dumps(value)
    if value is None:
        raise RecordError("missing_field", f'"{name}" is missing or null. Fill it in.')
    kind = "a list" if isinstance(value, list) else "an object"
    raise ShapeError("invalid_field", f'"{name}" is {kind}, and must be text.')


def json_of(value: Any, depth: int = 0) -> str:
    """As `json.dumps` writes it, but with each number spelt as it was."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_of(key)}: {json_of(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(json_of(item, depth + 1) for item in value) + "]"
    return text_of(value, "") if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def holds_objects(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def lines_or_json(value: Any, name: str) -> str:
    is_table = isinstance(value, list) and any(isinstance(item, list) for item in value)
    return json_of(value) if is_table or holds_objects(value) else lines_of(value, name)


def lines_of(value: Any, name: str) -> str:
    """A list of texts becomes one item a line."""
    if isinstance(value, list):
        return "\n".join("" if item is None else lines_of(item, name) for item in value)
    return text_of(value, name)


def as_cell(value: Any, needs_spelling: bool = True) -> str | None:
    """Any value as text that Arrow takes. A list of texts is one item a line, and any other structure is JSON."""
    if value is None or (type(value) is str and value.isascii()):
        return value
    if type(value) is float and not needs_spelling:
        return repr(value)
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        return "\n".join(as_cell(item, needs_spelling) or "" for item in value)
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else text_of(value, "")
    return text.encode(errors="replace").decode()


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is JSON with no decimal, which either parser reads alike and `as_parsed` would leave as it is."""
    kind = type(value)
    if kind is dict:
        for key, item in value.items():
            if type(key) is not str or not (type(item) is str or (depth < MAX_DEPTH and is_plain(item, depth + 1))):
                return False
        return True
    if kind is list:
        for item in value:  # noqa: SIM110  A generator would take twice as long.
            if depth >= MAX_DEPTH or not is_plain(item, depth + 1):
                return False
        return True
    return kind is str or kind is int or kind is bool or value is None


def as_parsed(value: Any, other: Callable[[Any], Any] = str, depth: int = 0) -> Any:
    """A value of pyarrow's or of the user's own code, as it would be had it come from JSON.

    `other` gives the text of one that is no JSON, such as a date.
    """
    if value is None or type(value) in (str, int, bool, Number, ImageBytes):
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return {str(as_parsed(key, other)): as_parsed(item, other, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_parsed(item, other, depth + 1) for item in value]
    if isinstance(value, float):
        return Number(repr(float(value))) if value == value else None
    if isinstance(value, Enum):
        return as_parsed(value.value, other, depth + 1)
    if hasattr(value, "tolist"):  # numpy's arrays and numbers.
        return as_parsed(value.tolist(), other, depth + 1)
    if isinstance(value, bytes):
        may_be_image = not value or _IMAGE_SIGNATURE.match(value)  # An empty file is a bad image, and an empty text.
        return ImageBytes(value) if may_be_image else value.decode(errors="surrogateescape")
    return other(value)


def plain_name(key: object) -> str:
    return str(key).strip().lower()


def structure_of(value: Any, name: str, kind: type) -> Any:
    """A list or dict, which CSV cells and OpenAI's tool calls hold as a string."""
    if isinstance(value, str):
        try:
            value = parse_cell(value) if value.strip() else kind()
        except RecordError as error:
            raise RecordError(error.reason, f'"{name}" is {error.detail}') from None
    if not isinstance(value, kind):
        raise RecordError("invalid_field", f'"{name}" must be a JSON {"list" if kind is list else "object"}.')
    return value


def structure_in(value: Any) -> Any:
    """The list or dict that a string spells, if it does. Else the value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return parse_cell(value)
        except RecordError:
            return value
    return value


def parse_cell(text: str) -> Any:
    """JSON, or what pandas writes for a list: Python's repr, or numpy's."""
    try:
        return parse_exactly(text)
    except RecordError as error:
        try:
            with_commas = _NUMPY_SYNTAX.sub(_as_python, text.strip())
            return parse_exactly(json.dumps(ast.literal_eval(with_commas)))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise error from None


_STRING = r"""'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?"""
"""One that is never closed is taken too. Or each escaped quote in it would start another search to its end."""
_NUMPY_SYNTAX = re.compile(rf"""(?P<item>{_STRING}|[]}})])(?P<gap>\s+(?=['"[{{a]))?|\barray(?=\()|,\s*dtype=[^)]*""")


def _as_python(match: re.Match[str]) -> str:
    """numpy leaves out the commas of a list, and writes an inner one as array([…], dtype=object)."""
    return (match["item"] or "") + ("," if match["gap"] else "")


def plain_data(value: Any, depth: int = 0) -> Any:
    """A copy in plain JSON types, for a template to print."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return {str(key): plain_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_data(item, depth + 1) for item in value]
    if type(value) is float and abs(value) >= 2**63:  # The fast parser turns huge integers into floats.
        raise SpellingLostError
    return float(value) if isinstance(value, Number) else value


def too_deep() -> RecordError:
    return RecordError("too_deep", f"it nests more than {MAX_DEPTH} levels deep. Flatten it.")


def too_large() -> RecordError:
    return RecordError("too_large", f"it is larger than {MAX_RECORD_BYTES >> 20} MiB. Cut it into several records.")
