"""Rows with images are trained, scored and answered as the model does each alone."""

import json
import signal
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as tf

from sft_core import SftError, Training, evaluate, open_dataset
from sft_core.train.distributed import Ranks
from sft_core.train.job import plan_job
from sft_core.train.launch import train
from sft_core.train.run import set_up
from tests.images.vision import FAMILIES, Oracle, data_url, mixed_chats, picture, record, typed
from tests.servers import running, serving, wait_for
from tests.support import SFT, chats, curve, messages_of, sft
from tests.train.families import save_family, weights
from tests.train.on_ranks import run_on_ranks

pytestmark = pytest.mark.gpu


def settings(model, out, **values):
    defaults = {"max_steps": 3, "batch_size": 4, "learning_rate": 1e-3, "precision": "fp32"}
    return Training(model=model, out=out, **defaults | values)


def load(folder):
    return tf.AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("recomputed", [False, True])
def test_packed_rows_have_the_loss_and_gradients_of_each_row_alone(build, sees, tmp_path, name, recomputed):
    shown = mixed_chats(8)
    shown += [([picture(50), picture(51 + n)], ("Of the two, is @ or @ the better?", "The first.")) for n in range(2)]
    built = build([record(images, *turns) for images, turns in shown], sees(name))
    run = settings(
        sees(name),
        tmp_path,
        batch_size=10,
        microbatch_tokens=2048,
        train_vision=True,
        gradient_checkpointing=recomputed,
    )
    with messages_of() as messages:
        job = plan_job(built.url, None, run, Ranks())
        model, trainer = set_up(job)
    batch, paths = trainer.lay_out(job.data.train.dataset[0, 0]), model.module.paths
    assert paths.supports_packing
    assert paths.varlen_attention == paths.share_prefixes == (name != "gemma3"), messages
    assert ("the tokens of an image all see each other" in " ".join(messages)) == (name == "gemma3")
    assert max(len(each.rows) for each in batch.microbatches) > 2
    if name != "gemma3":  # Two pairs of rows open with the same picture.
        assert sum(len(each.images) for each in batch.microbatches) == sum(len(images) for images, _ in shown) - 3
    loss = trainer.forward_backward(batch.microbatches, 1)[0]

    plain, oracle, expected = load(sees(name)), Oracle(sees(name)), 0
    for row, (images, turns) in zip(built.rows, shown, strict=True):
        labels = torch.tensor([row["labels"]])
        alone = plain(**oracle(typed(*turns), images), labels=labels).loss * (labels != -100).sum()
        alone.backward()
        expected += alone.item()
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    ours = model.trainable.trained()
    assert ours.keys() == dict(plain.named_parameters()).keys()
    for key, parameter in plain.named_parameters():
        torch.testing.assert_close(
            ours[key].grad.cpu(), parameter.grad, rtol=1e-3, atol=2e-3, msg=lambda text, key=key: key + text
        )


@pytest.mark.slow
def test_two_ranks_of_which_one_has_an_image_agree_with_one_rank(build, sees, tmp_path):
    records = [record([picture(0)], "@What?", "Noise."), *chats(3)]
    cases = [(name, "fsdp", {"train_vision": True}) for name in FAMILIES]
    cases += [("smolvlm", "none", {"train_vision": True}), ("qwen3_vl", "fsdp", {"lora_rank": 2})]
    cases += [("gemma3", "none", {"lora_rank": 2}), ("qwen2_5_vl", "none", {})]
    urls = [build(records, sees(name)).url for name, *_ in cases]
    sizes = {"max_steps": 4, "batch_size": 1, "global_batch_size": 2}
    runs = [
        settings(sees(name), tmp_path / str(number), sharding=sharding, **sizes | more)
        for number, (name, sharding, more) in enumerate(cases)
    ]
    run_on_ranks(urls, runs, tmp_path)
    for case, url, run in zip(cases, urls, runs, strict=True):
        alone = train(url, None, run.model_copy(update={"sharding": "none", "out": f"{run.out}-alone"}))
        for metric in ("loss", "grad_norm"):
            assert curve(run.out, metric) == pytest.approx(curve(alone.out, metric), rel=1e-3), case
        batch = next(batch for batch in open_dataset(url).loader(batch_size=1) if "pixel_values" in batch)
        torch.testing.assert_close(load(run.out)(**batch).logits, load(alone.out)(**batch).logits, atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3"])
def test_a_killed_run_resumes_exactly(mixed, sees, tmp_path, name):
    values = {"max_steps": 30, "batch_size": 4, "learning_rate": 0.001, "lora_rank": 2, "checkpoint_every": 3}
    values |= {"eval_every": 7}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in values.items()]
    url, model, log = mixed(name).url, sees(name), tmp_path / "log"
    command = ["train", url, "--model", model, "--out", tmp_path / "broken", *flags, "--loader-workers=1", "--direct"]
    with running([*SFT, *command, "--json"], log) as process:
        wait_for(lambda: "step 7:" in log.read_text() or process.poll(), "seven steps", pause=0.01)
        process.send_signal(signal.SIGKILL)
        assert process.wait(60) == -9, log.read_text()
    resumed, whole = (
        train(url, None, Training(model=model, out=tmp_path / out, **values)) for out in ("broken", "whole")
    )
    assert 3 <= resumed.resumed_from < 30
    torch.testing.assert_close(weights(resumed.out), weights(whole.out), rtol=0, atol=0)
    assert curve(resumed.out) == curve(whole.out)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("train_vision", [False, True])
