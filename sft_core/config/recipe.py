"""The recipe: every setting of a build, validated once."""

import codecs
import contextlib
import datetime
import re
import string
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from sft_core.config.fields import FIELD_OF
from sft_core.config.functions import FunctionSetting
from sft_core.config.recipe_file import read_recipe_file
from sft_core.config.settings import Location, NoOption, Option, Settings, expecting, path_to_text, validate
from sft_core.config.template import Template
from sft_core.config.training import Training
from sft_core.data.examples import COLUMNS, Kind
from sft_core.data.records import LARGEST_WEIGHT
from sft_core.errors import check_format

RECIPE_FORMAT = 1
_VAL_FRACTION, _MAX_VAL = 0.025, 50
Format = Literal[
    "jsonl",
    "json",
    "parquet",
    "arrow",
    "csv",
    "tsv",
    "text",
    "paragraphs",
    "lines",
    "tmx",
    "yaml",
    "xml",
    "markdown",
    "exchanges",
]
Overlong = Literal["split", "truncate", "drop"]
TrainOn = Literal["all-turns", "last-turn", "everything"]
Side = Literal["train", "val"]
MixBy = Literal["tokens", "trained-tokens"]
ChunkLines = Annotated[PositiveInt | Literal["mixed"], expecting("a whole number from 1 up, or mixed")]
CheckName = Literal["mojibake", "html", "loop", "echo", "refusal", "secret", "conflict"]
_SHARD_COLUMNS = (*COLUMNS.keys() - {"images"}, "length", "source", "origin", "group")
"""Whether the shards have `images` only a build can tell."""
ColumnName = Annotated[str, Field(coerce_numbers_to_str=True)]
"""A name or a path. YAML reads the names of a table with no header as numbers."""
_ColumnNames = Annotated[ColumnName | list[ColumnName], expecting("a column's name, or a list of them")]


