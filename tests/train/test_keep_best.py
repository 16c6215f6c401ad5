import json
from pathlib import Path

import pytest

from sft_core import SftError
from sft_core.store.storage import Store
from sft_core.train.out_folder import checkpoint_steps
from tests.support import BYTES, chat, chats, curve, write_jsonl
from tests.train.families import load_as_saved, loss_of

OVERFITTING = {"max_steps": 14, "eval_every": 2, "schedule": "constant", "warmup_fraction": 0, "learning_rate": 0.03}


@pytest.fixture(scope="module")
def overfit(build, tmp_path_factory):
    """Validation shares only the start of its answers with training, so its loss falls and then rises."""
    folder = tmp_path_factory.mktemp("overfit")
    train = write_jsonl(folder / "train.jsonl", [chat(f"{n}?", "It is a cat.") for n in range(8)])
    val = write_jsonl(folder / "val.jsonl", [chat(f"{n}!", "It is tic tac") for n in range(4)])
    sources = [{"path": train, "split": "train"}, {"path": val, "split": "val"}]
    return build(tokenizer=BYTES, sources=sources, template="plain")


def assert_saved_the_best(result, rows):
    losses = curve(result.out, "val_loss")[1:]
    assert result.saved_step == 2 * (1 + losses.index(min(losses))) < result.steps
    assert loss_of(load_as_saved(result.out), rows) == pytest.approx(min(losses), rel=1e-4) == result.val_loss
    assert json.loads(Path(result.out, "training.json").read_text())["saved_step"] == result.saved_step
    assert checkpoint_steps(Store(result.out)) == [result.saved_step, result.steps]


def test_the_model_of_the_lowest_validation_loss_is_saved_also_by_a_run_that_is_made_longer(overfit, tune):
    settings = OVERFITTING | {"url": overfit.url, "keep_best": True, "keep_checkpoints": 1}
    assert_saved_the_best(tune(**settings), overfit.val)
    assert_saved_the_best(tune(**settings | {"max_steps": 16}), overfit.val)
    last = tune(**settings | {"max_steps": 16, "keep_best": False})
    assert (last.saved_step, last.val_loss) == (16, curve(last.out, "val_loss")[-1])
    assert loss_of(load_as_saved(last.out), overfit.val) == pytest.approx(last.val_loss, rel=1e-4)


@pytest.mark.slow
def test_the_best_adapter_is_saved_from_sharded_ranks(overfit, tune):
    settings = {"keep_best": True, "keep_checkpoints": 1, "lora_rank": 8, "nproc": 2, "sharding": "fsdp"}
    assert_saved_the_best(tune(url=overfit.url, **OVERFITTING | settings | {"max_steps": 30}), overfit.val)


def test_keep_best_stops_before_training_if_there_is_no_validation(build, tune, tmp_path):
    with pytest.raises(SftError, match=r"keep_best.*--val-fraction"):
        tune(url=build(chats(4), BYTES, template="plain").url, keep_best=True)
    assert not (tmp_path / "out").exists()