def test_lora_trains_the_projector_and_its_adapter_carries_it(mixed, sees, tmp_path, name, train_vision):
    run = settings(sees(name), tmp_path, lora_rank=2, train_vision=train_vision, learning_rate=0.01)
    out, before = train(mixed(name).url, None, run).out, weights(sees(name))
    changed = {key for key, tensor in weights(out).items() if not torch.equal(tensor, before[key])}
    of_projector = {key for key in before if any(word in key for word in ("connector", "projector", "merger"))}
    of_tower = {key for key in before if "vis" in key} - of_projector
    assert of_projector <= changed
    assert bool(of_tower & changed) == train_vision
    batch = next(iter(open_dataset(mixed(name).url).loader()))
    adapted = peft.PeftModel.from_pretrained(load(sees(name)), Path(out, "adapter"))
    torch.testing.assert_close(adapted(**batch).logits, load(out)(**batch).logits, atol=1e-4, rtol=0)
    places = out, f"{out}/adapter", f"{out}/checkpoints/step-00000003"
    losses = [next(iter(evaluate(mixed(name).url, place, generations=0).sources.values())).loss for place in places]
    assert losses == pytest.approx([curve(out, "val_loss")[-1]] * 3, rel=1e-4)


def test_the_projector_stays_whole_in_4_bits(mixed, sees, tmp_path):
    out = train(mixed("smolvlm").url, None, settings(sees(), tmp_path, lora_rank=2, load_in_4bit=True)).out
    key = "model.connector.modality_projection.proj.weight"
    assert not torch.equal(weights(out)[key], weights(sees())[key])


@pytest.mark.parametrize(
    ("name", "image_kwargs"), [("smolvlm", {"do_image_splitting": False}), ("qwen2_5_vl", {"max_pixels": 256})]
)
def test_the_saved_folder_has_the_processor_as_it_was_trained(build, sees, tmp_path, name, image_kwargs):
    image, turns = picture(0), ("@What?", "Noise.")
    url = build([record([image], *turns)], sees(name), image_kwargs=image_kwargs).url
    out = train(url, None, settings(sees(name), tmp_path, max_steps=1)).out
    (batch,), served = open_dataset(url).loader(), Oracle(out)(typed(*turns), [image])
    assert served["input_ids"].shape != Oracle(sees(name))(typed(*turns), [image])["input_ids"].shape
    torch.testing.assert_close(served, {name: batch[name] for name in served})


def test_a_model_that_cannot_see_the_images_is_refused(mixed, build, sees, tmp_path):
    with pytest.raises(SftError, match=r"has images, made for .* cannot take them"):
        train(mixed("smolvlm").url, None, settings(save_family("llama", tmp_path / "llama"), tmp_path / "a"))
    with pytest.raises(SftError, match="has no images"):
        train(build(chats(4), sees()).url, None, settings(sees(), tmp_path / "b", train_vision=True))
    other = build([record([picture(0)], "@What?", "Noise.")], sees("qwen3_vl"), image_kwargs={"merge_size": 1})
    with pytest.raises(SftError, match="cannot take the dataset's images"):
        train(other.url, None, settings(sees("qwen3_vl"), tmp_path / "c"))


