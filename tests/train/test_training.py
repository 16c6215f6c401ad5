import json
import signal
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, GPT2Config

from sft_core import SftError, Training, open_dataset
from sft_core.store.storage import Store
from sft_core.train.launch import train
from tests.servers import running, wait_for
from tests.support import BYTES, SFT, chats, curve, load_tokenizer, sft, tiny_model
from tests.train.families import save_family


@pytest.fixture(scope="module")
def data(build):
    return build(chats(60), template="plain", val_fraction=0.1, max_length=96)


@pytest.fixture
def run(data, model, tmp_path):
    def run(name="out", url=data.url, **settings):
        defaults = {"model": model, "out": tmp_path / name, "max_steps": 4, "learning_rate": 0.01, "batch_size": 4}
        return train(url, None, Training(**defaults | settings))

    return run


@pytest.fixture
def quick(run, small, family):
    """With one token a byte, for tests that do not concern the tokenizer. A real one costs each run seconds."""
    return partial(run, url=small.url, model=family("llama"))


def assert_same_weights(first, second):
    weights = [load_file(Path(folder) / "model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_leaves_a_model_that_loads_with_its_template_metrics_and_source(run, data, model):
    result = run(max_steps=20, checkpoint_every=5, eval_every=10, warmup_fraction=0.1)
    out = Path(result.out)
    assert result.val_loss < result.val_loss_before
    for folder, expected in ((model, result.val_loss_before), (out, result.val_loss)):
        (batch,) = open_dataset(data.url).loader("val", 99)
        assert AutoModelForCausalLM.from_pretrained(folder)(**batch).loss.item() == pytest.approx(expected, rel=1e-5)
    assert AutoTokenizer.from_pretrained(out).chat_template == data.tokenizer.chat_template
    assert json.loads((out / "training.json").read_text())["dataset_version"] == data.summary.version
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-00000015", "step-00000020"]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    rates = curve(out, "learning_rate")
    assert 0 < rates[0] < rates[1] < rates[2] == 0.01 > rates[10] > rates[-1]
    assert (len(curve(out, "val_loss")), len(curve(out, "tokens_per_second"))) == (3, 20)


@pytest.mark.slow
def test_two_ranks_one_rank_and_accumulation_give_one_curve(quick):
    single = quick("single")
    others = [
        quick("accumulated", batch_size=1, global_batch_size=4, gradient_checkpointing=True),
        quick("two", batch_size=1, global_batch_size=4, nproc=2),
    ]
    for other in others:
        for name in ("loss", "val_loss", "grad_norm"):
            assert curve(other.out, name) == pytest.approx(curve(single.out, name), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "nproc"), [(signal.SIGKILL, 1), (signal.SIGTERM, 2)])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(quick, small, tmp_path, ending, nproc):
    model = save_family("llama", tmp_path / "model", attention_dropout=0.2)
    workers = ["--loader-workers", 1] if ending == signal.SIGTERM else []
    every = 3 if ending == signal.SIGKILL else 1000
    settings = {
        "model": model,
        "max_steps": 60,
        "batch_size": 4,
        "learning_rate": 0.01,
        "nproc": nproc,
        "eval_every": 2,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (settings | {"checkpoint_every": every}).items()]
    arguments, log = (
        ["train", small.url, "--out", tmp_path / "broken", *flags, *workers, "--direct", "--json"],
        tmp_path / "log",
    )
    with running([*SFT, *arguments], log) as process:
        wait_for(lambda: "step 6:" in log.read_text() or process.poll(), "six steps", pause=0.01)
        process.send_signal(ending)
        assert process.wait(120) == (143 if ending == signal.SIGTERM else -9), log.read_text()
    resumed, whole = quick("broken", **settings), quick("whole", **settings)
    assert 3 <= resumed.resumed_from < resumed.steps == 60
    assert_same_weights(resumed.out, whole.out)
    assert curve(resumed.out) == curve(whole.out)


@pytest.mark.slow
def test_checkpoints_on_s3_resume_and_another_run_is_refused(quick, bucket):
    assert quick(out=bucket, max_steps=2).resumed_from == 0
    Store(bucket).write("checkpoints/step-00000003/state.pt", b"half written")
    assert quick(out=bucket).resumed_from == 2
    assert quick(out=bucket).resumed_from == 4
    assert Store(bucket).read("model.safetensors")
    with pytest.raises(SftError, match=r"learning_rate was 0.01 and is now 0.5; global_batch_size was 4 and is now 2"):
        quick(out=bucket, learning_rate=0.5, batch_size=2)


@pytest.mark.slow
def test_a_finished_run_is_not_passed_off_as_one_on_a_newer_version(quick, build, tmp_path):
    url = build(chats(8), BYTES, template="plain", out=tmp_path / "data").url
    assert quick(url=url, max_steps=1).val_loss is None
    build(chats(9), BYTES, template="plain", out=url)
    with pytest.raises(SftError, match="finished on version"):
        quick(url=url, max_steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_rows_of_a_new_stop_token_and_generation_stops_on_it(run, build, tmp_path, tied):
    data = build(chats(16), "gpt2", template="chatml")
    base = tiny_model(tmp_path / "base", "gpt2", tie_word_embeddings=tied, eos_token_id=50256)
    stop = data.tokenizer.convert_tokens_to_ids("<|im_end|>")
    folders = [run(f"out{steps}", data.url, model=base, lora_rank=2, max_steps=steps).out for steps in (1, 3)]
    early, late = map(AutoModelForCausalLM.from_pretrained, folders)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(early, layer)().weight != getattr(late, layer)().weight).any(1).nonzero().flatten().tolist()
        assert stop in moved
        assert len(moved) <= 2
    assert GenerationConfig.from_pretrained(folders[1]).eos_token_id == [stop, 50256]
    original = AutoModelForCausalLM.from_pretrained(base)
    original.resize_token_embeddings(len(data.tokenizer))
    adapted, ids = (
        peft.PeftModel.from_pretrained(original, f"{folders[1]}/adapter"),
        torch.tensor([data.rows[0]["input_ids"]]),
    )
    torch.testing.assert_close(adapted(ids).logits, late(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_packing_gives_the_same_validation_loss_and_bf16_nearly(quick):
    padded, packed, rough = (
        quick("a", max_steps=1),
        quick("b", max_steps=1, batching="packing"),
        quick("c", max_steps=1, precision="bf16", lora_rank=2),
    )
    assert packed.val_loss_before == pytest.approx(padded.val_loss_before, rel=1e-5)
    assert padded.val_loss_before != rough.val_loss_before == pytest.approx(padded.val_loss_before, rel=0.01)


def test_a_model_that_does_not_suit_the_dataset_is_refused_before_the_first_step(run, tmp_path):
    def saved(name, config):
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / name)
        return tmp_path / name

    size = len(load_tokenizer("smol"))
    cases = {
        "do not share a tokenizer": {"model": tiny_model(tmp_path / "other", "gpt2")},
        "has 100 tokens": {"model": saved("small", GPT2Config(vocab_size=100, n_embd=4, n_layer=1, n_head=1))},
        "takes 8 tokens": {
            "model": saved("short", GPT2Config(vocab_size=size, n_embd=4, n_layer=1, n_head=1, n_positions=8))
        },
        "Cannot load the model": {"model": tmp_path},
    }
    for message, settings in cases.items():
        with pytest.raises(SftError, match=message):
            run(**settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_trl_trains_on_the_shards_with_none_of_our_code(data, model, tmp_path):
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    rows = load_dataset("parquet", data_files=sft("files", data.url).stdout.split(), split="train")
    config = SFTConfig(tmp_path, max_steps=2, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    trainer = SFTTrainer(model, config, train_dataset=rows)
    assert trainer.data_collator([trainer.train_dataset[0]])["labels"][0].tolist() == data.train[0]["labels"]
    assert 0 < trainer.train().training_loss < 20
