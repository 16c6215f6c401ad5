"""`sft gc` for a deployment's `out`."""

import contextlib
import re
from functools import partial

import orjson

from sft_core.data.hashing import KEY_PATTERN
from sft_core.promotion.models import Model, last_unjudged, list_models, publication_times, status, version_folders
from sft_core.store.current import DECISION, Current, read_current
from sft_core.store.lease import live_leases, versions_in_use
from sft_core.store.sealed import is_signed_markdown
from sft_core.store.storage import TEMPORARY_PATTERN, Entry, Store
from sft_core.store.upkeep import Garbage, remove_garbage
from sft_core.train.out_folder import CARD, CHECKPOINT_FOLDER, INDEX, METRICS
from sft_core.train.record import RECORD

_OURS = re.compile(
    rf"""
    model(-\d+-of-\d+)?\.safetensors(\.index\.json)?
    | adapter/adapter_(config\.json|model\.safetensors)
    | (|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)config\.json
    | tokenizer\.(json|model) | chat_template\.(jinja|json) | additional_chat_templates/[^/]+\.jinja
    | (special_tokens_map|added_tokens|vocab|tekken|training|promotion)\.json | (merges|vocab)\.txt
    | metrics\.jsonl | loss\.png | (trained_rows|reference_scores)\.parquet | tensorboard/events\.out\.tfevents\.[^/]+
    | {CHECKPOINT_FOLDER}(\d+-\d+\.bin|state\.pt|checkpoint\.json) | checkpoints/new-model/.+
    | scores/{KEY_PATTERN}/[^/]+\.parquet
    | (.+/)?{TEMPORARY_PATTERN}
    """,
    re.VERBOSE,
)
_CHECKPOINT = re.compile(rf"{CHECKPOINT_FOLDER}checkpoint\.json")
_LEASE = re.compile(rf"leases/(train|read|gc)-{KEY_PATTERN}\.json")
_REMOVAL_ORDER = (RECORD, "config.json", "adapter/adapter_config.json", "*", INDEX, METRICS, DECISION)
_PREFERENCE = ("current", "earlier", "not judged")


def collect_models(out: Store, keep: int, dry_run: bool = False) -> Garbage:
    """Remove all but `keep` models, and those that a run is at or has still to finish."""
    find = partial(_find_garbage, out, keep)
    return find() if dry_run else remove_garbage(out, find)


def _find_garbage(out: Store, keep: int) -> Garbage:
    in_use, current = versions_in_use(out), read_current(out)  # In this order, so that none slips between.
    models, leases = list_models(out, current), out.list("leases")
    folders = {version: _own_files(out, version) for version in version_folders(out)}
    if None in live_leases(out, "train").values():  # That of an earlier release does not say which it trains.
        in_use |= folders.keys() - models.keys()
    unannounced = [model for model in models.values() if model.decision and not model.decision.announced]
    in_use |= {model.version for model in (*unannounced, last_unjudged(models)) if model}
    in_use |= {*_resumable(folders, models), *([current.version] if current and current.version else [])}
    bases = [model.record.settings.location for model in models.values()][-1:] + ([current.model] if current else [])
    in_use |= {model.version for model in models.values() if model.url in bases}  # A recipe may tune one of these.
    kept = _best_first(models, current)[:keep]
    garbage = Garbage(kept=kept + sorted((in_use & folders.keys()) - set(kept)))
    for version in sorted(folders.keys() - set(garbage.kept)):
        files = folders[version]
        if files and (version in models or RECORD not in files):  # A record that cannot be read may be another's.
            garbage.files |= {f"{version}/{name}": files[name].size for name in sorted(files, key=_removal_order)}
            garbage.folders.append(version)
    live = {name for holder in ("train", "read", "gc") for name in live_leases(out, holder)}
    garbage.files |= {name: entry.size for name, entry in leases.items() if _LEASE.fullmatch(name) and name not in live}
    return garbage


def _best_first(models: dict[str, Model], current: Current | None) -> list[str]:
    """From the current one back. Those that were refused or are held displace none that could be rolled back to."""

    def rank(version: str) -> int:
        found = status(models[version], current)
        return _PREFERENCE.index(found) if found in _PREFERENCE else len(_PREFERENCE)

    newest_first = list(reversed(models))
    return sorted(newest_first, key=rank)


def _own_files(out: Store, version: str) -> dict[str, Entry]:
    """By their names in the folder. None, if nothing shows that a run of ours wrote there."""
    files = {name.removeprefix(f"{version}/"): entry for name, entry in out.list(version).items()}
    if not any(name in (RECORD, DECISION, METRICS) or re.match(CHECKPOINT_FOLDER, name) for name in files):
        return {}
    ours = set(filter(_OURS.fullmatch, files))
    if INDEX in files:
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # Its files are named as the base's.
            ours.update(orjson.loads(out.read_if_present(f"{version}/{INDEX}") or b"")["weight_map"].values())
    if CARD in files and is_signed_markdown(out.read_if_present(f"{version}/{CARD}") or b""):
        ours.add(CARD)
    return {name: entry for name, entry in files.items() if name in ours}


def _resumable(folders: dict[str, dict[str, Entry]], models: dict[str, Model]) -> list[str]:
    """Runs that stopped at a checkpoint, of versions later than that of any finished model."""
    times: dict[str, float] = {}
    for dataset in {model.record.dataset for model in models.values()}:
        times |= publication_times(dataset)
    newest = max((model.published for model in models.values()), default=0.0)
    last_trained = max((model.trained for model in models.values()), default=0.0)

    def is_later(version: str) -> bool:
        if version in times:
            return times[version] > newest
        return max(entry.modified for entry in folders[version].values()) >= last_trained

    stopped = (v for v, files in folders.items() if any(map(_CHECKPOINT.fullmatch, files)) and DECISION not in files)
    return [version for version in stopped if version not in models and is_later(version)]


def _removal_order(name: str) -> int:
    """Without its record and configs no model looks whole. While it has a checkpoint, a run can finish it again."""
    if name.startswith("checkpoints/"):
        return len(_REMOVAL_ORDER) + (not _CHECKPOINT.fullmatch(name))
    return _REMOVAL_ORDER.index(name if name in _REMOVAL_ORDER else "*")
