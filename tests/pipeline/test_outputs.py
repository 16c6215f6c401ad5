"""`sft chunk` and `sft preview` run the stages of `sft prepare`, and so agree with it."""

import json
from collections import Counter

import pytest

from sft_core import Recipe, SftError
from sft_core.data.rows import as_lists
from sft_core.pipeline.chunks import write_chunks
from sft_core.pipeline.preview import preview
from tests.support import ROOT, chat, chats, read_jsonl, sft, tokenizer_path, write_jsonl


@pytest.mark.slow
def test_sft_chunk_writes_a_seeded_shuffle_and_lists_losses(tmp_path):
    documents = [{"src": f"あ{n}\n" + "長" * 99 + "\nい", "trg": f"a{n}\nlong\nb"} for n in range(20)]
    source = write_jsonl(tmp_path / "v1.2.jsonl", documents)

    def run(*options):
        common = ["--out", tmp_path / "out.v1.jsonl", "--tokenizer", tokenizer_path("smol"), "--max-length", 100]
        common += ["--max-reject-fraction", 0.4]
        return json.loads(sft("chunk", source, *common, "--json", *options).stdout), read_jsonl(
            tmp_path / "out.v1.jsonl"
        )

    (summary, chunks), (_, again), (_, other) = run(), run(), run("--seed", 1, "--with-origin")
    assert summary["records"]["dropped_parts"] == {"line_too_long": 20}
    assert len(read_jsonl(tmp_path / "out.v1.jsonl.rejects")) == 20
    assert chunks == again
    assert ("あ3", "a3") in [(chunk["src"], chunk["trg"]) for chunk in chunks]
    assert [chunk["trg"] for chunk in chunks] != [chunk["trg"] for chunk in other]
    assert Counter(chunk["origin"] for chunk in other) == {f"{source}:{n}": 2 for n in range(1, 21)}


def test_sft_chunk_does_not_overwrite_its_input(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"src": "あ", "trg": "a", "id": 1}])
    with pytest.raises(SftError, match="one of the inputs"):
        write_chunks(Recipe(sources=[source], out=source, tokenizer=tokenizer_path("smol")), False)


def test_sft_chunk_removes_the_duplicates_that_prepare_does_whatever_the_group(build, tmp_path):
    documents = [
        {"src": "あ", "trg": "a", "id": 1},
        {"src": "あ", "trg": "a", "id": 2},
        {"src": "い", "trg": "b", "id": 3},
    ]
    settings = {"sources": [write_jsonl(tmp_path / "a.jsonl", documents)], "columns": {"group": "id"}}
    summary = write_chunks(Recipe(out=tmp_path / "chunks", tokenizer=tokenizer_path("smol"), **settings), False)
    assert summary.chunks == 2
    assert read_jsonl(tmp_path / "chunks.rejects") == build(**settings).rejects != []


def test_sft_chunk_leaves_sides_and_weights_to_the_dataset_and_lists_other_schemas(tmp_path):
    documents = [{"src": f"あ{n}", "trg": f"a{n}"} for n in range(20)]
    sources = [
        {"path": write_jsonl(tmp_path / "a", documents[:15]), "weight": 0.2},
        {"path": write_jsonl(tmp_path / "b", [*documents[15:], chat("q", "a")]), "split": "val"},
    ]
    recipe = Recipe(sources=sources, out=tmp_path / "chunks", tokenizer=tokenizer_path("smol"), val_fraction=0.5)
    assert write_chunks(recipe, False).records.rejected == {"not_parallel": 1}
    chunks = [{side: chunk[side] for side in ("src", "trg")} for chunk in read_jsonl(tmp_path / "chunks")]
    assert sorted(chunks, key=documents.index) == documents


def test_a_preview_shows_the_rows_of_a_build_also_with_the_dataset_inside_the_input(build, tmp_path):
    write_jsonl(tmp_path / "z.jsonl", [*chats(2), {"text": "Some words."}, *read_jsonl(ROOT / "examples/ja_en.jsonl")])
    settings = {"sources": [tmp_path], "out": tmp_path / "data", "max_length": 200}
    built = build(**settings)
    (source,) = preview(Recipe(tokenizer=tokenizer_path("smol"), **settings), 999).sources
    shown = [{"origin": origin} | as_lists(tokens) for origin, tokens in source.rows]
    assert shown == [{name: row[name] for name in ("origin", "input_ids", "labels")} for row in built.rows]
    assert (source.losses, source.ledger.warnings) == ([], [])
