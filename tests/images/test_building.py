"""How images are found, checked, stored and kept up to date."""

import base64
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
from botocore.exceptions import NoCredentialsError
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from sft_core import SftError, open_dataset
from sft_core.images.paths import FoundImage, ImageRoot
from sft_core.pipeline import archives
from sft_core.store import remote
from sft_core.store.failures import explain
from sft_core.store.storage import Store
from tests.images.vision import data_url, picture, record, typed, upright
from tests.support import ROOT, chats, read_jsonl, sft, write_jsonl

PICTURES = [picture(n) for n in range(3)]
QUESTION, ANSWER = "What is it?", "Noise."


def asking(image, question=QUESTION, answer=ANSWER):
    return {"image": str(image), "messages": typed(f"@{question}", answer)}


def folder_of(tmp_path, count):
    """A file of records, each with a picture beside it."""
    (tmp_path / "in").mkdir(exist_ok=True)
    for n in range(count):
        (tmp_path / "in" / f"{n}.png").write_bytes(picture(n))
    return Path(write_jsonl(tmp_path / "in" / "chat.jsonl", [asking(f"{n}.png") for n in range(count)]))


def bytes_of(built, row):
    """Read with no code of ours, but for the bytes of a file."""
    return [remote.read(f"{built.url}/{i['file']}")[i["offset"] :][: i["size"]] for i in row["images"]]


def members(url):
    return [name for file in Path(url, "images").iterdir() for name in tarfile.TarFile(file).getnames()]


def with_user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": ANSWER}]}


