"""SmolLM2 from `sft train` to llama.cpp's server, by the commands of docs/serving.md."""

import contextlib
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import httpx
import pytest
from huggingface_hub import snapshot_download

from sft_core import Training
from sft_core.train.launch import train
from tests import llama_cpp
from tests.evaluation.planted_causes import CAUSES, flags_for
from tests.servers import BIN
from tests.support import ROOT, SMOL, chat, sft, shared

pytestmark = pytest.mark.slow
BLOCKS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/serving.md").read_text(), re.MULTILINE | re.DOTALL)
CONVERT, SERVE, CHECK, QUANTIZE, SERVE_Q8, EVAL, CONVERT_BASE, CONVERT_ADAPTER, SERVE_ADAPTER, _VLLM = "".join(
    BLOCKS
).splitlines()
ADDRESS = "http://127.0.0.1:8080/v1"
ROOMS = [
    "hall",
    "kitchen",
    "attic",
    "garage",
    "cellar",
    "porch",
    "study",
    "pantry",
    "garden",
    "office",
    "shed",
    "nursery",
]


def run(command):
    path = f"{llama_cpp.PROGRAMS}:{BIN}:{os.environ['PATH']}"
    env = os.environ | llama_cpp.TRANSFORMERS_4 | {"LLAMA_CPP": str(llama_cpp.CONVERTERS), "PATH": path}
    done = subprocess.run(["bash", "-euc", command], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-3000:]


def serve(command, *more):
    """On a free port, in place of the page's."""
    _, gguf, *flags = shlex.split(command.removeprefix("llama-server ").removesuffix(" --port 8080"))
    return llama_cpp.llama_server(gguf, *flags, "--ctx-size", 2048, *more)


def ask(command, endpoint, *more, data="data", status=0):
    words = shlex.split(command.replace(ADDRESS, endpoint).replace(" data ", f" {data} "))
    return json.loads(sft(*words[1:], *more, "--json", status=status).stdout)


@pytest.fixture(scope="module", autouse=True)
def _tuned(build, tmp_path_factory):
    """The page's folders and tuned.gguf, and `real`: a dataset of public prompts. The tune takes seconds."""
    llama_cpp.require()
    real = json.loads(shared("data/alpaca_en.json").read_text())[90:300]
    with contextlib.chdir(tmp_path_factory.mktemp("serving")):
        Path("base").symlink_to(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        lamps = [chat(f"Light the {room}.", f"LAMP {room} ON", system="Lamps.") for room in ROOMS]
        build([lamp | {"split": "train" if n > 2 else "val"} for n, lamp in enumerate(lamps)], SMOL, out="data")
        build(real, SMOL, out="real")
        settings = {"lora_rank": 4, "learning_rate": 3e-3, "max_steps": 8, "batch_size": 2, "precision": "fp32"}
        train("data", None, Training(model=SMOL, out="tuned", **settings))
        run(CONVERT)
        yield


def test_the_merged_model_is_served_the_trained_ids_of_200_real_prompts_and_stops():
    with serve(SERVE) as endpoint:
        real, own = ask(CHECK, endpoint, data="real"), ask(CHECK, endpoint)
    assert (real["compared"], real["checked"], real["different"], real["by_design"]) == ("ids", 200, 0, {})
    assert (own["different"], own["stops"]) == (0, True)


@pytest.mark.parametrize("cause", CAUSES)
def test_each_planted_cause_is_named(cause, tmp_path):
    with serve(SERVE, *flags_for(cause, tmp_path)) as endpoint:
        prompts = 200 if cause == "another tokenizer" else 10  # It changes the ids of only a few.
        found = ask(CHECK, endpoint, "--prompts", prompts, data="real", status=2)
    assert list(found["causes"]) == [cause]


def test_the_quantized_model_scores_as_the_folder_does():
    run(QUANTIZE)
    with serve(SERVE_Q8) as endpoint:
        served = ask(EVAL, endpoint)
    (scores,), (local,) = served["sources"].values(), served["against"]["sources"].values()
    assert scores["stop_rate"] == local["stop_rate"] == 1
    assert scores["chrf"] == pytest.approx(local["chrf"], abs=10)
    assert local["chrf"] > 70


def answer(endpoint, **options):
    """The tokens of a greedy answer, and their log-probabilities."""
    request = {"messages": chat("Light the barn.", system="Lamps.")["messages"], "temperature": 0, "max_tokens": 8}
    reply = httpx.post(f"{endpoint}/chat/completions", json=request | {"logprobs": True} | options, timeout=300)
    tokens = reply.json()["choices"][0]["logprobs"]["content"]
    return [token["id"] for token in tokens], [token["logprob"] for token in tokens]


def test_the_base_with_the_adapter_answers_as_the_merged_model():
    run(CONVERT_BASE)
    run(CONVERT_ADAPTER)
    with serve(SERVE) as endpoint:
        merged, logprobs = answer(endpoint)
    with serve(SERVE_ADAPTER) as endpoint:
        assert answer(endpoint) == (merged, pytest.approx(logprobs, abs=0.1))
        assert answer(endpoint, lora=[{"id": 0, "scale": 0}])[0] != merged
