"""Loads a function of the user's, from FILE.py:FUNCTION or module:FUNCTION, and says where it failed."""

import contextlib
import importlib.util
import inspect
import os
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sft_core.data.hashing import sha256
from sft_core.errors import SftError, first_line


@dataclass(frozen=True)
class UserCode:
    """The text that defines a function. It is run from this, since a process or a .pyc file may hold an earlier one."""

    setting: str
    """What messages call it: "transform" or "metric"."""
    name: str
    path: str
    text: bytes

    @classmethod
    def read(cls, setting: str, name: str, folder: str) -> "UserCode":
        """`folder` is where a relative path starts, and a module is looked for last."""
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
            return cls(setting, name, path, Path(path).read_bytes())
        except Exception as error:  # Finding a module runs the packages around it.
            remedy = "The file or module must be on every machine that runs it"
            raise SftError(f"Cannot read the {setting} {name}: {first_line(error)}. {remedy}.") from None

    @property
    def digest(self) -> str:
        return sha256(self.text)

    def load(self) -> Callable[..., Any]:
        place, _, attribute = self.name.rpartition(":")
        module = types.ModuleType(f"sft_{self.setting}_{self.digest}")
        sys.modules[module.__name__], module.__file__ = module, self.path
        if place.endswith(".py"):
            _search_last(os.path.dirname(self.path))  # As for a script, the modules beside it can be imported.
        else:
            module.__package__ = place if self.path.endswith("__init__.py") else place.rpartition(".")[0]
        try:
            with contextlib.redirect_stdout(sys.stderr):
                exec(compile(self.text, self.path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise SftError(f"Cannot load the {self.setting} {self.name}: {_describe(error, self.path)}") from None
        if not callable(found := getattr(module, attribute, None)):
            own = [name for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
            raise SftError(f'{place} has no function "{attribute}". It defines: {", ".join(own) or "none"}.')
        return found  # type: ignore[no-any-return]


def describe_failure(error: BaseException, function: Any) -> str:
    """An error that the function raised, with the last line of the function's own file that it passed through."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return _describe(error, code.co_filename if code else None)


def _describe(error: BaseException, path: str | None) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    where = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}, in {frames[-1].name}" if frames else ""
    return f"{type(error).__name__}{where}: {first_line(error)}."


def _search_last(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
