"""Checkpoints under `<out>/checkpoints/step-N/`. `checkpoint.json` is written last: without it there is none."""
