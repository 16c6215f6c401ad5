"""Distillation from stored scores, against a live teacher."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sft_core import SftError, Training, score_dataset
from sft_core.train.launch import train
from sft_core.train.metrics import Moment
from sft_core.train.objectives.top_k import Lesson, top_of
from tests import servers
from tests.support import BYTES, chat, chats, curve, messages_of
from tests.train.families import load_as_saved, save_family, weights
from tests.train.on_ranks import run_on_ranks

pytestmark = pytest.mark.gpu


def live_loss(student, teacher, examples, k, teacher_weight):
    """Row by row, in float64. A token that the student lacks is one of the rest."""
    total, count = 0, 0
    for row in map(examples.row, range(len(examples))):
        ids, is_target = torch.tensor(row["input_ids"]).long()[None], torch.tensor(row["labels"][1:] >= 0)
        ours, theirs = (model(ids).logits[0, :-1][is_target].double().softmax(-1) for model in (student, teacher))
        is_top = torch.zeros_like(theirs, dtype=bool).scatter(1, theirs.topk(min(k, theirs.shape[1])).indices, True)
        theirs, is_top = theirs.detach()[:, : ours.shape[1]], is_top[:, : ours.shape[1]]
        divergence = (theirs * (theirs / ours).log() * is_top).sum(1)
        if not is_top.all() or teacher.config.vocab_size > ours.shape[1]:
            rest, our_rest = 1 - (theirs * is_top).sum(1), (ours * ~is_top).sum(1)
            divergence = divergence + rest * (rest / our_rest).log()
        labels = -ours.gather(1, ids[0, 1:][is_target][:, None]).log()[:, 0]
        by_token = torch.tensor(row["loss_weights"][1:])[is_target] if "loss_weights" in row else torch.ones(len(ours))
        total += (teacher_weight * divergence + (1 - teacher_weight) * labels) @ by_token.double()
        count += by_token.sum()
    return total / count


@pytest.fixture(scope="module")
def alike(build):
    """Rows that share a system prompt, and some the start of their answer. They differ in weight."""
    records = [chat(f"Count to {n % 3}.", f"One, two, {n}.", system="You count.") | {"w": 1 + n % 2} for n in range(9)]
    return build(records, BYTES, template="vicuna", loss_weight="w").url


@pytest.mark.parametrize(
    ("name", "k", "values"),
    [
        ("llama", 257, {}),
        ("llama", 257, {"teacher_weight": 1, "share_prefixes": False}),
        ("gemma2", 257, {"microbatch_tokens": 100}),
        ("granite", 4, {"teacher_weight": 0.5}),
        ("qwen3", 16, {"compile": True}),
        ("llama", 16, {"padded_teacher": 300}),
        ("llama", 16, {"plain": True}),
    ],
)
def test_the_loss_and_gradients_are_those_from_a_live_teacher(
    ready, alike, family, tmp_path, monkeypatch, compiler, name, k, values
):
    values, teacher = dict(values), family("qwen3" if name == "llama" else "llama")
    if size := values.pop("padded_teacher", None):
        teacher = save_family("qwen3", tmp_path / "padded", vocab_size=size)
    if values.pop("plain", False):
        monkeypatch.setattr("sft_core.train.model.build.choose_fast_paths", lambda *_: [])
    run = ready(alike, model=family(name), teacher=teacher, teacher_top_k=k, batch_size=9, max_grad_norm=0, **values)
    found = {}
    run.trainer.optimizer.register_step_pre_hook(
        lambda *_: found.update({name: each.grad.cpu().clone() for name, each in run.trainer.trained.items()})
    )
    line = run.trainer.step(run.batch).read(Moment(run.job.ranks.device), 1)
    student, share = load_as_saved(family(name)), values.get("teacher_weight", 0.9)
    expected = live_loss(student, load_as_saved(teacher), run.batch.items.examples, k, share)
    expected.backward()
    assert line["loss"] == pytest.approx(expected.item(), rel=5e-4)
    assert line["loss"] == pytest.approx(share * line["teacher_kl"] + (1 - share) * line["label_loss"], rel=1e-5)
    for own, parameter in student.named_parameters():
        assert (found[own] - parameter.grad).norm() <= 3e-3 * parameter.grad.norm(), own


@given(st.integers(0, 999), st.integers(1, 12), st.floats(0, 1), st.sampled_from([0.1, 3, 40]))
def test_the_gradient_by_hand_is_that_of_autograd(seed, k, weight, spread):
    torch.manual_seed(seed)
    logits, targets, weights = (torch.randn(5, 12) * spread).requires_grad_(), torch.randint(12, (5,)), torch.rand(5)
    top = top_of(torch.randn(5, 12) * spread, targets, k)
    lesson = Lesson(top[:, 1 : 1 + k].long(), top[:, 1 + k :].log_softmax(-1), weight)
    expected = logits.log_softmax(-1)[range(5), targets], lesson.divergence(logits)
    (lesson.mixed(*expected) @ weights).backward()
    found, gradient = lesson.losses_and_gradient(logits.detach(), targets, weights)
    torch.testing.assert_close((found, gradient), (torch.stack(expected, 1), logits.grad), atol=2e-5, rtol=1e-4)


def test_a_student_nears_its_teacher_resumes_exactly_and_stops_if_the_teacher_has_changed(tune, tmp_path, scored):
    teacher = save_family("qwen3", tmp_path / "teacher", initializer_range=0.21)
    values = {"teacher": teacher, "max_steps": 8, "checkpoint_every": 4, "batching": "packing", "loader_workers": 1}
    out = Path(tune(**values).out)
    whole, (before, after) = weights(out), curve(out, "val_teacher_kl")
    assert after < 0.8 * before
    assert "Distillation of" in (out / "README.md").read_text()
    shutil.rmtree(out / "checkpoints" / "step-00000008")
    scored.clear()
    assert (tune(**values).resumed_from, scored) == (4, [])
    torch.testing.assert_close(weights(out), whole, atol=1e-3 * torch.cuda.is_available(), rtol=0)
    with pytest.raises(SftError, match="teacher_top_k was 16 and is now 8"):
        tune(teacher_top_k=8, **values)
    save_family("qwen3", teacher, initializer_range=0.3)
    with pytest.raises(SftError, match="teacher are not those that the run"):
        tune(**values)


def test_a_stored_top_k_that_is_larger_is_narrowed(tune, build, family, scored, tmp_path):
    first = build(chats(12), BYTES, template="plain").url
    urls = first, str(shutil.copytree(first, tmp_path / "copy"))
    score_dataset(urls[0], family("qwen3"), top_k=40, precision="fp32")
    scored.clear()
    narrowed = curve(tune("narrowed", urls[0], teacher=family("qwen3")).out)
    assert not scored
    assert narrowed == pytest.approx(curve(tune("own", urls[1], teacher=family("qwen3")).out), rel=2e-3)


def test_the_scores_of_a_read_only_dataset_go_to_out(tune, build, family, bucket, proxy, tmp_path, scored):
    url = build(chats(12), BYTES, template="plain", out=f"{bucket}/data").url
    proxy.intercept = lambda method, _: servers.s3_error(403, "AccessDenied") if method in ("PUT", "DELETE") else None
    with messages_of() as messages:
        tune(url=url, teacher=family("qwen3"), max_steps=3)
    assert any("cannot be written, so the scores go to" in message for message in messages)
    assert list(tmp_path.glob("out/scores/*/*.parquet"))
    assert (tune(url=url, teacher=family("qwen3")).resumed_from, scored) == (3, [12])
    with pytest.raises(SftError, match="s3:PutObject"):
        score_dataset(url, family("qwen3"))


@pytest.mark.slow
def test_the_number_of_ranks_does_not_change_a_distillation(settings, build, family, tmp_path):
    first = build(chats(9), BYTES, template="plain", val_fraction=0.2).url
    urls = [first, *(str(shutil.copytree(first, tmp_path / f"copy-{number}")) for number in range(2))]
    values = {"teacher": family("qwen3"), "batch_size": None, "global_batch_size": 4, "max_steps": 2}
    runs = [settings(sharding, sharding=sharding, **values) for sharding in ("none", "fsdp")]
    run_on_ranks(urls[:2], runs, tmp_path)
    alone = train(urls[2], None, settings("alone", **values)).out
    for run in runs:
        for name in ("loss", "grad_norm", "val_loss", "val_teacher_kl"):
            assert curve(run.out, name) == pytest.approx(curve(alone, name), rel=2e-3)


def test_a_teacher_with_another_vocabulary_stops_the_run(tune, build, family, model, tmp_path):
    with pytest.raises(SftError, match=r"cannot be the teacher.*do not share a tokenizer"):
        tune(teacher=model)
    with pytest.raises(SftError, match=r"another vocabulary than the dataset: it lacks <\|im_"):
        tune(url=build(chats(3), BYTES, template="chatml").url, teacher=family("qwen3"))
    nameless = Path(save_family("qwen3", tmp_path / "nameless", vocab_size=300))
    for file in nameless.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(SftError, match="another vocabulary than the dataset: it has 300 tokens"):
        tune(teacher=nameless)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"objective": "distill"}, "Set teacher too"),
        ({"teacher_weight": 0.5}, "Set teacher too"),
        ({"teacher": "big", "objective": "sft"}, "sft has no teacher"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        Training(model="small", out="out", **values)
