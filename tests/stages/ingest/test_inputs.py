"""Where files come from: folders, globs, S3, and a loopback stand-in for the Hugging Face Hub."""

import hashlib
import http.server
import json
import re
from urllib.parse import unquote, urlparse

import pytest

from sft_core import SftError
from sft_core.store.storage import Store
from tests import servers
from tests.support import chats, shared, trl_template

FILES = ["a.jsonl", "sub [1]/b.jsonl", "sub [1]/c.JSONL", ".hidden/d.jsonl", "README.md", "notes.bin"]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", "s3"])
def test_files_folders_and_globs_are_found(build, tmp_path, request, place):
    root = str(tmp_path) if place == "local" else request.getfixturevalue("bucket") + "/raw"
    for number, name in enumerate(FILES):
        Store(root).write(name, lines(chats(1, number)))

    def found(path, **settings):
        built = build(sources=[f"{root}{path}"], **settings)
        return [row["origin"].removeprefix(f"{root}/").removesuffix(":1") for row in built.rows], built.summary.warnings

    for _ in range(2):  # The second time, the dataset itself lies inside the folder.
        names, warnings = found("", out=f"{root}/out")
        assert names == FILES[:3]
        assert "notes.bin" in warnings[0]
    assert found("/*.jsonl")[0] == FILES[:1]
    assert found("/s*/*")[0] == FILES[1:3]
    assert found("/sub [1]/b.jsonl")[0] == FILES[1:2]
    for missing in ("/*.csv", "/nothing.jsonl"):
        with pytest.raises(SftError, match="No file matches"):
            found(missing)


def hub(files):
    def entry(path):
        if path not in files:
            return {"type": "directory", "path": path, "oid": "0"}
        return {"type": "file", "path": path, "size": len(files[path]), "oid": hashlib.sha1(files[path]).hexdigest()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, data = unquote(urlparse(self.path).path), 200, b""
            folders = {name.rpartition("/")[0] for name in files} - {""}
            if match := re.fullmatch("/datasets/org/set/resolve/main/(.*)", path):
                data = files[match[1]]
                if wanted := re.findall(r"\d+", self.headers.get("Range", "")):
                    status, data = 206, data[int(wanted[0]) : int(wanted[1]) + 1]
            elif match := re.fullmatch("/api/datasets/org/set/tree/main/?(.*)", path):
                deep = "recursive=true" in self.path.lower()
                inside = [n for n in [*folders, *files] if n.rpartition("/")[0] == match[1] or (deep and not match[1])]
                data = json.dumps(list(map(entry, inside))).encode()
            elif "/paths-info/" in path:
                asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                data = json.dumps(
                    [entry(n) for n in [*folders, *files] if re.search(rf'[="]{n}(&|"|$)', asked)]
                ).encode()
            elif path.startswith("/api/datasets/org/set"):
                data = b'{"id": "org/set", "sha": "0"}'
            else:
                status = 404
            self.send_response(status)
            self.send_header("Content-Length", len(data))
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    return servers.serving(Handler)


def test_a_hub_dataset_gives_its_train_split_unless_pinned_to_val(build, monkeypatch):
    files = {"README.md": b"# Set", "data/train-0.jsonl": lines(chats(3)), "data/test-0.jsonl": lines(chats(2, 3))}
    build(chats(1))  # The tokenizer comes from the real Hub.
    with hub(files) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        built = build(sources=["hf://datasets/org/set", {"path": "hf://datasets/org/set", "split": "val"}])
        assert [row["origin"] for row in built.train] == [
            f"hf://datasets/org/set/data/train-0.jsonl:{n}" for n in (1, 2, 3)
        ]
        assert len(built.val) == 2
        glob = "hf://datasets/org/set/data/*.jsonl"
        assert [len(build(sources=[{"path": glob, "split": side}]).train) for side in (None, "train")] == [3, 5]
        with pytest.raises(SftError, match="is private, or does not exist"):
            build(sources=["hf://datasets/org/other"])


@pytest.mark.slow
def test_each_real_file_builds_with_no_settings_and_balances(build):
    paths = sorted(path for path in shared("data").iterdir() if path.suffix != ".md")
    template = trl_template("qwen2_5")
    summary = build(
        sources=paths,
        tokenizer="qwen",
        template=template,
        max_length=8192,
        max_reject_fraction=0.1,
        dedup=False,
        read=False,
    )
    listed = re.findall(
        r"^\| `(\S+)` \|[^|]*\| ([\d,]+) \|", shared("data/SOURCES.md").read_text("utf-8"), re.MULTILINE
    )
    assert [source.records.read for source in summary.sources.values()] == [
        int(n.replace(",", "")) for _, n in sorted(listed)
    ]
    assert len(summary.sources) == 22
    assert summary.records.rejected == {"too_long": 1}


def test_samsum_gives_the_same_rows_from_csv_and_json_lines(build):
    table, jsonl = (build(sources=[shared(f"data/summary_samsum_validation.{kind}")]).rows for kind in ("csv", "jsonl"))
    assert len(table) == 818
    assert [(row["input_ids"], row["labels"]) for row in table] == [(row["input_ids"], row["labels"]) for row in jsonl]


def test_a_folder_reads_or_names_all_that_could_be_data(build, tmp_path):
    for number, name in enumerate(["license-faq.jsonl", "_extra.jsonl", "state.json", "LICENSE"]):
        (tmp_path / name).write_bytes(lines(chats(1, number)))
    (tmp_path / "dead.jsonl").symlink_to("nowhere")
    (tmp_path / "linked").symlink_to(tmp_path.parent, target_is_directory=True)
    built = build(sources=[tmp_path])
    assert built.records.read == 2
    assert re.findall(r"/([\w.]+?)(?:, |\. )", built.summary.warnings[0]) == ["state.json", "dead.jsonl", "linked"]
