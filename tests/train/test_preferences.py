"""DPO and KTO, against TRL's, and their reference."""

import math
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import trl

from sft_core import SftError, evaluate, score_dataset
from sft_core.loader.batches import Items
from sft_core.train.launch import train
from sft_core.train.metrics import Moment
from tests.support import BYTES, curve, load_tokenizer, stored_rows
from tests.train.families import load_as_saved, loss_of, save_family, weights
from tests.train.on_ranks import run_on_ranks

LN_2, CLASSES = math.log(2), ("desirable", "undesirable")
ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.gpu


def pair(n, **more):
    answers = {"chosen": f"It is {2 * n}, please." + " Yes." * (n % 3), "rejected": f"It is {n}!" + " No!" * (n % 5)}
    return {"prompt": f"What is {n} plus {n}?", **answers, **more}


@pytest.fixture(scope="module")
def data(build):
    """By kind. A third of the labelled answers are good."""
    options = {"template": "plain", "val_fraction": 0.35, "max_length": 128}
    labelled = [
        {"prompt": each["prompt"], "completion": each[side], "label": side == "chosen"}
        for n, each in enumerate(map(pair, range(24)))
        for side in ("rejected", "chosen")[: 1 + n % 2]
    ]
    return {
        "pairs": build(list(map(pair, range(32))), BYTES, kind="pairs", **options),
        "labelled": build(labelled, BYTES, kind="labelled", **options),
    }


def sides(examples):
    """The prompts and the answers."""
    rows = [examples.row(row) for row in range(len(examples))]
    return [[row["input_ids"][(row["labels"] >= 0) == answer].tolist() for row in rows] for answer in (False, True)]


def trained_a_little(run, base):
    """Our loss and gradients on a batch after some steps, and TRL's arguments for the same model and reference."""
    for _ in range(3):
        run.trainer.step(run.batch)
    model = load_as_saved(base)
    model.load_state_dict(run.model.module.model.state_dict())
    found = {}

    def keep_gradients(*_):
        found.update({name: parameter.grad.cpu().clone() for name, parameter in run.trainer.trained.items()})

    run.trainer.optimizer.register_step_pre_hook(keep_gradients)
    started = Moment(run.job.ranks.device)
    return run.trainer.step(run.batch).read(started, 1), found, model


def check_against_trl(kind, run, base, rows, tmp_path, **options):
    line, gradients, model = trained_a_little(run, base)
    texts = {"prompt": "a", "chosen": "b", "rejected": "c", "completion": "b", "label": True}
    names = ("prompt", "chosen", "rejected") if kind == "DPO" else ("prompt", "completion", "label")
    unused = datasets.Dataset.from_list([{name: texts[name] for name in names}] * 2)
    config = getattr(trl, f"{kind}Config")(
        tmp_path, beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **options
    )
    peer = getattr(trl, f"{kind}Trainer")(
        model, load_as_saved(base), config, train_dataset=unused, processing_class=load_tokenizer(str(BYTES))
    )
    loss = peer.compute_loss(model.train(), peer.data_collator(rows))
    loss.backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-3)
    return line, peer._metrics["train"]


SLOWLY = {"beta": 0.3, "learning_rate": 3e-4, "max_grad_norm": 0, "schedule": "constant", "batch_size": 8}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"length_normalized": True}, {"loss_type": ["sigmoid_norm"]}),
        ({"sft_weight": 0.4, "microbatch_tokens": 150}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]}),
    ],
    ids=["plain", "normalised", "with the SFT term"],
)
def test_dpo_has_the_loss_and_gradients_of_trl(ready, data, family, tmp_path, ours, theirs):
    run = ready(data["pairs"].url, **SLOWLY | ours)
    examples = run.batch.items.examples
    found = zip(*sides(examples), sides(examples.rejected)[1], strict=True)
    rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), row, strict=True)) for row in found]
    line, logged = check_against_trl("DPO", run, family("llama"), rows, tmp_path, **theirs)
    if not ours.get("length_normalized"):  # There TRL logs the rewards of sums even so.
        assert line["reward_accuracy"] == logged["rewards/accuracies"][0]
        assert line["reward_margin"] == pytest.approx(logged["rewards/margins"][0], rel=1e-3)


