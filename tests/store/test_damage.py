"""Each kind of stored file is changed, and cut, in turn. What is read is then right, or refused with a remedy."""

import contextlib
import errno
import random
import re
import shutil
from pathlib import Path

import pytest

from sft_core import SftError, Training, open_dataset
from sft_core.data.rows import as_lists
from sft_core.report.rows import read_rejects, rows_from
from sft_core.store import versions
from sft_core.store.diff import diff
from sft_core.store.lease import lease
from sft_core.store.manifest import list_versions, read_manifest
from sft_core.store.storage import Store
from sft_core.store.upkeep import collect_garbage, verify
from sft_core.train.launch import train
from tests.support import BYTES, ROOT, chats, write_jsonl

KINDS = (
    *("latest.json", "unpublished.json", "manifests/*", "tags/*", "shards/*", "rejects/*", "tokenizers/*/*"),
    *("cache/*.json", "cache/*.0", "cache/*.shard", "cache/*.hashes", "cache/last-partitions", "leases/*.json"),
)


def damages(data, draw):
    """Cut, with a digit changed, with a bit flipped, and replaced."""
    yield data[: draw.randrange(len(data))]
    for digit in draw.sample(found := list(re.finditer(rb"[1-8]", data)), min(2, len(found))):
        yield data[: digit.start()] + bytes([data[digit.start()] + 1]) + data[digit.end() :]
    place = draw.randrange(len(data))
    yield data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
    yield b"5"


def outcome(read):
    try:
        return read()
    except SftError as error:
        assert re.search("Run `|Remove it|Upgrade", str(error)), error  # noqa: PT017
        return None


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_damage_to_a_dataset_is_never_read_and_a_build_repairs_it(build, tmp_path, kind):
    def prepare(count, **options):
        source = write_jsonl(tmp_path / "a.jsonl", [*chats(count), "{"])
        return build(None, BYTES, False, sources=[source], out=out, template="plain", val_fraction=0.2, **options)

    def batches():
        shutil.rmtree(tmp_path / "blocks", ignore_errors=True)
        loader = open_dataset(out).loader("train", 4, cache_dir=tmp_path / "blocks")
        return [{name: values.tolist() for name, values in batch.items()} for batch in loader]

    out, draw = tmp_path / "out", random.Random(kind)
    store, old, new = Store(out), prepare(9).version, prepare(20).version
    versions.tag(store, new, "good")
    prepare(20, dry_run=True)
    collect_garbage(store, 2)
    with lease(store, "build"):
        pristine = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    pristine = {
        path: re.sub(rb'"pid":\d+', b'"pid":4194999', data) for path, data in pristine.items()
    }  # Its owner died.
    readers = [
        batches,
        lambda: read_manifest(store, "good").model_dump(exclude={"inputs"}),
        lambda: list(read_rejects(store, read_manifest(store))),
        lambda: [as_lists(row.tokens) for row in rows_from(store, read_manifest(store), "a.jsonl:3")],
        lambda: diff(store, read_manifest(store, old), read_manifest(store)),
    ]
    expected = [read() for read in readers]
    paths = sorted(path for path in pristine if path.match(f"out/{kind}"))
    assert paths
    for number in range(5):
        for path, data in pristine.items():
            path.write_bytes(data)
        for path in paths:
            path.write_bytes([*damages(pristine[path], draw)][number - 5 if number > 1 else number])
        for read, right in zip(readers, expected, strict=True):
            assert outcome(read) in (right, None)
        if kind.startswith(("shards", "rejects", "tokenizers")):
            assert verify(store, read_manifest(store))
        outcome(lambda: collect_garbage(store, 2, dry_run=True))
        assert prepare(20).version == new
        versions.tag(store, new, "good")
        assert verify(store, read_manifest(store)) == {}
        assert [read() for read in readers[:-1]] == expected[:-1]


def test_a_manifest_with_no_checksum_must_add_up(tmp_path):
    store = Store(shutil.copytree(ROOT / "tests/stored/format-1/dataset", tmp_path / "data"))
    (name,) = store.list("manifests")
    head, _, tail = store.read(name).rpartition(b'"rows":')
    store.write(name, head + b'"rows":1' + tail)
    with pytest.raises(SftError, match="is damaged"):
        open_dataset(store.root)


def test_the_loaders_cache_is_made_again_when_it_is_damaged_during_an_epoch(build, tmp_path):
    loader = open_dataset(build(chats(40), BYTES, template="plain").url).loader("train", 4, cache_dir=tmp_path)
    expected, draw, found = [batch["input_ids"].tolist() for batch in loader], random.Random(0), []
    loader.set_epoch(0)
    for batch in loader:
        found.append(batch["input_ids"].tolist())
        for path in [*tmp_path.glob("*.block"), tmp_path / "usage"]:
            data = path.read_bytes()
            path.write_bytes(draw.choice([data[:20], data[:200] + bytes(len(data[200:]))]))
    assert found == expected


def test_a_damaged_checkpoint_never_gives_wrong_weights(tmp_path):
    with contextlib.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored")):
        stored = ROOT / "tests/stored/checkpoint-format-2/full"
        settings = Training(model="model", out="out", max_steps=4, batch_size=2, learning_rate=0.05, checkpoint_every=2)

        def resume(name, data):
            shutil.rmtree("out", ignore_errors=True)
            Path(shutil.copytree(stored, "out"), name).write_bytes(data)
            return outcome(lambda: train("dataset", None, settings) and Path("out/model.safetensors").read_bytes())

        files = {path.relative_to(stored): path.read_bytes() for path in sorted(stored.glob("checkpoints/*/*"))}
        assert resume(*next(iter(files.items())))
        for name, data in files.items():
            assert [resume(name, damaged) for damaged in damages(data, random.Random(0))] == [None] * 5


def test_gc_frees_a_full_disk(build, tmp_path, monkeypatch):
    def used():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    def write_bytes(path, data):
        if used() + len(data) > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    versions = [build(chats(count), BYTES, template="plain", out=tmp_path).summary.version for count in (50, 3)]
    capacity, write = used(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert sum(collect_garbage(Store(tmp_path), 1).files.values()) == capacity - used() > 0
    assert list(list_versions(Store(tmp_path))) == versions[1:]
