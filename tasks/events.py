"""The events: of a new version, which starts training, and of the decision on a new model."""

import contextlib
import threading
import time
import uuid
from typing import Any

from prefect import get_client
from prefect.events import Event, RelatedResource, Resource
from prefect.runtime import flow_run
from pydantic import BaseModel

from sft_core.background import Background
from sft_core.data.hashing import key_of
from sft_core.promotion.models import list_models
from sft_core.store.cache import read_json, write_json
from sft_core.store.current import read_current, write_decision
from sft_core.store.diff import diff
from sft_core.store.manifest import Manifest, manifest_path, read_if_whole, read_latest, read_manifest
from sft_core.store.remote import absolute
from sft_core.store.storage import Store

PUBLISHED_EVENT = "sft.dataset.published"
PROMOTED_EVENT, REFUSED_EVENT = "sft.model.promoted", "sft.model.refused"
OWED = "cache/last-announced"
SECONDS_TO_SEND = 180


class _Owed(BaseModel):
    """Outlives a run that dies between publishing and announcing, so that the next one announces for it."""

    since: str | None
    """The last version that needs no event."""


def dataset_resource(url: str) -> dict[str, Any]:
    return {"prefect.resource.id": f"sft.dataset.{key_of(absolute(url))}"}


def note_before_publishing(store: Store, latest: str | None) -> None:
    if read_json(store, OWED, _Owed) is None:
        # A note that is there and unreadable was owed for something.
        write_json(store, OWED, _Owed(since=None if store.read_if_present(OWED) else latest))


def announce_if_owed(store: Store) -> bool:
    """Send the event if the latest version's rows are new. False if it must wait for the next run."""
    owed, latest = read_json(store, OWED, _Owed) or _Owed(since=None), read_latest(store)
    if latest and latest.version != owed.since:
        before = read_if_whole(store, manifest_path(owed.since), Manifest) if owed.since else None
        new = read_manifest(store, latest.version)
        is_new = before is None or before.tokenizer.key != new.tokenizer.key or diff(store, before, new).total
        if is_new and not announce(store.root, latest.version, latest.published.get(latest.version)):
            return False
    store.remove([OWED])
    return True


def announce(url: str, version: str, published: float | None) -> bool:
    resource = dataset_resource(url) | {"prefect.resource.name": url}
    return _send(PUBLISHED_EVENT, key_of(url, version, published), resource, {"uri": url, "version": version})


def announce_decisions(out: Store) -> bool:
    """Send the event of each decision that lacks one, in order. False if any must wait for the next run."""
    decisions = filter(None, (model.decision for model in list_models(out, read_current(out)).values()))
    resource = {"prefect.resource.id": f"sft.models.{key_of(out.root)}", "prefect.resource.name": out.root}
    for decision in sorted((each for each in decisions if not each.announced), key=lambda each: each.time):
        current = read_current(out)  # A rollback may have come since the decision.
        payload = {
            "uri": out.root,
            "version": decision.version,
            "model": out.url(decision.version),
            "current": current.model if current else None,
            "reason": decision.reason,
        }
        name = PROMOTED_EVENT if decision.promoted else REFUSED_EVENT
        if not _send(name, key_of(out.root, decision.version, decision.time), resource, payload):
            return False
        write_decision(out, decision.model_copy(update={"announced": True}))
    return True


def _send(name: str, key: str, resource: dict[str, Any], payload: dict[str, Any]) -> bool:
    """Whether the server has the event.

    `emit_event` would only queue it, for a websocket that a proxy may refuse. A repeat has the same `key` for its id,
    by which the server knows it.
    """
    event = Event(
        id=uuid.UUID(key),
        event=name,
        resource=Resource(resource),
        related=[
            RelatedResource(
                {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}", "prefect.resource.role": "flow-run"}
            )
        ],
        payload=payload,
    )
    sent, deadline = threading.Event(), time.monotonic() + SECONDS_TO_SEND

    def send() -> None:
        while not sent.is_set() and time.monotonic() < deadline:
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:
                client.request("POST", "/events", json=[event.model_dump(mode="json")])
                sent.set()
            sent.wait(2)

    background = Background(on_failure=lambda _: None)
    background.submit(send)
    background.close(SECONDS_TO_SEND)
    return sent.is_set()
