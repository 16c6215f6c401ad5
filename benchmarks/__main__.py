"""`make bench`, or `python -m benchmarks [NAME[:SIZE[:FAMILY]] ...]`."""

import os
import sys
import tempfile

from benchmarks import (
    chunk,
    dpo,
    generate,
    images,
    loader,
    prefixes,
    prepare,
    scale,
    scores,
    settings,
    suspects,
    train,
    train_gpu,
)
from tests.servers import QUIET
from tests.support import ROOT

BENCHMARKS = {
    "prepare": lambda folder, megabytes=50, family="smol": prepare.run(folder, int(megabytes), family),
    "script": lambda folder, megabytes=100: prepare.run_script(folder, int(megabytes)),
    "start": lambda folder, family="qwen": prepare.run_start(folder, family),
    "litdata": lambda folder, megabytes=100: loader.run_litdata(folder, int(megabytes)),
    "diff": lambda folder, megabytes=1000: scale.run_diff(folder, int(megabytes)),
    "rejects": lambda folder, lines=1_000_000: scale.run_rejects(folder, int(lines)),
    "images": lambda folder, count=1000: images.run(folder, int(count), with_peer=True),
    "images-memory": lambda folder, count=10_000: images.run(folder, int(count), with_peer=False),
    "chunk": chunk.run,
    "realign": chunk.run_realign,
    "loader": lambda folder, megabytes=50: loader.run(folder, int(megabytes)),
    "bounds": lambda folder, megabytes=500: loader.run_bounds(folder, int(megabytes)),
    "forms": lambda folder, megabytes=100: scale.run(folder, int(megabytes)),
    "shaping": lambda folder, megabytes=500: settings.run_shaping(folder, int(megabytes)),
    "overlap": lambda folder, megabytes=500: settings.run_overlap(folder, int(megabytes)),
    "overlap-scale": lambda folder, megabytes=100: settings.run_overlap_scale(folder, int(megabytes)),
    "datatrove": lambda folder, megabytes=100: settings.run_datatrove(folder, int(megabytes)),
    "generate": generate.run,
    "prefixes": lambda folder, steps=4: prefixes.run(folder, int(steps)),
    "dpo": lambda folder, pairs=16: dpo.run(folder, int(pairs)),
    "dpo-accuracy": lambda folder, steps=40: dpo.run_accuracy(folder, int(steps)),
    "score": lambda folder, rows=5000: scores.run_scale(folder, int(rows)),
    "distill": lambda folder, rows=160: scores.run_distill(folder, int(rows)),
    "suspects": suspects.run,
    "train": train.run,
    "train-masters": train.run_masters,
    "train-gpu": train_gpu.run,
    "train-memory": train.run_memory,
    "driver": lambda folder, few=1_000_000, many=10_000_000: scale.run_driver(folder, int(few), int(many)),
    "cluster": lambda folder, megabytes=1000: scale.run_cluster(folder, int(megabytes)),
}


def main(requests: list[str]) -> None:
    if unknown := [request for request in requests if request.partition(":")[0] not in BENCHMARKS]:
        sys.exit(f"There is no benchmark {unknown[0]}. Choose from: {', '.join(BENCHMARKS)}.")
    folder = ROOT / ".cache" / "bench"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # Prefect's database is kept between runs, as a user's is. The first run ever also creates it.
        os.environ.update(QUIET, SFT_CACHE_DIR=scratch, PREFECT_HOME=str(folder / "prefect"))
        for name in ("PREFECT_API_URL", "TOKENIZERS_PARALLELISM"):
            os.environ.pop(name, None)
        for request in requests:
            name, *arguments = request.split(":")
            for line in BENCHMARKS[name](folder, *arguments):
                print(line, flush=True)


main(sys.argv[1:] or ["start", "script", "prepare", "forms", "chunk", "litdata"])
