sources: [raw.jsonl]
kind: labelled
ignore: [w]
out: labelled
tokenizer: ../format-1/model
template: plain
max_length: 48
val_fraction: 0
