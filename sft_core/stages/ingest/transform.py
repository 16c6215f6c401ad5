"""The `transform` setting: the user's function, found once by the driver and loaded by each worker."""

import datetime
import importlib
import inspect
import os
import site
import sys
import uuid
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from pathlib import PurePath
from typing import Any

import cloudpickle
from pydantic import BaseModel, Field

from sft_core.config.functions import Function, name_of
from sft_core.config.user_code import UserCode, describe_failure
from sft_core.errors import RecordError, SftError, first_line
from sft_core.stages.base import FILTERED
from sft_core.stages.ingest.values import Translation, as_parsed, is_plain

TRANSFORM_ERROR = "transform_error"
_WITH_A_TEXT = (str, datetime.date, datetime.time, datetime.timedelta, Decimal, PurePath, uuid.UUID)
_LIBRARIES = (sys.prefix, sys.base_prefix, site.getusersitepackages())


class UserFunction(BaseModel, frozen=True):
    """What a stage gets for the setting `transform`. Only its name is in cache keys, which cover its output."""

    name: str
    folder: str = Field(exclude=True)
    """Where a relative path starts, and a module is looked for last."""
    digest: str = Field(default="", exclude=True)
    """Of the file that defines it, which every worker must have alike."""
    pickled: bytes | None = Field(default=None, exclude=True)
    build: str = Field(default_factory=lambda: uuid.uuid4().hex, exclude=True)
    """So that a worker which outlives a build loads it afresh for the next."""

    @classmethod
    def of(cls, function: Function) -> "UserFunction":
        if isinstance(function, str):
            code = UserCode.read("transform", function, os.getcwd())
            return cls(name=function, folder=os.getcwd(), digest=code.digest)
        try:
            return cls(name=name_of(function), folder=os.getcwd(), pickled=cloudpickle.dumps(function))
        except Exception as error:
            problem = f"The transform {name_of(function)} cannot be sent to the workers: {first_line(error)}."
            raise SftError(f"{problem} Put it in a file, and set transform: FILE.py:NAME.") from None


class Transform:
    """The function in one process, which loads it at the first call."""

    def __init__(self, function: UserFunction) -> None:
        self._setting = function

    def __call__(self, record: dict[str, Any] | RecordError) -> list[Any]:
        """The objects that take the record's place, or else the one RecordError that rejects it."""
        if isinstance(record, RecordError):
            return [record]
        try:
            results = self._results(record)
        except RecordError as error:
            return [error.with_traceback(None)]
        return [Translation(result, record.languages) for result in results] if type(record) is Translation else results

    @cached_property
    def _function(self) -> Callable[[dict[str, Any]], Any]:
        return _load(self._setting)

    def _results(self, record: dict[str, Any]) -> list[Any]:
        function, name = self._function, self._setting.name
        try:
            result = function(record)
            if type(result) is dict and is_plain(result):
                return [result]
            results = list(result) if isinstance(result, list | tuple | Iterator) else [result]
        except (Exception, SystemExit) as error:
            raise RecordError(TRANSFORM_ERROR, describe_failure(error, function)) from None
        results = [item for item in results if item is not None]
        if not results:
            raise RecordError(FILTERED, f"transform: {name} dropped it.")
        for item in results:
            if not isinstance(item, dict):
                problem = f"{name} gave a {type(item).__name__}. Return a dict, a list of dicts, or None."
                raise RecordError(TRANSFORM_ERROR, problem)
        return [as_parsed(item, self._as_text) for item in results]

    def _as_text(self, value: Any) -> str | None:
        if type(value).__name__ in ("NAType", "NaTType"):  # How pandas says null.
            return None
        if not isinstance(value, _WITH_A_TEXT):
            problem = f"{self._setting.name} gave a {type(value).__name__} as a value, which has no JSON form."
            raise RecordError(TRANSFORM_ERROR, f"{problem} Use texts, numbers, lists and dicts.")
        return str.__str__(str(value))


@lru_cache(maxsize=4)
def _load(function: UserFunction) -> Callable[[dict[str, Any]], Any]:
    if sys.modules.get("torch", sys) is None:  # Workers hide it, to start sooner.
        del sys.modules["torch"]
    _forget_users_modules()
    if function.pickled is not None:
        return cloudpickle.loads(function.pickled)  # type: ignore[no-any-return]
    code = UserCode.read("transform", function.name, function.folder)
    if code.digest != function.digest:
        problem = f"{code.path} changed during the build, or differs on a worker."
        raise SftError(f"{problem} Give all one text, and run again.")
    return code.load()


def _forget_users_modules() -> None:
    """Those that an earlier transform imported, which may have been edited since. Installed packages stay."""
    for name in sys.modules.keys() - _modules_at_first_load():
        path = str(vars(sys.modules[name]).get("__file__")) if inspect.ismodule(sys.modules[name]) else ""
        if path.endswith(".py") and not path.startswith(_LIBRARIES) and name.partition(".")[0] != "sft_core":
            del sys.modules[name]
    importlib.invalidate_caches()


@cache
def _modules_at_first_load() -> frozenset[str]:
    return frozenset(sys.modules)
