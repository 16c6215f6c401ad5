import functools
import gc
import itertools
import math
import os
import pickle
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import hypothesis
import pytest

from sft_core.pipeline import setup
from sft_core.stages.encode.tokens.pretrained import Pretrained
from tests import servers
from tests.support import BYTES, ROOT, TOKENIZERS, Built, tiny_model, tokenizer_path, write_jsonl

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "PREFECT_API_URL", "PREFECT_API_KEY"):
    os.environ.pop(name, None)
os.environ.update(servers.QUIET, OMP_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")
gc.set_threshold(200_000)  # As the command does: torch, transformers and Prefect make each scan slow.


def pytest_configure(config):
    """Sets up tests/warm for the processes that tests start. The workers of xdist inherit it."""
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.mkdtemp(prefix="sft-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["HF_DATASETS_CACHE"], os.environ["HF_MODULES_CACHE"] = f"{folder}/datasets", f"{folder}/modules"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests/warm"), os.environ.get("PYTHONPATH")]))
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):  # Neither macOS nor CUDA survives a fork.
        os.environ.setdefault("SFT_TEST_FORK_SERVERS", folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    for item in items:
        if (
            "s3_endpoint" in item.fixturenames
            or "s3" in getattr(getattr(item, "callspec", None), "params", {}).values()
        ):
            item.add_marker("s3")
    slow = ("flows", "train", "scoring", "test_docs.py", "pipeline")
    items.sort(key=lambda item: item.nodeid.split("::")[0].split("/")[1] not in slow)


def pytest_collection_finish():
    """Training and evaluation call `gc.collect`, which then need not scan all that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))
    os.environ["SFT_CACHE_DIR"] = str(tmp_path_factory.mktemp("blocks"))


@pytest.fixture(scope="session", autouse=True)
def _load_each_real_tokenizer_once():
    """Loading one takes seconds, and would be most of the time of a small build. Each caller gets its own copy."""
    load = Pretrained.tokenizer
    pickled = functools.cache(lambda model: pickle.dumps(load(model)))

    def copy_or_load(model):
        return pickle.loads(pickled(model)) if Path(model.name).parent == TOKENIZERS else load(model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pretrained, "tokenizer", copy_or_load)
        patch.setattr("sft_core.stages.encode.tokenizer._KEPT", 16)  # A build needs one engine, and the tests many.
        yield


@pytest.fixture(scope="session", autouse=True)
def _start_no_worker_just_for_a_known_tokenizer():
    """It would import transformers, which this process has. Commands in processes of their own still start one."""
    cached = setup.cached

    def here_if_known(request, in_a_worker):
        is_known = Path(request.model.name) == BYTES or Path(request.model.name).parent == TOKENIZERS
        return cached(request, functools.partial(setup.resolve, request) if is_known else in_a_worker)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "cached", here_if_known)
        yield


_pictures = {}


@pytest.fixture(autouse=True)
def _one_picture_for_each_kind_of_curve(monkeypatch):
    """Drawing takes a third of a tiny run. Curves are of a kind if they have no, one or more points, finite or not."""
    if not (module := sys.modules.get("sft_core.train.metrics")):
        return
    draw = module._draw

    def draw_once(metrics):
        curves = [[line[name] for line in metrics if name in line] for name in ("loss", "val_loss")]
        kind = tuple((min(len(curve), 2), all(v is not None and math.isfinite(v) for v in curve)) for curve in curves)
        if kind not in _pictures:
            _pictures[kind] = draw(metrics)
        return _pictures[kind]

    monkeypatch.setattr(module, "_draw", draw_once)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Build in this process, from records or sources. By default there is no validation and no fatal reject."""
    from sft_core import Recipe
    from sft_core.pipeline import prepare
    from sft_core.pipeline.stage_list import STAGES

    resolved, resolve, numbers = {}, setup.resolve, itertools.count()
    folder = tmp_path_factory.mktemp("builds")

    def resolve_once(request):
        key = repr(request)
        if key not in resolved:
            resolved[key] = resolve(request)
        return resolved[key]

    def run(values=None, tokenizer="smol", read=True, fast=True, stages=STAGES, recipe_type=Recipe, **settings):
        number = next(numbers)
        flags = {name: settings.pop(name, False) for name in ("dry_run", "force", "rebuild")}
        sources = [write_jsonl(folder / f"{number}.jsonl", values)] if values is not None else None
        defaults = {"sources": sources, "out": folder / str(number), "val_fraction": 0, "max_reject_fraction": 1}
        tokenizer = tokenizer if "/" in str(tokenizer) else tokenizer_path(tokenizer)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(setup, "cached", lambda request, _: resolve_once(request))
            patch.setattr(setup, "FAST_FROM_BYTES", 0 if fast else math.inf)
            summary = prepare.build(recipe_type(tokenizer=tokenizer, **defaults | settings), stages, **flags)
        return Built(summary) if read else summary

    return run


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URL of a new bucket."""
    from sft_core.store import remote

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    url = f"s3://test-{uuid.uuid4().hex[:12]}"
    remote.attempt(url, lambda s3, path: s3.mkdir(path))
    return url


@pytest.fixture
def proxy(bucket, s3_endpoint, monkeypatch):
    """All S3 requests of the test pass through this."""
    relay = servers.Proxy(s3_endpoint)
    with relay.serve() as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield relay


@pytest.fixture(scope="module")
def prefect_api(tmp_path_factory):
    with servers.prefect_server(tmp_path_factory.mktemp("prefect")) as url:
        yield url


@pytest.fixture
def scored(monkeypatch):
    """The number of rows each time that a model has scored some."""
    from sft_core.train.scorer import Scorer

    counts, score = [], Scorer.score

    def counted(scorer, rows, *arguments):
        counts.append(len(rows))
        return score(scorer, rows, *arguments)

    monkeypatch.setattr(Scorer, "score", counted)
    return counts


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))
