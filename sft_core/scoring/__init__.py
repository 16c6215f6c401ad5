"""`sft score` and `sft suspects`: what a model makes of a dataset's rows. `launch.py` imports without torch."""
