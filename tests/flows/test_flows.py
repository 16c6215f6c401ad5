"""The flows, on a real Prefect server."""

import contextlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from itertools import pairwise

import pytest
import yaml

from sft_core import Recipe, SftError, Training, open_dataset
from sft_core.cli import temporary_server
from sft_core.pipeline.stage_list import STAGES
from sft_core.stages.base import KeepWords
from sft_core.stages.frames import FrameStage
from sft_core.store.manifest import list_tags
from sft_core.store.sealed import unseal
from sft_core.store.storage import Store
from tests.images.vision import picture, save_family
from tests.pipeline.tangles import spread, tangled
from tests.servers import BIN, SECRET, dask_cluster, running, wait_for
from tests.support import BYTES, ROOT, SFT, chat, chats, sft, shared, stored_rows, tokenizer_path, write_jsonl

pytestmark = pytest.mark.slow

REAL = [
    "conversation_mtbench101_en.jsonl.gz",
    "messages_gsm8k_en.jsonl.gz",
    "parallel_kyoto_ja_en.jsonl.gz",
    "text_c4_en.jsonl",
]


def prepare(*arguments, env=None):
    return json.loads(sft("prepare", *arguments, "--tokenizer", tokenizer_path("smol"), "--json", env=env).stdout)


def test_real_files_go_from_s3_into_a_model_and_every_way_gives_one_version(api, bucket, model, tmp_path):
    for name in REAL:
        Store(bucket).upload(f"raw/{name}", shared(f"data/{name}"))
    inputs = [*(f"{bucket}/raw/{name}" for name in REAL), "--max-length", 1024, "--max-val", 1]
    summary = prepare(*inputs, "--out", f"{bucket}/data", env=api.env)
    records = summary["records"]
    assert records["read"] == 1388 + 7473 + 623 + 300 == records["kept"] + sum(records["rejected"].values())
    run = api.runs("sft-prepare")[-1]
    artifacts = api.artifacts(run)
    stages = [stage.name for stage in STAGES if stage is not KeepWords]
    assert [row["stage"] for row in json.loads(artifacts["stages"])] == [
        *stages,
        "shard",
    ]
    assert artifacts["progress"] == 100
    assert summary["version"] in artifacts["dataset-summary"]
    assert "no earlier version" in artifacts["dataset-diff"]
    assert prepare(*inputs, "--out", tmp_path / "one", "--direct", "--workers", 1)["version"] == summary["version"]

    options = ["--model", model, "--out", f"{bucket}/model", "--max-steps", 2, "--batch-size", 1, "--json"]
    result = json.loads(sft("train", f"{bucket}/data", *options, env=api.env).stdout)
    assert (result["steps"], result["dataset_version"]) == (2, summary["version"])
    assert result["val_loss"] < result["val_loss_before"]
    assert api.artifacts(api.runs("sft-train")[-1]).keys() == {"progress", "training-metrics", "training-summary"}
    logs = api.of_run("logs", run)
    assert logs
    assert (
        SECRET
        not in json.dumps([run, logs, artifacts, summary])
        + Store(bucket).read(f"data/manifests/{summary['version']}.json").decode()
    )


def test_a_tasks_time_is_that_of_its_work(api, tmp_path):
    """Eight tasks share one worker. Had any waited for it inside Prefect's clock, their times would overlap."""
    for file in range(8):
        write_jsonl(tmp_path / f"{file}.jsonl", [chat(f"{file} {n}?", f"Answer {n}. " * 90) for n in range(1100)])
    summary = prepare(tmp_path / "*.jsonl", "--out", tmp_path / "out", "--workers", 1, env=api.env)
    run = api.runs("sft-prepare")[-1]

    def finished_encodings():
        found = [task for task in api.of_run("task_runs", run) if task["name"].startswith("encode")]
        return [task["state_type"] for task in found] == ["COMPLETED"] * 8 and found

    tasks = sorted(wait_for(finished_encodings, "the task runs"), key=lambda task: task["start_time"])
    assert all(before["end_time"] <= after["start_time"] for before, after in pairwise(tasks))
    worked = sum(summary["stage_seconds"][stage] for stage in ("ingest", "clean", "chunk", "encode"))
    assert sum(task["total_run_time"] for task in tasks) >= worked > 0


