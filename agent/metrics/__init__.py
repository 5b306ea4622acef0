"""Prometheus metrics. A scrape reads the latest node state and nothing else."""
