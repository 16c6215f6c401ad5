"""One side of `dpo`: `python -m benchmarks.dpo_epoch sft URL`, or `… trl SETTINGS_JSON FILE.parquet...`."""

import json
import sys
import tempfile
import time

import datasets
import trl

from sft_core import Training, progress
from sft_core.train.distributed import Ranks
from sft_core.train.job import plan_job
from sft_core.train.run import set_up
from tests.support import SMOL


def ours(out: str, url: str) -> dict[str, object]:
    marks, lines = [], []
    progress.listen(lambda event: marks.append(time.perf_counter()) if event.stage == "reference" else None)
    job = plan_job(url, None, Training(model=SMOL, out=out), Ranks())
    _, trainer = set_up(job)
    list(trainer.train(lambda _, line: lines.append(line), lambda: False))
    tokens = {name: sum(line[name] for line in lines) for name in ("tokens", "computed_tokens")}
    return {
        "seconds": time.perf_counter() - marks[0],
        "of which the reference": round(marks[-1] - marks[0]),
        "pairs": job.data.manifest.splits["train"].rows,
        **tokens,
        "losses": [round(line["loss"], 4) for line in lines],
    }


class _OnOurTokens(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *_, **__):
        def split(row):
            start = next(place for place, label in enumerate(row["labels"]) if label >= 0)
            ids = row["input_ids"]
            return {
                "prompt_ids": ids[:start],
                "chosen_ids": ids[start:],
                "rejected_ids": row["rejected_input_ids"][start:],
            }

        return dataset.map(split, remove_columns=dataset.column_names)


def theirs(out: str, settings: str, *files: str) -> dict[str, object]:
    options = {"num_train_epochs": 1, "bf16": False, "use_cpu": True, "max_length": None, "logging_steps": 1}
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True} | json.loads(settings)
    rows = datasets.Dataset.from_parquet(list(files), cache_dir=out)
    trainer = _OnOurTokens(SMOL, args=trl.DPOConfig(out, **options), train_dataset=rows)
    started = time.perf_counter()
    trainer.train()
    losses = [round(line["loss"], 4) for line in trainer.state.log_history if "loss" in line]
    return {"seconds": time.perf_counter() - started, "losses": losses}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps((ours if sys.argv[1] == "sft" else theirs)(folder, *sys.argv[2:])))
