"""Images as a model takes them: decoded by Pillow, and made into tokens and tensors by the model's own processor."""
