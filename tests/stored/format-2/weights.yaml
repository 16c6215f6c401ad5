sources: [raw.jsonl]
loss_weight: w
out: weights
tokenizer: ../format-1/model
template: plain
max_length: 48
val_fraction: 0
