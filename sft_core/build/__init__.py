"""A build is plan, map(encode_partitions), select, map(write_shard), publish: plain functions that pass references."""
