"""The manifest of a version, `latest.json` and tags, and how they are read. docs/format.md describes them."""

import re
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field, field_validator, model_validator

from sft_core.data.examples import Kind
from sft_core.errors import DamagedError, SftError, check_format
from sft_core.store.sealed import unseal
from sft_core.store.storage import Store

FORMAT = 1
FORMAT_WITH_COLUMNS = 2
"""Of a manifest whose shards have an optional column, without which their rows would mean something else."""
LATEST = "latest.json"
VERSION_PATTERN = "[0-9a-f]{16}"
TAG_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
_SHORTEST_START = 4


class File(BaseModel):
    path: str
    size: int
    sha256: str


class Span(BaseModel):
    """A range of bytes that can be fetched and checked alone."""

    offset: int
    size: int
    checksum: str


class Block(Span):
    """One row group."""

    rows: int
    tokens: int
    packs: int
    """How many sequences of max_length its rows pack into."""


class Shard(File):
    split: str
    source: str
    footer: Span
    blocks: list[Block]


class RecordCounts(BaseModel):
    read: int = 0
    kept: int = 0
    rejected: dict[str, int] = {}
    dropped_parts: dict[str, int] = {}
    """Parts lost from records that were kept."""


class SplitCounts(BaseModel):
    rows: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    """With `tokens`, of both sides of pairs."""
    longer_chosen: int | None = Field(default=None, exclude_if=lambda count: count is None)
    """Of pairs: how many have more scored tokens on the chosen side. None with no pair."""
    desirable: int | None = Field(default=None, exclude_if=lambda count: count is None)
    """Of labelled rows: how many are good. None with no such row."""

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        counts = {name: [n for part in parts if (n := getattr(part, name)) is not None] for name in cls.model_fields}
        return cls(**{name: sum(found) for name, found in counts.items() if found})


class Example(BaseModel):
    origin: str
    excerpt: str


class CheckCounts(BaseModel):
    records: int
    examples: list[Example]


class MixCounts(BaseModel):
    asked: float
    actual: float
    """With `asked`, a share of the training set."""
    repeats: float
    """How often its training records are written, on average."""


class RepairedDocument(BaseModel):
    origin: str
    rows: list[tuple[str, str, str]]
    """What was done, if anything, and the lines of each side."""


class SourceCounts(BaseModel):
    records: RecordCounts
    splits: dict[str, SplitCounts]
    schemas: dict[str, int]
    """How many records each matched."""
    unused_fields: dict[str, str] = {}
    """The path of each. A summary has an example value too, unless the field is ignored, and a manifest never has."""
    stripped: dict[str, int] = {}
    """How often each string of `strip` was removed."""
    checks: dict[str, CheckCounts] = {}
    """Those that found anything."""
    mix: MixCounts | None = None
    repaired: RepairedDocument | None = None
    """Part of the first that was realigned."""


class StageCounts(BaseModel):
    name: str
    rows_in: int = 0
    rows_out: int = 0
    rejected: int = 0


class TimedStage(StageCounts):
    seconds: float = 0.0
    """Summed over the workers. Manifests leave it out."""


class Excerpt(BaseModel):
    origin: str
    parts: list[tuple[str, bool]]
    """Its text, in runs that each say whether they differ from the other side."""


class SimilarPair(BaseModel):
    records: int
    """How many were removed for the first side. The second is one of them."""
    score: float
    sides: tuple[Excerpt, Excerpt]


class BenchmarkCounts(BaseModel):
    items: int
    found: int
    sources: dict[str, int]
    """How many of the items each has."""
    examples: list[SimilarPair]


class ImageCounts(BaseModel):
    count: int
    """Of distinct images."""
    size: int
    """In bytes."""


class Counts(BaseModel):
    records: RecordCounts
    splits: dict[str, SplitCounts]
    sources: dict[str, SourceCounts]
    stages: list[StageCounts]
    seams: int
    """Trained tokens that begin in the prompt and end in the answer."""
    warnings: list[str]
    moved_to_training: int = 0
    """Validation candidates that had a twin there."""
    shared_answers: int = 0
    """Those that are trained after the same history, and so are context only in validation."""
    benchmarks: dict[str, BenchmarkCounts] = {}
    near_duplicates: list[SimilarPair] = []
    """The largest groups."""
    images: ImageCounts | None = Field(default=None, exclude_if=lambda counts: counts is None)


class Input(BaseModel):
    source: str
    path: str
    size: int
    fingerprint: str
    partitions: list[str]


class TokenizerInfo(BaseModel):
    key: str
    files: list[File]
    pad_id: int
    stop_ids: list[int]
    """The tokens that end a trained answer."""
    template_ids: list[int]
    """The control tokens that the template writes."""
    added_tokens: list[str]
    """Those that the original vocabulary lacked."""


class ProcessorInfo(BaseModel):
    """All that makes a model's processor again, beside the tokenizer."""

    key: str
    """A hash of the model's files and `image_kwargs`."""
    name: str
    """Of its class in transformers."""
    options: dict[str, Any]
    image_processor: dict[str, Any]
    """The settings of that, with `image_kwargs` applied."""
    image_kwargs: list[str]
    """The names of those that the recipe set."""
    image_token: str
    """What a chat template writes for an image."""
    slot_ids: list[int]
    """The tokens that the model replaces by an image's features."""
    chat_template: str | None = None
    """The processor's own, where the tokenizer's cannot write an image."""