def test_the_temporary_server_needs_no_set_up_and_records_the_whole_run(build, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", chats(9))
    expected = build(sources=[source], val_fraction=0.025).summary
    env = {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_DATABASE_ECHO": "true"}  # More output than a pipe holds.
    summary = prepare(source, "--out", tmp_path / "out", env=env)
    assert (summary["version"], summary["partitions"]) == (expected.version, {"encoded": 1, "reused": 0})
    with contextlib.closing(sqlite3.connect(tmp_path / "prefect.db")) as database:
        runs = database.execute("select name, state_type from task_run").fetchall()
    steps = {"check", "inputs", "plan", "encode", "review", "keys", "draft", "shard", "publish"}
    steps |= {stage.name for stage in STAGES if issubclass(stage, FrameStage)}
    assert {(name.rpartition("-")[0], state) for name, state in runs} == {(step, "COMPLETED") for step in steps}


def test_a_temporary_server_ends_when_its_command_is_gone(tmp_path):
    env = os.environ | {"PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false", "PREFECT_HOME": str(tmp_path)}  # Quicker.
    done = subprocess.run(
        [sys.executable, temporary_server.__file__], input=b"", stdout=subprocess.PIPE, env=env, timeout=120
    )
    assert (done.returncode, done.stdout[:17]) == (0, b"http://127.0.0.1:")


def test_a_temporary_server_that_cannot_start_says_why(tmp_path):
    (tmp_path / "prefect.db").write_text("Not a database. " * 99)
    arguments = [
        write_jsonl(tmp_path / "a", chats(3)),
        "--out",
        tmp_path / "out",
        "--tokenizer",
        tokenizer_path("smol"),
    ]
    error = sft("prepare", *arguments, status=2, env={"PREFECT_HOME": str(tmp_path)}).stderr.splitlines()[-1]
    assert "file is not a database" in error
    assert "--direct" in error


def test_transient_errors_are_retried_and_mistakes_are_not(api):
    from prefect import flow
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from sft_core.errors import TransientError
    from sft_core.tasks.policy import step

    faults = [TransientError("outage"), TransientError("outage"), SftError("mistake"), TransientError("never met")]

    @step("flaky")
    def flaky():
        raise faults.pop(0)

    with temporary_settings({PREFECT_API_URL: api.env["PREFECT_API_URL"]}), pytest.raises(SftError, match="mistake"):
        flow(name="retries")(lambda: flaky.with_options(retry_delay_seconds=0.01)())()
    assert len(faults) == 1


def test_dask_gives_the_local_version_also_when_a_worker_is_killed(api, build, bucket, tmp_path):
    for file in range(8):
        records = [chat(f"{file} {n}?", f"Answer {n}. " * 90) for n in range(1100)]
        Store(bucket).write(f"raw/{file}.jsonl", "\n".join(map(json.dumps, records)).encode())
    rows = (f"{n},Row {n}?,Yes.,{'-' * 20_000}" for n in range(1800))  # Enough for a spool of three parts.
    Store(bucket).write("raw/wide.csv", "\n".join(["id,question,answer,url", *rows]).encode())
    expected = build(sources=[f"{bucket}/raw"], val_fraction=0.025, read=False).version
    with dask_cluster(tmp_path, "ab") as (address, workers):
        arguments = [f"{bucket}/raw", "--dask", address, "--out"]
        assert prepare(*arguments, f"{bucket}/calm", env=api.env)["version"] == expected
        assert all("'encode-" in (tmp_path / name / "log").read_text() for name in "ab")

        command = [*SFT, "prepare", *arguments, f"{bucket}/stormy", "--tokenizer", tokenizer_path("smol")]
        with running(command, tmp_path / "log", api.env) as process:
            wait_for(lambda: Store(bucket).list("stormy/cache"), "the first partition", pause=0.01)
            workers[0].kill()
            assert not Store(bucket).read_if_present("stormy/latest.json")
            assert process.wait(300) == 0, (tmp_path / "log").read_text()
    assert open_dataset(f"{bucket}/stormy").version == expected


def test_a_worker_killed_in_each_step_leaves_the_version_as_it_is(api, build, bucket, tmp_path, monkeypatch):
    from prefect.context import TaskRunContext
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from sft_core.flows import prepare_flow
    from sft_core.tasks.executor import DaskExecutor

    settings = tangled(tmp_path / "raw", seed=1, files=1) | {"near_dedup": 0.8, "dedup": True, "tokens": 9_000}
    settings |= {"decontaminate": [str(tmp_path / "raw/items-0.jsonl")]}
    expected, plain_map = build(**settings, read=False), DaskExecutor.map
    (killed := tmp_path / "killed").mkdir()

    def deadly_map(executor, function, items, step=None):
        task = TaskRunContext.get()
        mark = killed / (step or (task.task.name if task else "cleanup"))

        def work_and_die_once(item):
            result = function(item)  # Its files are written, and its result is lost.
            with contextlib.suppress(FileExistsError):
                mark.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return plain_map(executor, work_and_die_once, items, step)

    monkeypatch.setattr(DaskExecutor, "map", deadly_map)
    monkeypatch.setattr("sft_core.pipeline.workers.pool", lambda count: contextlib.nullcontext())
    with (
        dask_cluster(tmp_path, "a", restarts=True) as (address, _),
        temporary_settings({PREFECT_API_URL: api.env["PREFECT_API_URL"]}),
        spread(part_records=40, bucket_rows=500),
    ):
        summary = prepare_flow(Recipe(out=f"{bucket}/data", **settings), address)
    assert (summary.version, summary.records) == (expected.version, expected.records)
    steps = "encode keys split leaks conflicts decontaminate dedup near_dedup mix draft cleanup shard"
    assert {mark.name for mark in killed.iterdir()} >= set(steps.split())


def test_a_flow_on_dask_stores_the_images_of_many_parts_as_a_direct_build_does(api, build, bucket, tmp_path):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from sft_core.flows import prepare_flow

    for number in range(12):
        Store(bucket).write(f"raw/{number}.png", picture(number) if number else b"")
    for file in range(3):  # Each picture is in every file.
        records = [{"image": f"{n}.png", "question": f"Question {file}?", "answer": f"{n}."} for n in range(12)]
        Store(bucket).write(f"raw/{file}.jsonl", "\n".join(map(json.dumps, records)).encode())
    settings = {"sources": [f"{bucket}/raw/*.jsonl"], "tokenizer": str(save_family("smolvlm", tmp_path / "model"))}
    settings |= {"val_fraction": 0.3, "near_dedup": 0.8, "max_reject_fraction": 1}
    expected = build(**settings, read=False)
    with (
        dask_cluster(tmp_path, "a") as (address, _),
        temporary_settings({PREFECT_API_URL: api.env["PREFECT_API_URL"]}),
        spread(part_records=10, bucket_rows=20),
    ):
        summary = prepare_flow(Recipe(out=f"{bucket}/data", **settings), address)
    assert (summary.version, summary.images) == (expected.version, expected.images)
    assert summary.records.rejected == {"invalid_image": 3}
    sft("verify", f"{bucket}/data")


SHAPING = """
def shorten(record):
    return {"id": record["fname"], "dialogue": record["dialogue"], "summary": record["summary"].replace("#", "")}
"""


def test_one_recipe_shapes_the_real_files_and_gives_one_version_however_it_runs(api, tmp_path):
    (tmp_path / "tools.py").write_text(SHAPING)
    sources = {
        "messages_gsm8k_en.jsonl.gz": {"share": 0.3},
        "conversation_mtbench101_en.jsonl.gz": {
            "share": 0.2,
            "where": "category in ('GR', 'MR') or conversation_id > 900",
        },
        "summary_dialogsum_dev.jsonl": {"share": 0.25, "transform": f"{tmp_path}/tools.py:shorten"},
        "alpaca_en.json": {},
        "parallel_ntrex_ja_en.jsonl": {},
    }
    recipe = {"tokens": 600_000, "keep": ["id", "category"], "reject_on": ["refusal"]}
    recipe |= {"near_dedup": 0.8, "decontaminate": [str(shared("gold/gsm8k_test.jsonl"))]}
    recipe["sources"] = [{"path": str(shared(f"data/{name}"))} | settings for name, settings in sources.items()]
    longest = max(json.loads(shared("data/alpaca_en.json").read_bytes()), key=lambda record: len(record["output"]))
    copy = longest | {"output": longest["output"] + " Enjoy!"}
    recipe["sources"].append({"path": write_jsonl(tmp_path / "copy.jsonl", [copy]), "split": "train"})
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    options = "--recipe", tmp_path / "recipe.yaml", "--out"
    first = prepare(*options, tmp_path / "one", "--direct", "--workers", 1)
    with dask_cluster(tmp_path, "a") as (address, _):
        ways = {"two": ["--direct", "--workers", 2], "flow": [], "dask": ["--dask", address]}
        versions = [prepare(*options, tmp_path / name, *way, env=api.env)["version"] for name, way in ways.items()]
    assert versions == [first["version"]] * 3
    assert {"near_duplicate", "contaminated", "filtered"} < first["records"]["rejected"].keys()
    rows = stored_rows(tmp_path / "dask", "train")
    assert sum(row["length"] for row in rows) == pytest.approx(600_000, rel=0.01)
    for name, settings in list(sources.items())[:3]:
        tokens = sum(row["length"] for row in rows if name in row["origin"])
        assert tokens == pytest.approx(settings["share"] * 600_000, rel=0.01)
    assert {row["id"][:4] for row in rows if "dialogsum" in row["origin"]} == {"dev_"}
    assert {"GR", "MR", None} < {row["category"] for row in rows}


def test_a_flow_refuses_a_function_that_only_this_process_has(api, tmp_path):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from sft_core.flows import prepare_flow

    recipe = Recipe(sources=["a.jsonl"], out=tmp_path, tokenizer="t", transform=lambda record: record)
    with (
        temporary_settings({PREFECT_API_URL: api.env["PREFECT_API_URL"]}),
        pytest.raises(SftError, match="only prepare"),
    ):
        prepare_flow(recipe)


ENDLESS = {"max_steps": 100_000, "checkpoint_every": 100_000, "eval_every": 100_000, "batch_size": 1}


def assert_saved_where_it_stopped(out, said):
    (step,) = re.findall(r"Stopped after step (\d+)", said)
    assert [path.name for path in out.glob("checkpoints/step-*")] == [f"step-{int(step):08}"]


def test_sigterm_saves_a_run_of_the_command_also_inside_a_flow(api, build, tmp_path):
    url = build(chats(20), BYTES, template="plain", val_fraction=0.2).url
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENDLESS.items()]
    command, log = [*SFT, "train", url, "--model", BYTES, "--out", tmp_path / "out"], tmp_path / "log"
    with running([*command, *flags, "--eval-every=1"], log, api.env) as process:
        wait_for(lambda: "step 1:" in log.read_text() or process.poll(), "a step")
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143, log.read_text()
    assert "Traceback" not in log.read_text()
    assert_saved_where_it_stopped(tmp_path / "out", log.read_text())
    assert api.runs("sft-train")[-1]["state_type"] == "CRASHED"


def assert_a_cancelled_run_saves(api, deployment_id, training, out):
    parameters = {"training": training | ENDLESS | {"out": str(out)}, "folder_per_version": False}
    run = api.post(f"/deployments/{deployment_id}/create_flow_run", parameters=parameters).raise_for_status().json()

    def logged():
        return "\n".join(log["message"] for log in api.of_run("logs", run))

    def has_ended():
        return api.get(f"/flow_runs/{run['id']}")["state_type"] in ("CANCELLED", "COMPLETED", "CRASHED", "FAILED")

    wait_for(lambda: "step 10," in logged() or has_ended(), "ten steps", pause=0.5)
    api.post(f"/flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"}).raise_for_status()
    wait_for(has_ended, "the cancellation", pause=0.5)
    states = api.get("/flow_run_states/", flow_run_id=run["id"])
    assert [state["type"] for state in states][-3:] == ["RUNNING", "CANCELLING", "CANCELLED"], logged()
    assert "Flow run was cancelled." in logged()  # The engine's own words: it knew why the signal came.
    assert [task["run_count"] for task in api.of_run("task_runs", run)] == [1]
    assert_saved_where_it_stopped(out, logged())


