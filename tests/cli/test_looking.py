"""Preview, inspect and the report. What a record holds is shown, and never obeyed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support import chat, chats, sft, tokenizer_path, write_jsonl

SCRIPT = '<script>document.title = "ran"</script><img src="http://127.0.0.1:9/x" onerror="document.title = \'ran\'">'
ESCAPES = "[bold red]markup[/] \x1b]0;title\x07 \x9b31m :smile:"
COLOUR = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}


@pytest.fixture(scope="module")
def hostile(build, tmp_path_factory):
    records = [chat(SCRIPT + ESCAPES, "</pre>" + SCRIPT), {"messages": [{"role": SCRIPT + ESCAPES, "content": "x"}]}]
    path = write_jsonl(tmp_path_factory.mktemp("raw") / "<i>[red]a.jsonl", records)
    return build(sources=[{"path": path, "name": SCRIPT + ESCAPES}], system=SCRIPT)


def test_preview_marks_the_mask_in_text_reads_only_the_start_and_writes_nothing(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["{", chat("Two  spaces", "Yes.\nNo."), *chats(2), "never read"])
    done = sft("preview", path, "--tokenizer", tokenizer_path("smol"), "--rows", 2, "--out", tmp_path / "out")
    assert "schema messages" in done.stdout
    assert "user↵\nTwo··spaces‹<|im_end|>›↵\n‹<|im_start|>›assistant↵\n⟦Yes.↵\nNo.‹<|im_end|>›⟧↵" in done.stdout
    assert re.findall(r"jsonl:(\d)", done.stdout + done.stderr) == ["2", "3", "1"]
    assert list(tmp_path.iterdir()) == [Path(path)]


def test_markup_and_escapes_are_shown_in_a_colour_terminal(hostile):
    path = hostile.manifest.inputs[0].path
    outputs = [
        sft("preview", path, "--tokenizer", tokenizer_path("smol"), env=COLOUR),
        sft("inspect", hostile.url, "--origin", f"{path}:1", env=COLOUR),
        sft("inspect", hostile.url, "--origin", f"{path}:2", env=COLOUR),
        sft("inspect", hostile.url, env=COLOUR | {"COLUMNS": "400"}),
        sft("rejects", hostile.url, env=COLOUR),
    ]
    assert "\x1b[32m</pre>" in outputs[0].stdout
    for done in outputs:
        text = re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr)
        assert "[bold red]markup[/]" in text
        assert ":smile:" in text
        assert not re.search("[\x1b\x07\x9b]", text)
    assert json.loads(outputs[-1].stdout) == hostile.rejects[0]


def test_inspect_lists_versions_and_shows_a_row_by_origin(build, tmp_path):
    source = tmp_path / "a.jsonl"
    old, new = (build(sources=[write_jsonl(source, chats(count))], out=tmp_path / "out") for count in (3, 4))
    described = json.loads(sft("inspect", old.url, "--json", "--version", old.summary.version).stdout)
    assert (described["records"]["read"], described["versions"]) == (3, [new.summary.version, old.summary.version])
    (row,) = json.loads(sft("inspect", new.url, "--origin", "a.jsonl:4", "--json").stdout)["rows"]
    assert row["labels"] == new.rows[3]["labels"]
    assert "is whole" in sft("verify", new.url).stdout
    assert old.summary.version in sft("gc", new.url, "--keep", 1, "--dry-run").stdout
    (tmp_path / "out" / new.manifest.shards[0].path).unlink()
    assert "missing" in sft("verify", new.url, status=2).stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_runs_nothing_loads_nothing_and_fits_a_phone(hostile, tmp_path):
    from playwright.sync_api import sync_playwright

    sft("inspect", hostile.url, "--report", tmp_path / "report.html")
    # Without its content policy, so that the escaping is tested by itself.
    html = re.sub(r"<meta http-equiv[^>]*>", "", (tmp_path / "report.html").read_text("utf-8"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 380, "height": 800}), []
        page.on("request", requests.append)
        page.set_content(html)
        assert (page.title(), requests) == (f"Dataset {hostile.summary.version}", [])
        assert page.locator("script, img").count() == 0
        assert page.locator("pre .t").first.inner_text() == "</pre>" + SCRIPT
        assert "unknown_role" in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        browser.close()
