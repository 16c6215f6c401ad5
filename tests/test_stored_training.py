"""The loader states, checkpoints and runs that earlier releases stored."""

import json
import shutil
from pathlib import Path

import pytest

import sft_core
from sft_core import Training, open_dataset
from sft_core.train.launch import train
from tests.support import ROOT

STORED = ROOT / "tests" / "stored" / "format-1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return json.loads((STORED / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("batching", ["padding", "bucketing", "packing"])
def test_a_loader_state_of_format_1_resumes_at_the_same_rows(stored, batching):
    loader, saved = open_dataset("dataset").loader("train", 2, batching), stored["loaders"][batching]
    loader.load_state_dict(saved["state"])
    assert [batch["input_ids"].sum(1).tolist() for batch in loader] == saved["sums"]


def test_a_checkpoint_of_format_1_resumes_to_the_same_loss(stored):
    result = train("dataset", None, Training(**stored["training"]))
    assert (result.resumed_from, result.val_loss) == (2, pytest.approx(stored["val_loss"], rel=1e-4))


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_checkpoint_of_format_2_resumes_to_the_same_loss(stored, method):
    shutil.copytree(STORED.with_name("checkpoint-format-2"), "two")
    expected = json.loads(Path("two/expected.json").read_text())[method]
    result = train("dataset", None, Training(**expected["training"]))
    assert (result.resumed_from, result.val_loss) == (2, pytest.approx(expected["val_loss"], rel=1e-4))


def test_a_damaged_checkpoint_of_format_1_is_refused(stored):
    with open("run/checkpoints/step-00000002/state.pt", "r+b") as file:
        file.seek(9000)
        file.write(bytes(2048))
    with pytest.raises(sft_core.SftError, match="is damaged"):
        train("dataset", None, Training(**stored["training"]))