class Manifest(Counts):
    format: int = FORMAT
    version: str
    kind: Kind = Field(default="sft", exclude_if=lambda kind: kind == "sft")
    recipe: dict[str, Any]
    max_length: int
    longest_row: int
    """Of pairs, the longest side."""
    inputs: list[Input]
    tokenizer: TokenizerInfo
    shards: list[Shard]
    rejects: File
    processor: ProcessorInfo | None = Field(default=None, exclude_if=lambda processor: processor is None)
    archives: list[File] = Field(default=[], exclude_if=lambda archives: not archives)
    """With `processor`, only where some row has an image."""

    def files(self) -> list[File]:
        return [*self.shards, *self.archives, *self.tokenizer.files, self.rejects]

    @field_validator("sources")
    @classmethod
    def _without_unused_values(cls, sources: dict[str, SourceCounts]) -> dict[str, SourceCounts]:
        """Those that an earlier release stored are never shown."""
        return {
            name: source.model_copy(update={"unused_fields": dict.fromkeys(source.unused_fields, "")})
            for name, source in sources.items()
        }

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        """This is all the check that a manifest with no checksum has."""
        for split, counts in self.splits.items():
            blocks = [block for shard in self.shards if shard.split == split for block in shard.blocks]
            if (counts.rows, counts.tokens) != (sum(b.rows for b in blocks), sum(b.tokens for b in blocks)):
                raise ValueError(f"the blocks of {split} do not add up")
        return self


class HeldRows(BaseModel):
    splits: dict[str, SplitCounts]
    checksum: str
    """Of the sorted hashes of each split's rows."""


class Latest(BaseModel):
    format: int = FORMAT
    version: str
    published: dict[str, float] = {}
    """When each version last became the latest. Manifests hold no clock, so that equal builds write equal files."""
    rolled_back: list[str] = []
    """Versions that a build publishes again only by force."""
    held_rows: dict[str, HeldRows] = {}
    """The rows of each, which are held back under any other version too."""
    started: float = 0.0
    """When the newest of the builds that have published listed its inputs."""
    collections: int = 0
    """How often `sft gc` has removed files."""


class Tag(BaseModel):
    format: int = FORMAT
    version: str


Stored = TypeVar("Stored", bound=BaseModel)


def manifest_path(version: str) -> str:
    return f"manifests/{version}.json"


def tag_path(name: str) -> str:
    return f"tags/{name}.json"


def read_latest(store: Store) -> Latest | None:
    return read_stored(store, LATEST, Latest)


def read_manifest(store: Store, name: str | None = None) -> Manifest:
    """`name` is a version, the start of one, or a tag. Default: the latest."""
    version = _resolve(store, name or "latest")
    manifest = read_stored(store, manifest_path(version), Manifest)
    if manifest is None and version != name:
        raise _damaged(store, manifest_path(version), "missing")
    if manifest is None:
        raise _unknown(store, version)
    return manifest


def _resolve(store: Store, name: str) -> str:
    if name == "latest":
        if latest := read_latest(store):
            return latest.version
        raise SftError(f"There is no dataset at {store.root}. Check the URL, or build one with `sft prepare`.")
    if re.fullmatch(VERSION_PATTERN, name):
        return name
    if tag := re.fullmatch(TAG_PATTERN, name) and read_stored(store, tag_path(name), Tag):
        return tag.version
    found = [version for version in _stored_versions(store) if is_start_of(name, version)]
    if len(found) > 1:
        raise SftError(f'"{name}" starts several versions: {", ".join(found)}. Give more of it.')
    if not found:
        raise _unknown(store, name)
    return found[0]


def is_start_of(name: str, version: str) -> bool:
    """A shorter one, such as 1, would name some version by chance."""
    return len(name) >= _SHORTEST_START and version.startswith(name)


def _unknown(store: Store, name: str) -> SftError:
    known = ", ".join([*list_versions(store), *list_tags(store)]) or "none"
    remedy = f"Give a tag, or at least {_SHORTEST_START} characters of one of its versions: {known}"
    return SftError(f'{store.root} has no version "{name}". {remedy}.')


def _stored_versions(store: Store) -> dict[str, float]:
    pattern = manifest_path(f"({VERSION_PATTERN})")
    return {
        m[1]: entry.modified for name, entry in store.list("manifests").items() if (m := re.fullmatch(pattern, name))
    }


def list_versions(store: Store) -> dict[str, float]:
    """Each version with the time when it was published: the latest first, then from new to old."""
    latest = read_if_whole(store, LATEST, Latest) or Latest(version="")
    times = {version: latest.published.get(version, written) for version, written in _stored_versions(store).items()}
    return dict(sorted(times.items(), key=lambda item: (item[0] != latest.version, -item[1])))


def list_tags(store: Store) -> dict[str, str]:
    """Each with its version."""
    matches = (re.fullmatch(tag_path(f"({TAG_PATTERN})"), name) for name in sorted(store.list("tags")))
    return {match[1]: tag.version for match in matches if match and (tag := read_stored(store, match[0], Tag))}


def read_stored(store: Store, name: str, model: type[Stored]) -> Stored | None:
    return parse(store, name, store.read_if_present(name), model)


def read_if_whole(store: Store, name: str, model: type[Stored]) -> Stored | None:
    """For a build, which is about to write a damaged file again."""
    try:
        return read_stored(store, name, model)
    except DamagedError:
        return None


def parse(store: Store, name: str, data: bytes | None, model: type[Stored]) -> Stored | None:
    if data is None:
        return None
    try:
        values = unseal(data, required=False)
        check_format(values["format"], FORMAT_WITH_COLUMNS if model is Manifest else FORMAT, store.url(name))
        return model.model_validate(values)
    except (ValueError, KeyError):
        raise _damaged(store, name, "damaged") from None


def _damaged(store: Store, name: str, problem: str) -> DamagedError:
    remedy = "Run `sft tag`" if name.startswith("tags/") else "Run `sft prepare`, with the same input and recipe,"
    return DamagedError(f"{store.url(name)} is {problem}. {remedy} again to repair it.")
