"""Speed and memory, as ratios to a peer on the same input in the same run. docs/benchmarks.md has the figures."""
