"""The loader states, checkpoints and runs that earlier releases stored.

Their epochs left out the rows that did not fill a batch: the 19 training rows of 90538a5's sample took 4 steps of 4.
"""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from sft_core import Recipe, SftError, Training, evaluate, open_dataset, with_loader
from sft_core.pipeline.prepare import build
from sft_core.store.manifest import read_manifest
from sft_core.store.sealed import seal, unseal
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks
from sft_core.train.job import plan_job
from sft_core.train.launch import train
from sft_core.train.record import finished_run
from sft_core.train.run import set_up
from tests.support import ROOT, curve, stored_rows
from tests.train.families import load_as_saved, loss_of

STORED = ROOT / "tests" / "stored"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Work in a copy of a sample. Gives what its release got."""

    def enter(sample):
        monkeypatch.chdir(shutil.copytree(STORED / sample, tmp_path / "stored"))
        return json.loads(Path("expected.json").read_text("utf-8"))

    return enter


def rewrite_checkpoint(step, change):
    path = Path(f"run/checkpoints/step-{step:08d}/checkpoint.json")
    values = unseal(path.read_bytes())
    path.write_bytes(seal(values | change(values)))


@pytest.mark.parametrize("sample", ["format-1", "90538a5"])
@pytest.mark.parametrize("batching", ["padding", "bucketing", "packing"])
def test_a_loader_state_resumes_at_the_same_rows_and_then_gets_those_left_out(enter, sample, batching):
    saved = enter(sample)["loaders"][batching]
    loader = open_dataset("dataset").loader("train", saved["state"]["global_batch_size"], batching)
    loader.load_state_dict(saved["state"])
    sums = [batch["input_ids"].sum(1).tolist() for batch in loader]
    assert sums[: len(saved["sums"])] == saved["sums"]
    assert len(sums) == len(loader) - 1 <= len(saved["sums"]) + 1
    origins = [origin for step in range(len(loader)) for rows in loader.origins(1, step) for origin in rows]
    assert sorted(origins) == sorted(row["origin"] for row in stored_rows("dataset", "train"))


def test_a_checkpoint_of_format_1_resumes_to_the_same_loss(enter):
    stored = enter("format-1")
    result = train("dataset", None, Training(**stored["training"]))
    assert (result.resumed_from, result.val_loss) == (2, pytest.approx(stored["val_loss"], rel=1e-4))


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_checkpoint_of_format_2_resumes_to_the_same_loss(enter, method):
    enter("format-1")
    shutil.copytree(STORED / "checkpoint-format-2", "two")
    expected = json.loads(Path("two/expected.json").read_text())[method]
    result = train("dataset", None, Training(**expected["training"]))
    assert (result.resumed_from, result.val_loss) == (2, pytest.approx(expected["val_loss"], rel=1e-4))


@pytest.mark.parametrize("run", ["run", "two/full", "two/lora"])
def test_a_checkpoint_of_an_earlier_format_is_a_model_that_its_run_would_have_saved(enter, run):
    enter("format-1")
    shutil.copytree(STORED / "checkpoint-format-2", "two")
    folder = f"{run}/checkpoints/step-00000002"
    (scores,) = evaluate("dataset", folder, generations=0).sources.values()
    settings = json.loads(Path(folder, "checkpoint.json").read_text())["settings"]
    saved = train("dataset", None, Training(**settings | {"out": run, "max_steps": 2}))
    assert scores.loss == pytest.approx(loss_of(load_as_saved(run), stored_rows("dataset", "val")), rel=1e-5)
    assert scores.loss != pytest.approx(saved.val_loss_before, rel=1e-4)


@pytest.mark.parametrize("model", ["run", "run/checkpoints/step-00000007", "model"])
def test_the_rows_that_a_stored_model_was_trained_on_are_known(enter, model):
    """A release stored only the version. The last is given a sample of the file that models have now."""
    enter("90538a5")
    shutil.copy(STORED / "trained-rows-format-1" / "trained_rows.parquet", "model")
    recipe = read_manifest(Store("dataset")).recipe | {"out": "dataset", "val_fraction": 0.6, "max_val": 0}
    trained = {row["origin"] for row in stored_rows("dataset", "train")}
    build(Recipe(**recipe), force=True)
    (scores,) = evaluate("dataset", model, generations=0).sources.values()
    assert scores.left_out == sum(row["origin"] in trained for row in stored_rows("dataset", "val")) > 0


def test_stored_scores_still_belong_to_their_rows_and_model(tmp_path, monkeypatch, scored):
    monkeypatch.chdir(shutil.copytree(STORED / "scores-format-1", tmp_path / "stored"))
    shutil.copytree(STORED / "format-1" / "model", "model")
    recipe = Recipe(sources=["pairs.jsonl"], tokenizer="model", template="plain", out="data")
    dpo = train(
        build(recipe.model_copy(update={"kind": "pairs"})).url,
        None,
        Training(model="model", out="dpo", precision="fp32"),
    )
    assert curve(dpo.out) == pytest.approx([math.log(2)], abs=1e-4)
    taught = Training(model="model", teacher="model", teacher_top_k=4, out="distilled", precision="fp32")
    assert curve(train(build(recipe, force=True).url, None, taught).out, "teacher_kl") == pytest.approx([0], abs=1e-4)
    assert not scored


def test_a_damaged_checkpoint_of_format_1_is_refused(enter):
    stored = enter("format-1")
    with open("run/checkpoints/step-00000002/state.pt", "r+b") as file:
        file.seek(9000)
        file.write(bytes(2048))
    with pytest.raises(SftError, match="is damaged"):
        train("dataset", None, Training(**stored["training"]))


def test_a_checkpoint_of_two_ranks_resumes_with_its_weights_optimizer_and_next_batch(enter, monkeypatch):
    stored = enter("90538a5")
    shutil.rmtree("run/checkpoints/step-00000009")
    # Step 9 is now the epoch's last, smaller one. With the batch that it had, it must end on the stored weights.
    with monkeypatch.context() as patch:
        patch.setattr("sft_core.loader.batches.Batches.__len__", lambda _: 4)
        shutil.copytree("run", "short")
        short = train("dataset", None, Training(**stored["training"] | {"out": "short"}))
    assert short.val_loss == pytest.approx(stored["val_loss"], rel=1e-4)
    result = train("dataset", None, Training(**stored["training"]))
    assert (result.resumed_from, result.steps) == (7, 9)
    assert curve("run")[:8] == pytest.approx(stored["losses"][:8], rel=1e-4)


@pytest.mark.parametrize(("epochs", "steps"), [(2, 9), (3, 14)])
def test_a_run_in_a_later_epoch_ends_where_an_epoch_does(enter, epochs, steps):
    settings = enter("90538a5")["training"] | {"max_steps": None, "epochs": epochs}
    shutil.rmtree("run/checkpoints/step-00000009")
    assert train("dataset", None, Training(**settings)).steps == steps
    place = json.loads(Path(f"run/checkpoints/step-{steps:08d}/checkpoint.json").read_text())["loader"]
    assert (place["epoch"], place["step"]) == (epochs, 0)
    assert train("dataset", None, Training(**settings)).resumed_from == steps


def test_a_finished_run_is_recognised_and_trains_no_further(enter):
    stored, weights = enter("90538a5"), load_file("run/model.safetensors")
    settings = Training(**stored["training"])
    as_it_ran = settings.model_copy(update={"sharding": "fsdp", "nproc": 2})
    assert finished_run(as_it_ran, stored["versions"]["latest"]).val_loss == stored["val_loss"]
    result = train("dataset", None, settings)
    assert (result.resumed_from, result.steps, result.val_loss) == (9, 9, stored["val_loss"])
    torch.testing.assert_close(load_file("run/model.safetensors"), weights, rtol=0, atol=0)


def test_a_run_that_finished_its_epochs_trains_no_further(enter):
    settings = Training(**enter("90538a5")["training"] | {"max_steps": None, "epochs": 2})
    Path("run/checkpoints/step-00000009").rename("run/checkpoints/step-00000008")
    rewrite_checkpoint(8, lambda values: {"step": 8, "loader": values["loader"] | {"epoch": 2, "step": 0}})
    result = train("dataset", None, settings)
    assert result.resumed_from == result.steps == 8


def test_a_loss_that_is_not_finite_in_a_later_epoch_names_the_rows_of_its_batch(enter, monkeypatch):
    settings = Training(**enter("90538a5")["training"] | {"max_steps": 10})
    monkeypatch.setattr("sft_core.train.trainer.Trainer.forward_backward", lambda *_: torch.tensor([torch.nan]))
    rows = ", ".join(row for (row,) in open_dataset("dataset").loader("train", 4).origins(2, 1))
    with pytest.raises(SftError, match=f"step 10, in the rows from {rows}\\."):
        train("dataset", None, settings)


def test_an_old_dataset_trains_and_is_scored_with_the_tokenizer_that_it_stored(enter):
    stored = enter("90538a5")
    result = train("dataset", None, Training(**stored["training"] | {"out": "new"}))
    assert curve("new")[:4] == pytest.approx(stored["losses"][:4], rel=1e-4)
    assert result.val_loss_before == pytest.approx(stored["val_loss_before"], rel=1e-5)
    for model, loss in (("model", stored["eval_loss"]), ("run", stored["val_loss"]), ("new", result.val_loss)):
        scores = evaluate("dataset", model, precision="fp32", generations=0).sources["sums"]
        assert scores.loss == pytest.approx(loss, rel=1e-5)
    tokenizer = transformers.AutoTokenizer.from_pretrained("new")
    for row in stored_rows("dataset", "val"):
        assert tokenizer.encode(tokenizer.decode(row["input_ids"])) == row["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [True, "trainer/checkpoint-6"])
def test_a_trainer_checkpoint_in_a_later_epoch_resumes_on_its_next_batch(enter, checkpoint):
    stored = enter("90538a5")
    sizes = {"max_steps": 7, "per_device_train_batch_size": 4, "learning_rate": 0.05, "logging_steps": 1}
    arguments = transformers.TrainingArguments("trainer", use_cpu=True, report_to=[], disable_tqdm=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    trainer = with_loader(transformers.Trainer, open_dataset("dataset"))(model, arguments)
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert losses == pytest.approx(stored["trainer_losses"], rel=1e-4)


@pytest.mark.parametrize("method", ["lean", "lora"])
def test_a_checkpoint_of_format_3_resumes_to_the_same_loss(enter, method):
    enter("format-1")
    shutil.copytree(STORED / "checkpoint-format-3", "three")
    expected = json.loads(Path("three/expected.json").read_text())[method]
    result = train("dataset", None, Training(**expected["training"]))
    tolerance = 2e-3 if method == "lean" else 1e-4  # Processors round bf16 differently.
    assert (result.resumed_from, result.val_loss) == (2, pytest.approx(expected["val_loss"], rel=tolerance))


@pytest.mark.parametrize("release", ["format-1", "90538a5"])
def test_a_resumed_run_has_the_stored_weights_and_moments_and_saves_them_as_format_3(enter, release):
    settings = Training(**enter(release)["training"] | {"max_steps": 12})
    step = max(int(path.name[5:]) for path in Path("run/checkpoints").iterdir())
    folder = Path(f"run/checkpoints/step-{step:08d}")
    _, trainer = set_up(plan_job("dataset", None, settings, Ranks()))
    name, parameter = next(iter(trainer.trained.items()))
    if release == "format-1":
        stored = torch.load(folder / "state.pt", weights_only=True)
        weight, moment = stored["model"][name], stored["optimizer"]["state"][0]["exp_avg_sq"]
    else:
        index = json.loads((folder / "checkpoint.json").read_text())["tensors"]

        def read(chunk):
            data = bytearray((folder / chunk["file"]).read_bytes())
            return torch.frombuffer(data[chunk["start"] :][: 4 * math.prod(chunk["sizes"])], dtype=torch.float32)

        weight, moment = (
            torch.cat([*map(read, index[f"{kind}/{name}"]["chunks"])]) for kind in ("model", "exp_avg_sq")
        )
    state = trainer.optimizer.state[parameter]
    assert torch.equal(parameter.flatten().cpu(), weight.flatten())
    assert (torch.equal(state["exp_avg_sq"].flatten().cpu(), moment.flatten()), state["step"]) == (True, step)
    train("dataset", None, settings)
    assert json.loads(Path("run/checkpoints/step-00000012/checkpoint.json").read_text())["format"] == 3
    assert train("dataset", None, settings.model_copy(update={"max_steps": 13})).resumed_from == 12