@pytest.mark.parametrize("sign", [1, -1], ids=["z above 0", "z below 0"])
def test_kto_has_the_loss_and_gradients_of_trl_given_the_same_partners(ready, data, family, tmp_path, sign):
    run = ready(data["labelled"].url, **SLOWLY | {"microbatch_tokens": 150})
    examples, mismatched = run.batch.items.examples, run.batch.mismatched.items.examples
    prompts, answers = sides(examples)
    assert sides(mismatched)[0] == prompts
    # With good answers alone, all answers become likelier, and with bad ones less so.
    alike = examples.with_columns(desirable=[sign > 0] * len(examples))
    for _ in range(8):
        run.trainer.step(run.trainer.lay_out(Items(alike, [1] * len(alike))))
    found = zip(prompts, answers, sides(mismatched)[1], examples["desirable"].tolist(), strict=True)
    rows = [dict(zip(("prompt_ids", "completion_ids", "KL_completion_ids", "label"), r, strict=True)) for r in found]
    labels = [row["desirable"] for row in stored_rows(data["labelled"].url, "train")]
    balance = {f"{name}_weight": len(labels) / 2 / labels.count(name == "desirable") for name in CLASSES}
    line, logged = check_against_trl("KTO", run, family("llama"), rows, tmp_path, **balance)
    assert (logged["kl"][0] > 0) == (sign > 0)
    assert line["reward_margin"] == pytest.approx(logged["rewards/margins"][0], rel=1e-3)


def test_a_partner_answers_another_prompt_and_is_the_same_in_any_batch(ready, data):
    run = ready(data["labelled"].url, batch_size=99)
    examples = run.batch.items.examples
    (prompts, answers), partners = sides(examples), sides(run.batch.mismatched.items.examples)[1]
    assert all(prompts[answers.index(partner)] != prompt for prompt, partner in zip(prompts, partners, strict=True))
    assert len(set(map(tuple, partners))) > len(partners) / 3
    alone = run.trainer.lay_out(Items(examples.take([5]), [1])).mismatched.items.examples
    assert sides(alone)[1] == [partners[5]]


METRICS = ("loss", "grad_norm", "reward_margin", "val_loss", "val_reward_margin")
SAME = {"max_steps": 3, "batch_size": None, "global_batch_size": 10, "learning_rate": 1e-3, "sft_weight": 0.2}


def assert_same_curves(found, expected):
    for name in METRICS:
        assert curve(found, name) == pytest.approx(curve(expected, name), rel=2e-3, abs=1e-5), name


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_neither_the_microbatch_nor_sharing_changes_a_run(tune, data, kind):
    whole = tune("whole", data[kind].url, **SAME).out
    assert_same_curves(tune("apart", data[kind].url, microbatch_tokens=1, share_prefixes=False, **SAME).out, whole)


@pytest.mark.slow
def test_the_number_of_ranks_does_not_change_a_run(settings, data, tmp_path):
    """An epoch's last step, and the validation, leave a rank with few rows or none."""
    ways = {"none": {}, "fsdp": {"microbatch_tokens": 150, "lora_rank": 2}}
    cases = [(kind, sharding) for kind in data for sharding in ways]
    runs = [settings(f"{kind}-{way}", sharding=way, **SAME | ways[way]) for kind, way in cases]
    run_on_ranks([data[kind].url for kind, _ in cases], runs, tmp_path)
    for (kind, _), run in zip(cases, runs, strict=True):
        alone = run.model_copy(update={"sharding": "none", "out": f"{run.out}-alone"})
        assert_same_curves(run.out, train(data[kind].url, None, alone).out)