def pairs(count):
    answer = lambda text: [{"role": "assistant", "content": text}]  # noqa: E731
    return [
        {
            "images": [data_url(picture(n))],
            "prompt": typed("@Is it so?"),
            "chosen": answer("Yes."),
            "rejected": answer("No"),
        }
        for n in range(count)
    ]


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_preferences_about_pictures_start_from_their_reference_and_are_learnt(build, sees, tmp_path, kind):
    built = build(pairs(12), sees("qwen3_vl"), kind=kind, val_fraction=0.3)
    out = train(built.url, None, settings(sees("qwen3_vl"), tmp_path, max_steps=6)).out
    losses = curve(out, "val_loss")
    assert losses[0] == pytest.approx(np.log(2) if kind == "pairs" else 0.5, abs=1e-4)
    assert losses[-1] < losses[0] - 0.02
    assert next(iter(evaluate(built.url, out, generations=0).sources.values())).reward_accuracy == 1


def test_scores_tell_pictures_apart_that_have_the_same_ids(build, sees):
    built, model, oracle = build(pairs(3), sees("gemma3"), kind="pairs"), load(sees("gemma3")), Oracle(sees("gemma3"))
    assert json.loads(sft("score", built.url, "--model", sees("gemma3"), "--direct", "--json").stdout)["scored"] == 3
    listed = map(json.loads, sft("score", built.url, "--model", sees("gemma3"), "--list").stdout.splitlines())
    (batch,) = open_dataset(built.url).loader(batch_size=3)
    sides = [
        {name.removeprefix(side): value for name, value in batch.items() if name.startswith(side)}
        for side in ["rejected_"]
    ]
    rejected = model(**sides[0], pixel_values=batch["pixel_values"]).loss.item()
    found = []
    for n, (line, row) in enumerate(zip(listed, built.rows, strict=True)):
        inputs = oracle(typed("@Is it so?", "Yes."), [picture(n)])
        assert line["loss"] == pytest.approx(
            model(**inputs, labels=torch.tensor([row["labels"]])).loss.item(), rel=1e-4
        )
        found.append(line["rejected_loss"])
    assert len(set(found)) == 3
    assert np.mean(found) == pytest.approx(rejected, rel=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_eval_answers_each_question_as_generate_does_alone(build, sees, name):
    shown = mixed_chats(4)
    url = build([record(images, *turns) for images, turns in shown], sees(name), val_fraction=1).url
    model, oracle, expected = load(sees(name)), Oracle(sees(name)), []
    stops = [oracle.tokenizer.eos_token_id, 3]
    for images, turns in shown:
        for end in range(1, len(turns), 2):
            inputs = oracle(typed(*turns[:end]), images, prompt=True)
            ids = model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=stops, pad_token_id=0)
            ids = [token for token in ids[0, inputs["input_ids"].shape[1] :].tolist() if token not in stops]
            expected.append(oracle.tokenizer.decode(ids).strip())
    assert [each.generated.strip() for each in evaluate(url, sees(name), max_new_tokens=6).generations] == expected


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen2_5_vl"])
def test_a_server_is_sent_the_chat_with_its_pictures(build, sees, name):
    shown, sent = mixed_chats(4), []
    url = build([record(images, *turns) for images, turns in shown], sees(name), val_fraction=1).url

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            sent.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"finish_reason": "stop", "message": {"content": "2"}}]}).encode())

        def do_GET(self):
            self.send_error(404)

        def log_message(self, *_):
            pass

    with serving(Server) as address:
        assert len(evaluate(url, endpoint=f"{address}/v1", batch_size=1).generations) == 5
    oracle = Oracle(sees(name))
    asked = [(images, turns[:end]) for images, turns in shown for end in range(1, len(turns), 2)]
    for messages, (images, turns) in zip(sent, asked, strict=True):
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        assert [part.pop("image_url")["url"] for part in parts if part["type"] == "image_url"] == list(
            map(data_url, images)
        )
        for part in parts:
            part["type"] = part["type"].removesuffix("_url")
        assert torch.equal(*(oracle(chat, images, prompt=True)["input_ids"] for chat in (messages, typed(*turns))))


@pytest.mark.slow
def test_suspects_are_found_among_rows_with_pictures(mixed, sees):
    lines = sft("suspects", mixed("smolvlm").url, "--model", sees(), "--top", 3).stdout.splitlines()
    assert len({json.loads(line)["origin"] for line in lines}) == 3