def _number_in(value: object) -> object:
    """The command line gives a number as text."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number from 0 up, or a column's name")
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


LossWeight = Annotated[
    Annotated[float, Field(ge=0, le=LARGEST_WEIGHT)] | Annotated[str, Field(min_length=1)],
    expecting(f"a number from 0 to {LARGEST_WEIGHT:.0e}, or a column's name"),
    BeforeValidator(_number_in),
]


class Reading(Settings):
    """How to read records. Set on the recipe, these are the defaults of its sources."""

    format: Annotated[Format | None, Option("Reading", "jsonl|csv|text|lines|…")] = None
    """The file format. By default the content tells."""
    encoding: Annotated[str | None, Option("Reading")] = None
    """The text encoding, such as cp1252. UTF-8, UTF-16 and UTF-32 need no setting."""
    columns: Annotated[dict[str, _ColumnNames], Option("Reading", "FIELD=COLUMN", "--column")] = {}
    """Which column or path holds which field, such as prompt in Question, or completion in answers.0.text. Several
    for completion make it one JSON object."""
    roles: Annotated[
        dict[str, Literal["system", "user", "assistant", "tool"]], Option("Reading", "NAME=ROLE", "--role")
    ] = {}
    """What unknown roles mean, such as that bot is assistant."""
    system: Annotated[str | None, Option("Reading")] = None
    """The system prompt of chats that have none."""
    prompt: Annotated[str | None, Option("Reading")] = None
    """The user turn, with {column} for a column's value."""
    src_lang: Annotated[str | None, Option("Parallel text")] = None
    """The source language of parallel text. Default: Japanese."""
    trg_lang: Annotated[str | None, Option("Parallel text")] = None
    """The target language of parallel text. Default: English."""
    realign: Annotated[bool | None, Option("Parallel text")] = None
    """Aligns the lines of parallel documents, in place of trusting or rejecting them."""
    both_directions: Annotated[bool | None, Option("Parallel text")] = None
    """Each parallel document also gives its reverse."""
    chunk_lines: Annotated[ChunkLines | None, Option("Parallel text")] = None
    """The most lines in a chunk of parallel text. `mixed` draws sizes from one line up to a full row."""
    records: Annotated[ColumnName | None, Option("Reading", "PATH")] = None
    """The path to the records inside each object, such as data.paragraphs.qas."""
    transform: Annotated[FunctionSetting | None, Option("Shaping", "FILE.py:NAME")] = None
    """A function that rewrites each record, as tools.py:fix or package.module:fix."""
    transform_cache: Annotated[
        Annotated[str, Field(coerce_numbers_to_str=True, min_length=1)] | None, Option("Shaping")
    ] = None
    """Your word that the transform's output changes only with this text, such as v3. It then runs once a record."""
    where: Annotated[str | None, Option("Shaping", "CONDITION")] = None
    """A SQL condition that a record must meet, such as score >= 4 and lang = 'en'."""
    config: Annotated[ColumnName | None, Option("Reading", "NAME")] = None
    """Which configuration of a Hub dataset, or which sheet of a workbook."""
    header: Annotated[bool | None, Option("Reading")] = None
    """False: a table has no header, and its columns are named 1, 2 and so on."""
    ignore: Annotated[list[ColumnName] | None, Option("Reading", "COLUMN")] = None
    """Columns that are unused on purpose, and so get no warning."""
    image_root: Annotated[Location | None, Option("Images", "DIR|URL")] = None
    """Where relative image paths start. No image outside it is read. Default: the file's own folder, and then the
    working directory."""
    pretemplated: Annotated[bool | None, Option("Reading")] = None
    """True: the text already holds the model's control tokens, which are real and are not stripped. False: what
    looks like a template's markers is text. By default, a well-known layout is read back into turns."""
    keep_secrets: Annotated[bool | None, Option("Filtering")] = None
    """Trains records that hold a key or token, which are otherwise rejected."""
    loss_weight: Annotated[LossWeight | None, Option("Mixing", "X|COLUMN")] = None
    """The weight of each record in the loss, or the column that holds it. It multiplies the weights of messages."""
    anonymous: Annotated[bool | None, Option("S3")] = None
    """Reads a public bucket with no keys."""
    profile: Annotated[ColumnName | None, Option("S3", "NAME")] = None
    """Reads from S3 under this AWS profile."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f'unknown encoding "{name}". Use a Python codec name, such as cp1252') from None

    @field_validator("where")
    @classmethod
    def _valid_condition(cls, condition: str | None) -> str | None:
        if condition is not None:
            from sft_core.config.condition import Condition

            Condition.parse(condition)
        return condition

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, columns: dict[str, str | list[str]]) -> dict[str, str | list[str]]:
        lists = {field: names for field, names in columns.items() if isinstance(names, list)}
        if any(FIELD_OF.get(field) != "completion" or not names for field, names in lists.items()):
            raise ValueError("only completion takes a list, of one column or more. Join others with `prompt`")
        # They may be written the other way round, as in {Question text: prompt} or {reasoning: completion}.
        names_are_fields = not lists and all(name in FIELD_OF for name in columns.values())
        is_reversed = names_are_fields and "completion" in (columns.get("reasoning"), columns.get("choices"))
        if columns.keys() <= FIELD_OF.keys() and not is_reversed:
            return columns
        if names_are_fields:
            return {str(field): column for column, field in columns.items()}
        unknown, fields = sorted(columns.keys() - FIELD_OF.keys())[0], ", ".join(sorted(set(FIELD_OF.values())))
        raise ValueError(f'"{unknown}" is no field. Write FIELD: COLUMN, with one of: {fields}')

    @field_validator("columns", "roles", "template_kwargs", "image_kwargs", check_fields=False)
    @classmethod
    def _in_one_order(cls, mapping: dict[str, Any]) -> dict[str, Any]:
        """So that reordering a recipe's lines does not change the version."""
        return dict(sorted(mapping.items()))

    @field_validator("prompt")
    @classmethod
    def _has_placeholder(cls, prompt: str | None) -> str | None:
        if prompt is not None:
            names = [(name, spec or conversion) for _, name, spec, conversion in string.Formatter().parse(prompt)]
            if not any(name for name, _ in names) or any(name == "" or extra for name, extra in names):
                raise ValueError("name a column in it, as in 'Summarize: {article}'. Write {{ and }} for plain braces")
        return prompt


