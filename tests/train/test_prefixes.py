"""Rows that share a prefix are computed as a tree, and get the loss and gradients that they would apart."""

import functools
import itertools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from sft_core.data.examples import Examples
from sft_core.data.model_rows import sum_by_row
from sft_core.loader.batches import Items
from sft_core.train.batching import BatchLayout, lay_out, microbatches
from sft_core.train.distributed import Ranks
from sft_core.train.model import attention
from sft_core.train.model.build import build_model
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.precision import compute_dtype
from sft_core.train.model.spec import ModelSpec
from sft_core.train.objectives.sft import SFT
from sft_core.train.scorer import Scorer
from tests.support import BYTES, chat, curve, messages_of
from tests.train.families import load_as_saved

pytestmark = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
SYSTEM = "You are a careful assistant, who does sums and says no more than it must."


@st.composite
def trees(draw):
    """Each row goes on from some place in an earlier one. It may be a copy of that, or a part of it."""
    rows, random = [[]], np.random.default_rng(draw(st.integers(0, 99)))
    for _ in range(draw(st.integers(1, 6))):
        parent = draw(st.sampled_from(rows))
        row = parent[: len(parent) - draw(st.integers(0, len(parent)))]
        rows.append(row + random.integers(10, 250, draw(st.sampled_from([20, 9, 1, 0])) if row[1:] else 24).tolist())
    ids = np.concatenate(rows[1:]).astype(np.int32)
    trained = random.random(len(ids)) < 0.6
    trained[np.cumsum([len(row) for row in rows[1:]]) - 1] = True
    examples = Examples.of([len(row) for row in rows[1:]], input_ids=ids, labels=np.where(trained, ids, -100))
    return examples.with_columns(loss_weights=random.choice([0.5, 1, 2], len(ids)))


def rows_in(examples):
    return [{name: values.tolist() for name, values in examples.row(row).items()} for row in range(len(examples))]


@pytest.fixture(scope="module")
def models(family):
    @functools.cache
    def get(name):
        ranks = Ranks()
        built = build_model(PretrainedModel(family(name)), ModelSpec(), ranks, compute_dtype("auto", ranks.device))
        return built, load_as_saved(family(name), attn_implementation="eager")

    return get


def apart(model, examples):
    """transformers' own model on each row alone: the weighted loss, and each row's log-probability."""
    total, log_probs = 0, []
    for row in rows_in(examples):
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        losses = functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="none")
        total += losses @ torch.tensor(row["loss_weights"][1:])
        log_probs.append(-losses.sum().item())
    return total, log_probs


