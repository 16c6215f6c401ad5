"""Reads the benchmarks of `decontaminate`. They are written like sources, but need no answers."""

import dataclasses
import re
from typing import Any

from sft_core.config.fields import ALIASES, FIELD_OF
from sft_core.config.recipe import Source
from sft_core.data.images import MARK, Reference, placeholder_of
from sft_core.data.ledger import Ledger
from sft_core.data.records import Benchmark, Message, Record
from sft_core.errors import RecordError, SftError
from sft_core.images.decoding import BadImageError
from sft_core.images.paths import FoundImage, ImageFolders, ImageRoot
from sft_core.stages.ingest import Ingest
from sft_core.stages.ingest.files.inputs import InputFile, Piece, find_files
from sft_core.stages.ingest.schemas.choices import option_columns
from sft_core.stages.ingest.schemas.mapper import Mapper
from sft_core.stages.ingest.transform import UserFunction
from sft_core.stages.ingest.values import plain_name
from sft_core.store.archives import hash_image

_ANSWERS = ("completion", "trg", "summary")
_ANSWER_NAMES = {name for field in (*_ANSWERS, "chosen") for name in ALIASES[field]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Questions(Ingest):
    def _map(self, value: dict[str, Any] | RecordError, mapper: Mapper) -> list[Record]:
        """With a stand-in for its answer, whatever that is and whether it has one."""
        if isinstance(value, dict):
            named = {plain_name(column) for column in self.columns.values()}
            asked = {key: item for key, item in value.items() if plain_name(key) not in _ANSWER_NAMES - named}
            asked = {
                key: item for key, item in asked.items() if key not in option_columns(value) or key in mapper.named
            }
            value = dict.fromkeys(_ANSWERS, "-") | asked
        return super()._map(value, mapper)


def read_benchmark(source: Source, max_reject_fraction: float, takes_images: bool = False) -> Benchmark:
    """With `takes_images`, an item's image is a word of it. So a short question matches only about that picture."""
    benchmark, lost = Benchmark(str(source.name), [], [], []), []
    for file in _files(source):
        ledger = Ledger()
        folders = ImageRoot(folder=source.image_root).for_file(file.url, file.access)
        for batch in _reader(source, file, takes_images).run([Piece(file, 0, file.size)], ledger):
            for record in batch:
                asked = [m.content for m in record.messages if m.role == "user" or record.kind == "text"]
                text = "\n".join(asked)
                for reference in record.references:
                    text = text.replace(MARK, _placeholder(reference, folders), 1)
                if re.search(r"[^\W_]", text):
                    benchmark.items.append(Record("text", [Message("assistant", text, True)]))
                    benchmark.origins.append(f"{file.name}:{record.line}")
        lost += [f"{file.name}:{loss.line}: {loss.detail}" for loss in ledger.losses if loss.reason != "filtered"]
    if not benchmark.items:
        cause = f" {lost[0]}" if lost and "known schema" not in lost[0] else ""
        raise SftError(
            f"The benchmark {source.path} gives no text.{cause} Check any `where`, or name the column of its "
            "questions, as in {path: …, columns: {prompt: NAME}}. For a table with no header, set header: false too."
        )
    if lost:
        problem = f"{len(lost):,} item(s) of the benchmark {source.name} cannot be read: {lost[0]}"
        if len(lost) > max_reject_fraction * (len(lost) + len(benchmark.items)):
            raise SftError(f"{problem} Their copies would be trained. Fix them, or raise --max-reject-fraction.")
        benchmark.warnings.append(problem)
    return benchmark


def _placeholder(reference: Reference, folders: ImageFolders) -> str:
    """Empty for an image that cannot be had. Its item is then known by its words alone."""
    if isinstance(reference, bytes):
        return placeholder_of(hash_image(reference))
    found = folders.find(reference)
    try:
        return placeholder_of(hash_image(folders.read(found))) if isinstance(found, FoundImage) else ""
    except BadImageError:
        return ""


def _files(source: Source) -> list[InputFile]:
    """Of a dataset with splits, those that are held out, unless it has none or `split` says train."""
    try:
        return find_files(source.model_copy(update={"split": source.split or "val"}))[0]
    except SftError:
        return find_files(source)[0]


def _reader(source: Source, file: InputFile, takes_images: bool) -> Ingest:
    settings: dict[str, Any] = dict(source) | {
        "format": source.format or ("lines" if file.name.endswith(".txt") and source.header is None else None),
        "columns": {field: name for field, name in source.columns.items() if FIELD_OF.get(field) not in _ANSWERS},
        "transform": None if source.transform is None else UserFunction.of(source.transform),
        "ignore": [*(source.ignore or ()), *ALIASES["desirable"], *ALIASES["choices"], *ALIASES["media"]],
        "keep": (),
        "images_come_first": True,
        "loss_weight": None,
    }
    if takes_images:
        settings["image_refusal"] = None
    else:
        settings["ignore"] += ALIASES["images"]
    return _Questions(**{f.name: settings[f.name] for f in dataclasses.fields(Ingest) if f.name in settings})
