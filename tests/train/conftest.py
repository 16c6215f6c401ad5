from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sft_core import Training
from sft_core.train.distributed import Ranks
from sft_core.train.job import plan_job
from sft_core.train.launch import train
from sft_core.train.run import set_up
from tests.support import BYTES, chats, messages_of
from tests.train.families import BUILDS_KERNELS, save_family


@pytest.fixture(scope="session")
def small(build):
    """A dataset for the models of `families`."""
    return build(chats(60), BYTES, template="plain", val_fraction=0.1, max_length=192)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    saved = {}

    def get(name):
        if name not in saved:
            saved[name] = save_family(name, tmp_path_factory.mktemp(name))
        return saved[name]

    return get


@pytest.fixture
def settings(family, tmp_path):
    def make(name="out", **values):
        defaults = {"model": family("llama"), "out": Path(tmp_path, name), "max_steps": 4, "batch_size": 4}
        return Training(**defaults | {"learning_rate": 0.01, "precision": "fp32"} | values)

    return make


@pytest.fixture
def tune(small, settings):
    return lambda name="out", url=small.url, **values: train(url, None, settings(name, **values))


@pytest.fixture
def ready(small, settings):
    """A run that is about to take its first step, with its first batch, and what it has said."""

    def make(url=small.url, **values):
        with messages_of() as messages:
            job = plan_job(url, None, settings(**values), Ranks())
            model, trainer = set_up(job)
        batch = trainer.lay_out(job.data.train.dataset[0, 0])
        return SimpleNamespace(job=job, model=model, trainer=trainer, batch=batch, notes=" ".join(messages))

    return make


@pytest.fixture
def with_token_rows(monkeypatch):
    """LoRA also trains the embeddings of the template's tokens, as for a base that has not learnt them."""
    monkeypatch.setattr("sft_core.train.job.rows_for_lora", lambda tokens, *_, **__: tokens.special_ids)


@pytest.fixture
def compiler():
    """A CPU takes half a minute to build a model's kernels. So they are only traced, but with SFT_TEST_INDUCTOR."""
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=None if BUILDS_KERNELS else "aot_eager"):
        yield
