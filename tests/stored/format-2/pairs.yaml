sources: [raw.jsonl]
kind: pairs
loss_weight: w
out: pairs
tokenizer: ../format-1/model
template: plain
max_length: 48
val_fraction: 0