TOOLS = """
def fix(record): return record | {"tag": "fixed"}
def short(generated, reference, row): return -len(generated)
"""


@pytest.mark.parametrize(("way", "nproc"), [("deploy", 2), ("serve", 1)])
def test_a_schedule_publishes_a_version_whose_event_trains_once_and_a_cancelled_run_saves(
    api, bucket, tmp_path, way, nproc
):
    model = str(BYTES)
    write_jsonl(tmp_path / "raw.jsonl", chats(20))
    (tmp_path / "flows").mkdir()
    (tmp_path / "flows" / "__init__.py").write_text("raise SystemExit('the wrong flows')")
    recipe = {"sources": ["raw.jsonl"], "out": f"{bucket}/data", "tokenizer": model, "workers": 1}
    (tmp_path / "tools.py").write_text(TOOLS)
    recipe |= {"transform": "tools.py:fix", "keep": ["tag"]}
    recipe["template"] = {"prompt": ["Q{{idx}}: {{query}}\n"]}
    recipe["train"] = {"model": model, "out": f"{bucket}/models", "max_steps": 2, "promote_on": "tools.py:short"}
    (tmp_path / f"{way}.yaml").write_text(yaml.safe_dump(recipe))
    arguments = [way, "--recipe", f"{way}.yaml", "--cron", "* * * * * */10"]
    env = api.env | {
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PREFECT_WORKER_PREFETCH_SECONDS": "0",
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    }
    env["PATH"] = f"{BIN}:{os.environ['PATH']}"
    if way == "deploy":
        sft(*arguments, env=env, cwd=tmp_path)
        commands = [
            [BIN / "prefect", "worker", "start", "-p", pool, "--install-policy", "never"] for pool in ("cpu", "gpu")
        ]
    else:
        commands = [[*SFT, *arguments]]

    def completed(flow):
        runs = api.runs(flow, way)
        assert not [run for run in runs if run["state_type"] in ("FAILED", "CRASHED")], (tmp_path / "log").read_text()
        return [run for run in runs if run["state_type"] == "COMPLETED"]

    with contextlib.ExitStack() as stack:
        for command in commands:
            stack.enter_context(running(command, tmp_path / "log", env, cwd=tmp_path))
        wait_for(lambda: len(completed("sft-prepare")) >= 2, "two builds", 300, 1)
        (deployment,) = api.find(
            "deployments", flows={"name": {"any_": ["sft-prepare"]}}, deployments={"name": {"any_": [way]}}
        )
        api.post(f"/deployments/{deployment['id']}/pause_deployment").raise_for_status()
        (training,) = wait_for(lambda: completed("sft-train"), "the training run", 300, 1)
        first, second = completed("sft-prepare")[:2]
        assert_a_cancelled_run_saves(api, training["deployment_id"], {"model": model, "nproc": nproc}, tmp_path / "cut")
    version = open_dataset(f"{bucket}/data").version
    assert first["auto_scheduled"]
    assert {row["tag"] for row in stored_rows(f"{bucket}/data", "train")} == {"fixed"}
    assert "Already the latest" in api.artifacts(second)["dataset-summary"]
    assert [run["state_type"] for run in api.runs("sft-train", way)] == ["COMPLETED", "CANCELLED"]
    assert training["parameters"]["version"] == version
    assert json.loads(Store(bucket).read(f"models/{version}/training.json"))["steps"] == 2
    assert json.loads(Store(bucket).read("models/current.json"))["model"] == model, "it has too few rows to judge by"
    assert training["parameters"]["training"]["promote_on"] == f"{tmp_path}/tools.py:short"
    assert f"Not promoted: {version}" in api.artifacts(training)["promotion"]
    bad = {"recipe": deployment["parameters"]["recipe"] | {"max_length": "long"}}
    assert "max_length" in api.post(f"/deployments/{deployment['id']}/create_flow_run", parameters=bad).json()["detail"]


