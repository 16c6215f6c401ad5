"""Small corpora in which every frame stage has work that crosses files, and a way to spread their builds."""

import contextlib
import random
from unittest import mock

from tests.support import BYTES, chat, write_jsonl


def tangled(folder, seed, files=3, lines=30):
    """The settings of a recipe with two sources of several files each, and a third that may be pinned."""
    draw, made = random.Random(seed), []

    def prose(words):
        return " ".join(draw.choice("abcdefgh") + draw.choice("aeiou") + draw.choice("klmnpr") for _ in range(words))

    items = [prose(14) for _ in range(4)]

    def texts():
        old = draw.choice(made) if made else [prose(5), prose(30)]
        return draw.choice(
            [
                *([prose(6), prose(draw.randint(25, 60))] for _ in range(5)),
                old,
                [*old[:-1], f"{old[-1]} {prose(1)}"],
                [f"{old[0]} {prose(1)}", *old[1:]],
                [*old[:2], prose(4), prose(9)],
                [old[0].upper(), prose(12)],
                [f"Label {draw.randrange(9)}?", draw.choice(["yes", "no", "maybe"])],
                [f"{draw.choice(items)} {prose(2)}", prose(8)],
            ]
        )

    def record(splits):
        if draw.random() < 0.04:
            return draw.choice(["{broken", chat(prose(3), prose(3), prose(3))])
        made.append(texts())
        marks = {"split": draw.choice(splits)} if splits else {}
        return chat(*made[-1]) | marks | ({"conversation_id": draw.randrange(12)} if draw.random() < 0.2 else {})

    sources = []
    for name, count in {"a": files, "b": files, "c": 1}.items():
        (folder / name).mkdir(parents=True)
        splits = draw.choice([None, None, None, ["train"] * 6 + ["validation", "test"], ["train"] * 6 + ["test"]])
        for number in range(count):
            write_jsonl(folder / name / f"{number}.jsonl", [record(splits) for _ in range(lines)])
        sources.append({"path": str(folder / name)})
    sources[2]["split"] = draw.choice([None, "val", "train"])
    mix = draw.choice([{}, {"tokens": 9_000}, {"tokens": 70_000, "mix_by": "trained-tokens"}])
    sources[0] |= draw.choice([{}, {"share": 0.4}] if mix else [{}, {"weight": 0.6}, {"weight": 2.3}])
    benchmarks = [write_jsonl(folder / f"items-{n}.jsonl", [chat(item, "x") for item in items[n:]]) for n in (2, 0)]
    return mix | {
        "sources": sources,
        "tokenizer": str(BYTES),
        "template": "plain",
        "seed": seed,
        "val_fraction": draw.choice([0.1, 0.4]),
        "max_val": draw.choice([None, 3, 12]),
        "dedup": draw.random() < 0.8,
        "near_dedup": draw.choice([None, 0.6, 0.8, 0.8]),
        "decontaminate": benchmarks[: draw.randrange(3)],
        "reject_on": draw.choice([[], ["conflict"]]),
        "max_reject_fraction": 1,
    }


@contextlib.contextmanager
def spread(part_records, bucket_rows):
    """Makes a small build store its tables, and use its executor as a large one does."""
    with (
        mock.patch("sft_core.pipeline.plan.Plan.is_small", False),
        mock.patch("sft_core.pipeline.selection.DRIVER_RECORDS", 0),
        mock.patch("sft_core.pipeline.selection.PART_RECORDS", part_records),
        mock.patch("sft_core.stages.frames.BUCKET_ROWS", bucket_rows),
        mock.patch("sft_core.store.tables.SMALLEST_FILE", 2000),
    ):
        yield
