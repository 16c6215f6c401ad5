"""Runs the list of stages, and knows no stage's insides. Its outputs are a dataset, a preview, chunks or an export."""
