"""`sft score` and its store, against the model's own logits for each row alone."""

import json
import shutil
import signal
import sys
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from sft_core import SftError, score_dataset
from sft_core.store import shards
from sft_core.store.storage import Store
from sft_core.train import missing_scores, scorer
from tests.servers import running, wait_for
from tests.support import BYTES, ROOT, chat, chats, messages_of, sft, write_jsonl
from tests.train.families import load_as_saved, loss_of, save_family

pytestmark = pytest.mark.gpu
FP32 = {"precision": "fp32"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_family("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def publish(build, tmp_path, monkeypatch):
    """Versions of one dataset, in blocks of a few rows."""
    monkeypatch.setattr(shards, "block_tokens", lambda _: 1500)

    def make(records, out=tmp_path / "data", **settings):
        sources = [write_jsonl(tmp_path / "chats.jsonl", records)]
        return build(None, BYTES, sources=sources, out=out, template="plain", val_fraction=0.1, max_val=0, **settings)

    return make


def listed(url, model, *options):
    lines = sft("score", url, "--model", model, "--precision", "fp32", "--list", *options).stdout.splitlines()
    return list(map(json.loads, lines))


def counts(url, model, **settings):
    result = score_dataset(url, model, **FP32 | settings)
    return result.scored, result.reused


def files_in(url):
    return sorted(Path(url).glob("scores/*/*.parquet"))


def assert_own_losses(built, model):
    lines, own = listed(built.url, model), load_as_saved(model)
    assert [(line["origin"], line["split"], line["source"], line["tokens"]) for line in lines] == [
        (row["origin"], row["split"], row["source"], sum(label >= 0 for label in row["labels"][1:]))
        for row in built.rows
    ]
    assert [line["loss"] for line in lines] == pytest.approx([loss_of(own, [row]) for row in built.rows], rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "falcon_h1"])
def test_stored_losses_are_the_models_own_for_each_row_alone(publish, tmp_path, name):
    records = [*chats(12), chat("Hi", "Hello.", "And?", "That is all."), {"text": "Plain text."}]
    assert_own_losses(publish(records), save_family(name, tmp_path / name))


def test_a_pair_is_one_row_with_the_loss_of_each_side(publish, llama):
    built = publish([{"prompt": f"{n}?", "chosen": f"{n}.", "rejected": "Never."} for n in range(5)], kind="pairs")
    assert counts(built.url, llama) == (5, 0)
    rejected = [{name: row[f"rejected_{name}"] for name in ("input_ids", "labels")} for row in built.rows]
    expected = [loss_of(load_as_saved(llama), [row]) for row in rejected]
    assert [line["rejected_loss"] for line in listed(built.url, llama)] == pytest.approx(expected, rel=1e-4)


def test_the_top_k_is_plain_parquet_of_at_most_110_bytes_a_token(build, model, tmp_path):
    built = build(chats(100), out=tmp_path)
    score_dataset(built.url, model, top_k=16, **FP32)
    (file,) = files_in(tmp_path)
    assert file.stat().st_size <= 110 * built.manifest.splits["train"].trained_tokens
    assert pl.read_parquet(file)["tokens"].sum() == built.manifest.splits["train"].trained_tokens
    row, stored = built.rows[7], pq.read_table(file).to_pylist()[7]
    is_target = torch.tensor(row["labels"][1:]) >= 0
    log_probs = load_as_saved(model)(torch.tensor([row["input_ids"]])).logits[0, :-1][is_target].log_softmax(-1)
    top = log_probs.topk(16)
    assert stored["top_ids"] == top.indices.tolist()
    torch.testing.assert_close(torch.tensor(stored["top_log_probs"]), top.values, rtol=1e-3, atol=0)
    torch.testing.assert_close(
        torch.tensor(stored["rest_log_prob"]).exp(), 1 - top.values.exp().sum(1), rtol=1e-3, atol=0
    )


def test_a_new_version_pays_only_for_its_new_rows_in_any_order(publish, llama, scored):
    records = chats(200)
    assert counts(publish(records).url, llama) == (200, 0)
    records = [*chats(2, start=900), *(records[n * 37 % 200] for n in range(200))]
    built, _ = publish(records), scored.clear()
    assert (counts(built.url, llama), sum(scored)) == ((2, 200), 2)
    assert_own_losses(built, llama)


def test_copies_are_computed_once_and_a_scored_version_loads_no_model(publish, llama, monkeypatch):
    url = publish(chats(40) * 3, dedup=False).url
    assert counts(url, llama) == (40, 80)
    monkeypatch.setattr("sft_core.train.frozen.build_model", None)
    assert counts(url, llama) == (0, 120)


def test_other_weights_under_the_same_name_reuse_nothing_and_the_same_under_another_reuse_all(publish, tmp_path):
    url, model = publish(chats(5)).url, save_family("llama", tmp_path / "model")
    assert counts(url, model) == (5, 0)
    assert counts(url, shutil.copytree(model, tmp_path / "copy")) == (0, 5)
    assert counts(url, model, precision="bf16") == counts(url, model, config_overrides={"rms_norm_eps": 0.1}) == (5, 0)
    changed = load_as_saved(model)
    changed.lm_head.weight.data[0, 0] += 1
    changed.save_pretrained(model)
    assert counts(url, model) == (5, 0)


def test_a_larger_top_k_serves_a_smaller_one_and_not_the_reverse(publish, llama):
    url = publish(chats(5)).url
    assert [counts(url, llama, top_k=k)[0] for k in (0, 8, 4, 0, 9999, 257)] == [5, 5, 0, 0, 5, 0]


def test_a_changed_byte_is_noticed_and_repaired_and_the_version_stays(publish, llama):
    built = publish(chats(60))
    before = listed(built.url, llama)
    assert "of scores" in sft("verify", built.url).stdout
    damaged = bytearray((file := files_in(built.url)[1]).read_bytes())
    rows = pq.read_metadata(file).num_rows
    damaged[len(damaged) // 2] ^= 1
    file.write_bytes(damaged)
    assert str(file) in sft("verify", built.url, status=2).stderr
    with messages_of() as messages:
        assert counts(built.url, llama) == (rows, 60 - rows)
    assert "is damaged" in messages[0]
    sft("verify", built.url)
    assert listed(built.url, llama) == before
    assert not publish(chats(60)).summary.published


def test_a_list_needs_no_damaged_file_of_a_lower_top_k(publish, llama):
    url = publish(chats(5)).url
    counts(url, llama)
    files_in(url)[0].write_bytes(b"damaged")
    assert len(listed(url, llama, "--top-k", 2)) == 5


def test_gc_keeps_the_scores_of_rows_that_a_kept_version_has_and_no_others(publish, llama):
    url = publish(chats(60)).url
    counts(url, llama)
    old = files_in(url)
    publish(chats(61)[::-1])
    sft("gc", url, "--keep", 1)
    assert counts(url, llama) == (1, 60)
    sft("gc", url, "--keep", 1)
    assert not set(old) & set(files_in(url))
    assert counts(url, llama) == (0, 61)
    publish(chats(50, start=100), force=True)
    sft("gc", url, "--keep", 1)
    assert not files_in(url)


def test_work_is_saved_within_a_block(build, llama, monkeypatch, scored):
    url, score = build(chats(30), BYTES, template="plain").url, scorer.Scorer.score
    monkeypatch.setattr(missing_scores, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(scorer, "_CHUNK_TOKENS", dict.fromkeys(("cpu", "cuda"), 500))
    with monkeypatch.context() as patch:
        patch.setattr(scorer.Scorer, "score", lambda *given: 1 / 0 if len(scored) == 2 else score(*given))
        with pytest.raises(ZeroDivisionError):
            counts(url, llama)
    done = sum(scored)
    assert counts(url, llama) == (30 - done, done)


def test_a_pass_that_does_not_fit_is_halved(publish, llama, monkeypatch):
    run = scorer.without_gradients

    def limited(module, objective, batches):
        if max(batch.input_ids.numel() for batch in batches) > 250:
            raise torch.OutOfMemoryError
        return run(module, objective, batches)

    monkeypatch.setattr(scorer, "without_gradients", limited)
    assert_own_losses(publish(chats(12)), llama)


def test_a_top_k_that_would_not_fit_is_refused_at_once(build, model):
    with pytest.raises(SftError, match=r"The top 49,152 would take up to .* Ask for at most"):
        score_dataset(build(chats(400)).url, model, top_k=10**6)


@pytest.mark.slow
def test_two_ranks_store_what_one_does(publish, llama):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    built = publish(chats(16))
    assert counts(built.url, llama, nproc=2, top_k=3) == (16, 0)
    assert counts(built.url, llama, top_k=3) == (0, 16)
    assert_own_losses(built, llama)


@pytest.mark.slow
def test_kills_at_a_fault_rate_of_a_tenth_lose_nothing(publish, llama, bucket, proxy, tmp_path):
    built, store = publish(chats(300), out=f"{bucket}/data"), Store(f"{bucket}/data")
    command = [
        sys.executable,
        "-m",
        "sft_core",
        "score",
        built.url,
        "--model",
        llama,
        "--precision",
        "fp32",
        "--direct",
    ]
    proxy.failure_rate = 0.1

    def written():
        return {path for method, path, _ in proxy.requests if method == "PUT" and "/scores/" in path}

    for files in (3, 8):
        with running(command, tmp_path / "log", cwd=ROOT) as process:
            wait_for(lambda files=files: len(written()) >= files or process.poll() is not None, "scores", pause=0.005)
        assert process.returncode == -signal.SIGKILL, (tmp_path / "log").read_text()
    kept = sum(pq.read_metadata(pa.BufferReader(store.read(name))).num_rows for name in store.list("scores"))
    assert counts(built.url, llama) == (300 - kept, kept)
    assert 0 < kept < 300
    assert proxy.faults
    proxy.failure_rate = 0
    assert_own_losses(built, llama)
