"""TRL's trainer on our shards: `python -m benchmarks.peer_train MODEL SETTINGS_JSON FILE.parquet...`.

Prints JSON: real tokens a second, leaving out the first step, the GPU's peak in bytes, and each step's loss.
"""

import json
import sys
import tempfile
import time

import datasets
import peft
import torch
import transformers
import trl

from sft_core.train.model.attention import attend


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.marks, self.logs = [], []

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.marks.append((time.perf_counter(), float(logs["num_tokens"])))
            self.logs.append(logs)


def attend_by_positions(*arguments, position_ids, last=[None, None], **named):  # noqa: B006
    """Lends TRL torch's flash kernel, since the flash-attn package must be compiled. Bounds are found once a pass."""
    if last[0] is not position_ids:
        starts = (position_ids[0] == 0).nonzero()[:, 0]
        bounds = torch.cat([starts, starts.new_tensor([position_ids.shape[1]])]).int()
        of_rows = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds)
        last[:] = position_ids, of_rows | {"max_length_q": int(bounds.diff().max())}
    return attend(*arguments, **named | last[1])


if __name__ == "__main__":
    model, settings, *files = sys.argv[1:]
    transformers.AttentionInterface.register("varlen", attend_by_positions)
    has_gpu, clock = torch.cuda.is_available(), Clock()
    options = {"max_length": None, "num_train_epochs": 1, "bf16": has_gpu, "gradient_checkpointing": False}
    options |= {
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": not has_gpu,
    }
    options |= json.loads(settings)
    rank = options.pop("lora_rank", None)
    lora = rank and peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as out:
        rows = datasets.Dataset.from_parquet(files, cache_dir=out, columns=["input_ids", "labels"])
        config = trl.SFTConfig(out, **options)
        trl.SFTTrainer(model, config, train_dataset=rows, callbacks=[clock], peft_config=lora).train()
    (started, skipped), (ended, tokens) = clock.marks[0], clock.marks[-1]
    figures = {
        "rate": (tokens - skipped) / (ended - started),
        "gpu_bytes": torch.cuda.max_memory_allocated() if has_gpu else 0,
        "losses": [float(logs["loss"]) for logs in clock.logs],
        "least_norm": min(float(logs["grad_norm"]) for logs in clock.logs),
    }
    print(json.dumps(figures))
