"""Which files of a folder or a Hub dataset are its training data, by the rules of `datasets` (data_files.py there).

Names here are relative to the folder.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import yaml
from fsspec.utils import glob_translate

from sft_core.errors import SftError, first_line

_GAP = "[-._ 0-9]"
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_FORMAT_RANKS = {"parquet": 4, "arrow": 3, "json": 2, "csv": 1}
"""Between formats with as many files."""
Splits = dict[str, list[str]]


@dataclass(frozen=True)
class Folder:
    path: str
    names: list[str]
    """Of all its files."""
    read: Callable[[str], bytes]

    @property
    def is_hub_dataset(self) -> bool:
        return re.fullmatch(r"hf://datasets/[^/]+(/[^/]+)?/?", self.path) is not None


def choose(folder: Folder, data: list[str], config: str | None, for_validation: bool) -> list[str]:
    """Those of the data files that a source gets."""
    declared = _declared_splits(folder, data, config)
    splits = _splits_by_name(data) if declared is None else declared
    held_out = _held_out_files(splits)
    if for_validation:
        chosen = held_out if splits or folder.is_hub_dataset else set(data)
    elif training := _training_split(folder, splits, is_declared=declared is not None):
        chosen = set(splits[training])
    else:
        chosen = set(data if declared is None else ()) - held_out
    if not chosen:
        side, found = "validation or test" if for_validation else "train", _describe(folder, splits or {"train": data})
        raise SftError(f"{folder.path} has no {side} split. To use another on purpose, name its files: {found}.")
    names = [name for name in data if name in chosen]
    return _of_commonest_format(names) if folder.is_hub_dataset else names


def _held_out_files(splits: Splits) -> set[str]:
    return {name for split, names in splits.items() if is_held_out(split) for name in names}


def is_held_out(name: str) -> bool:
    """Whether the name of a split, or the path of a file, says validation or test."""
    return any(re.search(rf"(^|/|{_GAP})({SPLIT_WORDS[split]})($|/|{_GAP})", name) for split in ("validation", "test"))


def stale_files(folder: Folder) -> set[str]:
    """`save_to_disk` names a dataset's files in state.json. Others beside it are left over from `map`."""
    stale = set()
    for state in folder.names:
        if re.search(r"(^|/)state\.json$", state):
            inside = state.removesuffix("state.json")
            try:
                listed = {inside + file["filename"] for file in json.loads(folder.read(state))["_data_files"]}
            except (ValueError, KeyError, TypeError):
                continue
            beside = rf"{re.escape(inside)}([^/]*\.arrow|state\.json|dataset_info\.json)|dataset_dict\.json"
            stale |= {name for name in folder.names if re.fullmatch(beside, name)} - listed
    return stale


def _training_split(folder: Folder, splits: Splits, is_declared: bool) -> str | None:
    if "train" in splits:
        return "train"
    usable = [split for split in splits if not is_held_out(split)]
    named = [split for split in usable if re.search(rf"(^|{_GAP})({SPLIT_WORDS['train']})($|{_GAP})", split)]
    options = named or (usable if is_declared else [])
    if len(options) > 1:
        found = _describe(folder, {split: splits[split] for split in options})
        raise SftError(f"{folder.path} has several splits to train on. Name the files of one: {found}.")
    return options[0] if options else None


def _splits_by_name(names: list[str]) -> Splits:
    """Numbered shards name their split. Else the names of folders do, or else those of files."""
    shards: Splits = {}
    for name in names:
        if match := _SHARD.fullmatch(name):
            shards.setdefault(match[1], []).append(name)
    if shards:
        return shards
    for pattern in (rf"(^|/|{_GAP})({{}})({_GAP}[^/]*)?/", rf"(^|/|{_GAP})({{}}){_GAP}[^/]*$"):
        splits = {
            split: [n for n in names if re.search(pattern.format(words), n)] for split, words in SPLIT_WORDS.items()
        }
        if any(splits.values()):
            return {split: found for split, found in splits.items() if found}
    return {}


def _declared_splits(folder: Folder, data: list[str], wanted: str | None) -> Splits | None:
    """Those of a configuration in the README's header. None if there is none, or it leaves them to the names."""
    configs = _configs(folder)
    if not configs:
        if wanted not in (None, "default") and folder.is_hub_dataset:
            raise SftError(f'{folder.path} has no configurations, so none is "{wanted}". Leave `config` out.')
        return None
    config = configs[_config_name(folder, configs, wanted)]
    inside = str(config.get("data_dir") or ".").strip("/").removeprefix("./") + "/"
    inside = "" if inside == "./" else inside
    names = [name.removeprefix(inside) for name in data if name.startswith(inside)]
    files = config.get("data_files")
    splits = _splits_by_name(names) or {"train": names} if files is None else _match_patterns(files, names)
    return {split: [inside + name for name in found] for split, found in splits.items()}


def _configs(folder: Folder) -> dict[str, dict[str, Any]]:
    text = folder.read("README.md").decode("utf-8-sig", "replace") if "README.md" in folder.names else ""
    header = re.match(r"\s*---[^\S\n]*\n(.*?)\n---", text.replace("\r\n", "\n"), re.DOTALL)
    if not header or not re.search(r"(?m)^\W?configs\W?:", header[1]):
        return {}
    try:
        return {str(config["config_name"]): config for config in yaml.safe_load(header[1])["configs"] or ()}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        problem = f"Cannot read the configs in the README of {folder.path}: {first_line(error)}."
        raise SftError(f"{problem} Name its files with a glob.") from None


def _config_name(folder: Folder, configs: dict[str, dict[str, Any]], wanted: str | None) -> str:
    defaults = [name for name, config in configs.items() if name == "default" or config.get("default")]
    if wanted is None and len(options := defaults or list(configs)) == 1:
        return options[0]
    if wanted is None or wanted not in configs:
        problem = "has several configurations" if wanted is None else f'has no configuration "{wanted}"'
        raise SftError(f"{folder.path} {problem}. Set config to one of: {', '.join(configs)}.")
    return wanted


def _match_patterns(data_files: Any, names: list[str]) -> Splits:
    """`data_files` is a glob, a list of globs, or a list of splits that each have those as their path."""
    splits: Splits = {}
    for entry in data_files if isinstance(data_files, list) else [data_files]:
        split, globs = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        for glob in globs if isinstance(globs, list) else [globs]:
            pattern = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", str(glob).removeprefix("./"))))
            splits.setdefault(str(split), []).extend(name for name in names if pattern.match(name))
    return splits


def _of_commonest_format(names: list[str]) -> list[str]:
    """A dataset on the Hub often holds the same rows in a second format."""
    formats = {name: re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name.lower()).rpartition(".")[2] for name in names}
    formats = {name: "json" if form in ("jsonl", "ndjson") else form for name, form in formats.items()}
    counts = Counter(formats.values())
    best = max(counts, key=lambda form: (counts[form], _FORMAT_RANKS.get(form, 0), form))
    return [name for name in names if formats[name] == best]


def _describe(folder: Folder, splits: Splits) -> str:
    """Each split with a path or glob for it."""
    described = []
    for split, names in splits.items():
        glob = names[0] if len(names) == 1 else commonprefix(names) + "*"
        described.append(f"{split} is {folder.path.rstrip('/')}/{glob}" if names else f"{split} has no data files")
    return ", ".join(described)
