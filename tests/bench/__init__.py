"""The benchmarks. docs/performance.md explains each figure."""
