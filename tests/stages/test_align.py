import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sft_core import Recipe, SftError
from sft_core.errors import RecordError
from sft_core.pipeline.chunks import write_chunks
from sft_core.stages.parallel import paths
from sft_core.stages.parallel.documents import align
from sft_core.stages.parallel.learning import learn, numbered
from sft_core.stages.parallel.paths import is_kept
from sft_core.stages.parallel.realign import sample_of
from tests.stages.damage import damaged, real_documents, shifted, strict_f1, unrelated
from tests.support import read_jsonl, sft, shared, tokenizer_path, write_jsonl

LANGUAGES = {"src_lang": "Aish", "trg_lang": "Bish"}


def made_up(count, lines, seed=0):
    """Documents in two languages that share no word."""
    draw = random.Random(seed)
    spelled = ["".join(draw.choices("abcdefghijklm", k=draw.randint(2, 8))) for _ in range(400)]
    other = str.maketrans("abcdefghijklm", "nopqrstuvwxyz")
    documents = [[" ".join(draw.choices(spelled, k=draw.randint(4, 22))) for _ in range(lines)] for _ in range(count)]
    return [(src, [" ".join(line.translate(other).split()[::-1]) for line in src]) for src in documents]


def as_record(document):
    return {"src": "\n".join(document[0]), "trg": "\n".join(document[1])}


def aligned_or_none(document, model):
    try:
        return align(*document, model)
    except RecordError:
        return None


@pytest.fixture
def chunk(tmp_path):
    def run(source, **settings):
        source = source if isinstance(source, dict) else write_jsonl(tmp_path / "in.jsonl", map(as_record, source))
        out = tmp_path / "chunks"
        options = {"tokenizer": tokenizer_path("smol"), "template": "vanilla", "max_reject_fraction": 1} | LANGUAGES
        write_chunks(Recipe(sources=[source], out=out, **options | settings), with_origin=True)
        return read_jsonl(out), read_jsonl(f"{out}.rejects") if (tmp_path / "chunks.rejects").exists() else []

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kyoto", "ami", "ntrex"])
def test_real_documents_with_lines_deleted_or_merged_are_repaired(name):
    draw = random.Random(7)
    cases = [case for document in real_documents(name)[:200] if all((case := damaged(document, draw, 0.02))[0])]
    model = learn(sample_of(document for document, _ in cases))
    kept = [(s.src, s.trg) in true for document, true in cases for s in align(*document, model) if is_kept(s)]
    assert sum(kept) >= 0.998 * len(kept)
    assert sum(kept) >= 0.92 * sum(len(true) for _, true in cases)


@pytest.mark.slow
def test_real_documents_stay_whole_and_shifted_and_unrelated_ones_are_caught():
    documents, draw = real_documents("ntrex"), random.Random(7)
    model = learn(sample_of(documents))

    def changes(document):
        return [step for step in align(*document, model) if not (is_kept(step) and step.src == step.trg)]

    assert sum(len(changes(document)) for document in documents) < 0.005 * sum(len(src) for src, _ in documents)
    long_enough = [document for document in documents if len(document[0]) > 5]
    assert sum(bool(changes(shifted(document, draw))) for document in long_enough) >= 0.95 * len(long_enough)
    assert sum(aligned_or_none(pair, model) is None for pair in unrelated(documents)) >= 0.95 * (len(documents) - 1)


@pytest.mark.slow
def test_a_source_does_not_learn_its_own_mistakes():
    documents, draw = real_documents("ntrex"), random.Random(7)
    all_shifted, all_unrelated = [shifted(d, draw) for d in documents if len(d[0]) > 5], unrelated(documents)
    model = learn(sample_of(all_shifted))
    caught = [any(step.src != step.trg for step in align(*document, model)) for document in all_shifted]
    assert sum(caught) >= 0.95 * len(caught)
    model = learn(sample_of(all_unrelated))
    assert sum(aligned_or_none(pair, model) is None for pair in all_unrelated) >= 0.5 * len(all_unrelated)


