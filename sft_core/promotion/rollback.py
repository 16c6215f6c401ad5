"""A user's choice of the current model."""

import contextlib
import shlex
import time
from typing import NamedTuple

from sft_core.errors import SftError
from sft_core.promotion.models import Model, list_models, publication_times
from sft_core.promotion.tags import tag_version, update_tags
from sft_core.store import holds
from sft_core.store.current import CURRENT, Current, read_current_if_whole, replace_current
from sft_core.store.lease import lease, live_leases
from sft_core.store.manifest import is_start_of, read_manifest
from sft_core.store.outputs import claim
from sft_core.store.storage import Store
from sft_core.train.record import RECORD

BASE = "base"
_REASON = "It was chosen with `sft rollback`."


class Choice(NamedTuple):
    current: Current
    held: list[str]
    """The versions that this choice holds back."""
    warning: str | None


def roll_back(out: Store, name: str) -> Choice:
    """Make a model current, whatever was decided of it. `name` is its version, or "base"."""
    claim(out, [CURRENT], "Move it away.", signature=b'{"format":')
    version = _resolve(out, name, list_models(out, None))
    with lease(out, "read", version):
        while not (choice := _choose(out, version)):
            pass  # A promotion came between, and its model is to be held too.
    update_tags(out)
    return choice


def _choose(out: Store, version: str | None) -> Choice | None:
    seen = read_current_if_whole(out)
    models = list_models(out, seen)
    _check_ready(out, version)
    incumbent = models.get(seen.version or "") if seen else None
    model = models[version] if version else None
    if model:
        before = seen or Current(model="", reason="")
        warning = tag_version(out, model.version, [model.record.dataset])
        moment = max(time.time(), before.promoted.get(model.version, 0))
        chosen = before.moved_to(model.url, model.version, model.record.dataset, _REASON, moment)
    else:
        base = (incumbent or [*models.values()][-1]).record.settings.as_current(_REASON)
        history = seen.model_dump(include={"promoted", "held", "held_rows"}) if seen else {}
        chosen, warning = Current(**base.model_dump() | history), None
    is_forward = model and seen and (not seen.version or (incumbent and _is_no_older(model, incumbent)))
    held = [] if is_forward else _undone(model, seen, models)
    for dataset in {each.record.dataset for each in models.values()}:
        with contextlib.suppress(SftError):  # Then only their names are held.
            chosen = chosen.holding(held, holds.rows_of_versions(Store(dataset), held))
    chosen = chosen.holding(held, {})
    is_written = replace_current(out, seen, chosen, lambda: _check_ready(out, version))
    return Choice(chosen, held, warning) if is_written else None


def _is_no_older(model: Model, incumbent: Model) -> bool:
    """A version that the dataset was rolled back to is published anew, so the order of the decisions counts too."""

    def decided(each: Model) -> float:
        return each.decision.time if each.decision else each.trained

    return model.published >= incumbent.published and decided(model) >= decided(incumbent)


def _undone(model: Model | None, seen: Current | None, models: dict[str, Model]) -> list[str]:
    """The current version, and all that were published after this one, though their runs may be still to end."""
    times = {version: each.published for version, each in models.items()}
    for dataset in sorted({each.record.dataset for each in models.values()}):
        times |= publication_times(dataset)
    since = 0.0 if model is None else model.decision.published if model.decision else model.published
    undone = [seen.version] if seen and seen.version else []
    undone += [version for version, published in times.items() if published > since]
    return [version for version in dict.fromkeys(undone) if not (model and version == model.version)]


def _check_ready(out: Store, version: str | None) -> None:
    if version and version in live_leases(out, "train").values():
        raise SftError(f"A run is training or judging {version}. Wait for it to end, or choose another model.")
    if version and out.read_if_present(f"{version}/{RECORD}") is None:
        raise SftError(f"The model of {version} has just been removed. Choose another.")


def _resolve(out: Store, name: str, models: dict[str, Model]) -> str | None:
    if name == BASE and models:
        return None
    found = [version for version in models if is_start_of(name, version)]
    if len(found) > 1:
        raise SftError(f'"{name}" starts several versions: {", ".join(found)}. Give more of it.')
    if models and not found:
        with contextlib.suppress(SftError):  # A tag of the dataset, or "latest".
            found = [read_manifest(Store([*models.values()][-1].record.dataset), name).version]
    if not found or found[0] not in models:
        raise SftError(
            f'{out.root} has no finished model of "{name}". Give "{BASE}", or at least 4 characters of a version that '
            f"`sft models {shlex.quote(out.root)}` lists."
        )
    return found[0]
