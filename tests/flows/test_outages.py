"""The flows, when Prefect fails them. `python -m tests.flows.outage` stops its server for a whole minute."""

import contextlib
import json
import threading
import time

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from sft_core import Recipe, SftError, Training
from sft_core.flows import prepare_flow, train_flow
from sft_core.flows.deployments import make_deployments, register
from sft_core.store.lease import lease
from sft_core.store.storage import Store
from sft_core.tasks import events, reporting
from tests.servers import Proxy, wait_for
from tests.support import BYTES, chats, messages_of, sft, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def relay(api):
    """This process reaches Prefect through a proxy, which refuses websockets."""
    proxy = Proxy(api.env["PREFECT_API_URL"])
    proxy.refuse = lambda path: None
    proxy.intercept = lambda method, path: (403, {}, b"") if path.endswith("/events/in") else proxy.refuse(path)
    with proxy.serve() as url, temporary_settings({PREFECT_API_URL: f"{url}/api"}):
        proxy.url = f"{url}/api"
        yield proxy


@pytest.fixture
def night(tmp_path, monkeypatch):
    monkeypatch.setattr("sft_core.pipeline.workers.pool", lambda count: contextlib.nullcontext())

    def run(records, **options):
        source = write_jsonl(tmp_path / "a.jsonl", records)
        settings = {"tokenizer": BYTES, "template": "plain", "gates": {"max_shrink": 0.2}, "val_fraction": 0.2}
        return prepare_flow(Recipe(sources=[source], out=tmp_path / "out", **settings), **options)

    return run


def sent(relay):
    return sum(path == "/api/events" for _, path, _ in relay.requests)


def test_the_event_is_sent_for_new_rows_only_and_by_the_next_run_if_it_was_lost(relay, night, api, monkeypatch):
    monkeypatch.setattr(events, "SECONDS_TO_SEND", 1)
    relay.refuse = lambda path: (500, {}, b"") if path == "/api/events" else None
    assert "The next run sends it" in night(chats(30)).warnings[-1]
    relay.refuse = lambda path: None
    monkeypatch.setattr(events, "SECONDS_TO_SEND", 60)
    assert (night(chats(30)).published, sent(relay)) == (False, 1)
    assert (night(["{", *chats(30)]).published, sent(relay)) == (True, 1)
    with pytest.raises(SftError, match="max_shrink"):
        night(chats(10))
    assert "20 removed" in api.artifacts(api.runs("sft-prepare")[-1])["dataset-diff"]
    assert (night(chats(10), dry_run=True).published, sent(relay)) == (False, 1)
    assert (night(chats(10), force=True).published, sent(relay)) == (True, 2)


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_artifacts_that_fail_or_hang_stop_no_work(relay, night, tmp_path, monkeypatch, fault):
    released = threading.Event()
    monkeypatch.setattr(reporting, "SECONDS_TO_FINISH", 2)
    relay.refuse = lambda path: "/artifacts" in path and (fault == "fails" or released.wait()) and (500, {}, b"")
    with messages_of() as messages:
        url = night(chats(30)).url
        training = Training(model=BYTES, out=tmp_path / "model", max_steps=3, eval_every=1, batch_size=2)
        assert train_flow(url, training).steps == 3
    released.set()
    assert sum("did not take a report" in message for message in messages) == 2


def test_a_command_behind_a_proxy_without_websockets_ends_and_its_event_arrives(relay, api, tmp_path):
    arguments = [write_jsonl(tmp_path / "a", chats(3)), "--tokenizer", BYTES, "--template", "plain", "--workers", 1]
    done = sft("prepare", *arguments, "--out", tmp_path / "out", "--json", env={"PREFECT_API_URL": relay.url})
    search = {
        "event": {"name": [events.PUBLISHED_EVENT]},
        "resource": {"labels": events.dataset_resource(str(tmp_path / "out"))},
    }
    (event,) = wait_for(lambda: api.find("events", filter=search)["events"], "the event")
    assert event["payload"]["version"] == json.loads(done.stdout)["version"]


def test_a_repeated_event_starts_no_second_run_and_deploying_again_keeps_job_variables(relay, api, tmp_path):
    recipe = Recipe(sources=["a"], out=tmp_path, tokenizer="t", train={"model": "m", "out": "o"})

    def deploy():
        register(make_deployments(recipe, "again", "0 0 1 1 *", "UTC", None, ("cpu", "gpu")))
        return api.find("deployments", deployments={"name": {"any_": ["again"]}})

    for deployment in deploy():
        api.patch(f"/deployments/{deployment['id']}", job_variables={"env": {"A": "1"}}).raise_for_status()
    deployments = deploy()
    assert [deployment["job_variables"] for deployment in deployments] == [{"env": {"A": "1"}}] * 2
    (training,) = (deployment for deployment in deployments if deployment["work_pool_name"] == "gpu")
    assert training["global_concurrency_limit"] is None, "its lease would not outlive a restart of the server"

    def started():
        return sorted(run["parameters"]["version"] for run in api.runs("sft-train", "again"))

    for version in "aab":
        assert events.announce(str(tmp_path), version, 1.0)
        wait_for(lambda version=version: version in started(), "the training run")
    assert started() == ["a", "b"]


def test_runs_for_each_version_take_turns_and_a_finished_one_trains_nothing(relay, night, tmp_path, monkeypatch):
    url, training = night(chats(30)).url, Training(model=BYTES, out=tmp_path / "models", max_steps=2, batch_size=2)
    other = lease(Store(training.out), "train")
    other.__enter__()
    waits = []

    class Clock:
        time = staticmethod(time.time)

        @staticmethod
        def sleep(seconds):
            waits.append(seconds)
            other.__exit__(None, None, None)

    monkeypatch.setattr("sft_core.store.lease.time", Clock)
    first = train_flow(url, training, folder_per_version=True)
    monkeypatch.setattr("sft_core.train.launch.train", None)
    again = train_flow(url, training, first.dataset_version[:8], folder_per_version=True)
    assert (len(waits), again) == (1, first.model_copy(update={"resumed_from": 2}))
