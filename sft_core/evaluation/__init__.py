"""Judges a model: its scores on validation rows, how it compares with another, and whether a server runs it rightly."""