def test_the_whole_path_on_text_and_berg_with_no_clean_document_to_learn_from():
    records = [record for record in read_jsonl(shared("gold/textberg_de_fr.jsonl")) if record["id"] != "dev"]
    documents = [(record["src"].split("\n"), record["trg"].split("\n")) for record in records]
    model = learn(documents)
    found = [[step[:2] for step in paths.best_path(*numbered(*document, model), model)] for document in documents]
    assert strict_f1(found, [record["gold"] for record in records]) >= 0.88


MODEL = learn(made_up(10, 30))
lines = st.lists(
    st.sampled_from(["", " ", "?", "x" * 300, *made_up(1, 5)[0][0], *made_up(1, 5)[0][1]]), min_size=1, max_size=100
)


@settings(max_examples=40)
@given(src=lines, trg=lines)
def test_a_path_takes_each_line_once_and_in_order(src, trg):
    path = paths.best_path(*numbered(src, trg, MODEL), MODEL)
    assert [n for step in path for n in step.src] == list(range(len(src)))
    assert [n for step in path for n in step.trg] == list(range(len(trg)))
    assert all(0 <= step.probability <= 1 + 1e-6 for step in path)


def test_the_cells_that_are_scored_grow_in_step_with_the_document(monkeypatch):
    cells, window = [], paths._window
    monkeypatch.setattr(
        paths, "_window", lambda src, trg, *more: cells.append(len(src) * len(trg)) or window(src, trg, *more)
    )
    work = []
    for size in (500, 2000):
        document, _ = damaged(made_up(1, size)[0], random.Random(0), 0.02)
        paths.best_path(*numbered(*document, MODEL), MODEL)
        work.append(sum(cells) - sum(work))
    assert work[1] < 4.6 * work[0]


@pytest.mark.slow
def test_kept_and_listed_lines_add_up_and_split_lines_are_joined(chunk):
    documents = made_up(8, 40)
    (src, trg), words = documents[0], documents[0][1][20].split()
    broken = src[:5] + src[6:], [*trg[:20], " ".join(words[:3]), " ".join(words[3:]), *trg[21:]]
    chunks, losses = chunk([broken, *documents[1:]], realign=True, chunk_lines=1)
    own = {(line["src"], line["trg"]) for line in chunks if line["origin"].endswith(":1")}
    assert own == set(zip(src, trg, strict=True)) - {(src[5], trg[5])}
    assert [(loss["reason"], loss["detail"]) for loss in losses] == [("unaligned", f"trg line 6: {trg[5][:60]}")]
    assert "realign: true" in chunk([broken, *documents[1:]])[1][0]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("gap", [10, 200])
def test_a_chunk_never_joins_lines_across_a_long_gap(chunk, gap):
    ((src, trg),) = made_up(1, 600)
    chunks, losses = chunk([(src, trg[:150] + trg[150 + gap :])], realign=True, max_length=100_000)
    assert sorted(line["src"].split("\n") for line in chunks) == sorted([src[:150], src[150 + gap :]])
    assert len(losses) == gap


@pytest.mark.slow
def test_two_text_files_are_realigned_and_cut_into_documents(build, chunk, tmp_path):
    documents = made_up(6, 30)
    src, trg = ([line for document in documents for line in [*document[side], ""]] for side in (0, 1))
    for name, side in (("a.txt", src), ("b.txt", trg[:40] + trg[41:])):
        (tmp_path / name).write_text("\r\n".join(side))
    source = {"path": tmp_path / "a.txt", "trg_path": tmp_path / "b.txt"}
    with pytest.raises(SftError, match="realign: true"):
        chunk(source)
    chunks, losses = chunk(source, realign=True, max_length=100_000)
    assert sorted(int(line["origin"].rpartition(":")[2]) for line in chunks) == [1 + 31 * n for n in range(6)]
    assert [loss["detail"][:12] for loss in losses] == ["src line 41:"]
    assert build(sources=[source], realign=True, val_fraction=0.5, **LANGUAGES).records.read == 6


def test_unrelated_sides_are_rejected_and_count_as_faults(build):
    documents = made_up(12, 20)
    records = list(map(as_record, [(documents[0][0], documents[1][1]), *documents[2:]]))
    assert build(records, realign=True, **LANGUAGES).losses == [(1, "not_a_translation")]
    with pytest.raises(SftError, match="not_a_translation"):
        build(records, realign=True, max_reject_fraction=0.05, **LANGUAGES)


