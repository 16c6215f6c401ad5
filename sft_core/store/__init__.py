"""The stored dataset: storage, shards, the manifest and their upkeep."""
