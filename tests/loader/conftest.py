import pytest

from tests.support import chats, write_jsonl


@pytest.fixture(scope="module")
def built(build, tmp_path_factory):
    """Two sources in many small blocks, with a few windows in each lane."""
    folder = tmp_path_factory.mktemp("raw")
    sources = [write_jsonl(folder / "a.jsonl", chats(500)), write_jsonl(folder / "b.jsonl", chats(211, 500))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sft_core.store.shards.block_tokens", lambda _: 600)
        return build(sources=sources, template="plain", max_length=96, val_fraction=0.1, max_val=0)