@pytest.mark.parametrize("start", ["merged", "adapter", "dropout", "recurrent", "4 bits"])
def test_the_first_dpo_loss_is_ln_2_and_then_it_falls(tune, data, family, tmp_path, start):
    if start in ("merged", "adapter"):
        model = Path(tune("sft", lora_rank=2, max_steps=2).out, "adapter" if start == "adapter" else "")
    elif start == "dropout":
        model = save_family("llama", tmp_path / "base", attention_dropout=0.5)
    else:
        model = family("falcon_h1" if start == "recurrent" else "llama")
    values = {"lora_rank": 2, "load_in_4bit": start == "4 bits", "learning_rate": 3e-3, "max_steps": 3}
    result = tune(url=data["pairs"].url, model=model, **values)
    assert [curve(result.out)[0], result.val_loss_before] == pytest.approx([LN_2] * 2, abs=1e-4 if ON_GPU else 1e-6)
    assert result.val_loss < LN_2 - 0.001


def test_the_default_rates_are_those_for_preferences(ready, data):
    for kind, rank, rate in (("pairs", None, 1e-6), ("labelled", 2, 1e-5)):
        assert ready(data[kind].url, learning_rate=None, lora_rank=rank).trainer.learning_rate(0) == rate


def copy_of(built, tmp_path):
    return str(shutil.copytree(built.url, tmp_path / "data", ignore=shutil.ignore_patterns("scores")))


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_a_killed_run_resumes_exactly_with_its_reference_or_without(tune, data, scored, tmp_path, kind):
    values = {"url": copy_of(data[kind], tmp_path), "max_steps": 9, "checkpoint_every": 4, "keep_checkpoints": 3}
    values["learning_rate"] = 1e-3
    out = Path(tune(**values).out)
    whole, losses, first_time = weights(out), curve(out), sum(scored)
    for has_reference in (True, False):
        for step in (8, 9):
            shutil.rmtree(out / "checkpoints" / f"step-{step:08d}")
        scored.clear()
        if not has_reference:
            shutil.rmtree(tmp_path / "data" / "scores")
        assert tune(**values).resumed_from == 4
        assert sum(scored) == (0 if has_reference else first_time)
        if not ON_GPU:
            assert curve(out) == losses
            torch.testing.assert_close(weights(out), whole, atol=0, rtol=0)


def test_a_short_run_scores_only_its_rows(tune, data, scored, tmp_path):
    values, validation = {"url": copy_of(data["pairs"], tmp_path), "learning_rate": 1e-4}, len(data["pairs"].val)
    tune(max_steps=2, **values)
    assert scored == [2 * 8, 2 * validation]
    assert tune(max_steps=3, **values).resumed_from == 2
    assert scored == [2 * 8, 2 * validation, 2 * 4]


def test_the_reference_is_what_sft_score_stored_for_that_model_and_precision(ready, data, family, scored, tmp_path):
    url = copy_of(data["pairs"], tmp_path)
    assert score_dataset(url, family("llama"), precision="fp32").scored == len(data["pairs"].rows)
    for change in ({}, {"lora_rank": 2}, {"precision": "bf16"}, {"model": family("qwen3")}):
        scored.clear()
        ready(url, max_steps=1, **change)
        assert bool(scored) == bool(change.keys() & {"precision", "model"})


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (None, {"objective": "dpo"}, "needs a dataset of kind pairs, and this one is of kind sft"),
        (None, {"beta": 0.5}, "beta is a setting of DPO and KTO.*--kind pairs"),
        ("pairs", {"objective": "sft", "beta": 0.5}, "beta is a setting of DPO and KTO, and the objective is sft"),
        ("pairs", {"objective": "kto"}, "--kind labelled"),
        ("labelled", {"objective": "sft"}, "--kind sft"),
    ],
)
def test_an_objective_that_the_dataset_cannot_give_is_refused(tune, small, data, kind, values, message):
    with pytest.raises(SftError, match=message):
        tune(url=data[kind].url if kind else small.url, **values)