class Source(Reading):
    path: Location
    """A file, folder or glob: local, s3://… or hf://datasets/…"""
    trg_path: Location | None = None
    """A text file whose lines translate those of `path`."""
    name: str | None = None
    """The value of the shards' `source` column. Default: from the path."""
    split: Side | None = None
    """Pins every record to one side."""
    weight: float = Field(1.0, gt=0, le=1000)
    """Below 1 samples the training records, and above 1 repeats them."""
    share: float | None = Field(None, gt=0, le=1)
    """Its part of the training set. Sources without one divide the rest by size."""
    train_on: TrainOn | None = None
    """Default: the recipe's."""
    template_kwargs: dict[str, JsonValue] = {}
    """Variables for a Jinja template, added to the recipe's."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _share_is_possible(self) -> Self:
        if self.share is not None and self.weight != 1:
            raise ValueError("share and weight both say how much of it is trained. Set one")
        if self.share is not None and self.split == "val":
            raise ValueError("a source that is pinned to val has no share of the training set. Leave one out")
        return self


class Gates(Settings):
    """What a new version must meet. Each is a fraction of the latest version."""

    max_shrink: float | None = Field(None, ge=0, le=1)
    """How far the trained tokens in training may fall: overall, and of each source. Under an unchanged recipe, the
    default is 0.5."""
    max_growth: float | None = Field(None, ge=0)
    """How far they may rise."""
    max_val_change: float | None = Field(None, ge=0)
    """Of the validation rows: those that came, or those that went, whichever are more."""


class Recipe(Reading):
    sources: Annotated[list[Source], NoOption] = Field(min_length=1)
    """What to read. Each is a file, a folder or a glob, with any settings of its own."""
    out: Annotated[Location, Option(metavar="URL")]
    """Where the result goes: a local path or s3://bucket/prefix."""
    tokenizer: Annotated[Location, Option(metavar="NAME|DIR")]
    """A model name on the Hugging Face Hub, or a folder."""
    kind: Kind = "sft"
    """What a row is: an answer to learn, a pair of a chosen and a rejected answer, or one that is labelled good or
    bad."""
    revision: ColumnName | None = None
    """The tokenizer's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Lets a tokenizer run code of its own while it is loaded."""
    template: Annotated[
        Annotated[str, Tag("<name>")] | Annotated[Template, Tag("<definition>")],
        Discriminator(lambda value: "<name>" if isinstance(value, str) else "<definition>"),
        BeforeValidator(path_to_text),
        Option("Tokens", "auto|NAME|FILE.jinja"),
    ] = "auto"
    """auto for the tokenizer's own, a built-in name, one of the tokenizer's names, a .jinja file, or a definition."""
    template_kwargs: Annotated[dict[str, JsonValue], Option("Tokens")] = {}
    """Variables for a Jinja template, such as {enable_thinking: false}."""
    template_date: Annotated[datetime.date, Option("Tokens")] = datetime.date(2024, 7, 26)
    """What a Jinja template sees as today's date."""
    image_kwargs: Annotated[dict[str, JsonValue], Option("Images")] = {}
    """Settings of the image processor, such as {do_image_splitting: false}."""
    control_tokens: Annotated[list[str], Option("Tokens", "TOKEN")] = []
    """Special tokens that are real where a message holds them. All others stay text."""
    text_tokens: Annotated[list[str], Option("Tokens", "TOKEN")] = []
    """Special tokens that many answers hold, and mean as text."""
    max_length: Annotated[int, Option("Tokens")] = Field(2048, ge=4, le=2**24)
    """The most tokens in a row."""
    overlong: Annotated[Overlong, Option("Tokens")] = "split"
    """What to do with a longer record."""
    max_history: Annotated[int | None, Option("Tokens")] = Field(None, ge=0)
    """The most tokens of earlier turns that a row of a cut chat repeats. Default: as many as fit."""
    train_on: Annotated[TrainOn, Option("Tokens")] = "all-turns"
    """Where the loss falls in a chat."""
    strip: Annotated[list[Annotated[str, Field(min_length=1)]], Option("Reading")] = ["</s>"]
    """Strings to remove from all text."""
    max_chars: Annotated[int | None, Option("Tokens")] = Field(None, gt=0)
    """Keeps only this many characters of a plain text."""
    chunk_margin: Annotated[int, Option("Parallel text")] = Field(0, ge=0)
    """Tokens to leave free in each chunk of parallel text."""
    keep: Annotated[list[ColumnName], Option("Shaping", "COLUMN")] = []
    """Columns or paths to carry into the shards, as text."""
    reject_on: Annotated[list[CheckName], Option("Filtering")] = []
    """Data checks that become filters."""
    exclude: Annotated[list[Location], Option("Filtering", "FILE.jsonl")] = []
    """Files from `sft suspects`. Their records are removed, by content, wherever they have moved."""
    dedup: Annotated[bool, Option("Filtering")] = True
    """Removes exact duplicates."""
    near_dedup: Annotated[float | None, Option("Filtering")] = Field(None, ge=0.5, le=1)
    """Removes records at least this similar (Jaccard) to an earlier kept one."""
    decontaminate: Annotated[list[Source], Option("Filtering", "INPUT")] = []
    """Benchmarks, written like sources. Records that hold one of their items are removed."""
    tokens: Annotated[int | None, Option("Mixing")] = Field(None, gt=0)
    """The size of the training set. Default: with shares, the largest mix that repeats nothing."""
    mix_by: Annotated[MixBy, Option("Mixing")] = "tokens"
    """What `share` and `tokens` count."""
    val_fraction: Annotated[float, Option("Validation")] = Field(_VAL_FRACTION, ge=0, le=1)
    """The share of groups for validation."""
    max_val: Annotated[int | None, Option("Validation")] = Field(None, ge=0)
    """The most validation groups of a source. 0: no cap. Default: 50 at the default val_fraction, and else no cap."""
    seed: int = Field(666, ge=0, lt=2**63)
    """For the split, sampling and shuffling."""
    max_reject_fraction: Annotated[float, Option("Filtering")] = Field(0.1, ge=0, le=1)
    """A build fails if more of a source is rejected."""
    gates: Annotated[Gates | None, NoOption] = None
    """What a new version must meet to be published."""
    workers: int | None = Field(None, ge=1)
    """Processes to use. Default: one a core."""
    train: Annotated[Training | None, NoOption] = None
    """What `sft deploy` and `sft serve` train on each new version."""
    recipe_format: Annotated[int, NoOption] = RECIPE_FORMAT
    """The version of the recipe's own format."""

    @model_validator(mode="before")
    @classmethod
    def _known_format(cls, values: Any) -> Any:
        if isinstance(values, dict):
            check_format(values.get("recipe_format", RECIPE_FORMAT), RECIPE_FORMAT, "The recipe")
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.chunk_margin >= self.max_length:
            raise ValueError("chunk_margin leaves no room. Set it below max_length")
        if self.kind != "sft" and "everything" in (self.train_on, *(source.train_on for source in self.sources)):
            raise ValueError(f"kind: {self.kind} scores only answers. Leave out train_on: everything")
        names = [source.name for source in self.sources if source.name]
        if len(set(names)) < len(names):
            raise ValueError("two sources have one name. Give each its own")
        return self

    @model_validator(mode="after")
    def _shares_add_up(self) -> Self:
        shares = [source.share for source in self.sources if source.split != "val"]
        total = round(sum(filter(None, shares)), 6)
        if None in shares and total >= 1:
            raise ValueError(f"the shares add up to {total:g}, which leaves nothing for the sources that have none")
        if shares and None not in shares and abs(total - 1) > 0.0101:  # Three times 0.33 will do.
            raise ValueError(f"every source has a share, and they add up to {total:g}. Make that 1, or leave one out")
        return self

    @property
    def is_benchmark(self) -> bool:
        """Whether every record is meant for validation."""
        return all(source.split == "val" or (self.val_fraction == 1 and not source.split) for source in self.sources)

    @field_validator("keep")
    @classmethod
    def _free_names(cls, names: list[str]) -> list[str]:
        if taken := [name for name in names if name in _SHARD_COLUMNS]:
            raise ValueError(f'the shards have a "{taken[0]}" of their own. Copy yours to another name in a transform')
        return list(dict.fromkeys(names))

    @classmethod
    def from_file(cls, path: str | Path, **overrides: Any) -> Self:
        """Read a YAML recipe. Relative paths in it start from the working directory."""
        return validate(cls, read_recipe_file(path) | overrides, str(path))