KILLED_AS_CURRENT_MOVES = """
import os, pathlib, signal, sys
from sft_core import Training
from sft_core.flows import train_flow

def replace(temporary, path, replace=pathlib.Path.replace):
    if str(path).endswith("current.json"):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(temporary, path)

pathlib.Path.replace = replace
train_flow(sys.argv[1], Training.model_validate_json(sys.argv[2]), folder_per_version=True)
"""


@pytest.fixture
def flows_in_this_process(api):
    """Their logs and events are sent at the end, or the process would wait at its exit for a server that has gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: api.env["PREFECT_API_URL"]}):
        yield
        for worker in (APILogWorker, EventsWorker):
            worker.instance().drain()


@pytest.mark.usefixtures("flows_in_this_process")
def test_three_nights_promote_a_good_model_refuse_a_spoiled_one_and_outlast_a_kill(api, build, tmp_path, monkeypatch):
    from sft_core.flows import train_flow
    from sft_core.tasks import events

    data, out = str(tmp_path / "data"), tmp_path / "models"
    training = Training(model=BYTES, out=out, max_steps=20, learning_rate=0.05, batch_size=8)

    def publish(count, answer):
        records = [chat(f"Is {n} a number?", answer) for n in range(count)]
        return build(records, BYTES, False, out=data, template="plain", val_fraction=0.3).version

    def run(**settings):
        result = train_flow(data, training.model_copy(update=settings), folder_per_version=True)
        return result, api.artifacts(api.runs("sft-train")[-1])["promotion"]

    def current():
        return unseal((out / "current.json").read_bytes())

    good = publish(120, "Yes, it is.")
    with pytest.raises(SftError, match="Cannot read the metric"):
        run(promote_on=f"{tmp_path}/missing.py:score")
    assert not (out / good).exists()
    assert re.match(f"# Promoted: {good}\\s+It is better than the base", run()[1])
    assert current()["model"] == str(out / good)

    spoiled = publish(125, "QQQ-ZZZ-QQQ-Z")
    with monkeypatch.context() as patch:  # As if it were killed before its event.
        patch.setattr(events, "SECONDS_TO_SEND", 0)
        result, artifact = run()
    assert result.val_loss < result.val_loss_before, "its own validation rows find nothing wrong"
    assert re.match(f"# Not promoted: {spoiled}\\s+It is worse than the model of {good}", artifact)
    assert current()["model"] == str(out / good)

    better, training = publish(130, "Yes, it is."), training.model_copy(update={"max_steps": 60})
    before = current()
    command = [sys.executable, "-c", KILLED_AS_CURRENT_MOVES, data, training.model_dump_json()]
    with running(command, tmp_path / "log", api.env) as process:
        assert process.wait(600) == -signal.SIGKILL, (tmp_path / "log").read_text()
    assert current() == before
    monkeypatch.setattr("sft_core.train.launch.train", None)
    assert run()[1].startswith(f"# Promoted: {better}")
    assert (current()["model"], list(list_tags(Store(data)).values())) == (str(out / better), [better])

    monkeypatch.setattr("sft_core.evaluation.evaluator.evaluate", None)
    assert run()[1].startswith(f"# Promoted: {better}")
    with pytest.raises(SftError, match="would replace what is being served"):
        run(max_steps=70)

    def announced():
        search = {"resource": {"labels": {"prefect.resource.name": str(out)}}, "order": "ASC"}
        found = [(event["event"], event["payload"]["version"]) for event in api.find("events", filter=search)["events"]]
        return len(found) >= 3 and found

    expected = [("sft.model.promoted", good), ("sft.model.refused", spoiled), ("sft.model.promoted", better)]
    assert wait_for(announced, "the events") == expected
    sft("gc", out, "--keep", 1)
    assert [path.name for path in out.iterdir() if path.name in (good, spoiled, better)] == [better]


def test_scoring_is_a_flow_that_can_be_deployed(api, build):
    url = build(chats(5), BYTES, template="plain").url
    result = json.loads(
        sft("score", url, "--model", BYTES, "--top-k", 2, "--precision", "fp32", "--json", env=api.env).stdout
    )
    assert (result["scored"], result["reused"], result["top_k"]) == (5, 0, 2)
    assert api.artifacts(api.runs("sft-score")[-1]).keys() == {"progress", "scoring-summary"}
    api.post("/work_pools/", name="gpu", type="process")
    command = [BIN / "prefect", "--no-prompt", "deploy", "--all", "--prefect-file", "deployments/score.yaml"]
    subprocess.run(command, env=os.environ | api.env, cwd=ROOT, check=True, capture_output=True)
    (found,) = api.find("deployments", deployments={"name": {"any_": ["teacher"]}})
    assert (found["work_pool_name"], found["parameters"]["top_k"]) == ("gpu", 16)


def test_the_example_deployments_register_and_the_example_recipes_are_valid(api):
    for pool in ("cpu", "gpu"):
        api.post("/work_pools/", name=pool, type="process")
    command = [BIN / "prefect", "--no-prompt", "deploy", "--all", "--prefect-file", "deployments/prefect.yaml"]
    subprocess.run(command, env=os.environ | api.env, cwd=ROOT, check=True, capture_output=True)
    found = {d["work_pool_name"]: d for d in api.find("deployments", deployments={"name": {"any_": ["nightly"]}})}
    recipe = Recipe(**found["cpu"]["parameters"]["recipe"])
    (automation,) = [a for a in api.find("automations") if a["actions"][0]["deployment_id"] == found["gpu"]["id"]]
    assert automation["trigger"]["match"] == {"prefect.resource.name": recipe.out}
    assert "event.payload.version" in json.dumps(automation["actions"][0]["parameters"])
    for name in ("recipe", "translation"):
        assert Recipe.from_file(ROOT / "deployments" / f"{name}.yaml").sources


def test_a_mistake_found_inside_a_flow_is_one_message_and_a_failed_run_on_the_profiles_server(api, tmp_path):
    (tmp_path / "profiles.toml").write_text(
        f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{api.env["PREFECT_API_URL"]}"\n'
    )
    arguments = [
        "prepare",
        write_jsonl(tmp_path / "a", chats(3)),
        "--out",
        tmp_path / "out",
        "--tokenizer",
        tokenizer_path("gpt2"),
    ]
    lines = sft(*arguments, status=2, env={"PREFECT_HOME": str(tmp_path)}).stderr.splitlines()
    (line,) = (
        line for line in lines if not line.startswith(("start:", "plan:", "encode:"))
    )  # Slow runs show progress.
    assert line.startswith("error: The tokenizer has no chat template.")
    assert api.runs("sft-prepare")[-1]["state_type"] == "FAILED"
    assert not (tmp_path / "prefect.db").exists()
    assert "--direct" in sft(*arguments, status=2, env={"PREFECT_API_URL": "http://127.0.0.1:9/api"}).stderr
