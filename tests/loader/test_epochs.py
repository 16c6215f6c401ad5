"""An epoch holds every row once, and any batch of it is ready for `model(**batch)`."""

from functools import cache

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from sft_core import open_dataset
from tests.support import BYTES, chat
from tests.train.families import FAMILIES

BATCHINGS = ["padding", "bucketing", "packing", "grouped"]


@pytest.fixture(scope="module")
def of_size(build):
    @cache
    def make(rows):
        records = [chat(f"Q{n}", "A" * (1 + n % 7)) for n in range(rows)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sft_core.store.shards.block_tokens", lambda _: 200)
            return build(records, BYTES, template="plain", max_length=40)

    return make


def rows_in(batch):
    """Each row that has a trained token, as its ids and labels."""
    found = []
    for number, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        if "attention_mask" in batch:
            real = batch["attention_mask"][number] == 1
            found.append((ids[real], labels[real]))
        else:
            starts = (batch["position_ids"][number] == 0).nonzero().flatten()[1:]
            found += zip(ids.tensor_split(starts), labels.tensor_split(starts), strict=True)
    return [(ids, labels) for ids, labels in found if (labels >= 0).any()]


def assert_every_row_once(built, batching, size, world, **options):
    dataset = open_dataset(built.url)
    loaders = [dataset.loader("train", size, batching, rank=rank, world_size=world, **options) for rank in range(world)]
    for _ in range(2):
        ranks = [list(loader) for loader in loaders]
        assert {len(batches) for batches in ranks} == {len(loaders[0])}
        seen = [ids.tolist() for batches in ranks for batch in batches for ids, _ in rows_in(batch)]
        assert sorted(seen) == sorted(row["input_ids"] for row in built.train)


@given(
    rows=st.sampled_from([1, 3, 15, 64, 101]),
    batching=st.sampled_from(BATCHINGS),
    size=st.integers(1, 12),
    world=st.integers(1, 5),
    seed=st.integers(0, 9),
)
@example(rows=15, batching="padding", size=8, world=1, seed=0)
def test_an_epoch_holds_every_row_once(of_size, rows, batching, size, world, seed):
    assert_every_row_once(of_size(rows), batching, size, world, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "batching"), [(1, "padding"), (15, "bucketing"), (15, "packing")])
def test_workers_bring_the_last_step_too(of_size, rows, batching):
    assert_every_row_once(of_size(rows), batching, 2, 2, num_workers=2)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gemma3", "granite", "mistral3", "phi"])
def test_a_packed_batch_gives_the_loss_of_its_rows_alone(of_size, name):
    torch.manual_seed(0)
    model = FAMILIES[name]().eval()
    batch = next(iter(open_dataset(of_size(15).url).loader("train", 2, "packing", num_workers=int(name == "llama"))))
    rows = rows_in(batch)
    assert len(rows) > 3
    counts = [(labels[1:] >= 0).sum() for _, labels in rows]
    losses = [model(input_ids=ids[None], labels=labels[None]).loss for ids, labels in rows]
    expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    torch.testing.assert_close(model(**{key: value.to("cpu") for key, value in batch.items()}).loss, expected)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"bamba"}))  # Its z-loss is over untrained tokens too.
def test_a_rank_with_no_row_has_a_loss_and_gradients_of_zero(of_size, name):
    model, dataset = FAMILIES[name](), open_dataset(of_size(1).url)
    for batching, side in (("padding", "right"), ("bucketing", "left"), ("packing", "right")):
        (batch,) = dataset.loader("train", 2, batching, rank=1, world_size=2, padding_side=side)
        loss = model(**batch).loss
        loss.backward()
        assert loss.item() == 0
        gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        assert gradients
        assert not any(gradient.any() for gradient in gradients)


def test_a_rank_with_no_validation_row_has_a_loss_of_zero(built, model):
    from transformers import AutoModelForCausalLM

    (batch,) = open_dataset(built.url).loader("val", 1, rank=999, world_size=1000)
    assert AutoModelForCausalLM.from_pretrained(model)(**batch).loss.item() == 0
