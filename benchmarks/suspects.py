"""`sft suspects` on public data of which a tenth was made wrong, and what excluding the suspects gains."""

import csv
import json
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.train import make_dataset
from sft_core import Recipe, evaluate, find_suspects, prepare, train_model
from tests.support import SHARED, SMOL, write_jsonl

Pairs = list[tuple[str, str]]
_CLEAN_ROWS, _TEXT_ROWS = 200, 400


def _banking() -> tuple[Pairs, Pairs]:
    """Every seventh class by the alphabet, from the first. The method was chosen on those from the fifth."""
    with open(SHARED / "gold" / "banking77_train.csv", newline="", encoding="utf-8") as file:
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    classes = sorted({label for _, label in rows}, key=str.lower)[::7][:10]
    rows = [row for row in dict(rows).items() if row[1] in classes]
    random.Random(0).shuffle(rows)
    return rows[_CLEAN_ROWS:], rows[:_CLEAN_ROWS]


def _instructions() -> Pairs:
    """The last of the file. The method was chosen on others."""
    records = json.loads((SHARED / "gold" / "polite_pairs.json").read_text("utf-8"))
    random.Random(0).shuffle(records)
    return list({f"{r['instruction']}\n{r['input']}".strip(): r["output"] for r in records}.items())[-_TEXT_ROWS:]


def _tf_idf(texts: list[str]) -> np.ndarray:
    """Of words and pairs of words."""
    words = [re.findall(r"\w+", text.lower()) for text in texts]
    terms = [Counter([*each, *pairwise(each)]) for each in words]
    places = {term: place for place, term in enumerate(dict.fromkeys(term for each in terms for term in each))}
    counts = np.zeros((len(texts), len(places)))
    for row, each in enumerate(terms):
        counts[row, [places[term] for term in each]] = list(each.values())
    weighted = np.log1p(counts) * (1 + np.log((1 + len(texts)) / (1 + (counts > 0).sum(0))))
    return weighted / np.linalg.norm(weighted, axis=1, keepdims=True)


def _with_errors(rows: Pairs, kind: str) -> tuple[Pairs, set[int]]:
    draw, answers = random.Random(1), sorted({answer for _, answer in rows})
    changed = set(draw.sample(range(len(rows)), len(rows) // 10))
    others = {answer: [other for other in answers if other != answer] for answer in answers}
    if kind == "nearest":
        vectors, labels = _tf_idf([text for text, _ in rows]), np.array([label for _, label in rows])
        sums = {answer: vectors[labels == answer].sum(0) for answer in answers}
        means = {answer: total / np.linalg.norm(total) for answer, total in sums.items()}
        others = {own: [max(found, key=lambda other: means[own] @ means[other])] for own, found in others.items()}
    return [(text, draw.choice(others[own]) if n in changed else own) for n, (text, own) in enumerate(rows)], changed


def _floor(rows: Pairs, changed: set[int]) -> float:
    """Ridge regression in 5 folds. A row is ranked by how far the best other class is ahead of its own."""
    vectors = _tf_idf([text for text, _ in rows])
    _, labels = np.unique([label for _, label in rows], return_inverse=True)
    products, truth = vectors @ vectors.T, np.eye(labels.max() + 1)[labels]
    predicted = np.zeros_like(truth)
    for fold in range(5):
        held = np.arange(len(rows)) % 5 == fold
        weights = np.linalg.solve(products[~held][:, ~held] + np.eye((~held).sum()), truth[~held])
        predicted[held] = products[held][:, ~held] @ weights
    margins = np.where(truth, -np.inf, predicted).max(1) - predicted[truth == 1]
    return len(changed & set(np.argsort(-margins)[: len(changed)].tolist())) / len(changed)


def _records(rows: Pairs) -> list[object]:
    return [{"prompt": prompt, "completion": answer} for prompt, answer in rows]


def run(folder: Path, kind: str, then: str = "") -> Iterator[str]:
    """`kind` is random, nearest or swapped. With `loop`, a model is then trained with the suspects and one without."""
    rows, clean = (_instructions(), []) if kind == "swapped" else _banking()
    rows, changed = _with_errors(rows, kind)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        url, started = make_dataset(Path(scratch), _records(rows), SMOL), time.perf_counter()
        found = find_suspects(url, SMOL, top=len(changed), report=folder / f"suspects-{kind}.html")
        right = sum(int(suspect.origin.rpartition(":")[2]) - 1 in changed for suspect in found)
        floor = "" if kind == "swapped" else f", against {_floor(rows, changed):.3f} for TF-IDF"
        yield (
            f"{kind}: {right} of {len(found)} suspects in {len(rows):,} rows were changed, a precision of "
            f"{right / len(found):.3f}{floor}. It took {time.perf_counter() - started:.0f} s."
        )
        if then == "loop":
            listed = write_jsonl(Path(scratch, "suspects.jsonl"), [suspect.model_dump() for suspect in found])
            yield from _loop(Path(scratch), rows, clean, listed)


def _loop(scratch: Path, rows: Pairs, clean: Pairs, listed: str) -> Iterator[str]:
    """All suspects are excluded, with no review."""
    sources = [
        {"path": write_jsonl(scratch / f"{split}.jsonl", _records(own)), "split": split}
        for split, own in (("train", rows), ("val", clean))
    ]
    models = {}
    for name, exclude in (("with", []), ("without", [listed])):
        url = prepare(Recipe(sources=sources, out=scratch / name, tokenizer=SMOL, exclude=exclude)).url
        models[name] = train_model(url, model=SMOL, out=f"{url}-model", lora_rank=16, learning_rate=5e-4).out
    result = evaluate(url, models["without"], against=models["with"], generations=len(clean))
    for metric, found in result.comparison.items():
        yield (
            f"  {metric}: {found.score:.3f} without the suspects, and {found.against:.3f} with them. "
            f"The difference is {found.low:+.3f} to {found.high:+.3f}: {found.verdict}."
        )
