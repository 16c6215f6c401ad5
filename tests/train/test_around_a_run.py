"""Trackers, the dry run, evaluation, other trainers, and what a run says when it cannot go on."""

import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
import sacrebleu
import torch
import transformers

from sft_core import SftError, Training, evaluate, open_dataset, with_loader
from sft_core.errors import TransientError
from sft_core.train import trackers
from sft_core.train.checkpoint import tensor_files
from sft_core.train.distributed import find_device
from sft_core.train.estimate import estimate
from sft_core.train.model.load import PretrainedModel
from sft_core.train.trainer import Trainer
from tests.support import BYTES, chat, chats, curve, messages_of, sft, write_jsonl
from tests.train.families import load_as_saved, loss_of, save_family
from tests.train.hub import serving_models


@pytest.fixture(scope="module")
def mixed(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    records = {
        "sums": chats(24),
        "lamps": [chat(f"Lamp {n}", "On.") for n in range(24)],
        "prose": [{"text": f"Line {n} of a text."} for n in range(24)],
    }
    sources = [write_jsonl(folder / f"{name}.jsonl", values) for name, values in records.items()]
    return build(tokenizer=BYTES, sources=sources, template="plain", val_fraction=0.25, max_length=192)


@pytest.mark.slow
def test_eval_and_training_score_each_source_as_transformers_does(mixed, tune, family):
    out = tune(url=mixed.url, max_steps=40).out
    before, after = (evaluate(mixed.url, m, precision="fp32", batch_size=4) for m in (family("llama"), out))
    model, tokenizer = load_as_saved(out), mixed.tokenizer
    for source, scores in after.sources.items():
        rows = [row for row in mixed.val if row["source"] == source]
        assert scores.loss == pytest.approx(loss_of(model, rows), rel=1e-4) == curve(out, f"val_loss/{source}")[-1]
        assert scores.loss < before.sources[source].loss
    assert (after.sources["lamps"].stop_rate, after.sources["lamps"].exact_match) == (1, 1)
    assert before.sources["lamps"].exact_match == 0 <= before.sources["lamps"].stop_rate < 1
    assert after.sources["prose"].chrf is None
    answers, references = [], []
    for row in (row for row in mixed.val if row["source"] == "sums"):
        start = row["labels"].count(-100)
        room = 2 * (row["length"] - start) + 32
        ids = model.generate(torch.tensor([row["input_ids"][:start]]), max_new_tokens=room)[0, start:]
        answers.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
        references.append(tokenizer.decode(row["input_ids"][start:], skip_special_tokens=True))
    assert after.sources["sums"].chrf == pytest.approx(sacrebleu.corpus_chrf(answers, [references]).score)


@pytest.mark.slow
def test_the_commands_take_a_recipe_and_print_json(small, family, tmp_path):
    base = shutil.copytree(family("llama"), tmp_path / "base")
    result = json.loads(sft("eval", small.url, "--model", base, "--generations", 2, "--out", tmp_path, "--json").stdout)
    assert result == json.loads((tmp_path / "eval.json").read_text())
    (scores,) = result["sources"].values()
    assert scores.keys() >= {"loss", "stop_rate", "exact_match", "chrf"}
    assert [each["reference"][:5] for each in result["generations"]] == ["It is"] * 2
    (base / "model.safetensors").unlink()
    (tmp_path / "r.yaml").write_text(
        json.dumps({"train": {"model": str(base), "out": "x", "max_steps": 5, "lora_rank": 2}})
    )
    printed = sft(
        "train", small.url, "--recipe", tmp_path / "r.yaml", "--max-steps", 7, "--dry-run", cwd=tmp_path
    ).stdout
    assert all(text in printed for text in ("7 steps", "in LoRA on", " GB for each of 1 process"))
    assert not (tmp_path / "x").exists()


def test_a_dry_run_counts_the_tokens_and_divides_the_state(small, settings, family):
    whole, sharded = (
        estimate(small.url, None, settings(max_steps=None, epochs=2, batch_size=1, nproc=nproc, sharding=sharding))
        for nproc, sharding in ((1, "none"), (2, "fsdp"))
    )
    counts, size = small.summary.splits["train"], load_as_saved(family("llama")).num_parameters()
    assert (whole.steps, whole.tokens, whole.trained_tokens) == (
        2 * counts.rows,
        2 * counts.tokens,
        2 * counts.trained_tokens,
    )
    state = [
        sum(each.memory_parts[part] for part in ("weights", "gradients", "optimizer")) for each in (whole, sharded)
    ]
    assert state == [16 * size, 8 * size]


@pytest.mark.parametrize(("batching", "size"), [("padding", 8), ("bucketing", 13), ("packing", 5), ("padding", 999)])
def test_an_epoch_trains_every_token_once_as_the_dry_run_says(small, settings, tune, monkeypatch, batching, size):
    forward_backward, counts = Trainer.forward_backward, []

    def count(trainer, batches, *more):
        counts.extend(len(batch.weights) for batch in batches)
        return forward_backward(trainer, batches, *more)

    monkeypatch.setattr(Trainer, "forward_backward", count)
    values = {"batching": batching, "batch_size": size, "max_steps": None}
    expected = estimate(small.url, None, settings(**values))
    assert tune(**values).steps == expected.steps
    stored = sum(label >= 0 for row in small.train for label in row["labels"])
    assert sum(counts) == expected.trained_tokens == stored


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3", "falcon_h1", "qwen3_5", "bamba"])
def test_a_trainer_on_packed_rows_gets_their_loss_alone_or_stops(small, family, tmp_path, name):
    dataset, model = open_dataset(small.url), load_as_saved(family(name))
    model.config.output_router_logits = False
    sizes = {"max_steps": 1, "per_device_train_batch_size": 999}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True, **sizes)
    trainer = with_loader(transformers.Trainer, dataset, batching="packing")(model, arguments)
    if name in ("falcon_h1", "qwen3_5", "bamba"):
        with pytest.raises(SftError, match="see each other"):
            trainer.train()
    else:
        expected = loss_of(model, small.train)
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_trackers_get_the_curve_also_across_a_resume(tune, tmp_path, monkeypatch):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with messages_of() as messages:
        tune(max_steps=2, report_to="tensorboard,mlflow")
        out = tune(report_to=["tensorboard", "mlflow", "wandb"]).out
    assert not [line for line in messages if "Warning" in line]
    expected = pytest.approx(curve(out))
    assert [event.value for event in EventAccumulator(f"{out}/tensorboard").Reload().Scalars("loss")] == expected
    (run,) = mlflow.search_runs(experiment_names=["sft-core"], output_format="list")
    assert [metric.value for metric in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")] == expected
    assert (run.data.params["learning_rate"], run.info.status) == ("0.01", "FINISHED")
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert repr(curve(out)[-1]).encode() in log.read_bytes()


def test_a_tracker_that_fails_or_hangs_does_not_stop_training(tune, monkeypatch):
    released = threading.Event()
    monkeypatch.setitem(trackers._TRACKERS, "wandb", lambda *_: released.wait())
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.2)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with messages_of() as messages:
        assert tune(report_to=["tensorboard", "wandb"]).steps == 4
    released.set()
    assert sorted(line.split()[1] for line in messages if "Training goes on" in line) == ["tensorboard", "wandb"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["plain", "trainer", "trl"])
