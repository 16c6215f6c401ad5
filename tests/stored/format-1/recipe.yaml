recipe_format: 1
sources:
  - { path: raw.jsonl, name: sums, weight: 1.25 }
out: dataset
tokenizer: model
template: plain
max_length: 48
val_fraction: 0.2
