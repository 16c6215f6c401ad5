"""The `transform` setting: the user's function, found once by the driver and loaded by each worker."""

import contextlib
import datetime
import importlib.util
import inspect
import os
import site
import sys
import traceback
import types
import uuid
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from pathlib import Path, PurePath
from typing import Any

import cloudpickle
from pydantic import BaseModel, Field

from sft_core.config.functions import Function, name_of
from sft_core.data.hashing import sha256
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
            return cls(name=function, folder=os.getcwd(), digest=sha256(_source(function, os.getcwd())[1]))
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
            raise RecordError(TRANSFORM_ERROR, _describe(error, _file_of(function))) from None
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
    """From the text itself, since a long-lived process or a .pyc file may hold an earlier one."""
    if sys.modules.get("torch", sys) is None:  # Workers hide it, to start sooner.
        del sys.modules["torch"]
    _forget_users_modules()
    if function.pickled is not None:
        return cloudpickle.loads(function.pickled)  # type: ignore[no-any-return]
    place, _, attribute = function.name.rpartition(":")
    path, text = _source(function.name, function.folder)
    if sha256(text) != function.digest:
        raise SftError(f"{path} changed during the build, or differs on a worker. Give all one text, and run again.")
    module = sys.modules[f"sft_transform_{function.digest}"] = types.ModuleType(f"sft_transform_{function.digest}")
    module.__file__ = path
    if place.endswith(".py"):
        _search_last(os.path.dirname(path))  # As for a script, the modules beside it can be imported.
    else:
        module.__package__ = place if path.endswith("__init__.py") else place.rpartition(".")[0]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(text, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise SftError(f"Cannot load the transform {function.name}: {_describe(error, path)}") from None
    if not callable(found := getattr(module, attribute, None)):
        names = [name for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
        raise SftError(f'{place} has no function "{attribute}". It defines: {", ".join(names) or "none"}.')
    return found  # type: ignore[no-any-return]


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


def _source(name: str, folder: str) -> tuple[str, bytes]:
    place = name.rpartition(":")[0]
    try:
        if place.endswith(".py"):
            path = os.path.join(folder, os.path.expanduser(place))
        else:
            _search_last(folder)
            spec = importlib.util.find_spec(place)
            if spec is None or not str(spec.origin).endswith(".py"):
                raise ImportError(f"there is no Python module {place}")
            path = str(spec.origin)
        return path, Path(path).read_bytes()
    except Exception as error:  # Finding a module runs the packages around it.
        remedy = "The file or module must be on every machine that builds"
        raise SftError(f"Cannot read the transform {name}: {first_line(error)}. {remedy}.") from None


def _search_last(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()


def _file_of(function: Any) -> str | None:
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code.co_filename if code else None


def _describe(error: BaseException, path: str | None) -> str:
    """With the last line of the user's own file that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    where = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}, in {frames[-1].name}" if frames else ""
    return f"{type(error).__name__}{where}: {first_line(error)}."
