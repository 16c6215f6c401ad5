"""Derives a command's options from the fields of its settings.

A field gives the option's name, type, choices and default, its docstring the help, and `config.option` the rest. An
option that is left out gives no value, so that a recipe's value or the field's default holds. Values are checked
later, with the recipe's, by the model itself.
"""

import datetime
import functools
import inspect
from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from sft_core.config.recipe_file import read_mapping
from sft_core.config.settings import NoOption, Option, Settings
from sft_core.errors import SftError

Given = dict[str, Any]
"""The settings that the command line gave, by the names of their fields."""
_Function = Callable[..., None]
_METAVARS = {int: "N", float: "X", bool: "true|false", dict: "MAPPING", datetime.date: "YYYY-MM-DD"}


def takes_settings(model: type[Settings], *names: str) -> Callable[[_Function], _Function]:
    """Gives a command an option for each of these fields, or for all. Its first parameter gets what was `Given`."""
    fields = {name: model.model_fields[name] for name in names or model.model_fields}
    options = [_FieldOption(name, field) for name, field in fields.items() if NoOption not in field.metadata]

    def decorate(command: _Function) -> _Function:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {option: arguments.pop(option.name) for option in options}
            command({option.name: option.read(v) for option, v in values.items() if v is not None}, **arguments)

        # Typer learns of options only from a function's signature.
        _, *own = inspect.signature(command).parameters.values()
        parameters = [option.parameter() for option in options]
        parameters += [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


class _FieldOption:
    """The option of one field: how Typer is to parse it, and the field's value from what was parsed."""

    def __init__(self, name: str, field: FieldInfo) -> None:
        self.name, self._field = name, field
        self._declared = next((item for item in field.metadata if isinstance(item, Option)), Option())
        self._flag = self._declared.pair_flag or f"--{name.replace('_', '-')}"
        self._types = list(_members(field.annotation))
        self._container = _origin(self._types[0]) if _origin(self._types[0]) in (list, dict) else None

    def parameter(self) -> inspect.Parameter:
        option = typer.Option(
            *self._flags(),
            help=self._help(),
            metavar=self._declared.metavar or _metavar(self._types),
            rich_help_panel=self._declared.group,
            show_default=False,
        )
        return inspect.Parameter(
            self.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[self._parsed_type() | None, option],
        )

    def read(self, parsed: Any) -> Any:
        if remedy := self._declared.if_repeated:
            if len(set(parsed)) > 1:
                raise SftError(f"{self._flag} is given more than once. {remedy}")
            return parsed[0]
        if self._container is not dict:
            return parsed
        if self._declared.pair_flag:
            return self._read_pairs(parsed)
        return {key: value for text in parsed for key, value in read_mapping(text, self._flag).items()}

    def _flags(self) -> list[str]:
        if bool not in self._types:
            return [self._flag]
        negative = f"--no-{self._flag.removeprefix('--')}"
        # Typer has no flag that may take a value. `Command` makes one of an option that has both names.
        return [f"{self._flag}/{negative}"] if self._types == [bool] else [self._flag, negative]

    def _parsed_type(self) -> Any:
        """What Typer cannot parse stays text, for the model to convert."""
        if self._container or self._declared.if_repeated:
            return list[str]
        first, *others = self._types
        return first if not others and _origin(first) in (bool, int, float, Literal) else str

    def _help(self) -> str:
        sentences = [" ".join((self._field.description or "").split())]
        if self._container is list or self._declared.pair_flag:
            sentences.append("Repeat for more.")
        default = None if self._field.is_required() else self._field.get_default(call_default_factory=True)
        if default is not False and default not in (None, [], {}):
            sentences.append(f"Default: {', '.join(map(str, default)) if isinstance(default, list) else default}.")
        return " ".join(sentences)

    def _read_pairs(self, pairs: list[str]) -> dict[str, str | list[str]]:
        """A name that is given several times gets a list."""
        if bad := [pair for pair in pairs if "=" not in pair]:
            raise SftError(f'{self._flag} got "{bad[0]}". Write it as a pair with =, such as --column prompt=Question.')
        values: dict[str, list[str]] = {}
        for name, _, value in (pair.partition("=") for pair in dict.fromkeys(pairs)):
            values.setdefault(name, []).append(value)
        return {name: found if len(found) > 1 else found[0] for name, found in values.items()}


def _members(annotation: Any) -> Iterator[Any]:
    """The types that a value may have, but for None."""
    if get_origin(annotation) is Annotated:
        yield from _members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    elif annotation is not NoneType:
        yield annotation


def _origin(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def _metavar(types: list[Any]) -> str:
    """Such as N|auto. That of a list is that of one item."""
    words: list[str] = []
    for member in types:
        if get_origin(member) is Literal:
            words += map(str, get_args(member))
        elif get_origin(member) is list:
            words.append(_metavar(list(_members(get_args(member)[0]))))
        else:
            words.append(_METAVARS.get(_origin(member), "TEXT"))
    return "|".join(dict.fromkeys(words))
