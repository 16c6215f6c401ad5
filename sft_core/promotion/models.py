"""The models in a deployment's `out`, in the order of their versions."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial

import orjson
from pydantic import BaseModel

from sft_core.data.hashing import checksum
from sft_core.errors import SftError, check_format
from sft_core.store import remote
from sft_core.store.current import CURRENT, Current, Decision, read_decision
from sft_core.store.manifest import VERSION_PATTERN, read_latest
from sft_core.store.storage import Store
from sft_core.train.record import RECORD, RECORD_FORMAT

_THREADS = 8


class Base(BaseModel):
    model: str
    revision: str | None = None

    @property
    def location(self) -> str:
        """A folder's absolute path, and else the name as it is."""
        return remote.absolute(self.model) if os.path.isdir(remote.absolute(self.model)) else self.model.rstrip("/")

    def as_current(self, reason: str) -> Current:
        return Current(model=self.location, revision=self.revision, reason=reason)


class Record(BaseModel):
    """As much of `training.json` as promotion needs."""

    dataset: str
    dataset_version: str
    settings: Base


@dataclass(frozen=True)
class Model:
    """A run that has finished."""

    version: str
    url: str
    record: Record
    checksum: str
    """Of its `training.json`."""
    trained: float
    published: float
    """When its version last became the dataset's latest. 0 if it never did, or if nothing says so any more."""
    decision: Decision | None
    """None unless it is of these weights, and has taken effect."""


def is_deployment(out: Store) -> bool:
    names = (CURRENT, *(f"{version}/{RECORD}" for version in version_folders(out)))
    return any(out.read_if_present(name) is not None for name in names)


def version_folders(out: Store) -> list[str]:
    return [name for name in out.names(of_folders=True) if re.fullmatch(VERSION_PATTERN, name)]


def list_models(out: Store, current: Current | None, dataset: str | None = None) -> dict[str, Model]:
    """By version, from old to new. `dataset` is asked first when each was published, since a dataset may have moved."""
    with ThreadPoolExecutor(_THREADS) as pool:
        found = list(filter(None, pool.map(partial(_read_model, out, current), version_folders(out))))
    times_in = cache(publication_times)

    def dated(model: Model) -> Model:
        times = (times_in(url).get(model.version) for url in (dataset, model.record.dataset) if url)
        return replace(model, published=next(filter(None, times), model.published))

    models = sorted(map(dated, found), key=lambda model: (model.published, model.trained))
    return {model.version: model for model in models}


def publication_times(dataset: str) -> dict[str, float]:
    """None of a dataset that is gone or out of reach, which must not stand in the way of a rollback."""
    with contextlib.suppress(SftError):
        latest = read_latest(Store(dataset))
        return latest.published if latest else {}
    return {}


def last_unjudged(models: dict[str, Model]) -> Model | None:
    """The model that was trained last, if its run was killed before the decision, or is of an earlier release."""
    last = max(models.values(), key=lambda model: (model.trained, not model.decision, model.published), default=None)
    return last if last and not last.decision else None


def status(model: Model, current: Current | None) -> str:
    if current and model.version == current.version:
        return "current"
    if current and model.version in current.held:
        return "held"
    if current and model.version in current.promoted:
        return "earlier"
    return "refused" if model.decision else "not judged"


def _read_model(out: Store, current: Current | None, version: str) -> Model | None:
    name = f"{version}/{RECORD}"
    data, entry = out.read_if_present(name), out.list(version).get(name)
    if data is None or entry is None:
        return None
    try:
        values = orjson.loads(data)
        record = Record.model_validate(values)
        check_format(values["format"], RECORD_FORMAT, out.url(name))
    except (ValueError, KeyError):
        return None
    if record.dataset_version != version:
        return None
    decision = read_decision(out, version)
    published = decision.published if decision else 0.0
    if decision and (decision.record != checksum(data) or not _has_taken_effect(decision, current)):
        decision = None
    return Model(version, out.url(version), record, checksum(data), entry.modified, published, decision)


def _has_taken_effect(decision: Decision, current: Current | None) -> bool:
    """A user may have chosen the model again since, which gives it a later time."""
    return not decision.promoted or (current is not None and current.promoted.get(decision.version, 0) >= decision.time)