def test_sft_on_pairs_learns_the_chosen_answers_and_does_not_resume_as_dpo(tune, data, family):
    result = tune(url=data["pairs"].url, objective="sft", max_steps=1)
    expected = loss_of(load_as_saved(family("llama")), stored_rows(data["pairs"].url, "val"))
    assert result.val_loss_before == pytest.approx(expected, rel=1e-4)
    with pytest.raises(SftError, match="the objective was sft and is now dpo"):
        tune(url=data["pairs"].url)


def log_probs(model, rows, prefix=""):
    """The sum for each row, and the number of its targets."""
    rows = [{name: row[prefix + name] for name in ("input_ids", "labels")} for row in rows]
    counts = torch.tensor([sum(label >= 0 for label in row["labels"]) for row in rows])
    return -torch.tensor([loss_of(model, [row]) for row in rows]) * counts, counts


def test_an_evaluation_counts_how_often_the_chosen_answer_wins(tune, data, family):
    url, base = data["pairs"].url, family("llama")
    out, rows = tune(url=url, max_steps=2, learning_rate=1e-4).out, stored_rows(url, "val")
    (chosen, lengths), (rejected, other_lengths), (chosen_before, _), (rejected_before, _) = (
        log_probs(load_as_saved(model), rows, prefix) for model in (out, base) for prefix in ("", "rejected_")
    )
    expected = {
        "loss": -chosen.sum() / lengths.sum(),
        "chosen_wins": (chosen / lengths > rejected / other_lengths).float().mean(),
        "margin": chosen.sum() / lengths.sum() - rejected.sum() / other_lengths.sum(),
        "reward_accuracy": (chosen - chosen_before > rejected - rejected_before).float().mean(),
    }
    options = {"generations": 0, "precision": "fp32"}
    alone = evaluate(url, f"{out}/checkpoints/step-00000002", **options)
    compared = evaluate(url, out, against=base, **options)
    for (scores,) in (alone.sources.values(), compared.sources.values()):
        assert scores.by_metric() == pytest.approx({name: value.item() for name, value in expected.items()}, abs=1e-4)
        assert scores.reward_accuracy == pytest.approx(curve(out, "val_reward_accuracy")[-1])
    assert compared.comparison["margin"].verdict == "better"
    assert compared.comparison.keys() == {"loss", "chosen_wins", "margin"}


def test_an_evaluation_of_labelled_rows_takes_no_bad_answer_for_a_reference(build, family):
    url = build(list(map(pair, range(4))), BYTES, kind="labelled", template="plain", val_fraction=1).url
    model = family("llama")
    result, rows = evaluate(url, model, max_new_tokens=2, precision="fp32"), stored_rows(url, "val")
    (scores,), good = result.sources.values(), [row for row in rows if row["desirable"]]
    assert scores.loss == pytest.approx(loss_of(load_as_saved(model), good), rel=1e-4)
    assert ["please" in each.reference for each in result.generations] == [True] * len(good)
    assert {"chosen_wins", "margin"} <= scores.by_metric().keys() - {"reward_accuracy"}


@pytest.mark.parametrize("kind", ["sft", "pairs", "labelled"])
def test_a_weight_of_2_gives_the_loss_and_gradients_of_the_row_twice(tune, build, kind):
    def run(name, records, **options):
        url = build(records, BYTES, kind=kind, template="plain", **options).url
        values = SAME | {"global_batch_size": 99, "sft_weight": 0.2 * (kind != "sft")}
        return tune(name, url, **values).out

    weighted = run("weighted", [pair(n, counts=1 + n % 2) for n in range(5)], loss_weight="counts")
    twice = run("twice", [pair(n) for n in (0, 1, 1, 2, 3, 3, 4)], dedup=False)
    for name in ("loss", "grad_norm"):
        assert curve(weighted, name) == pytest.approx(curve(twice, name), rel=1e-4)
    torch.testing.assert_close(weights(weighted), weights(twice), atol=2e-4, rtol=0)
