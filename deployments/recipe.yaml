# A nightly mix of three sources, with a LoRA run on each new version, which is promoted if it is no worse:
#   sft deploy --recipe deployments/recipe.yaml --cron "0 2 * * *"
sources:
  - path: s3://my-bucket/raw/chat/*.jsonl
    name: chat
  - path: s3://my-bucket/raw/tickets.csv
    columns: { prompt: Customer message, completion: Agent reply }
    system: You are a support agent.
    weight: 2
  - path: s3://my-bucket/raw/held-out.jsonl
    split: val
out: s3://my-bucket/datasets/support
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
max_length: 4096
gates: { max_shrink: 0.1, max_growth: 0.5, max_val_change: 0.2 }
train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  out: s3://my-bucket/models/support
  batching: packing
  batch_size: 2
  global_batch_size: 16
  lora_rank: 16
  promote_on: loss # Serve the model that current.json names, in this out.