def gradients(model):
    found = [parameter.grad.flatten().cpu() for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()
    return torch.cat(found)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"], ids=["llama", "qwen3", "sliding window"])
@settings(max_examples=20)
@given(trees(), st.sampled_from([30, 60, 999]))
def test_a_tree_has_the_loss_and_gradients_of_its_rows_apart(models, name, examples, tokens):
    (built, plain), tolerance = models(name), 0.05 if ON_GPU else 1e-4
    module = built.module
    assert module.paths.share_prefixes
    expected, log_probs = apart(plain, examples)
    expected.backward()
    passes = microbatches(Items(examples, [1] * len(examples)), module.layout(tokens))
    found = sum(module(batch.to(module.device), SFT).total for batch in passes)
    found.backward()
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    ours, theirs = gradients(module), gradients(plain)
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    by_row = sum_by_row(examples, Scorer(module, "tiny", Ranks(), 0).score(examples).log_probs)
    assert by_row.tolist() == pytest.approx(log_probs, rel=tolerance)


@given(trees(), st.sampled_from([1, 16]))
def test_a_token_is_laid_out_once_for_the_rows_that_share_it_and_its_keys_are_its_row(examples, multiple):
    batch, rows = lay_out(examples, BatchLayout(True, multiple=multiple, tree_tokens=999)), rows_in(examples)
    ids, bounds = batch.input_ids[0], batch.tree.key_bounds.tolist()
    keys = [batch.tree.key_places[start:end] for start, end in itertools.pairwise(bounds)]
    assert sorted(ids[places].tolist() for places in keys[: len(rows)]) == sorted(row["input_ids"] for row in rows)
    for places, start, end in zip(keys, batch.bounds, batch.bounds[1:], strict=False):
        assert places[start - end :].tolist() == list(range(start, end))
    assert len(keys) == len(batch.bounds) - 1
    assert all(batch.position_ids[0, places].tolist() == list(range(len(places))) for places in keys[: len(rows)])
    nodes = {tuple(row["input_ids"][:end]) for row in rows for end in range(1, len(row["input_ids"]) + 1)}
    assert len(nodes) <= batch.bounds[len(rows)] <= len(nodes) + 7 * (len(rows) - 1), "under 8 tokens are not shared"


@given(trees(), st.integers(1, 90), st.integers(0, 90), st.booleans())
def test_a_pass_keeps_to_its_limit_and_a_pair_together(examples, tokens, more, as_pairs):
    if as_pairs:
        examples = examples.with_rejected(examples.take(range(len(examples) - 1, -1, -1)))
    passes = microbatches(Items(examples, [1] * len(examples)), BatchLayout(True, tokens, tree_tokens=tokens + more))
    for batch in passes:
        assert batch.example_count == 1 or batch.input_ids.numel() <= tokens + more * batch.shared.any()
    found = [row["input_ids"] for batch in passes for row in rows_in(batch.rows)]
    expected = [row["input_ids"] for row in rows_in(examples)]
    if as_pairs:
        found, expected = zip(found[::2], found[1::2], strict=True), zip(expected, expected[::-1], strict=True)
    assert sorted(found) == sorted(expected)


def test_a_tree_that_does_not_fit_is_cut_where_its_rows_have_least_in_common():
    rows = [[1] * 20 + [branch] * 50 + [leaf] * 10 for leaf in (4, 5) for branch in (2, 3)]
    ids = np.array(rows, np.int32).ravel()
    items = Items(Examples.of([80] * 4, input_ids=ids, labels=ids), [1] * 4)
    assert [batch.input_ids.numel() for batch in microbatches(items, BatchLayout(True, 1, tree_tokens=160))] == [90, 90]


@pytest.fixture(scope="module")
def with_a_system_prompt(build):
    chats = [chat(f"{n} + {n}?", str(2 * n), system=SYSTEM) for n in range(40)]
    return build(chats, BYTES, template="chatml", val_fraction=0.1, max_length=256).url


@pytest.mark.parametrize("values", [{}, {"lora_rank": 2, "gradient_checkpointing": True}])
def test_a_run_shares_by_default_and_has_the_curves_of_one_that_does_not(tune, with_a_system_prompt, values):
    same = {"url": with_a_system_prompt, "batch_size": 6, "precision": "auto", "learning_rate": 1e-3} | values
    shared, plain = tune("shared", **same).out, tune("plain", share_prefixes=False, **same).out
    for name in ("loss", "val_loss", "grad_norm", "tokens"):
        assert curve(shared, name) == pytest.approx(curve(plain, name), rel=0.05 if ON_GPU else 1e-4)
    assert sum(curve(shared, "computed_tokens")) < 0.6 * sum(curve(plain, "computed_tokens"))


@pytest.mark.parametrize(
    ("name", "values", "why"),
    [
        ("falcon_h1", {}, "variable-length attention"),
        ("qwen3_5", {}, "variable-length attention"),
        ("qwen3_moe", {}, "the balance of the experts"),
        ("llama", {"lora_rank": 2, "lora_dropout": 0.1}, "dropout"),
    ],
)
def test_a_model_that_needs_whole_rows_gets_them(ready, family, with_a_system_prompt, name, values, why):
    run = ready(with_a_system_prompt, model=family(name), precision="auto", **values)
    assert [note for note in run.model.notes if note.startswith("A shared prefix is computed") and why in note]
    assert not any(batch.tree for batch in run.batch.microbatches)


@pytest.mark.parametrize(
    ("fault", "note"), [("own branch", "does not see its prefix"), ("all before", "sees another's branch")]
)
def test_a_kernel_that_gets_trees_wrong_is_found_in_bf16_and_training_goes_on(
    tune, with_a_system_prompt, monkeypatch, fault, note
):
    def attend(*arguments, key_places=None, **named):
        if key_places is not None and fault == "own branch":
            named["cu_seq_lens_k"] = named["cu_seq_lens_q"]
        elif key_places is not None:
            named["key_places"] = key_places.clone()
            named["key_places"][named["cu_seq_lens_k"][1:-1]] = named["cu_seq_lens_q"][1:-1].long() - 1
        return attention.attend(*arguments, **named)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, attention.VARLEN, attend)
    with messages_of() as messages:
        out = tune(url=with_a_system_prompt, max_steps=1, precision="bf16").out
    assert [line for line in messages if "A shared prefix is computed for each row" in line and note in line]
    assert curve(out, "computed_tokens") >= curve(out, "tokens")
