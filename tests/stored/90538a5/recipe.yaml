sources:
  - { path: raw.jsonl, name: sums, transform: "tools.py:ask", where: n != 3, ignore: [note] }
out: dataset
tokenizer: model
template: plain
max_length: 32
val_fraction: 0.2
keep: [n]
reject_on: [secret]
gates: { max_shrink: 0.5 }
train: { model: model, out: run, batch_size: 2 }
