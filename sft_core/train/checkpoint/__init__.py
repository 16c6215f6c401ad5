"""Checkpoints under `<out>/checkpoints/step-N/`. `checkpoint.json` is written last: without it there is none."""

TENSOR_FILES = r"\d+-\d+\.bin|state\.pt"
"""The names of a checkpoint's other files, in any format."""
