import gc
import json
import shutil
from itertools import islice
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.corpus import chat_corpus
from sft_core import SftError, open_dataset
from tests.support import chats, shared, write_jsonl

BATCHINGS = ["padding", "bucketing", "packing"]


def sequences(batch):
    """Without the padding that depends on the rest of the batch."""
    masks = batch.get("attention_mask", torch.ones_like(batch["labels"])) == 1
    return [
        (ids[mask].tolist(), labels[mask].tolist())
        for ids, labels, mask in zip(batch["input_ids"], batch["labels"], masks, strict=True)
    ]


def is_trained(sequence):
    return max(sequence[1], default=-100) >= 0


def rows_of(batch):
    if "attention_mask" in batch:
        return [ids for ids, _ in sequences(batch) if ids]
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    pieces = zip(
        batch["input_ids"].flatten().tensor_split(starts), batch["labels"].flatten().tensor_split(starts), strict=True
    )
    return [ids.tolist() for ids, labels in pieces if labels.max() >= 0]


def global_batches(url, world, batching, state=None, steps=None, **options):
    ranks = []
    for rank in range(world):
        loader = open_dataset(url).loader("train", 16 // world, batching, rank=rank, world_size=world, **options)
        if state:
            loader.load_state_dict(state)
        ranks.append([sequences(batch) for batch in islice(loader, steps)])
    return [[each for share in step for each in share if is_trained(each)] for step in zip(*ranks, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("batching", BATCHINGS)
def test_global_batches_are_the_same_at_any_world_size_and_worker_count(built, batching):
    expected = global_batches(built.url, 1, batching)
    assert len(expected) > 10
    for world in (1, 2, 4, 8):
        for workers in (0, 2):
            assert global_batches(built.url, world, batching, num_workers=workers) == expected


@pytest.mark.slow
@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_state_from_any_step_resumes_at_another_world_size(built, batching, monkeypatch):
    monkeypatch.setattr("sft_core.loader.order.WINDOW_BLOCKS", 2)
    loader = open_dataset(built.url).loader("train", 16, batching)
    steps = [(sequences(batch), json.dumps(loader.state_dict())) for _ in range(2) for batch in loader]
    for step in range(len(loader) + 1):
        resumed = global_batches(built.url, (2, 4, 8)[step % 3], batching, json.loads(steps[step][1]), steps=1)
        assert resumed == [steps[step + 1][0]]
    rest = global_batches(built.url, 2, batching, json.loads(steps[2][1]), num_workers=2)
    assert rest == [batch for batch, _ in steps[3 : len(loader)]]


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("world", [1, 3])
def test_training_and_validation_see_each_row_once(built, batching, world):
    for split, stored in (("train", built.train), ("val", built.val)):
        loaders = [open_dataset(built.url).loader(split, 2, batching, rank=r, world_size=world) for r in range(world)]
        ranks = [list(loader) for loader in loaders]
        assert {len(batches) for batches in ranks} == {len(loaders[0])}
        seen = [tuple(row) for batches in ranks for batch in batches for row in rows_of(batch)]
        assert sorted(seen) == sorted(tuple(row["input_ids"]) for row in stored)


def test_ten_rows_on_two_ranks_with_two_workers_and_five_batches_on_two_ranks(build, tmp_path):
    sources = [
        write_jsonl(tmp_path / "t", chats(10)),
        {"path": write_jsonl(tmp_path / "v", chats(5, 10)), "split": "val"},
    ]
    dataset = open_dataset(build(sources=sources).url)
    for split, steps, count in (("train", 5, 10), ("val", 3, 5)):
        ranks = [list(dataset.loader(split, 1, num_workers=2, rank=rank, world_size=2)) for rank in (0, 1)]
        assert list(map(len, ranks)) == [steps, steps]
        seen = [tuple(row) for batches in ranks for batch in batches for row in rows_of(batch)]
        assert len(seen) == len(set(seen)) == count


def test_epochs_advance_by_full_passes_and_a_loaded_place_survives_set_epoch(built, monkeypatch):
    loader = open_dataset(built.url).loader("train", 16)
    assert isinstance(loader, torch.utils.data.DataLoader)
    peeked, state = sequences(next(iter(loader))), loader.state_dict()
    first, second = ([sequences(batch) for batch in loader] for _ in range(2))
    assert (first[0], len(first)) == (peeked, len(loader))
    assert first != second != global_batches(built.url, 1, "padding", seed=1)
    loader.set_epoch(1)
    assert [sequences(batch) for batch in loader] == second
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert [sequences(batch) for batch in loader] == first[1:]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert sequences(next(iter(open_dataset(built.url).loader("train", 8)))) == first[0][8:]


@pytest.mark.parametrize(
    ("name", "value"),
    [("version", "0" * 16), ("seed", 5), ("global_batch_size", 4), ("batching", "packing"), ("format", 2)],
)
def test_a_state_from_other_data_or_settings_is_refused_by_name(built, name, value):
    loader = open_dataset(built.url).loader()
    with pytest.raises(SftError, match=f"{name} .*{value}"):
        loader.load_state_dict(loader.state_dict() | {name: value})


def test_bucketing_pads_less_and_padding_options_reach_the_batches(built):
    def positions(batching, **options):
        return [batch["labels"].shape[1] for batch in open_dataset(built.url).loader("train", 16, batching, **options)]

    assert sum(positions("bucketing")) < 0.85 * sum(positions("padding"))
    assert set(positions("padding", pad_to_max_length=True)) == {96}
    assert {width % 16 for width in positions("padding", pad_to_multiple_of=16)} == {0}


@pytest.mark.parametrize("side", ["right", "left"])
def test_packed_logits_equal_unpacked_ones(built, model, side):
    network = AutoModelForCausalLM.from_pretrained(model)
    batch = next(iter(open_dataset(built.url).loader("train", 4, "packing", padding_side=side)))
    assert (batch["labels"][batch["position_ids"] == 0] == -100).all()
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    assert len(starts) > 3
    assert batch["position_ids"].max() < built.manifest.longest_row
    together = network(**batch).logits.flatten(0, 1).tensor_split(starts)
    for ids, logits in zip(batch["input_ids"].flatten().tensor_split(starts), together, strict=True):
        torch.testing.assert_close(logits, network(ids[None]).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_packing_fills_99_percent_of_positions(build, tmp_path):
    summary = build(sources=[chat_corpus(tmp_path, 50)], read=False)
    batches = len(open_dataset(summary.url).loader("train", 1, "packing"))
    assert summary.splits["train"].tokens / (batches * 2048) >= 0.99


@pytest.mark.slow
def test_the_samsum_contract_holds(build, tmp_path):
    made_up = [{"dialogue": f"A: Is it {n}?\nB: Yes.", "summary": f"It is {n}."} for n in range(14_732)]
    train = {"path": write_jsonl(tmp_path / "train.jsonl", made_up), "split": "train"}
    val = {"path": shared("data/summary_samsum_validation.jsonl"), "split": "val"}
    dataset = open_dataset(build(sources=[train, val], tokenizer="sentencepiece", template="llama2", read=False).url)
    tokenizer, loaders = dataset.tokenizer(), (dataset.loader("train", 8), dataset.loader("val", 1))
    assert list(map(len, loaders)) == [1842, 818]
    closing = tokenizer.encode("a [/INST] ")[-5:]
    for batch in (batch for loader in loaders for batch in loader):
        assert batch.keys() == {"input_ids", "labels", "attention_mask"}
        for ids, labels in sequences(batch):
            assert (ids[0], ids[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
            prompt = labels.count(-100)
            assert (ids[prompt - 5 : prompt], labels[prompt:]) == (closing, ids[prompt:])


@pytest.fixture
def on_s3(built, bucket, proxy):
    from sft_core.store.storage import Store

    for path in Path(built.url).rglob("*"):
        if path.is_file() and "cache" not in path.parts[-2]:
            Store(bucket).upload(path.relative_to(built.url).as_posix(), path)
    return bucket


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_stream_from_s3_and_share_one_download(built, on_s3, proxy, context):
    batches = global_batches(on_s3, 1, "padding", num_workers=2, multiprocessing_context=context)
    assert batches == global_batches(built.url, 1, "padding")
    shards = [shard for shard in built.manifest.shards if shard.split == "train"]
    assert proxy.downloaded("shards") <= sum(shard.size + shard.footer.size for shard in shards)


def test_finding_the_records_on_s3_downloads_a_small_part_of_the_shards_once(built, on_s3, proxy):
    shards = [shard for shard in built.manifest.shards if shard.split == "train"]
    assert len(open_dataset(on_s3).loader("train", 1, "grouped")) == len(built.train)
    first = proxy.downloaded("shards")
    assert first < 3 * sum(shard.footer.size for shard in shards) + sum(shard.size for shard in shards) / 2
    open_dataset(on_s3).loader("train", 1, "grouped")
    assert proxy.downloaded("shards") == first


def test_resuming_does_not_read_what_came_before(built, on_s3, proxy, monkeypatch):
    monkeypatch.setattr("sft_core.loader.order.WINDOW_BLOCKS", 2)
    loader = open_dataset(on_s3).loader("train", 1)
    loader.load_state_dict(loader.state_dict() | {"step": len(loader) - 3})
    assert len(list(loader)) == 3
    assert sum(method == "GET" and "/shards/" in path for method, path, _ in proxy.requests) <= 6


def test_the_disk_cache_stays_under_its_cap_and_survives_damage(built, tmp_path):
    expected = global_batches(built.url, 1, "padding", steps=6)
    for batch, wanted in zip(
        open_dataset(built.url).loader("train", 16, cache_dir=tmp_path / "a", cache_bytes=20_000),
        expected,
        strict=False,
    ):
        assert sequences(batch) == wanted
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("a/*.block")) <= 20_000
    global_batches(built.url, 1, "padding", cache_dir=tmp_path / "b")
    for path in tmp_path.glob("b/*.block"):
        path.write_bytes(bytes(path.stat().st_size))
    assert global_batches(built.url, 1, "padding", steps=6, cache_dir=tmp_path / "b") == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_a_damaged_block_raises_an_error_that_names_the_shard(built, tmp_path, damage, workers):
    shard = shutil.copytree(built.url, tmp_path / "copy") / built.manifest.shards[0].path
    data = shard.read_bytes()
    shard.write_bytes(data[:5000] + (bytes([data[5000] ^ 1]) + data[5001:] if damage == "flipped" else b""))
    if damage == "missing":
        shard.unlink()
    with pytest.raises(SftError, match=f"^The shard .*{shard.name}"):
        list(open_dataset(tmp_path / "copy").loader(num_workers=workers))


def test_left_padding_gives_the_loss_of_right_padding_under_learned_positions(build):
    from transformers import GPT2Config, GPT2LMHeadModel

    dataset = open_dataset(build([*chats(3), {"text": "A plain text, all trained."}], template="plain").url)
    network = GPT2LMHeadModel(GPT2Config(vocab_size=49152, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)).eval()
    right, left = (
        network(**next(iter(dataset.loader("train", 4, padding_side=side)))).loss for side in ("right", "left")
    )
    torch.testing.assert_close(left, right)


def test_few_file_descriptors_give_the_same_batches_and_none_stays_open(built, monkeypatch):
    def epoch():
        return [(sequences(batch), open_blocks()) for batch in open_dataset(built.url).loader("train", 16)]

    def open_blocks():
        return sum(file.path.endswith(".block") for file in psutil.Process().open_files())

    gc.collect()
    before, roomy = open_blocks(), epoch()
    monkeypatch.setattr("resource.getrlimit", lambda _: (4, 4))
    tight = epoch()
    assert [batch for batch, _ in tight] == [batch for batch, _ in roomy]
    assert max(count for _, count in roomy) > before + 1 >= max(count for _, count in tight)
    assert open_blocks() == before
