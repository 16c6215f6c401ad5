"""The streaming loader. `order`, `packing` and `cache` need no torch."""
