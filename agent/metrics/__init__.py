"""Prometheus metrics. A scrape reads the latest node state and nothing else."""

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
