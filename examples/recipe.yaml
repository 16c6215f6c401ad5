# The recipe of `make demo`. Both example files are model-written.
sources:
  - path: examples/chat.jsonl
  - path: examples/ja_en.jsonl
out: out/demo/data
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 192 # Short enough to cut the longer documents into chunks.
val_fraction: 0.2