def validation_cap(val_fraction: float, max_val: int | None) -> int:
    """0 is no cap. Whoever chooses a fraction gets it."""
    if max_val is None:
        return _MAX_VAL if val_fraction == _VAL_FRACTION else 0
    return max_val


def complete_sources(recipe: Recipe) -> list[Source]:
    """The sources, each with a name of its own and the recipe's defaults filled in."""
    sources = []
    for source in with_names(recipe.sources):
        unset = [field for field in [*Reading.model_fields, "train_on"] if getattr(source, field) in (None, {})]
        filled = {field: getattr(recipe, field) for field in unset}
        filled["template_kwargs"] = recipe.template_kwargs | source.template_kwargs
        sources.append(source.model_copy(update=filled))
    return sources


def with_names(sources: list[Source]) -> list[Source]:
    taken, named = {source.name for source in sources}, []
    for source in sources:
        name = source.name
        if not name:
            name = stem = _name_from(source.path)
            suffix = 1
            while name in taken:
                suffix += 1
                name = f"{stem}-{suffix}"
            taken.add(name)
        named.append(source.model_copy(update={"name": name}))
    return named


def _name_from(path: str) -> str:
    steps = [step for step in path.split("/") if step.strip(".") and not re.search(r"[*?]", step)]
    return re.sub(r"(?<=.)\.[A-Za-z]+(\.(gz|zstd?))?$", "", steps[-1]) if steps else path
