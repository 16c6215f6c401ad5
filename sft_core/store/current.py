"""`current.json`, which names the model that a deployment serves, and `promotion.json`, the decision on one model."""

import contextlib
from collections.abc import Callable

from pydantic import BaseModel

from sft_core.data.results import Comparison
from sft_core.errors import DamagedError, check_format
from sft_core.store.manifest import HeldRows
from sft_core.store.sealed import seal, unseal
from sft_core.store.storage import Store

FORMAT = 1
CURRENT, DECISION = "current.json", "promotion.json"
_HISTORY = 1000


class Current(BaseModel):
    format: int = FORMAT
    model: str
    """The URL of a tuned model, or the base as the recipe names it."""
    revision: str | None = None
    """The base's, on the Hub."""
    version: str | None = None
    """With `dataset`, what the model was trained on. The base has neither."""
    dataset: str | None = None
    reason: str
    promoted: dict[str, float] = {}
    """When each version's model last became the current one, from first to last."""
    held: list[str] = []
    """Versions whose models a rollback undid. Only a user makes one current."""
    held_rows: dict[str, HeldRows] = {}
    """The rows of each, which are held back under any other version too."""

    def moved_to(self, model: str, version: str, dataset: str | None, reason: str, moment: float) -> "Current":
        earlier = [item for item in self.promoted.items() if item[0] != version]
        return Current(
            model=model,
            version=version,
            dataset=dataset,
            reason=reason,
            promoted=dict([*earlier, (version, moment)][-_HISTORY:]),
            held=[held for held in self.held if held != version],
            held_rows={held: rows for held, rows in self.held_rows.items() if held != version},
        )

    def holding(self, versions: list[str], rows: dict[str, HeldRows]) -> "Current":
        held, rows = list(dict.fromkeys([*self.held, *versions]))[-_HISTORY:], self.held_rows | rows
        return self.model_copy(update={"held": held, "held_rows": {name: rows[name] for name in held if name in rows}})


class Decision(BaseModel):
    """It is written before `current.json` moves. A promotion has taken place only if that file has its `time`."""

    format: int = FORMAT
    version: str
    promoted: bool
    reason: str
    time: float
    published: float
    """When the dataset had last published the version. 0 if it never did."""
    record: str
    """A checksum of the model's `training.json`. A model that is trained further is judged again."""
    metric: str
    against: str
    comparison: Comparison | None = None
    drift: float = 0.0
    """The sum of the differences of the promotions in a row, up to this one, that were `unclear`."""
    announced: bool = False


def read_current(out: Store) -> Current | None:
    return _parse_current(out, out.read_if_present(CURRENT))


def read_current_if_whole(out: Store) -> Current | None:
    """For a rollback, which writes a damaged file anew."""
    return _parse_if_whole(out, out.read_if_present(CURRENT))


def replace_current(out: Store, seen: Current | None, new: Current, check: Callable[[], object]) -> bool:
    """Write `new` unless the file has changed since it was `seen`, and say whether it is there now.

    `check` runs between the read and the write, and may raise.
    """
    is_there = False

    def change(data: bytes | None) -> bytes | None:
        nonlocal is_there
        found = _parse_if_whole(out, data)
        is_there = found in (seen, new)  # A write whose answer was lost is tried again, and then finds itself.
        if found != seen or found == new:
            return None
        check()
        return seal(new.model_dump())

    out.update(CURRENT, change)
    return is_there


def read_decision(out: Store, version: str) -> Decision | None:
    """A damaged one is as good as none: the model is judged again."""
    name = f"{version}/{DECISION}"
    with contextlib.suppress(ValueError, KeyError):
        values = unseal(out.read_if_present(name) or b"")
        check_format(values["format"], FORMAT, out.url(name))
        return Decision.model_validate(values)
    return None


def write_decision(out: Store, decision: Decision) -> None:
    out.write(f"{decision.version}/{DECISION}", seal(decision.model_dump()))


def _parse_if_whole(out: Store, data: bytes | None) -> Current | None:
    with contextlib.suppress(DamagedError):
        return _parse_current(out, data)
    return None


def _parse_current(out: Store, data: bytes | None) -> Current | None:
    if data is None:
        return None
    try:
        values = unseal(data)
        check_format(values["format"], FORMAT, out.url(CURRENT))
        return Current.model_validate(values)
    except (ValueError, KeyError):
        raise DamagedError(
            f"{out.url(CURRENT)} is damaged, or is not as sft-core wrote it. "
            f"Move it away, and name the model to serve with `sft rollback {out.root} VERSION`."
        ) from None
