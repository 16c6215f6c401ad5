"""Fine-tuning. `settings` and `launch` import without torch; the rest needs the `train` extra."""
