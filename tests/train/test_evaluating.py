"""`sft eval` on tiny models that have really learnt something."""

import json
import re
import shutil
from pathlib import Path

import pytest

from sft_core import SftError, evaluate, train_model
from tests.support import BYTES, chat, chats, sft, write_jsonl
from tests.train.families import load_as_saved, loss_of


def lamps(numbers):
    return [chat(f"Lamp {n} is {('lit', 'dark')[n % 2]}", ("on", "off")[n % 2]) for n in numbers]


def benchmark_of(build, folder, records, **settings):
    sources = [{"path": write_jsonl(folder / "test.jsonl", records), "split": "val"}]
    return build(tokenizer=BYTES, sources=sources, template="plain", **settings)


@pytest.fixture(scope="module")
def tuned(build, family, tmp_path_factory):
    url, out = build(lamps(range(64)), BYTES, template="plain").url, tmp_path_factory.mktemp("lamps")
    return train_model(url, model=family("llama"), out=out, max_steps=60, learning_rate=0.01).out


@pytest.fixture(scope="module")
def benchmark(build, tmp_path_factory):
    return benchmark_of(build, tmp_path_factory.mktemp("benchmark"), lamps(range(64, 94)))


def test_a_test_file_builds_with_no_complaint_and_is_named_for_eval(tmp_path):
    recipe = {"sources": [{"path": write_jsonl(tmp_path / "test.jsonl", chats(5)), "split": "val"}], "out": "data"}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"tokenizer": str(BYTES), "template": "plain"}))
    done = sft("prepare", "--recipe", "r.yaml", "--direct", "--workers", 1, cwd=tmp_path)
    assert "warning" not in done.stderr
    assert "Next: sft eval data" in done.stdout


def test_two_models_get_paired_differences_and_verdicts(benchmark, tuned, family, tmp_path):
    flags = "--model", tuned, "--against", family("llama"), "--max-new-tokens", 8
    result = json.loads(sft("eval", benchmark.url, *flags, "--json", "--report", tmp_path / "r.html").stdout)
    ours, theirs = result["sources"]["test"], result["against"]["sources"]["test"]
    assert (ours["label"], ours["label_f1"], ours["cut_off"], theirs["label"]) == (1, 1, 0, 0)
    assert theirs["cut_off"] == sum(not each["stopped"] for each in result["against"]["generations"]) > 0
    assert 0.8 < ours["intervals"]["label"][0] < ours["intervals"]["label"][1] == 1
    expected = loss_of(load_as_saved(tuned), benchmark.val) - loss_of(load_as_saved(family("llama")), benchmark.val)
    loss = result["comparison"]["loss"]
    assert loss["low"] < loss["difference"] == pytest.approx(expected, rel=1e-4)
    assert loss["difference"] < loss["high"] < 0 < loss["detectable"]
    assert {name: found["verdict"] for name, found in result["comparison"].items()} == dict.fromkeys(
        ("loss", "stop_rate", "exact_match", "chrf", "label", "label_f1"), "better"
    )
    assert "better" in (tmp_path / "r.html").read_text()
    assert re.search(r"\nlabel +\+100.0% .* 30 +better\n", sft("eval", benchmark.url, *flags).stdout)


def test_a_model_is_neither_better_nor_worse_than_itself_and_alone_has_no_comparison(benchmark, tuned):
    result = evaluate(benchmark.url, tuned, against=Path(tuned, "checkpoints/step-00000060"))
    assert {(found.verdict, found.difference) for found in result.comparison.values()} == {("unclear", 0)}
    assert not {"against", "comparison"} & evaluate(benchmark.url, tuned, generations=0).model_dump().keys()


def test_a_users_metric_gets_the_answer_the_reference_and_the_row(build, tuned, tmp_path):
    records = [record | {"room": f"r{n}"} for n, record in enumerate(lamps(range(100, 104)))]
    url = benchmark_of(build, tmp_path, records, keep=["room"]).url
    (tmp_path / "tools.py").write_text(
        "def even(generated, reference, row):\n"
        "    assert row['origin'] and row['source'] == 'test' and 'Lamp' in row['prompt'] and generated\n"
        "    return (reference == 'on') * (row['room'] in ('r0', 'r2'))\n"
    )
    printed = sft("eval", url, "--model", tuned, "--metric", "tools.py:even", "--json", cwd=tmp_path).stdout
    assert json.loads(printed)["sources"]["test"]["even"] == 0.5

    def length(generated, reference, row):
        return len(reference)

    assert evaluate(url, tuned, metric=length).sources["test"].length == 2.5


