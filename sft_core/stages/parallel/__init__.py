"""Parallel text: `realign` pairs the lines of two documents, and `chunk` cuts the pairs into rows."""
