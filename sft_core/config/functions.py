"""How a recipe names a function of the user's. Nothing here imports it."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

Function = str | Callable[[dict[str, Any]], Any]


def name_of(function: Function) -> str:
    if isinstance(function, str):
        return function
    named = function if hasattr(function, "__qualname__") else getattr(function, "func", type(function))
    return f"{named.__module__}:{getattr(named, '__qualname__', 'function')}"


def check_function(value: Any) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str) or not re.fullmatch(r"(.+\.py|[\w.]+):\w+", value):
        raise ValueError("write it as FILE.py:FUNCTION, or as package.module:FUNCTION")
    if "://" in value:
        raise ValueError("code is never fetched from a URL. Put the file on the machines that build")
    return value


FunctionSetting = Annotated[
    Function,
    PlainValidator(check_function),
    PlainSerializer(name_of, when_used="json"),
    WithJsonSchema({"type": "string"}),
]