def test_answers_are_drawn_from_every_trained_turn(build, tuned, tmp_path):
    url = benchmark_of(build, tmp_path, [chat(f"A{n}", "first", f"B{n}", "second") for n in range(30)]).url
    result = evaluate(url, tuned, generations=30, max_new_tokens=1)
    assert {each.reference for each in result.generations} == {"first", "second"}
    assert all(("first" in each.prompt) == (each.reference == "second") for each in result.generations)
    assert (result.sources["test"].generated, result.sources["test"].rows) == (30, 30)


@pytest.mark.parametrize("change", [{"seed": 1}, {"seed": 2, "system": "Be brief."}], ids=["split", "split and text"])
def test_rows_that_a_model_or_its_base_trained_on_are_left_out_though_that_dataset_is_gone(
    build, tune, family, tmp_path, change
):
    settings = {"sources": [write_jsonl(tmp_path / "sums.jsonl", chats(40))], "template": "chatml", "val_fraction": 0.5}
    first, second = build(tokenizer=BYTES, **settings), build(tokenizer=BYTES, **settings | change)
    child = tune(url=first.url, max_steps=1, lora_rank=2).out
    shutil.rmtree(first.url)
    grandchild = tune("next", url=build(lamps(range(4)), BYTES, template="chatml").url, model=child, max_steps=1).out

    unseen = [row for row in second.val if row["origin"] not in {row["origin"] for row in first.train}]
    for model, against in ((child, None), (f"{child}/adapter", None), (grandchild, None), (child, family("llama"))):
        result = evaluate(second.url, against or model, against=against and model, max_new_tokens=1)
        assert 0 < result.sources["sums"].left_out == len(second.val) - len(unseen) < len(second.val)
        assert {each.origin for each in result.generations} == {row["origin"] for row in unseen}
    assert result.against.sources["sums"].loss == pytest.approx(loss_of(load_as_saved(child), unseen), rel=1e-4)
    assert f"Left out {len(second.val) - len(unseen)} " in result.notes[0]


def test_trained_rows_in_a_test_file_of_another_name_are_left_out_and_none_left_is_an_error(build, tuned, tmp_path):
    result = evaluate(benchmark_of(build, tmp_path, lamps(range(60, 70))).url, tuned, generations=0)
    assert (result.sources["test"].rows, result.sources["test"].left_out) == (6, 4)
    with pytest.raises(SftError, match=r"Every validation row .* was trained on"):
        evaluate(benchmark_of(build, tmp_path, lamps(range(9))).url, tuned)


def test_a_damaged_list_of_trained_rows_stops_and_a_users_file_of_that_name_is_kept(benchmark, tuned, tune, tmp_path):
    path = shutil.copytree(tuned, tmp_path / "copy") / "trained_rows.parquet"
    data = bytearray(path.read_bytes())
    data[200] ^= 1
    path.write_bytes(data)
    with pytest.raises(SftError, match=r"trained_rows\.parquet is damaged"):
        evaluate(benchmark.url, path.parent)
    (tmp_path / "out").mkdir()
    shutil.copy(next(Path(benchmark.url).glob("shards/*")), tmp_path / "out" / path.name)
    with pytest.raises(SftError, match="new --out"):
        tune()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "a", "--model", "b"], "--against"),
        (["--model=a", "--against", "b", "--against", "c"], "two models at a time"),
        (["--model", "a", "--endpoint", "http://127.0.0.1:9"], "--against"),
        (["--model", "a", "--metric", "accuracy"], "label_f1"),
        (["--model", "a", "--metric", "gone.py:score"], "gone.py"),
    ],
)
def test_a_mistake_in_the_command_stops_before_any_model_is_looked_for(benchmark, flags, message):
    assert message in sft("eval", benchmark.url, *flags, status=2).stderr