def test_other_trainers_resume_on_the_exact_next_batch(small, family, tmp_path, way):
    import trl

    dataset, seen = open_dataset(small.url), []
    kind, config = (
        (trl.SFTTrainer, trl.SFTConfig) if way == "trl" else (transformers.Trainer, transformers.TrainingArguments)
    )

    class Plain(transformers.Trainer):
        def get_train_dataloader(self):
            return dataset.loader("train", 16, seed=42)

    def run(resume=None, **options):
        class Watched(Plain if way == "plain" else with_loader(kind, dataset, **options)):
            def compute_loss(self, model, inputs, *arguments, **named):
                seen.append(inputs["input_ids"].tolist())
                return super().compute_loss(model, inputs, *arguments, **named)

        sizes = {"max_steps": 9, "save_steps": 5, "per_device_train_batch_size": 16}
        arguments = config(tmp_path, use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, **sizes)
        trainer = Watched(model=load_as_saved(family("llama")), args=arguments, processing_class=small.tokenizer)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict()

    unbroken, resumed = run(), run(str(tmp_path / "checkpoint-5"))
    loader = dataset.loader("train", 16, seed=42)
    assert 5 % len(loader) > 0 < 5 // len(loader), "it must resume in the middle of a later epoch"
    expected = [batch["input_ids"].tolist() for _ in range(3) for batch in loader][:9]
    assert seen == expected + expected[5:]
    torch.testing.assert_close(unbroken, resumed)
    if way != "plain":
        with pytest.raises(SftError, match="seed was 42 and is now 1"):
            run(str(tmp_path / "checkpoint-5"), seed=1)