TEXT = {"type": "text", "text": QUESTION}
FORMS = {
    "TRL": lambda path, data: asking(path),
    "TRL, a list": lambda path, data: {"images": [path], "messages": typed(f"@{QUESTION}", ANSWER)},
    "TRL, plain strings": lambda path, data: {
        "images": [path],
        "messages": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}],
    },
    "TRL, a completion": lambda path, data: {
        "image": path,
        "prompt": typed(f"@{QUESTION}"),
        "completion": [{"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}],
    },
    "LLaVA": lambda path, data: {
        "id": "7",
        "image": path,
        "conversations": [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": ANSWER}],
    },
    "LLaMA-Factory": lambda path, data: {
        "messages": [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": ANSWER}],
        "images": [path],
    },
    "Alpaca": lambda path, data: {"instruction": f"<image>{QUESTION}", "output": ANSWER, "images": [path]},
    "a question": lambda path, data: {"photo": path, "question": QUESTION, "answer": ANSWER},
    "OpenAI": lambda path, data: with_user(
        {"type": "image_url", "image_url": {"url": data_url(data), "detail": "low"}}, TEXT
    ),
    "Responses": lambda path, data: with_user({"type": "input_image", "image_url": data_url(data)}, TEXT),
    "Qwen": lambda path, data: with_user({"type": "image", "image": f"file://{path}"}, TEXT),
    "transformers": lambda path, data: with_user({"type": "image", "path": path}, TEXT),
    "Anthropic": lambda path, data: with_user(
        {"type": "image", "source": {"type": "base64", "data": base64.b64encode(data).decode()}}, TEXT
    ),
    "Gemini": lambda path, data: {
        "contents": [
            {
                "role": "user",
                "parts": [{"inlineData": {"mimeType": "image/png", "data": base64.b64encode(data).decode()}}, TEXT],
            },
            {"role": "model", "parts": [{"text": ANSWER}]},
        ]
    },
}


@pytest.fixture(scope="module")
def expected(build, sees):
    return [row["input_ids"] for row in build([record([p], f"@{QUESTION}", ANSWER) for p in PICTURES], sees()).rows]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_builds_the_same_rows_with_no_setting(build, sees, expected, tmp_path, form):
    paths = sorted(folder_of(tmp_path, 3).parent.glob("*.png"))
    names = [str(path) if form == "Qwen" else path.name for path in paths]
    source = write_jsonl(tmp_path / "in" / "chat.jsonl", list(map(FORMS[form], names, PICTURES)))
    built = build(sources=[source], tokenizer=sees())
    assert [row["input_ids"] for row in built.rows] == expected
    assert [bytes_of(built, row) for row in built.rows] == [[data] for data in PICTURES]
    assert not built.manifest.warnings


@pytest.mark.parametrize("column", ["image", "images"])
@pytest.mark.parametrize("saved_as", ["parquet", "arrow"])
def test_datasets_own_files_build_and_keep_no_second_copy(build, sees, expected, tmp_path, column, saved_as):
    cells = [{"bytes": data, "path": "gone.png"} for data in [*PICTURES, b"no image", PICTURES[0][:200]]]
    table = datasets.Dataset.from_dict(
        {
            column: cells if column == "image" else [[cell] for cell in cells],
            "messages": [typed(f"@{QUESTION}", ANSWER)] * 5,
        }
    ).cast_column(column, datasets.Image() if column == "image" else datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "in" / "a.parquet") if saved_as == "parquet" else table.save_to_disk(tmp_path / "in")
    built = build(sources=[tmp_path / "in"], tokenizer=sees())
    assert [row["input_ids"] for row in built.rows] == expected
    assert built.losses == [(4, "invalid_image"), (5, "invalid_image")]
    holders = [path for path in Path(built.url).rglob("*") if path.is_file() and PICTURES[1] in path.read_bytes()]
    assert [path.suffix for path in holders] == [".tar"]


@pytest.mark.parametrize("saved_as", ["jsonl", "csv", "parquet"])
def test_an_imagefolder_builds_with_no_setting(build, sees, expected, tmp_path, saved_as):
    (folder := tmp_path / "receipts" / "train").mkdir(parents=True)
    for number, data in enumerate(PICTURES):
        (folder / f"{number}.png").write_bytes(data)
    records = [{"file_name": f"{n}.png", "question": QUESTION, "answer": ANSWER} for n in range(len(PICTURES))]
    write = getattr(datasets.Dataset.from_list(records), f"to_{saved_as.removesuffix('l')}")
    write(folder / f"metadata.{saved_as}")
    built = build(sources=[folder.parent], tokenizer=sees())
    assert [row["input_ids"] for row in built.rows] == expected
    assert not any("passed over" in warning for warning in built.manifest.warnings)


def test_a_column_of_any_name_and_a_caption_are_mapped(build, sees, expected):
    scans = [{"scan": data_url(data), "question": QUESTION, "answer": ANSWER} for data in PICTURES]
    assert [row["input_ids"] for row in build(scans, sees(), columns={"images": "scan"}).rows] == expected
    captions = [{"image": data_url(data), "text": ANSWER} for data in PICTURES]
    with pytest.raises(SftError, match=r'caption, set columns: \{completion: text\} and prompt: "\{image\}Describe'):
        build(captions, sees())
    built = build(captions, sees(), columns={"completion": "text"}, prompt=f"{{image}}{QUESTION}")
    assert [row["input_ids"] for row in built.rows] == expected


def test_a_tokenizer_that_cannot_see_says_so(build):
    with pytest.raises(SftError, match="no image processor"):
        build([record(PICTURES[:1], "@Hm?", "Ha.")])


def test_images_and_marks_must_match(build, sees):
    records = [
        record(PICTURES[:1], "@Fine?", "Yes."),
        record(PICTURES[:2], "@Two?", "One mark."),
        record(PICTURES[:1], "@@One?", "Two marks."),
        record([], "@None?", "A mark."),
        record(PICTURES[:1], "Unmarked?", "Yes."),
        record(PICTURES[:1], "Draw.", "@"),
        {"images": [None], "messages": typed("@Null?", "Yes.")},
        {"video": "a.mp4", "messages": typed("Moving?", "Yes.")},
    ]
    assert build(records, sees()).losses == [
        *((line, "invalid_image") for line in range(2, 8)),
        (8, "unsupported_content"),
    ]


def bomb(side):
    """A small PNG of so many pixels a side."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    pixels = zlib.compress(bytes((side // 8 + 1) * side))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def bad_files(folder):
    jpeg = picture(0, (200, 200), "JPEG")
    files = {"cut.jpg": jpeg[:-900], "cut.png": PICTURES[0][:-900], "empty.png": b"", "page.jpg": b"<html></html>"}
    files |= {"bomb.png": bomb(40_000), "large.png": bomb(8_008), "program.png": b"%!PS-Adobe-3.0 EPSF-3.0\n"}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    os.mkfifo(folder / "pipe.png")
    with (folder / "huge.png").open("wb") as file:
        file.truncate(8 << 30)
    return [*files, "pipe.png", "huge.png", "missing.png", ".", "http://127.0.0.1:9/a.png"]


def test_each_bad_file_is_one_line_of_the_ledger(build, sees, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    source = folder_of(tmp_path, 1)
    names = bad_files(source.parent)
    built = build(sources=[write_jsonl(source, list(map(asking, ["0.png", *names])))], tokenizer=sees())
    problems = ["cut short", "cut short", "is empty", "not an image", "64,000,000 pixels", "64,000,000 pixels"]
    problems += ["not an image", "is missing", "64 MiB", "is missing", "is missing", "none is ever fetched"]
    assert built.losses == [(line, "invalid_image") for line in range(2, 2 + len(names))]
    for reject, name, problem in zip(built.rejects, names, problems, strict=True):
        assert f'"{name}"' in reject["detail"]
        assert problem in reject["detail"]


@pytest.mark.slow
def test_bad_files_take_little_memory_and_preparing_needs_no_torch(sees, tmp_path):
    source = folder_of(tmp_path, 1)
    write_jsonl(source, list(map(asking, ["0.png", *bad_files(source.parent)])))
    program = f"""
import re, sys
sys.modules["torch"] = None
from sft_core import Recipe
from sft_core.pipeline.prepare import build
summary = build(Recipe(sources=["{source}"], out="{tmp_path}/out", tokenizer="{sees()}", max_reject_fraction=1))
print(summary.records.kept, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    kept, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split())
    assert kept == 1
    assert kilobytes < 600_000


def test_no_path_leaves_the_root_and_many_that_would_stop_the_build_once(build, sees, tmp_path):
    source, secret = folder_of(tmp_path, 9), tmp_path / "in-private" / "secret.png"
    secret.parent.mkdir()
    secret.write_bytes(picture(99))
    (source.parent / "link.png").symlink_to(secret)
    ways = ["../in-private/secret.png", secret, "link.png", f"file://{secret}", "s3://other/secret.png"]
    records = [asking(way, f"Way {n}?") for n, way in enumerate(ways)]
    built = build(sources=[write_jsonl(source, [*records, *read_jsonl(source)])], tokenizer=sees())
    assert built.losses == [(line, "invalid_image") for line in range(1, 6)]
    assert all("image_root" in reject["detail"] for reject in built.rejects)
    with pytest.raises(SftError, match=f'4 records name an image outside .* set image_root: "{secret.parent}"'):
        build(sources=[write_jsonl(source, records[:4])], tokenizer=sees())
    assert "image_root" in sft("preview", source, "--tokenizer", sees(), status=2).stderr
    assert len(build(sources=[source], tokenizer=sees(), image_root=secret.parent).rows) == 4


def test_paths_start_at_the_files_folder_and_then_the_working_directory(build, sees, tmp_path, monkeypatch):
    source = folder_of(tmp_path, 2)
    (tmp_path / "0.png").write_bytes(PICTURES[2])
    monkeypatch.chdir(tmp_path)
    write_jsonl(source, [asking("0.png"), asking("in/1.png")])
    built = build(sources=[source], tokenizer=sees())
    assert [bytes_of(built, row) for row in built.rows] == [PICTURES[:1], PICTURES[1:2]]
    built = build(sources=[source], tokenizer=sees(), image_root=".")
    assert bytes_of(built, built.rows[0]) == PICTURES[2:]


def test_paths_as_other_systems_spell_them_are_found_and_an_empty_cell_is_no_image(build, sees, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "caf\u00e9.png").write_bytes(PICTURES[0])
    paths = ["in/caf\u00e9.png", "in\\caf\u00e9.png", " in/caf\u00e9.png ", "in/cafe\u0301.png", ""]
    records = [{"image": path, "question": f"What is {n}?", "answer": "A cup."} for n, path in enumerate(paths)]
    built = build(sources=[write_jsonl(tmp_path / "chat.jsonl", records)], tokenizer=sees())
    assert [bytes_of(built, row) for row in built.rows] == [*[PICTURES[:1]] * 4, []]
    assert not built.manifest.sources["chat"].unused_fields


@pytest.mark.parametrize("column", ["file_name", "photo"])
def test_an_oddly_named_file_in_a_column_of_images_is_an_image(build, sees, tmp_path, column):
    names = ["a.png", "b.png ", "9.41\u202fAM.png", "d.jfif", "no extension", "f.scan"]
    for number, name in enumerate(names):
        (tmp_path / name.strip()).write_bytes(picture(number))
    records = [{column: name, "question": QUESTION, "answer": ANSWER} for name in [*names, "gone"]]
    built = build(sources=[write_jsonl(tmp_path / "metadata.jsonl", records)], tokenizer=sees())
    assert [bytes_of(built, row) for row in built.rows] == [[picture(number)] for number in range(len(names))]
    assert built.losses == [(7, "invalid_image")]


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "https://example.com/a.jpg?w=3"])
def test_pictures_that_cannot_be_used_never_leave_a_question_without_them(build, sees, name):
    with pytest.raises(SftError, match="invalid_image"):
        build([{"photo": name, "question": QUESTION, "answer": ANSWER}], sees())


def test_a_file_url_is_unquoted(build, sees, tmp_path):
    (tmp_path / "my pic.png").write_bytes(PICTURES[0])
    records = [asking((tmp_path / "my pic.png").as_uri()), asking(f"file://{tmp_path}/%00.png")]
    built = build(sources=[write_jsonl(tmp_path / "chat.jsonl", records)], tokenizer=sees())
    assert ([bytes_of(built, row) for row in built.rows], built.losses) == ([PICTURES[:1]], [(2, "invalid_image")])


def test_a_picture_in_a_message_and_in_a_column_is_shown_once(build, sees, expected):
    urls = list(map(data_url, PICTURES))
    records = [with_user({"type": "image", "image": url}, TEXT) | {"images": [url]} for url in urls]
    built = build([*records, records[0] | {"images": urls[1:2]}], sees())
    assert [row["input_ids"] for row in built.rows] == expected
    assert built.losses == [(4, "invalid_image")]


def test_a_prompt_puts_each_picture_where_it_names_it(build, sees):
    first, second, third = map(data_url, PICTURES)
    records = [{"image_1": first, "image_2": second, "reference_image": third, "answer": ANSWER}]
    built = build(records, sees(), prompt="{image_2} or {image_1}, beside {reference_image}? Or {image_2}?")
    assert bytes_of(built, built.rows[0]) == [PICTURES[n] for n in (1, 0, 2, 1)]
    built = build([{"image": cell, "answer": ANSWER} for cell in (first, "")], sees(), prompt="{image}Describe this.")
    assert built.losses == [(2, "invalid_image")]


def test_in_a_binary_column_an_empty_value_is_a_bad_file_and_a_null_is_no_image(build, sees, tmp_path):
    table = {"image": [PICTURES[0], b"", None], "question": [QUESTION] * 3, "answer": [ANSWER] * 3}
    datasets.Dataset.from_dict(table).to_parquet(tmp_path / "a.parquet")
    built = build(sources=[tmp_path / "a.parquet"], tokenizer=sees())
    assert ([bytes_of(built, row) for row in built.rows], built.losses) == ([PICTURES[:1], []], [(2, "invalid_image")])


def test_answers_with_span_masks_about_other_pictures_are_other_targets(build, sees, tmp_path):
    spans = [{"begin_offset": 0, "end_offset": 2, "train": False}, {"begin_offset": 3, "end_offset": 5, "train": True}]
    turns = [{"role": "user", "content": "<image>Hm?"}, {"role": "assistant", "content": ANSWER, "train_detail": spans}]
    records = [
        {"image": data_url(picture(number, (64, 64))), "messages": turns, "split": split}
        for number, split in enumerate(["train", "validation"])
    ]
    built = build(records, sees())
    assert (built.losses, built.summary.splits["val"].rows) == ([], 1)


def test_refused_credentials_stop_the_build_and_leave_no_reject_in_the_cache(build, sees, tmp_path):
    settings, read = {"sources": [folder_of(tmp_path, 3)], "tokenizer": sees(), "out": tmp_path / "out"}, remote.read

    def refusing(url, *arguments):
        if url.endswith("1.png"):
            raise explain("s3://bucket/1.png", NoCredentialsError())
        return read(url, *arguments)

    with mock.patch.object(remote, "read", refusing), pytest.raises(SftError, match="No access"):
        build(**settings)
    assert len(build(**settings).rows) == 3


def test_a_scan_that_processors_would_clip_to_white_is_rejected(build, sees, tmp_path):
    source, scan = folder_of(tmp_path, 1), Image.new("I;16", (64, 64), 9000)
    scan.save(source.parent / "scan.png")
    assert scan.convert("RGB").getpixel((0, 0)) == (255, 255, 255)
    built = build(sources=[write_jsonl(source, [asking("0.png"), asking("scan.png")])], tokenizer=sees())
    assert built.losses == [(2, "invalid_image")]
    assert "Save it with 8 bits" in built.rejects[0]["detail"]


@given(
    st.lists(st.sampled_from(["..", ".", "", "root", "rooted", "inner", "up", "a.png", "~"]), max_size=6),
    st.sampled_from("/\\"),
)
def test_whatever_is_found_lies_in_the_root(tmp_path_factory, steps, separator):
    base = tmp_path_factory.getbasetemp() / "paths"
    if not base.exists():
        for folder in (base, base / "root", base / "rooted", base / "root" / "inner"):
            folder.mkdir()
            (folder / "a.png").touch()
        (base / "root" / "up").symlink_to(base)
    folders = ImageRoot(folder=str(base / "root")).for_file(f"{base}/root/inner/chat.jsonl", remote.OWN)
    found = folders.find(separator.join(steps))
    assert not isinstance(found, FoundImage) or Path(found.url).resolve().is_relative_to(base / "root")


def test_images_count_for_duplicates_and_each_is_stored_once(build, sees):
    answer = "A long description, " + " ".join(f"word{n}" for n in range(30))
    records = [record([data], "@Describe this.", answer) for data in [*PICTURES, PICTURES[0]]]
    records += [record(PICTURES[:1], "@Describe this.", f"{answer} more"), record(PICTURES[:2], "@@Same?", "No.")]
    records += [record([picture(9)], "@Empty?", " ")]
    built = build(records, sees(), near_dedup=0.7)
    assert built.losses == [(4, "duplicate"), (5, "near_duplicate"), (7, "empty_answer")]
    assert len(members(built.url)) == built.manifest.images.count == 3
    labels = [record([data], "@Colour?", colour) for data, colour in zip(PICTURES, ("red", "blue", "red"), strict=True)]
    assert not next(iter(build(labels, sees()).manifest.sources.values())).checks


@pytest.mark.parametrize("seed", range(3))
def test_no_picture_lies_on_both_sides(build, sees, seed):
    records = [record([picture(n % 30)], f"@Question {n // 30}?", "Yes.") for n in range(60)]
    records += [record([picture(100 + n), picture(3 * n)], "@@Same?", "No.") for n in range(10)]
    built = build(records, sees(), val_fraction=0.5, seed=seed)
    train, val = ({image["hash"] for row in rows for image in row["images"]} for rows in (built.train, built.val))
    assert train.isdisjoint(val)
    assert len(val) > 5


def test_a_short_benchmark_question_matches_only_about_its_own_picture(build, sees, tmp_path):
    benchmark = write_jsonl(tmp_path / "benchmark.jsonl", [{"image": data_url(PICTURES[1]), "question": QUESTION}])
    built = build([record([data], f"@{QUESTION}", ANSWER) for data in PICTURES], sees(), decontaminate=[benchmark])
    assert built.losses == [(2, "contaminated")]


def test_a_text_only_dataset_is_the_same_beside_an_image_processor(build, sees, tmp_path):
    blind = shutil.copytree(sees("qwen3_vl"), tmp_path / "blind")
    (blind / "preprocessor_config.json").unlink()
    source = write_jsonl(tmp_path / "chat.jsonl", chats(5))
    built = [build(sources=[source], tokenizer=model) for model in (blind, sees("qwen3_vl"))]
    assert built[0].summary.version == built[1].summary.version
    assert built[1].manifest.format == 1
    assert "images" not in built[1].rows[0]


def test_replacing_an_image_rebuilds_its_rows_and_few_archives(build, sees, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ARCHIVE_BYTES", 30_000)
    source, out = folder_of(tmp_path, 400), tmp_path / "out"
    (source.parent / "7.png").unlink()

    def again(**settings):
        return build(sources=[source], tokenizer=sees(), near_dedup=0.9, **{"out": out} | settings)

    first = again()
    assert (first.manifest.format, first.losses) == (2, [(8, "invalid_image")])
    assert again().summary.partitions.encoded == 0
    stat = (source.parent / "390.png").stat()
    (source.parent / "390.png").write_bytes(picture(1000))
    os.utime(source.parent / "390.png", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = again()
    assert (second.summary.partitions.encoded, second.summary.partitions.reused) == (1, 2)
    assert bytes_of(second, second.rows[389]) == [picture(1000)]
    assert second.summary.version == again(out=tmp_path / "cold").summary.version != first.summary.version
    before, after = ({file.path for file in built.manifest.archives} for built in (first, second))
    assert len(after - before) <= 3 < len(after) // 10
    changes = sft("diff", out, first.summary.version, second.summary.version).stdout
    assert "1 rows added, 1 removed" in changes
    assert "1 of the removed came back with another image" in changes
    sft("gc", out, "--keep", 1)
    assert len(members(out)) == 399
    (source.parent / "7.png").write_bytes(picture(7))
    assert not again().losses


def test_the_dataset_needs_no_input_and_a_damaged_archive_is_found_and_repaired(build, sees, tmp_path):
    source = Path(write_jsonl(tmp_path / "chat.jsonl", [record([data], "@Hm?", "Ha.") for data in PICTURES]))
    built = build(sources=[source], tokenizer=sees())
    kept = source.rename(tmp_path / "away")
    (whole,) = open_dataset(built.url).loader()
    (archive,) = Path(built.url, "images").iterdir()
    archive.write_bytes(archive.read_bytes().replace(PICTURES[1][50:60], bytes(10)))
    assert archive.name in "".join(sft("verify", built.url, status=2).stderr.split())
    with pytest.raises(SftError, match="is damaged"):
        list(open_dataset(built.url).loader())
    assert (
        build(sources=[kept.rename(source)], tokenizer=sees(), out=built.url).summary.version == built.summary.version
    )
    torch.testing.assert_close(next(iter(open_dataset(built.url).loader())), whole)


def test_images_are_read_from_s3_and_stored_there(build, sees, bucket, tmp_path):
    for path in folder_of(tmp_path, 3).parent.iterdir():
        Store(bucket).write(f"in/{path.name}", path.read_bytes())
    settings = {"sources": [f"{bucket}/in/chat.jsonl"], "tokenizer": sees(), "out": f"{bucket}/out"}
    built = build(**settings)
    assert [bytes_of(built, row) for row in built.rows] == [[data] for data in PICTURES]
    assert len(next(iter(open_dataset(built.url).loader()))["pixel_values"]) == 3
    assert build(**settings).summary.partitions.encoded == 0
    Store(bucket).write("in/1.png", picture(9))
    rebuilt = build(**settings)
    assert bytes_of(rebuilt, rebuilt.rows[1]) == [picture(9)]
    elsewhere = build(
        [asking("0.png"), asking("../out/latest.json"), asking("9.png")], sees(), image_root=f"{bucket}/in"
    )
    assert elsewhere.losses == [(2, "invalid_image"), (3, "invalid_image")]


@pytest.mark.parametrize("kind", ["sft", "pairs"])
def test_an_export_holds_its_images_and_builds_the_same_rows(build, sees, tmp_path, kind):
    source = folder_of(tmp_path, 2)
    prompt = typed("See @ and\n@", "Yes.", "Same?")
    rest = {"completion": "No."} if kind == "sft" else {"chosen": "No.", "rejected": "Yes."}
    write_jsonl(source, [{"images": ["0.png", "1.png"], "prompt": prompt, **rest}])
    built = build(sources=[source], tokenizer=sees(), kind=kind)
    sft("export", source, "--tokenizer", sees(), "--out", tmp_path / "out", "--kind", kind, "--val-fraction", 0)
    shutil.rmtree(source.parent)
    (row,) = build(sources=[tmp_path / "out" / "train.jsonl"], tokenizer=sees(), kind=kind).rows
    assert row | {"origin": "", "source": ""} == built.rows[0] | {"origin": "", "source": ""}


def test_the_sides_of_a_pair_must_show_the_same_picture(build, sees):
    def side(data, answer):
        return with_user({"type": "image", "url": data_url(data)}, TEXT)["messages"][:1] + typed("", answer)[1:]

    records = [{"chosen": side(PICTURES[0], "Yes."), "rejected": side(data, "No.")} for data in PICTURES[:2]]
    assert build(records, sees(), kind="pairs").losses == [(2, "different_prompts")]


def test_preview_inspect_and_the_report_show_images(build, sees, tmp_path):
    source = folder_of(tmp_path, 3)
    shown = sft("preview", source, "--tokenizer", sees(), "--rows", 1).stdout
    assert "1 image" in shown
    assert "<image>×4" in shown
    built = build(sources=[source], tokenizer=sees())
    assert "Images: 3, with" in sft("inspect", built.url).stdout
    (row,) = json.loads(sft("inspect", built.url, "--origin", "chat.jsonl:2", "--json").stdout)["rows"]
    assert row["images"] == [built.rows[1]["images"][0]["hash"]]
    for _ in range(2):
        sft("inspect", built.url, "--report", tmp_path / "report.html")
    _, *sources = (tmp_path / "report.html").read_text().split('src="data:image/jpeg;base64,')
    thumbnails = [Image.open(io.BytesIO(base64.b64decode(text.partition('"')[0]))) for text in sources]
    assert [thumbnail.size for thumbnail in thumbnails] == [upright(data).size for data in PICTURES]


def test_the_stored_sample_opens_whole():
    stored = ROOT / "tests" / "stored" / "images-format-2"
    expected = json.loads((stored / "expected.json").read_text())
    sft("verify", stored / "dataset")
    (batch,) = open_dataset(stored / "dataset").loader("val")
    assert batch.pop("pixel_values").sum((1, 2, 3, 4)).tolist() == pytest.approx(expected.pop("pixel_sums"), abs=1)
    assert {name: batch[name].tolist() for name in expected} == expected
