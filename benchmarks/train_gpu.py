"""`sft train` against TRL on one GPU, on models of real shapes with random weights. It downloads nothing."""

import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import corpus
from benchmarks.train import make_dataset, run_ours, run_trl
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store
from tests.support import BYTES

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "1B": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_TINY = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
STEP_TOKENS = 64_000
CASES = (
    # The model, its steps, our settings, and the tokens of a pass that TRL fits in 80 GB with nothing recomputed.
    ("1B", 12, {"master_weights": "bf16", "compile": True}, 24_000),
    ("8B", 6, {"lora_rank": 16, "compile": True}, 5_000),
    ("8B", 3, {}, None),
)


def run(folder: Path) -> Iterator[str]:
    """With no GPU it runs tiny models, which shows only that it works."""
    has_gpu, has_liger = torch.cuda.is_available(), importlib.util.find_spec("liger_kernel") is not None
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # As `sft train` does, for both sides.
    step_tokens = STEP_TOKENS if has_gpu else STEP_TOKENS // 20
    where = torch.cuda.get_device_name() if has_gpu else "a CPU, with tiny models"
    yield f"train on {where}, {step_tokens:,} tokens a step; TRL padding-free{', with Liger' * has_liger}"
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        url = make_dataset(scratch, list(islice(corpus.chats(), 3000)), BYTES, template="plain", max_reject_fraction=1)
        counts = read_manifest(Store(url)).splits["train"]
        row_tokens = counts.tokens / counts.rows
        for size, steps, settings, peer_tokens in CASES:
            model = scratch / size
            if not model.exists():
                _save_random_model(SHAPES[size] if has_gpu else _TINY, model)
            rate = 2e-4 if "lora_rank" in settings else 2e-5
            in_a_pass = max(round(min(peer_tokens or step_tokens, step_tokens) / row_tokens), 1)
            passes = round(step_tokens / row_tokens / in_a_pass)
            same = {"max_steps": steps, "learning_rate": rate}
            ours = run_ours(url, model, global_batch_size=passes * in_a_pass, **same | settings)
            yield f"  {size} {settings}: sft {ours}, {ours.figures['mfu']:.0%} of the peak"
            yield from (f"    {note}" for note in ours.figures["notes"])
            assert min(ours.figures["losses"]) < ours.figures["losses"][0], "the loss does not fall"
            if peer_tokens:
                theirs = run_trl(
                    url,
                    model,
                    per_device_train_batch_size=in_a_pass,
                    gradient_accumulation_steps=passes,
                    padding_free=True,
                    use_liger_kernel=has_liger,
                    model_init_kwargs={"dtype": "bfloat16" if has_gpu else "float32", "attn_implementation": "varlen"},
                    lora_rank=settings.get("lora_rank"),
                    **same,
                )
                yield f"    TRL {theirs}: sft is {ours.rate / theirs.rate:.2f} times as fast"


def _save_random_model(shape: dict[str, object], folder: Path) -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    for path in BYTES.glob("tokenizer*"):
        shutil.copy(path, folder)