def test_a_rank_reads_only_its_share_of_a_checkpoint(tmp_path, monkeypatch):
    from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    from sft_core.store.storage import Store

    monkeypatch.setattr(tensor_files, "PIECE_BYTES", 100)
    store, tensor, share, sizes = Store(tmp_path), torch.randn(800, 9), torch.empty(100, 9), []
    index = {}
    tensor_files.save(store, {"t": tensor}, 0, None, index.update)
    reader = tensor_files._Reader(store, index)
    read, planner = store.read, DefaultLoadPlanner()
    monkeypatch.setattr(store, "read", lambda name, start, end: sizes.append(end - start) or read(name, start, end))
    monkeypatch.setattr(planner, "resolve_tensor", lambda _: share)
    wanted = [ChunkStorageMetadata(torch.Size([301, 0]), share.shape)]
    items = create_read_items_for_chunk_list("t", reader.read_metadata().state_dict_metadata["t"], wanted)
    reader.read_data(LoadPlan(items), planner)
    assert torch.equal(share, tensor[301:401])
    assert sum(sizes) <= share.nbytes + 200


def test_more_processes_than_gpus_is_one_message(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(SftError, match=r"this machine has 2. Use --nproc 2"):
        find_device()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora_alpha": 8}, "Set lora_rank"),
        ({"lora_rank": 2, "load_in_4bit": True, "sharding": "fsdp"}, "cannot be sharded"),
    ],
)
def test_settings_that_contradict_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        Training(model="m", out="o", **values)


def test_a_model_with_code_of_its_own_needs_trust(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = Path(save_family("llama", tmp_path / "base"))
    (base / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((base / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(SftError, match="set trust_remote_code"):
        tune(model=base)
    out = tune(model=base, trust_remote_code=True).out
    assert type(transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)).__name__ == "Own"


def test_a_hub_outage_is_retried_and_the_revision_is_asked_for(family, tmp_path, monkeypatch):
    with serving_models({"c" * 40: family("llama")}, tmp_path, monkeypatch) as hub:
        hub.branches["v2"], hub.failures = "c" * 40, 99
        monkeypatch.setattr("time.sleep", lambda _: None)
        with pytest.raises(TransientError, match="HF_ENDPOINT"):
            PretrainedModel("a/b", "v2").config  # noqa: B018
        hub.failures = 12  # More than the Hub's client tries by itself.
        assert PretrainedModel("a/b", "v2").load(torch.float32).config.hidden_size == 32
    assert "/a/b/resolve/v2/config.json" in hub.asked
    assert not [path for path in hub.asked if "/main/" in path]
