"""TRL's own preparation on all cores: `python -m benchmarks.peer_trl IN.jsonl OUT_DIR TOKENIZER TEMPLATE.jinja`."""

import os
import sys

import datasets
import transformers
import trl

if __name__ == "__main__":
    source, out, name, template = sys.argv[1:]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)  # The published ids, as ours are.
    with open(template, encoding="utf-8") as file:
        tokenizer.chat_template = file.read()
    sizes = dict.fromkeys(("n_embd", "n_layer", "n_head"), 1)
    stand_in = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes))
    settings = trl.SFTConfig(out, assistant_only_loss=True, max_length=8192, use_cpu=True, bf16=False, report_to=[])
    settings.dataset_num_proc = os.cpu_count()
    chats = datasets.load_dataset("json", data_files=source, split="train", cache_dir=f"{out}/cache")
    trainer = trl.SFTTrainer(stand_in, settings, train_dataset=chats, processing_class=tokenizer)
    trainer.train_dataset.select_columns(["input_ids", "labels"]).to_parquet(f"{out}/train.parquet")
