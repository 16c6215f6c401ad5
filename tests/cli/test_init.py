"""From an unknown file to a build, in two commands."""

import os
import pty
import subprocess

import pytest
import yaml

from tests.support import ROOT, SFT, chat, sft, stored_rows, tokenizer_path, write_jsonl

FACTS = [{"Setup": f"Mia has {n} hats.", "Q": "How many?", "Solution": str(n), "mood": "very glad"} for n in range(6)]
UNNAMED = [{"left": f"One side {n}", "right": f"The other {n}"} for n in range(6)]


def init(tmp_path, *inputs, status=0):
    return sft("init", *inputs, "--tokenizer", tokenizer_path("smol"), cwd=tmp_path, status=status)


def recipe_in(folder):
    return yaml.safe_load((folder / "recipe.yaml").read_text("utf-8"))


def test_its_recipe_builds_with_no_warning_and_it_shows_a_row(tmp_path):
    records = [record | {"Setup": record["Setup"] + " She likes each of them very much." * 2} for record in FACTS]
    shown = init(tmp_path, write_jsonl(tmp_path / "a.jsonl", records), ROOT / "examples" / "chat.jsonl").stdout
    assert all(text in shown for text in ("Mia has 0 hats.", "⟦0‹<|im_end|>›⟧", "sft prepare --recipe recipe.yaml"))
    assert recipe_in(tmp_path)["sources"][0]["ignore"] == ["mood"]
    done = sft("prepare", "--recipe", "recipe.yaml", "--direct", "--val-fraction", 0, cwd=tmp_path)
    assert (done.stderr.count("warning"), len(stored_rows(tmp_path / "recipe-dataset", "train")) > 6) == (0, True)


def test_the_next_command_uses_a_recipes_own_training_settings(tmp_path):
    init(tmp_path, ROOT / "examples" / "chat.jsonl")
    (tmp_path / "my recipe.yaml").write_text(yaml.dump(recipe_in(tmp_path) | {"train": {"model": "m", "out": "o"}}))
    shown = sft("prepare", "--recipe", "my recipe.yaml", "--direct", cwd=tmp_path).stdout
    assert "Next: sft train recipe-dataset --recipe 'my recipe.yaml'" in shown


def test_max_length_fits_the_longest_row_within_the_models_positions(tmp_path):
    init(tmp_path, write_jsonl(tmp_path / "a.jsonl", [chat("q", "a")] * 2000 + [chat("q", "word " * 3000)]))
    assert recipe_in(tmp_path)["max_length"] == 4096
    init(tmp_path, write_jsonl(tmp_path / "a.jsonl", [chat("q", "a"), chat("q", "word " * 40_000)]), "--force")
    assert "1 are over the limit" in " ".join((tmp_path / "recipe.yaml").read_text().replace("#", "").split())


def test_with_no_terminal_it_takes_the_likeliest_reading_and_says_so(tmp_path):
    assert "took the likeliest" in init(tmp_path, write_jsonl(tmp_path / "a.jsonl", UNNAMED)).stdout
    assert recipe_in(tmp_path)["sources"][0]["columns"] == {"prompt": "left", "completion": "right"}
    assert "# columns: {prompt: right, completion: left}" in (tmp_path / "recipe.yaml").read_text()


@pytest.mark.slow
def test_on_a_terminal_it_asks(tmp_path):
    ours, theirs = pty.openpty()
    os.write(ours, b"2\n")
    command = [*SFT, "init", write_jsonl(tmp_path / "a.jsonl", UNNAMED), "--tokenizer", tokenizer_path("smol")]
    subprocess.run(command, stdin=theirs, stdout=theirs, cwd=tmp_path, check=True, timeout=120)
    assert b"Which is it?" in os.read(ours, 10_000)
    assert recipe_in(tmp_path)["sources"][0]["columns"] == {"prompt": "right", "completion": "left"}


def test_it_names_an_encoding_that_saves_a_record(tmp_path):
    rows = [f"Q{n},{'Crème' if n == 3 else 'Milk'}" for n in range(30)]
    (tmp_path / "a.csv").write_text("\n".join(["question,answer", *rows]), "cp1252")
    init(tmp_path, "a.csv")
    assert recipe_in(tmp_path)["sources"] == [{"path": "a.csv", "encoding": "cp1252"}]


def test_the_names_of_columns_stay_text_in_the_recipe(tmp_path):
    odd = "x\nout: /elsewhere #"
    init(
        tmp_path,
        write_jsonl(tmp_path / "a.jsonl", [{"left": record["left"], odd: record["right"]} for record in UNNAMED]),
    )
    assert (recipe_in(tmp_path)["out"], recipe_in(tmp_path)["sources"][0]["columns"]["completion"]) == (
        "recipe-dataset",
        odd,
    )


def test_it_overwrites_nothing_and_writes_nothing_for_a_file_that_it_cannot_read(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [chat("<image> What is it?", "A hat.") | {"image": "a.png"}])
    assert "no image processor" in init(tmp_path, source, status=2).stderr
    assert not (tmp_path / "recipe.yaml").exists()
    (tmp_path / "recipe.yaml").write_text("mine")
    assert "--force" in init(tmp_path, write_jsonl(tmp_path / "a.jsonl", UNNAMED), status=2).stderr
    assert (tmp_path / "recipe.yaml").read_text() == "mine"
