"""Versions, reuse and repair."""

import gzip
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sft_core import SftError, open_dataset
from sft_core.pipeline import prepare as direct
from sft_core.store.manifest import list_versions, read_manifest
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage, verify
from tests.support import chat, chats, stored_rows, write_jsonl


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    for number in range(10):
        write_jsonl(tmp_path / "raw" / f"{number}.jsonl", chats(20, 20 * number))
    return {"sources": [tmp_path / "raw"], "out": tmp_path / "out", "val_fraction": 0.1}


def work(built):
    return built.summary.partitions.encoded, built.summary.partitions.reused


def test_one_new_file_is_all_that_is_encoded_and_the_version_is_a_clean_builds(build, raw, tmp_path):
    first = build(**raw)
    write_jsonl(tmp_path / "raw" / "5a.jsonl", chats(20, 190))
    second = build(**raw)
    assert (work(first), work(second)) == ((10, 0), (1, 10))
    clean = build(**raw | {"out": tmp_path / "clean"})
    assert second.summary.version == clean.summary.version != first.summary.version
    assert second.manifest == clean.manifest
    assert stored_rows(first.url, "train", first.summary.version) == first.train
    third = build(**raw)
    assert (work(third), third.summary.published, second.summary.published) == ((0, 11), False, True)


def test_one_edited_byte_is_noticed_with_size_and_time_kept(build, raw, tmp_path):
    first, path = build(**raw), tmp_path / "raw" / "3.jsonl"
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"plus", b"plux", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = build(**raw)
    assert work(second) == (1, 9)
    assert second.summary.version != first.summary.version


def test_the_split_and_weights_encode_nothing_and_the_template_encodes_everything(build, raw):
    build(**raw)
    changed = raw | {
        "sources": [{"path": raw["sources"][0], "weight": 2}],
        "seed": 1,
        "val_fraction": 0.3,
        "dedup": False,
    }
    assert work(build(**changed)) == (0, 10)
    assert work(build(**raw, template="chatml")) == (10, 0)


def test_an_unchanged_input_on_s3_is_not_downloaded(build, bucket, proxy):
    Store(bucket).write("raw/a.jsonl", b'{"text": "Some words."}\n')
    settings = {"sources": [f"{bucket}/raw"], "out": f"{bucket}/out", "read": False}
    first = build(**settings)
    assert proxy.downloaded("raw")
    proxy.requests.clear()
    assert build(**settings).version == first.version
    assert proxy.downloaded("raw") == proxy.downloaded("shards") == 0
    Store(bucket).write("raw/a.jsonl", b'{"text": "More words."}\n')
    assert build(**settings).version != first.version


@pytest.mark.parametrize("step", ["encode_partitions", "write_shard"])
def test_an_input_that_changes_during_a_run_is_noticed(build, raw, tmp_path, monkeypatch, step):
    real = getattr(direct, step)

    def meddle(job):
        write_jsonl(tmp_path / "raw" / "9.jsonl", chats(5))
        return real(job)

    monkeypatch.setattr(direct, step, meddle)
    with pytest.raises(SftError, match=r"9\.jsonl changed while"):
        build(**raw)
    assert not list_versions(Store(raw["out"]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip", "parquet"])
def test_rows_and_origins_do_not_depend_on_where_partitions_and_shards_are_cut(build, tmp_path, monkeypatch, kind):
    path, records = tmp_path / "data", [*chats(30), chat("long " * 300, "a"), *chats(30, 25)]
    write_jsonl(path, ["", *records[:40], "{", "", *records[40:]])
    if kind == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes()))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=7)
    whole = build(sources=[path])
    monkeypatch.setattr("sft_core.stages.shard.SHARD_TOKENS", 500)
    monkeypatch.setattr("sft_core.stages.shard.block_tokens", lambda _: 1)
    monkeypatch.setattr("sft_core.stages.ingest.files.spool._BATCH_ITEMS", 5)
    for size in (97, 400, len(write_jsonl(tmp_path / "one", records[:1])) + 1):
        monkeypatch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", size)
        cut = build(sources=[path])
        assert (cut.rows, cut.rejects) == (whole.rows, whole.rejects)
        assert min(cut.summary.partitions.encoded, len(cut.manifest.shards)) > 1


DAMAGE = {
    "checksum differs": lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "should have": lambda data: data[:-9],
    "missing": None,
}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "s3"])
def test_verify_finds_damage_and_the_next_build_repairs_it(build, raw, request, place):
    if place == "s3":
        raw["out"] = request.getfixturevalue("bucket")
    built = build(**raw)
    store, manifest = Store(built.url), built.manifest
    for file in (manifest.shards[0], manifest.tokenizer.files[0]):
        for problem, damage in DAMAGE.items():
            store.write(file.path, damage(store.read(file.path))) if damage else store.remove([file.path])
            ((name, found),) = verify(store, manifest).items()
            assert (name, problem in found) == (store.url(file.path), True)
            assert build(**raw, read=False).version == manifest.version
            assert verify(store, manifest) == {}


def test_a_damaged_cache_or_manifest_is_rebuilt(build, raw):
    first = build(**raw)
    out = Path(first.url)
    for path in [
        *sorted(out.glob("cache/*.0"))[:2],
        *out.glob("shards/*"),
        *out.glob("manifests/*"),
        out / "latest.json",
    ]:
        path.write_bytes(b"x" * 9 + path.read_bytes()[9:])
    with pytest.raises(SftError, match="damaged"):
        open_dataset(out)
    assert build(**raw).rows == first.rows


def test_an_unknown_format_is_refused_and_not_overwritten(build, raw):
    out = Path(build(**raw).url)
    (out / "latest.json").write_text('{"format": 2}')
    for action in (lambda: read_manifest(Store(out)), lambda: build(**raw)):
        with pytest.raises(SftError, match=r"format 2.*Upgrade"):
            action()


def test_edits_that_change_no_row_keep_the_version_and_their_cache_survives_gc(build, tmp_path):
    def run(note, columns):
        source = write_jsonl(tmp_path / "a.jsonl", [{"q": "Why?", "a": "So.", "note": note}])
        return build(sources=[source], out=tmp_path / "out", columns=columns)

    columns = {"prompt": "q", "completion": "a"}
    assert run(1, columns).summary.version == run(2, dict(reversed(columns.items()))).summary.version
    collect_garbage(Store(tmp_path / "out"), 1)
    assert work(run(2, columns)) == (0, 1)
