"""Our side of `peer_train`: `python -m benchmarks.own_train URL SETTINGS_JSON`. It prints the same two numbers."""

import json
import sys

import torch
from sft_core.train.passes import real_tokens

from sft_core import Training, open_dataset
from sft_core.train.launch import train
from tests.support import curve

if __name__ == "__main__":
    url, settings = sys.argv[1], Training(**json.loads(sys.argv[2]))
    train(url, None, settings)
    rates = curve(settings.out, "tokens_per_second")
    batches = open_dataset(url).loader("train", settings.batch_size * settings.nproc, settings.batching)
    steps = list(zip(map(real_tokens, batches), rates, strict=False))[1:]
    seconds = sum(tokens / rate for tokens, rate in steps)
    print(
        sum(tokens for tokens, _ in steps) / seconds,
        torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
    )
