"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sft_core.config.recipe import Format, MixBy, Overlong, Recipe, TrainOn
from sft_core.config.recipe_file import read_recipe_file
from sft_core.config.settings import Settings, refuse_credentials, validate
from sft_core.errors import SftError


def _url(value: str) -> str:
    try:
        return refuse_credentials(value)
    except ValueError as error:
        raise SftError(f"{error}.") from None


Url = Annotated[str, Argument(metavar="URL", help="The dataset: a local folder or s3://bucket/prefix.", callback=_url)]
Version = Annotated[str | None, Option(help="A version, 4 or more of its first digits, or a tag. Default: the latest.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Direct = Annotated[bool, Option("--direct", help="Run without Prefect.")]
Overwrite = Annotated[bool, Option("--force", help="Overwrite a file that this command did not write.")]
Dask = Annotated[str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")]


def setting(model: type[Settings], name: str, help: str = "", *flags: str, metavar: str | None = None) -> Any:
    """An option for a field. Left out, it is None, so that a recipe's value or the field's default holds."""
    field = model.model_fields[name]
    default = (
        ""
        if field.is_required() or field.default in (None, []) or field.default is False
        else f" Default: {field.default}."
    )
    return typer.Option(*flags, help=(help or field.description or "") + default, metavar=metavar, show_default=False)


def _data(name: str, help: str = "", *flags: str, metavar: str | None = None) -> Any:
    return setting(Recipe, name, help, *flags, metavar=metavar)


RecipeFile = Annotated[Path | None, Option(metavar="FILE.yaml", help="Settings; options override them.")]
Tokenizer = Annotated[str | None, _data("tokenizer", metavar="NAME|DIR")]
Revision = Annotated[str | None, _data("revision")]
TrustRemoteCode = Annotated[bool | None, _data("trust_remote_code", "", "--trust-remote-code")]
TemplateChoice = Annotated[
    str | None, _data("template", "auto is the tokenizer's own.", metavar="auto|NAME|FILE.jinja")
]


def _recipe_values(
    inputs: Annotated[
        list[str] | None, Argument(metavar="INPUT", help="Files, folders or globs. Each is one source.")
    ] = None,
    recipe: RecipeFile = None,
    out: Annotated[str | None, _data("out", "Where the result goes: a local path or s3://…", metavar="URL")] = None,
    tokenizer: Tokenizer = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = None,
    template: TemplateChoice = None,
    control_tokens: Annotated[
        list[str] | None, _data("control_tokens", "One that is real in a message. Repeat for more.", metavar="TOKEN")
    ] = None,
    text_tokens: Annotated[
        list[str] | None, _data("text_tokens", "One that many answers mean as text. Repeat for more.", metavar="TOKEN")
    ] = None,
    max_length: Annotated[int | None, _data("max_length", "The most tokens in a row.")] = None,
    overlong: Annotated[Overlong | None, _data("overlong", "What to do with a longer record.")] = None,
    max_history: Annotated[int | None, _data("max_history")] = None,
    train_on: Annotated[TrainOn | None, _data("train_on", "Where the loss falls in a chat.")] = None,
    val_fraction: Annotated[float | None, _data("val_fraction", "The share of groups for validation.")] = None,
    max_val: Annotated[int | None, _data("max_val")] = None,
    seed: Annotated[int | None, _data("seed", "For the split, sampling and shuffling.")] = None,
    dedup: Annotated[bool | None, _data("dedup", "Remove exact duplicates.", "--dedup/--no-dedup")] = None,
    max_reject_fraction: Annotated[
        float | None, _data("max_reject_fraction", "Fail if more of a source is rejected.")
    ] = None,
    workers: Annotated[int | None, _data("workers")] = None,
    format: Annotated[Format | None, _data("format", metavar="jsonl|csv|text|lines|…")] = None,
    encoding: Annotated[str | None, _data("encoding")] = None,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="FIELD=COLUMN", help="Map a column, as in prompt=Question. Repeat for more."),
    ] = None,
    roles: Annotated[
        list[str] | None, Option("--role", metavar="NAME=ROLE", help="Map a role, as in bot=assistant.")
    ] = None,
    system: Annotated[str | None, _data("system")] = None,
    prompt: Annotated[str | None, _data("prompt")] = None,
    src_lang: Annotated[str | None, _data("src_lang")] = None,
    trg_lang: Annotated[str | None, _data("trg_lang")] = None,
    realign: Annotated[bool | None, _data("realign", "", "--realign")] = None,
    both_directions: Annotated[bool | None, _data("both_directions", "", "--both-directions")] = None,
    chunk_lines: Annotated[str | None, _data("chunk_lines", metavar="N|mixed")] = None,
    records: Annotated[str | None, _data("records", metavar="PATH")] = None,
    transform: Annotated[str | None, _data("transform", metavar="FILE.py:NAME")] = None,
    transform_cache: Annotated[str | None, _data("transform_cache", metavar="TEXT")] = None,
    where: Annotated[str | None, _data("where", metavar="CONDITION")] = None,
    keep: Annotated[
        list[str] | None, _data("keep", "A column to carry into the shards. Repeat for more.", metavar="COLUMN")
    ] = None,
    reject_on: Annotated[
        list[str] | None,
        _data("reject_on", "mojibake, html, loop, echo, refusal or secret. Repeat for more.", metavar="CHECK"),
    ] = None,
    keep_secrets: Annotated[bool | None, _data("keep_secrets", "", "--keep-secrets")] = None,
    near_dedup: Annotated[float | None, _data("near_dedup")] = None,
    decontaminate: Annotated[
        list[str] | None, _data("decontaminate", "A benchmark to keep out. Repeat for more.", metavar="INPUT")
    ] = None,
    tokens: Annotated[int | None, _data("tokens")] = None,
    mix_by: Annotated[MixBy | None, _data("mix_by")] = None,
    config: Annotated[str | None, _data("config", metavar="NAME")] = None,
    header: Annotated[
        bool | None, _data("header", "With no header, columns are 1, 2, …", "--header/--no-header")
    ] = None,
    ignore: Annotated[
        list[str] | None, _data("ignore", "A column that is unused on purpose. Repeat for more.", metavar="COLUMN")
    ] = None,
    pretemplated: Annotated[bool | None, _data("pretemplated", "", "--pretemplated/--no-pretemplated")] = None,
    anonymous: Annotated[bool | None, _data("anonymous", "", "--anonymous")] = None,
    profile: Annotated[str | None, _data("profile", metavar="NAME")] = None,
    chunk_margin: Annotated[int | None, _data("chunk_margin")] = None,
    max_chars: Annotated[int | None, _data("max_chars")] = None,
) -> "RecipeValues":
    given = {name: value for name, value in locals().items() if value is not None and name in Recipe.model_fields}
    given |= {name: _pairs(given[name], f"--{name[:-1]}") for name in ("columns", "roles") if name in given}
    in_file = read_recipe_file(recipe) if recipe else {}
    if not (inputs or in_file.get("sources")):
        raise SftError("There is nothing to read. Name an INPUT, or a --recipe that has sources.")
    return RecipeValues(in_file, given | ({"sources": inputs} if inputs else {}), str(recipe or "Bad settings"))


class RecipeValues:
    def __init__(self, in_file: dict[str, Any], options: dict[str, Any], where: str) -> None:
        self.in_file, self.options, self._where = in_file, options, where
        self.values = in_file | options

    def recipe(self, **fallbacks: Any) -> Recipe:
        return validate(Recipe, fallbacks | self.values, self._where)


def takes_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command all the data options. It gets them as its first argument, a RecipeValues."""
    shared = inspect.signature(_recipe_values).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(_recipe_values(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [*shared.values(), *own]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _pairs(items: list[str], flag: str) -> dict[str, str | list[str]]:
    """A name that is given several times gets a list."""
    if bad := [item for item in items if "=" not in item]:
        raise SftError(f'{flag} got "{bad[0]}". Write it as a pair with =, such as --column prompt=Question.')
    values: dict[str, list[str]] = {}
    for name, _, value in (item.partition("=") for item in dict.fromkeys(items)):
        values.setdefault(name, []).append(value)
    return {name: found if len(found) > 1 else found[0] for name, found in values.items()}