def test_the_version_does_not_depend_on_partitions_or_on_earlier_builds(build, tmp_path, monkeypatch):
    draw, folder = random.Random(0), tmp_path / "raw"
    records = [as_record(damaged(document, draw, 0.05)[0]) for document in made_up(16, 20)]
    folder.mkdir()
    options = {"sources": [folder], "realign": True, "both_directions": True, "chunk_lines": "mixed", **LANGUAGES}
    write_jsonl(folder / "a.jsonl", records[:8])
    build(**options, out=tmp_path / "warm")
    write_jsonl(folder / "b.jsonl", records[8:])
    warm, clean = build(**options, out=tmp_path / "warm"), build(**options)
    assert warm.summary.version == clean.summary.version
    monkeypatch.setattr("sft_core.pipeline.inputs.PARTITION_BYTES", 9000)
    cut = build(**options)
    assert (cut.rows, cut.rejects) == (clean.rows, clean.rejects)


@pytest.mark.parametrize("size", [None, 1, 4, "mixed"])
def test_every_pair_is_in_one_chunk_of_each_direction(chunk, size):
    documents = made_up(3, 120)
    chunks, losses = chunk(documents, both_directions=True, chunk_lines=size, max_length=1500)
    pairs = [pair for document in documents for pair in zip(*document, strict=True)]
    for language, step in (("Aish", 1), ("Bish", -1)):
        own = [line for line in chunks if line["src_lang"] == language]
        found = [
            pair[::step] for line in own for pair in zip(line["src"].split("\n"), line["trg"].split("\n"), strict=True)
        ]
        assert (Counter(found), losses) == (Counter(pairs), [])
    sizes = {line["src"].count("\n") + 1 for line in chunks}
    assert sizes == {size} if size in (1, 4) else max(sizes) > 12
    assert size != "mixed" or {1, 2, 3, 5} < sizes


def test_the_reverse_swaps_the_languages_and_needs_a_prompt_that_names_them(build):
    built = build(
        [{"src": "あ", "trg": "Ah"}], both_directions=True, template="vanilla", prompt="To {trg_lang}: {src} "
    )
    assert built.texts == ["To English: あ Ah<|im_end|>", "To Japanese: Ah あ<|im_end|>"]
    with pytest.raises(SftError, match="which way"):
        build([{"src": "あ", "trg": "Ah"}], both_directions=True, prompt="In English: {src}")


@pytest.mark.parametrize("two_sources", [False, True])
def test_no_repaired_document_lies_on_both_sides_in_either_direction(build, tmp_path, two_sources):
    draw = random.Random(1)
    path = write_jsonl(tmp_path / "a.jsonl", [as_record(damaged(found, draw, 0.1)[0]) for found in made_up(30, 12)])
    sources = [path, {"path": path, "columns": {"src": "trg", "trg": "src"}}] if two_sources else [path]
    built = build(sources=sources, realign=True, both_directions=not two_sources, val_fraction=0.6, **LANGUAGES)
    sides = [Counter(row["origin"] for row in rows) for rows in (built.train, built.val)]
    assert all(sides)
    assert not sides[0] & sides[1]
    assert min((sides[0] + sides[1]).values()) >= 2


def test_the_preview_and_the_report_show_a_repair_side_by_side(build, tmp_path):
    (src, trg), *others = made_up(8, 30)
    source = write_jsonl(
        tmp_path / "a.jsonl", map(as_record, [(src[:3] + src[4:], [*trg[:7], " ".join(trg[7:9]), *trg[9:]]), *others])
    )
    options = "--tokenizer", tokenizer_path("smol"), "--realign", "--both-directions", "--chunk-lines", 2
    shown = sft("preview", source, *options, "--src-lang", "Elvish").stdout
    sft("inspect", build(sources=[source], realign=True, src_lang="Elvish").url, "--report", tmp_path / "report.html")
    for text in (shown, (tmp_path / "report.html").read_text()):
        assert f"4: {trg[3][:12]}" in text.partition("dropped")[2]
        assert f"7: {src[7][:12]}" in text.partition("joined")[2]
