"""Runs a model's processor over chats: `python -m benchmarks.peer_images IN CACHE MODEL COUNT`.

It keeps only the ids. The pixels would take it far longer to store.
"""

import os
import sys
from pathlib import Path

import datasets
from PIL import Image
from transformers import AutoProcessor


def encode(record):
    question, answer = (turn["value"].removeprefix("<image>\n") for turn in record["conversations"])
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    image = Image.open(Path(source).parent / record["image"])
    return {"input_ids": processor(text=processor.apply_chat_template(chat), images=[image])["input_ids"][0]}


if __name__ == "__main__":
    source, cache, model, count = sys.argv[1:]
    processor = AutoProcessor.from_pretrained(model)
    raw = datasets.load_dataset("json", data_files=source, split=f"train[:{count}]", cache_dir=cache)
    raw.map(encode, num_proc=os.cpu_count())
